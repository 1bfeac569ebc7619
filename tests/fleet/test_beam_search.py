"""Beam search against Transformers', in `LLM` and through a fleet."""

import pytest

from baton import LLM, BatonError, BeamSearchParams
from baton.config.engine import ModelChoice
from tests.support.beams import BeamOracle
from tests.support.fleet import serve
from tests.support.tiny import EOS, random_tokens, save_tiny_model

# With so many ways to end, most searches have beams of several lengths, and many end before the limit.
ENDS = [EOS, *range(100, 108)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("ends"), eos_token_id=ENDS)


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, dtype="float32", max_model_len=64)


def check(result, prompt, expected, length_penalty):
    tokens, scores = expected
    assert [beam.tokens for beam in result.sequences] == [prompt + each for each in tokens]
    own = [beam.cum_logprob / len(beam.logprobs) ** length_penalty for beam in result.sequences]
    assert own == pytest.approx(scores, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(
    ("width", "length_penalty", "some_end_early"),
    [(4, 1.0, True), (3, 0.0, True)]
    + [pytest.param(*case, marks=pytest.mark.full) for case in [(6, 1.5, False), (11, -0.5, True), (5, 0.7, True)]],
)
def test_llm_gives_transformers_beams(llm, model, width, length_penalty, some_end_early):
    prompts, oracle = [random_tokens(length, seed=width + length) for length in (1, 14, 17, 35)], BeamOracle(model)
    results = llm.beam_search(prompts, BeamSearchParams(width, 14, length_penalty=length_penalty), concurrency_limit=3)
    for prompt, result in zip(prompts, results, strict=True):
        check(result, prompt, oracle.beams(prompt, width, 14, length_penalty=length_penalty), length_penalty)
    beams = [beam for result in results for beam in result.sequences]
    assert [beam.finish_reason for beam in beams] == ["stop" if b.tokens[-1] in ENDS else "length" for b in beams]
    assert (len({len(beam.logprobs) for beam in beams}) > 2) == some_end_early


def test_llm_with_text_no_eos_and_the_context_limit(llm, model, tiny_tokenizer):
    text = "12345" * 11
    prompt = tiny_tokenizer.encode(text, 99)
    [result] = llm.beam_search([{"prompt": text}], BeamSearchParams(beam_width=3, max_tokens=99, ignore_eos=True))
    check(result, prompt, BeamOracle(model).beams(prompt, 3, 64 - len(prompt), eos_token_id=None), 1.0)
    best = result.sequences[0]
    assert best.text.startswith(text)
    scores = [entry[token].logprob for entry, token in zip(best.logprobs, best.tokens[len(prompt) :], strict=True)]
    assert sum(scores) == pytest.approx(best.cum_logprob)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.beam_search("a", BeamSearchParams(12, 5)), "beam_width must be at most 11"),
        (lambda llm: llm.beam_search("a", BeamSearchParams(0, 5)), "beam_width"),
        (lambda llm: llm.beam_search("a", BeamSearchParams(2, 0)), "max_tokens"),
        (lambda llm: llm.beam_search("a", BeamSearchParams(2, 5), concurrency_limit=0), "concurrency_limit"),
        (lambda llm: llm.beam_search([[5] * 64], BeamSearchParams(2, 5)), "prompt is too long"),
        (lambda llm: llm.beam_search("a", None), "BeamSearchParams"),
    ],
)
def test_llm_refuses_bad_input(llm, call, message):
    with pytest.raises(BatonError, match=message):
        call(llm)


@pytest.mark.parametrize(("length_penalty", "min_tokens"), [(1.0, 0), (0.0, 6)])
def test_a_fleet_gives_transformers_beams(fleet, tiny_model, length_penalty, min_tokens):
    prompts, oracle = [random_tokens(length, seed=8000 + length) for length in (3, 40)], BeamOracle(tiny_model)
    options = {"n": 4, "max_tokens": 14, "length_penalty": length_penalty, "min_tokens": min_tokens, "logprobs": 1}
    choices = fleet.complete(
        prompts, use_beam_search=True, stop_token_ids=ENDS, return_token_ids=True, **options
    ).choices
    options = {"length_penalty": length_penalty, "min_new_tokens": min_tokens, "eos_token_id": ENDS}
    for index, prompt in enumerate(prompts):
        (tokens, scores), own = oracle.beams(prompt, 4, 14, **options), choices[4 * index :][:4]
        assert [choice.token_ids for choice in own] == tokens
        served = [sum(c.logprobs.token_logprobs) / len(c.token_ids) ** length_penalty for c in own]
        assert served == pytest.approx(scores, rel=1e-3)
    assert "stop" in {choice.finish_reason for choice in choices}


def test_a_chat_whole_and_streamed_computes_its_prompt_once(fleet, tiny_llm):
    messages, beams = [{"role": "user", "content": "1234567890" * 100}], {"use_beam_search": True, "ignore_eos": True}
    options = {
        "model": "",
        "messages": messages,
        "n": 3,
        "max_tokens": 5,
        "extra_body": beams | {"return_token_ids": True},
    }
    with fleet.counting() as growth:
        reply = fleet.client.chat.completions.create(**options)
    prompt = reply.prompt_token_ids
    assert sum(worker["prompt_tokens_computed"] for worker in growth.values()) < 3 * len(prompt)  # not 13 times
    [expected] = tiny_llm.beam_search([prompt], BeamSearchParams(3, 5, ignore_eos=True))
    assert [prompt + choice.token_ids for choice in reply.choices] == [beam.tokens for beam in expected.sequences]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 15)

    parts = [chunk.choices[0] for chunk in fleet.client.chat.completions.create(**options, stream=True)]
    texts = ["".join(part.delta.content or "" for part in parts if part.index == index) for index in range(3)]
    assert texts == [choice.message.content for choice in reply.choices]


@pytest.mark.full
def test_the_real_model_gives_transformers_beams():
    model, question = ModelChoice.model, [{"role": "user", "content": "What is the capital of France?"}]
    llm, oracle = LLM(model, dtype="float32", max_model_len=256), BeamOracle(model)
    with serve(model, "--dtype", "float32", "--max-model-len", 256) as fleet:
        prompt = fleet.call("/tokenize", {"messages": question})[1]["tokens"]
        for length_penalty in (1.0, 0.0):
            expected = oracle.beams(prompt, 4, 24, length_penalty=length_penalty)
            [result] = llm.beam_search([prompt], BeamSearchParams(4, 24, length_penalty=length_penalty))
            check(result, prompt, expected, length_penalty)
            body = {"messages": question, "n": 4, "max_tokens": 24, "length_penalty": length_penalty}
            reply = fleet.call("/v1/chat/completions", body | {"use_beam_search": True, "return_token_ids": True})[1]
            assert [choice["token_ids"] for choice in reply["choices"]] == expected[0]
        assert reply["choices"][0]["finish_reason"] == "stop"
