"""From a body to its plan, and from an answer to its JSON, with no worker."""

import json
import math
from dataclasses import fields

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton import SamplingParams
from baton.core.errors import InvalidRequest
from baton.core.request import Finish, Output, TokenLogprobs
from baton.text.answer import Answer
from baton_router.api.pieces import PIECE_BYTES, json_pieces, next_piece
from baton_router.api.plan import encode_json
from baton_router.api.routes.chat import ChatBody
from baton_router.api.routes.completions import CompletionBody
from baton_router.api.routes.messages import MessagesBody
from baton_router.api.routes.responses import ResponsesBody
from baton_router.api.routes.tokens import CountTokensBody, TokenizeBody
from baton_router.config import RouterConfig
from baton_router.model import ServedModel
from tests.support.tiny import BOS

MAX_LEN = 100
HELLO = [{"role": "user", "content": "hello"}]
SOUND = {
    CompletionBody: {"prompt": "hello"},
    ChatBody: {"messages": HELLO},
    ResponsesBody: {"input": "hello"},
    MessagesBody: {"messages": HELLO},
}


@pytest.fixture(scope="module")
def model(tiny_checkpoint):
    return ServedModel("tiny", tiny_checkpoint, RouterConfig())


@pytest.fixture
def plan(model):
    return lambda body, **given: body.parse(SOUND[body] | given).plan(model, MAX_LEN)


@pytest.fixture
def refusal(plan):
    def refusal(body, **given):
        with pytest.raises(InvalidRequest) as caught:
            plan(body, **given)
        return caught.value

    return refusal


# Each route spells logprobs and the answer's shape in its own way, and the edge derives the token ids of bad words.
OTHERWISE_SPELLED = {"logprobs", "prompt_logprobs", "structured_outputs", "bad_words_token_ids"}
NOT_DEFAULT = {
    **dict.fromkeys(("n", "top_k", "seed", "max_tokens", "min_tokens", "truncate_prompt_tokens"), 3),
    **dict.fromkeys(("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"), 0.5),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids"), [7]),  # noqa: RUF024
    **dict.fromkeys(("stop", "bad_words"), ["x"]),  # noqa: RUF024
    **dict.fromkeys(("ignore_eos", "include_stop_str_in_output"), True),
    "repetition_penalty": 2,
    "logit_bias": {7: 1},
    "skip_special_tokens": False,
}


@pytest.mark.parametrize("body", [CompletionBody, ChatBody, ResponsesBody])
def test_every_sampling_field_gets_from_the_body_to_the_request(plan, body):
    assert NOT_DEFAULT.keys() == {field.name for field in fields(SamplingParams)} - OTHERWISE_SPELLED
    given = NOT_DEFAULT | ({"n": 1} if body is ResponsesBody else {})
    params, expected = plan(body, **given).requests[0].params, SamplingParams(**given)
    assert [getattr(params, name) for name in given] == [getattr(expected, name) for name in given]


@pytest.mark.parametrize("body", [ResponsesBody, MessagesBody])
@pytest.mark.parametrize("field", ["use_beam_search", "echo", "prompt_logprobs", "return_tokens_as_token_ids"])
def test_what_only_choices_can_hold_is_refused_elsewhere(refusal, body, field):
    assert refusal(body, **{field: 1}).param == field


def test_a_bad_word_is_banned_with_and_without_a_space(plan, tiny_tokenizer):
    banned = plan(ChatBody, bad_words=["runner", " the", "the"]).requests[0].params.bad_words_token_ids
    assert [tiny_tokenizer.decode(ids) for ids in banned] == ["runner", " runner", "the", " the"]


IDS = list(range(2, 202))


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, IDS[-5:]),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, IDS[:5]),
        ({"truncate_prompt_tokens": -1, "max_tokens": 30}, IDS[-70:]),
        ({"truncate_prompt_tokens": MAX_LEN, "max_tokens": 30}, IDS[-70:]),
        ({"truncate_prompt_tokens": 50, "prompt": IDS[:9]}, IDS[:9]),
    ],
)
def test_truncating_token_ids(plan, given, kept):
    assert plan(CompletionBody, **{"prompt": IDS} | given).requests[0].token_ids == kept


def test_truncating_text_far_past_the_context(plan, tiny_tokenizer):
    text = "x" * 5000 + "12345"
    [request] = plan(CompletionBody, prompt=text, truncate_prompt_tokens=4).requests
    assert (request.token_ids[0], tiny_tokenizer.decode(request.token_ids[1:])) == (BOS, "345")
    [request] = plan(CompletionBody, prompt=text, truncate_prompt_tokens=4, add_special_tokens=False).requests
    assert tiny_tokenizer.decode(request.token_ids) == "2345"
    [request] = plan(ChatBody, messages=[{"role": "user", "content": text}], truncate_prompt_tokens=20).requests
    assert request.prompt_len == 20
    assert tiny_tokenizer.decode(request.token_ids).endswith("345</s>assistant:")


@pytest.mark.parametrize("body", [TokenizeBody, CountTokensBody, CompletionBody, ChatBody])
def test_counting_and_truncating_take_long_texts_but_not_endless_ones(model, monkeypatch, body):
    monkeypatch.setattr("baton.text.prompts.MAX_TOKENIZED", 100 * MAX_LEN)

    def read(text):
        given = {"prompt": text} if "prompt" in body.model_fields else {"messages": [{"role": "user", "content": text}]}
        if body in SOUND:
            return body.parse(given | {"truncate_prompt_tokens": 9}).plan(model, MAX_LEN).requests[0].prompt_len
        reply = body.parse(given).answer(model, MAX_LEN)
        return reply.get("count", reply.get("input_tokens")) - len(text)

    assert read("x" * 99 * MAX_LEN) == read("x" * 20)
    with pytest.raises(InvalidRequest, match=f"length is {MAX_LEN} tokens.* over 10000 tokens"):
        read("x" * 10**6)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (CompletionBody, "max_tokens"),
        (ChatBody, "max_tokens"),
        (ChatBody, "max_completion_tokens"),
        (ChatBody, "min_tokens"),
        (ResponsesBody, "max_output_tokens"),
    ],
)
@pytest.mark.parametrize("value", [MAX_LEN - 1, 10**18])
def test_too_large_a_limit_is_not_blamed_on_a_short_prompt(refusal, body, field, value):
    error = refusal(body, **{field: value})
    assert (error.param, error.code) == (field, None)
    assert str(error).startswith(f"{field} is too large")
    assert not any(phrase in str(error) for phrase in ("maximum context length", "too long"))


@pytest.mark.parametrize(("length", "max_tokens"), [(MAX_LEN, 1), (MAX_LEN, 10**6), (90, 20)])
def test_a_long_prompt_is_blamed(refusal, length, max_tokens):
    error = refusal(CompletionBody, prompt=[5] * length, max_tokens=max_tokens)
    assert (error.param, error.code) == ("prompt", "context_length_exceeded")
    assert all(phrase in str(error) for phrase in ("maximum context length is", "prompt is too long"))


@pytest.mark.parametrize("given", [{"prompt_logprobs": 20}, {"echo": True, "logprobs": 20}], ids=str)
def test_a_request_may_not_score_more_than_the_router_can_hold(model, given):
    def plan(n):
        return CompletionBody.parse(given | {"prompt": [[5] * 1000] * 2, "n": n}).plan(model, 2000)

    assert plan(99).requests[0].params.prompt_logprobs == 20
    with pytest.raises(InvalidRequest, match=f"^{next(iter(given))} asks for 4200000 logprobs"):
        plan(100)


@pytest.mark.parametrize("body", SOUND)
def test_the_servers_max_new_tokens_caps_every_answer(plan, model, monkeypatch, body):
    monkeypatch.setattr(model, "max_new_tokens", 7)
    limits = [plan(body, max_tokens=asked).requests[0].params.max_tokens for asked in (None, 3, 8, 10**6)]
    assert limits == [7, 3, 7, 7]


def test_a_cap_past_the_context_refuses_nothing(plan, model, monkeypatch):
    monkeypatch.setattr(model, "max_new_tokens", 10 * MAX_LEN)
    assert plan(ChatBody).requests[0].params.max_tokens is None


@pytest.mark.parametrize(
    "given",
    [
        {"stop": "x"},
        {"bad_words": ["x"]},
        {"allowed_token_ids": [5]},
        {"logit_bias": {5: 1}},
        {"repetition_penalty": 1.1},
        {"frequency_penalty": 1},
        {"prompt_logprobs": 0},
        {"echo": True, "logprobs": 0},
        {"guided_regex": "a"},
        {"n": 20},
        {"length_penalty": math.inf},
    ],
    ids=str,
)
def test_beam_search_refuses_what_it_cannot_honour(refusal, given):
    error, field = refusal(CompletionBody, use_beam_search=True, **given), next(iter(given))
    assert error.param == field
    assert field in str(error)


def test_beam_search_takes_what_clients_send_anyway(plan, model, monkeypatch):
    monkeypatch.setattr(model, "sampling_defaults", {"repetition_penalty": 1.05})
    usual = {"temperature": 0.7, "top_p": 0.9, "seed": 1, "stop": [], "logit_bias": {}, "frequency_penalty": 0}
    assert plan(ChatBody, use_beam_search=True, n=19, **usual).beam_search


@pytest.mark.parametrize("body", [CompletionBody, ChatBody])
def test_minus_infinity_is_valid_json(plan, tiny_tokenizer, body):
    made, report = plan(body, prompt_logprobs=2), TokenLogprobs(-math.inf, 2, [(51, 0.0), (52, -math.inf)])
    answer, scored = Answer(tiny_tokenizer, SamplingParams()), [report] * (made.requests[0].prompt_len - 1)
    answer.push(Output(0, [50], [report], Finish.LENGTH, prompt_logprobs=scored))
    choice = json.loads(encode_json(made.writer.choice(0, answer)))
    assert json.dumps(choice["logprobs"]).count("-9999.0") >= 2


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=12,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(JSON, st.integers(0, 100))
def test_pieces_add_up_to_the_whole(value, count):
    pieces = json_pieces({"choices": [{"lazy": iter([value] * count)}, value]})
    assert b"".join(pieces) == encode_json({"choices": [{"lazy": [value] * count}, value]})


def test_a_piece_takes_only_what_it_needs_of_a_long_list():
    items = iter(range(10**9))
    assert PIECE_BYTES <= len(next_piece(json_pieces({"choices": [{"lazy": items}]}))) < 2 * PIECE_BYTES
    assert next(items) < PIECE_BYTES
