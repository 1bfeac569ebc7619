"""The fields that vLLM adds to OpenAI's API, on a real fleet and in `LLM`."""

import json

import pytest

from baton import SamplingParams
from tests.support.tiny import BOS, EOS, MAX_LEN, TEMPLATE, byte_tokens, forcing, random_tokens

HELLO = [{"role": "user", "content": "hello"}]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BOTH = pytest.mark.parametrize(("path", "sound"), [(COMPLETIONS, {"prompt": "hello"}), (CHAT, {"messages": HELLO})])


def whole(fleet, path, body):
    status, reply = fleet.call(path, body)
    assert status == 200, reply
    return reply


def streamed(fleet, path, body):
    connection = fleet.send(path, body | {"stream": True})
    *events, done = connection.getresponse().read().decode().strip().split("\n\n")
    connection.close()
    assert done == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events if event.startswith("data: ")]


def about_prompt(reply):
    """A chat has it once, and a completion in each choice."""
    return reply if reply["object"].startswith("chat") else reply["choices"][0]


def text_of(choice):
    return choice["text"] if "text" in choice else choice.get("message", choice.get("delta")).get("content", "")


@BOTH
def test_prompt_logprobs_are_transformers(fleet, tiny_oracle, path, sound):
    text = "the runner 12 " * 150
    long = {"prompt": text, "messages": [{"role": "user", "content": text}]}
    body = {key: long[key] for key in sound} | {"prompt_logprobs": 3, "return_token_ids": True, "max_tokens": 2}
    reply = about_prompt(whole(fleet, path, body))
    tokens, (first, *entries) = reply["prompt_token_ids"], reply["prompt_logprobs"]
    assert first is None
    for token, entry, row in zip(tokens[1:], entries, tiny_oracle.logits(tokens[:1], tokens[1:]), strict=True):
        row, own = row.log_softmax(0), entry[str(token)]
        assert next(iter(entry)) == str(token)
        assert own["logprob"] == pytest.approx(row[token].item(), abs=1e-3)
        assert (row > row[token] + 1e-3).sum() < own["rank"] <= (row > row[token] - 1e-3).sum()
        best = sorted(entry.values(), key=lambda each: each["rank"])[:3]
        assert [each["logprob"] for each in best] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
    assert text in "".join(next(iter(entry.values()))["decoded_token"] for entry in entries)
    assert about_prompt(whole(fleet, path, sound | {"max_tokens": 1}))["prompt_logprobs"] is None


def test_echo_and_prompt_logprobs_each_keep_their_own_width(fleet):
    body = {"prompt": [5, 6, 7], "echo": True, "max_tokens": 0, "return_tokens_as_token_ids": True}
    for echoed, scored in ((0, 4), (4, 0)):
        [choice] = whole(fleet, COMPLETIONS, body | {"logprobs": echoed, "prompt_logprobs": scored})["choices"]
        assert len(choice["logprobs"]["top_logprobs"][1]) == 1 + echoed
        assert len(choice["prompt_logprobs"][1]) == 1 + scored


@BOTH
def test_token_ids_and_usage_on_every_chunk(fleet, colocated, path, sound):
    params = {"n": 2, "seed": 3, "max_tokens": 20}
    body, prompt = sound | params | {"return_token_ids": True}, whole(fleet, "/tokenize", sound)["tokens"]
    reply, expected = whole(fleet, path, body), [answer.token_ids for answer in colocated(prompt, **params)]
    assert about_prompt(reply)["prompt_token_ids"] == prompt
    assert [choice["token_ids"] for choice in reply["choices"]] == expected

    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = streamed(fleet, path, body | {"stream_options": options})
    for index, tokens in enumerate(expected):
        own, so_far = [chunk for chunk in chunks if chunk["choices"][0]["index"] == index], []
        assert [about_prompt(chunk).get("prompt_token_ids") for chunk in own] == [prompt] + [None] * (len(own) - 1)
        for chunk in own:
            so_far += chunk["choices"][0].get("token_ids", [])
            counts = {"prompt_tokens": len(prompt), "completion_tokens": len(so_far)}
            assert chunk["usage"] == counts | {"total_tokens": sum(counts.values())}
        assert so_far == tokens
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], reply["usage"]["total_tokens"])
    assert "usage" not in streamed(fleet, path, body | {"stream_options": {"continuous_usage_stats": True}})[0]


def test_with_token_ids_an_echo_is_not_text_as_well(fleet):
    body = {"prompt": [[5, 6], [7]], "echo": True, "max_tokens": 0, "return_token_ids": True}
    choices = whole(fleet, COMPLETIONS, body)["choices"]
    assert [(c["text"], c["prompt_token_ids"], c["token_ids"]) for c in choices] == [("", [5, 6], []), ("", [7], [])]


def test_tokens_as_token_ids(fleet, tiny_tokenizer):
    tokens = byte_tokens(tiny_tokenizer, "XY")
    body, names = forcing(tokens) | {"return_tokens_as_token_ids": True}, [f"token_id:{token}" for token in tokens]
    logprobs = whole(fleet, COMPLETIONS, body | {"prompt": [5], "echo": True, "logprobs": 0})["choices"][0]["logprobs"]
    assert logprobs["tokens"] == ["token_id:5", *names]
    assert [list(top) for top in logprobs["top_logprobs"][1:]] == [[name] for name in names]
    _, *chunks = streamed(fleet, CHAT, body | {"messages": HELLO, "logprobs": True, "top_logprobs": 1})
    entries = [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]]
    assert [(entry["token"], bytes(entry["bytes"])) for entry in entries] == [(names[0], b"X"), (names[1], b"Y")]
    assert all(entry["top_logprobs"][0]["token"].startswith("token_id:") for entry in entries)


@BOTH
def test_stop_reason(fleet, colocated, tiny_tokenizer, path, sound):
    x, y, z = byte_tokens(tiny_tokenizer, "XYZ")
    cases = [
        (forcing([x, y, z]) | {"stop": ["Q", "YZ"]}, "X", "stop", "YZ"),
        (forcing([x, y, z]) | {"stop_token_ids": [y]}, "X", "stop", y),
        (forcing([x, y]), "XY", "length", None),
        ({"logit_bias": {EOS: 100}}, "", "stop", None),
        ({"logit_bias": {BOS: 100}, "stop": ["<s>"], "max_tokens": 1}, "", "stop", "<s>"),
    ]
    for params, *expected in cases:
        [choice], [offline] = whole(fleet, path, sound | params)["choices"], colocated("hello", **params)
        assert [text_of(choice), choice["finish_reason"], choice["stop_reason"]] == expected
        assert [offline.text, offline.finish_reason, offline.stop_reason] == expected
        parts = [chunk["choices"][0] for chunk in streamed(fleet, path, sound | params)]
        assert ["".join(map(text_of, parts)), parts[-1]["finish_reason"], parts[-1]["stop_reason"]] == expected


def test_echo_in_a_chat_repeats_the_message_that_it_continues(fleet, tiny_tokenizer):
    begun = [*HELLO, {"role": "assistant", "content": [{"type": "text", "text": "So "}]}]
    body = forcing(byte_tokens(tiny_tokenizer, "XY")) | {"echo": True}
    for fields, text in (({"messages": begun, "continue_final_message": True}, "So XY"), ({"messages": HELLO}, "XY")):
        assert text_of(whole(fleet, CHAT, body | fields)["choices"][0]) == text
        assert "".join(text_of(chunk["choices"][0]) for chunk in streamed(fleet, CHAT, body | fields)) == text


@BOTH
def test_allowed_token_ids_and_bad_words(fleet, colocated, tiny_tokenizer, path, sound):
    params = {"allowed_token_ids": byte_tokens(tiny_tokenizer, "XYZ"), "seed": 1, "max_tokens": 60, "temperature": 99}

    def texts(**more):
        return text_of(whole(fleet, path, sound | params | more)["choices"][0]), colocated("a", **params | more)[0].text

    assert all(set(text) == set("XYZ") and "XY" in text for text in texts())
    assert all(set(text) == set("XYZ") and "XY" not in text for text in texts(bad_words=["XY"]))
    assert all(set(text) == set("XY") for text in texts(bad_words=["Z"]))


def test_a_prompt_past_the_context_is_truncated_and_served(fleet, colocated, tiny_llm):
    prompt, params = random_tokens(MAX_LEN + 5, seed=7001), {"seed": 1, "max_tokens": 5}
    reply, expected = fleet.complete(prompt, truncate_prompt_tokens=40, **params), colocated(prompt[-40:], **params)
    assert (reply.usage.prompt_tokens, reply.choices[0].text) == (40, expected[0].text)
    assert colocated(prompt, truncate_prompt_tokens=40, **params) == expected

    text, last = "x" * 10 * MAX_LEN + "123", SamplingParams(truncate_prompt_tokens=4, max_tokens=1)
    assert fleet.complete(text, truncate_prompt_tokens=4, echo=True, max_tokens=0).choices[0].text == "123"
    [result] = tiny_llm.chat([{"role": "user", "content": text}], last, use_tqdm=False)
    assert len(result.prompt_token_ids) == 4


def test_tokenizer_info(fleet):
    info = fleet.call("/tokenizer_info")[1]
    assert (info["bos_token"], info["eos_token"], info["chat_template"]) == ("<s>", "</s>", TEMPLATE)
    assert info["tokenizer_class"]
    assert not any(str(value).startswith("/") for value in info.values())


@pytest.mark.full
def test_lm_evaluation_harness_tokenizes_through_the_server(fleet, monkeypatch):
    from lm_eval.utils import RemoteTokenizer, check_remote_tokenizer_support

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert check_remote_tokenizer_support(fleet.url + COMPLETIONS)
    remote = RemoteTokenizer(fleet.url + COMPLETIONS)
    assert (remote.eos_token_id, remote.decode(remote.encode("the 你"))) == (EOS, "the 你")
    messages = [HELLO[0] | {"tool_calls": []}]  # it allows no undefined name in a template
    assert remote.apply_chat_template(messages, bos_token="", eos_token="|") == "user: hello|assistant:"
