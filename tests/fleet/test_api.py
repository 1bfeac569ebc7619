"""OpenAI's API, as the real client and careless ones use it."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from baton_router.api.parsing.bodies import MAX_BODY_BYTES
from baton_router.api.routes.chat import ChatBody
from baton_router.api.routes.completions import CompletionBody
from tests.support.tiny import EOS, MAX_LEN, VOCAB_SIZE, byte_tokens, forcing, random_tokens

HELLO = [{"role": "user", "content": "hello"}]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def test_models_and_probes(fleet):
    [model] = fleet.client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", MAX_LEN)
    assert fleet.client.models.retrieve("tiny") == model
    assert [fleet.call(path)[0] for path in ("/health", "/ready")] == [200, 200]
    workers = fleet.workers()
    assert [(worker["role"], worker["ready"]) for worker in workers.values()] == [("prefill", True), ("decode", True)]
    assert {worker["pid"] for worker in workers.values()} < {child.pid for child in fleet.children()}


def test_a_streamed_chat_adds_up_to_the_whole_one(fleet, colocated):
    options = {"model": "tiny", "messages": HELLO, "n": 2, "seed": 1, "max_completion_tokens": 30}
    options |= {"logprobs": True, "top_logprobs": 2}
    whole = fleet.client.chat.completions.create(**options)
    expected = colocated("<s>user: hello</s>assistant:", n=2, seed=1, max_tokens=30)
    assert [choice.message.content for choice in whole.choices] == [answer.text for answer in expected]

    chunks = list(fleet.client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True}))
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks[:-1] if chunk.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        streamed = [entry.bytes for part in parts[1:] for entry in part.logprobs.content]
        assert streamed == [entry.bytes for entry in choice.logprobs.content]
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in chunks}) == 1


def test_logprobs_hold_the_real_bytes(fleet, tiny_tokenizer):
    options = forcing(byte_tokens(tiny_tokenizer, "你\n"))
    reply = fleet.client.chat.completions.create(model="tiny", messages=HELLO, logprobs=True, extra_body=options)
    entries = reply.choices[0].logprobs.content
    assert (
        bytes(byte for entry in entries for byte in entry.bytes).decode() == reply.choices[0].message.content == "你\n"
    )
    assert [entry.token for entry in entries] == ["\\xe4", "\\xbd", "\\xa0", "\n"]


def test_tokenize_and_detokenize(fleet):
    tokens = fleet.call("/tokenize", {"prompt": "the 你"})[1]["tokens"]
    assert fleet.call("/detokenize", {"tokens": tokens})[1] == {"prompt": "<s>the 你"}
    bare = fleet.call("/tokenize", {"prompt": "the 你", "add_special_tokens": False})[1]
    assert (bare["tokens"], bare["count"], bare["max_model_len"]) == (tokens[1:], len(tokens) - 1, MAX_LEN)
    begun = {"messages": [*HELLO, {"role": "assistant", "content": "So"}], "continue_final_message": True}
    chat = fleet.call("/tokenize", begun)[1]
    assert fleet.call("/detokenize", chat)[1] == {"prompt": "<s>user: hello</s>assistant: So"}
    assert fleet.call(CHAT, begun | {"max_tokens": 1})[1]["usage"]["prompt_tokens"] == chat["count"]
    assert fleet.call("/tokenize", {"prompt": "x" * 9 * MAX_LEN})[1]["count"] == 9 * MAX_LEN + 1
    assert fleet.call("/detokenize", {"tokens": [-1]})[1]["error"]["param"] == "tokens"


def test_a_stop_string_can_be_kept(fleet, tiny_tokenizer):
    options = forcing(byte_tokens(tiny_tokenizer, "XYZQ")) | {"stop": "YZ", "include_stop_str_in_output": True}
    assert fleet.complete("a", **options).choices[0].text == "XYZ"


def test_a_batch_of_text_prompts(fleet, colocated):
    reply = fleet.complete(["the", "a baton"], n=2, seed=0)
    expected = [answer.text for prompt in ("the", "a baton") for answer in colocated(prompt, n=2, seed=0)]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))


@pytest.mark.parametrize(
    ("path", "schema", "required"),
    [(COMPLETIONS, CompletionBody, {"prompt": "a"}), (CHAT, ChatBody, {"messages": HELLO})],
)
def test_nulls_empties_and_unknown_keys_are_as_if_left_out(fleet, path, schema, required):
    plain = required | {"seed": 1, "max_tokens": 8}
    expected = fleet.call(path, plain)[1]["choices"]
    nulls = dict.fromkeys([*schema.model_fields, "tools", "response_format", "echo"])
    hints = {"tools": [], "response_format": {"type": "text"}, "user": "u", "stream_options": {"include_usage": None}}
    for extra in (nulls, {"stop": []}, {"stop": ""}, {"stop": [""]}, {"logit_bias": {}}, hints):
        assert fleet.call(path, extra | plain)[1]["choices"] == expected


BAD_FIELDS = [
    ("prompt", ""),
    ("prompt", []),
    ("prompt", [[]]),
    ("prompt", None),
    ("prompt", {"a": 1}),
    ("prompt", [1, "a"]),
    ("prompt", [1.5]),
    ("prompt", [-1]),
    ("prompt", [VOCAB_SIZE]),
    ("prompt", [10**30]),
    ("prompt", ["a"] * 1025),
    ("logit_bias", {"-1": 1}),
    ("logit_bias", {str(VOCAB_SIZE): 1}),
    ("logit_bias", {"x": 1}),
    ("logit_bias", {"5": float("inf")}),
    ("stop_token_ids", [-1]),
    ("stop_token_ids", [2**40]),
    ("temperature", float("nan")),
    ("temperature", -1),
    ("temperature", "hot"),
    ("top_p", 1.5),
    ("top_k", -2),
    ("min_p", 2),
    ("repetition_penalty", 0),
    ("frequency_penalty", 3),
    ("seed", 2**64),
    ("n", 0),
    ("n", 10**6),
    ("max_tokens", 0),
    ("min_tokens", 17),
    ("logprobs", 21),
    ("priority", 2**63),
    ("stop", [1]),
    ("stop", ["a"] * 65),
    ("cache_salt", 5),
    ("stop", [""] * 65),
    ("stop_token_ids", [5] * 1025),
    ("allowed_token_ids", [VOCAB_SIZE]),
    ("bad_words", [" "]),
    ("bad_words", "word"),
    ("prompt_logprobs", 1),  # in a stream
    ("truncate_prompt_tokens", 0),
    ("truncate_prompt_tokens", -2),
    ("truncate_prompt_tokens", MAX_LEN + 1),
    ("truncation_side", "middle"),
    ("best_of", 2),
    ("suffix", "z"),
]
BAD_CHAT_FIELDS = [
    ("messages", []),
    ("messages", None),
    ("messages", ["hi"]),
    ("messages", [{"role": ["user"], "content": "hi"}]),
    ("messages", [{"role": "user", "content": 5}]),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
    ("top_logprobs", 2),
    ("max_completion_tokens", -1),
    ("tools", [{"type": "function", "function": {"name": 5}}]),
    ("tools", [{"type": "function", "function": {"name": "a b"}}]),
    ("tools", [{"type": "custom"}]),
    ("tool_choice", "required"),
    ("tool_choice", "always"),
    ("chat_template_kwargs", {"tokenize": True}),
    ("add_special_tokens", True),
]


def test_a_bad_field_gets_a_400_that_names_it_and_touches_no_other_request(fleet, colocated):
    prompt, params = random_tokens(40, seed=2001), {"seed": 1, "max_tokens": 1500, "ignore_eos": True}
    bodies = [(COMPLETIONS, {"prompt": "a"}, BAD_FIELDS), (CHAT, {"messages": HELLO}, BAD_CHAT_FIELDS)]
    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(fleet.complete, prompt, **params)
        for path, sound, cases in bodies:
            for field, value in cases:
                status, reply = fleet.call(path, sound | {field: value, "stream": True})
                assert (status, reply["error"]["type"]) == (400, "invalid_request_error"), (field, value)
                assert reply["error"]["param"].startswith(field)
                assert field in reply["error"]["message"]
    assert bystander.result().choices[0].text == colocated(prompt, **params)[0].text


@pytest.mark.parametrize(
    "extreme",
    [{"temperature": 1e-40}, {"top_k": 10**12}, {"seed": -1}, {"seed": 2**64 - 1}, {"top_p": 1e-300}],
    ids=str,
)
def test_extreme_but_sound_values_are_served(fleet, colocated, extreme):
    params = {"seed": 0} | extreme
    assert fleet.complete("a", **params).choices[0].text == colocated("a", **params)[0].text


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"hello",
        b"[]",
        b"null",
        b"\xff\xfe",
        b'{"prompt": "a"',
    ],
    ids=lambda body: repr(body[:24]),
)
def test_a_body_that_is_no_json_object_gets_a_400(fleet, body):
    status, reply = fleet.call(COMPLETIONS, body)
    assert status == 400
    assert "JSON" in reply["error"]["message"]


def test_an_oversized_body_is_refused_unread(fleet):
    connection = fleet.send("/health")
    connection.getresponse().read()
    connection.request("POST", COMPLETIONS, headers={"Content-Length": MAX_BODY_BYTES + 1})
    assert connection.getresponse().status == 413
    connection.close()


@pytest.mark.parametrize(
    "body",
    [{"prompt": [5] * MAX_LEN}, {"prompt": "x" * 10**6}, {"prompt": [5] * (MAX_LEN - 9), "max_tokens": 10}],
    ids=["ids", "text", "with the answer"],
)
def test_past_the_context_limit(fleet, body):
    with pytest.raises(
        openai.BadRequestError, match=f"maximum context length is {MAX_LEN}.*prompt is too long"
    ) as refusal:
        fleet.complete(**body, stream=True)
    assert refusal.value.code == "context_length_exceeded"


def test_another_model_or_route_is_a_404_with_an_error_body(fleet):
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        fleet.client.chat.completions.create(model="other", messages=HELLO)
    assert fleet.call("/v2/nothing") == (
        404,
        {"error": {"message": "Not Found", "type": "invalid_request_error", "param": None, "code": None}},
    )


def test_a_stream_that_cannot_go_on_ends_in_an_error_that_the_client_raises(fleet):
    with pytest.raises(openai.APIError, match="rule out"):
        list(fleet.complete("a", stream=True, min_tokens=1, stop_token_ids=[*range(VOCAB_SIZE), EOS]))
