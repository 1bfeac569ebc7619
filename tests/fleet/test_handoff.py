"""A request's way from prefill to decode, in a real fleet on the tiny model."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fleet import eventually, serve
from tests.support.tiny import EOS, MAX_LEN, byte_tokens, forcing, random_tokens

GREEDY = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
BLOCK_BYTES = 12288
ENDLESS = {"max_tokens": 30000, "ignore_eos": True}


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32, 500])
def test_whole_blocks_travel_and_decode_computes_the_rest(fleet, colocated, length):
    prompt = random_tokens(length, seed=length)
    with fleet.counting() as work:
        reply = fleet.complete(prompt, **GREEDY)
    assert reply.choices[0].text == colocated(prompt, **GREEDY)[0].text
    assert reply.usage.prompt_tokens_details.cached_tokens == 0
    assert (work["prefill-0"]["prompt_tokens_computed"], work["prefill-0"]["generated_tokens"]) == (length, 1)
    assert work["decode-0"]["prompt_tokens_loaded"] == length // 16 * 16
    assert (work["decode-0"]["prompt_tokens_computed"], work["decode-0"]["generated_tokens"]) == (length % 16, 19)


def test_a_wholly_cached_prompt_still_computes_its_last_token(fleet):
    prompt = random_tokens(64, seed=1001)
    cold = fleet.complete(prompt, **GREEDY)
    with fleet.counting() as work:
        warm = fleet.complete(prompt, **GREEDY)
    assert warm.choices == cold.choices
    assert (warm.usage.prompt_tokens_details.cached_tokens, work["prefill-0"]["prompt_tokens_computed"]) == (48, 16)
    assert fleet.complete(prompt, cache_salt="mine", **GREEDY).usage.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize(("max_tokens", "pulled"), [(1, 0), (2, 3000 // 16 * 16)])
def test_a_long_prompt_is_pulled_once_and_only_if_its_answer_goes_on(fleet, max_tokens, pulled):
    before = fleet.worker_metrics("decode-0")["baton_kv_bytes_pulled_total"]
    with fleet.counting() as work:
        fleet.complete(random_tokens(3000, seed=f"long{max_tokens}"), **GREEDY | {"max_tokens": max_tokens})
    assert work["decode-0"]["prompt_tokens_loaded"] == pulled
    assert fleet.worker_metrics("decode-0")["baton_kv_bytes_pulled_total"] - before == pulled * BLOCK_BYTES / 16


@pytest.mark.parametrize("ending", ["eos", "stop id", "stop string", "max_tokens"])
def test_an_answer_that_ends_on_its_first_token_never_reaches_decode(fleet, tiny_tokenizer, ending):
    x, y = byte_tokens(tiny_tokenizer, "xy")
    options, expected = {
        "eos": (forcing([EOS, y]), ("", "stop")),
        "stop id": (forcing([x, y]) | {"stop_token_ids": [x]}, ("", "stop")),
        "stop string": (forcing([x, y]) | {"stop": "x"}, ("", "stop")),
        "max_tokens": (forcing([x]), ("x", "length")),
    }[ending]
    with fleet.counting() as work:
        reply = fleet.complete([5] * 40, **options)
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens) == (*expected, 1)
    assert not any(work["decode-0"].values())


@pytest.mark.parametrize(
    ("text", "stop", "pieces"), [("é!", None, ["é", "!"]), ("xyz", "xy", [""]), ("xz", "xy", ["xz"])], ids=str
)
def test_a_first_token_is_held_back_like_any_other(fleet, tiny_tokenizer, text, stop, pieces):
    stream = fleet.complete([5] * 20, stream=True, stop=stop, **forcing(byte_tokens(tiny_tokenizer, text)))
    assert [chunk.choices[0].text for chunk in stream] == pieces


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0, "min_tokens": 6, "logit_bias": {EOS: 100}},
        {"temperature": 0, "presence_penalty": -2, "frequency_penalty": 0.3},
        {"temperature": 0, "repetition_penalty": 0.3},
        {"seed": -1, "temperature": 1.3, "top_k": 50, "top_p": 0.95, "min_p": 0.01},
    ],
    ids=str,
)
def test_sampling_and_logprobs_span_the_handoff(fleet, colocated, params):
    prompt, params = random_tokens(40, seed=1004), params | {"logprobs": 2, "cache_salt": str(params)}
    with fleet.counting() as work:
        [choice] = fleet.complete(prompt, **params).choices
    del params["cache_salt"]
    [expected] = colocated(prompt, **params)
    assert (choice.text, choice.finish_reason) == (expected.text, expected.finish_reason)
    logprobs = [each[token].logprob for token, each in zip(expected.token_ids, expected.logprobs, strict=True)]
    assert choice.logprobs.token_logprobs == pytest.approx(logprobs, abs=1e-4)
    assert work["decode-0"]["prompt_tokens_loaded"] == 32


def test_four_choices_compute_and_load_the_prompt_once(fleet, colocated):
    prompt, params = random_tokens(604, seed=1005), {"n": 4, "seed": 5, "ignore_eos": True}
    with fleet.counting() as work:
        reply = fleet.complete(prompt, **params)
    texts = [choice.text for choice in reply.choices]
    assert texts == [answer.text for answer in colocated(prompt, **params)]
    assert len(set(texts)) == 4
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (604, 64)
    # Each choice computes the last partial block for itself.
    assert work["prefill-0"]["prompt_tokens_computed"] == 592 + 4 * 12
    assert work["decode-0"]["prompt_tokens_loaded"] == 592


def test_requests_with_one_client_given_id_do_not_meet(fleet, colocated):
    def ask(prompt):
        named = {"extra_headers": {"X-Request-Id": "same"}, "extra_body": GREEDY | {"request_id": "same"}}
        return fleet.client.completions.create(model="tiny", prompt=prompt, **named)

    prompts = [random_tokens(50, seed) for seed in range(1100, 1108)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, prompts))
    assert [reply.choices[0].text for reply in replies] == [colocated(p, **GREEDY)[0].text for p in prompts]
    assert len({reply.id for reply in replies}) == 8


@pytest.mark.parametrize("stream", [False, True])
class TestHangingUp:
    def test_in_decode(self, fleet, stream):
        with fleet.counting() as work:
            connection = fleet.send("/v1/completions", ENDLESS | {"prompt": [5], "stream": stream, "n": 2})
            eventually(lambda: fleet.total("running", "decode") == 2)
            connection.close()
        assert work["decode-0"]["generated_tokens"] < 30000

    def test_in_prefill_and_queued_behind_it(self, fleet, stream):
        with fleet.counting() as work:
            prompts = [[random_tokens(MAX_LEN - 20, f"{stream}{i}{j}") for j in range(4)] for i in range(2)]
            connections = [fleet.send("/v1/completions", {"prompt": batch, "stream": stream}) for batch in prompts]
            eventually(lambda: fleet.total("running", "prefill") and fleet.total("waiting", "prefill") > 4)
            for connection in connections:
                connection.close()
        assert work["prefill-0"]["prompt_tokens_computed"] < 4 * (MAX_LEN - 20)


@pytest.mark.full
def test_two_of_each_role_share_a_burst_and_run_to_the_context_limit(tiny_model, colocated):
    with serve(tiny_model, "--dtype", "float32", "--prefill", 2, "--decode", 2, "--max-model-len", 200) as fleet:
        prompts = [random_tokens(40, seed) for seed in range(8)]
        with fleet.counting() as work:
            reply = fleet.complete(prompts, **GREEDY)
        assert [choice.text for choice in reply.choices] == [colocated(p, **GREEDY)[0].text for p in prompts]
        shares = [work[f"prefill-{i}"]["generated_tokens"] for i in range(2)]
        assert sum(shares) == 8
        assert all(shares)  # how evenly depends on the rates that the router measures
        assert all(work[f"decode-{i}"]["prompt_tokens_loaded"] for i in range(2))

        chat = {"messages": [{"role": "user", "content": "hi"}]}
        _, endless = fleet.call("/v1/chat/completions", chat | {"ignore_eos": True})
        assert (endless["usage"]["total_tokens"], endless["choices"][0]["finish_reason"]) == (200, "length")
        _, ended = fleet.call("/v1/chat/completions", chat | {"min_tokens": 30, "logit_bias": {EOS: 100}})
        assert (ended["usage"]["completion_tokens"], ended["choices"][0]["finish_reason"]) == (31, "stop")
