"""Valid JSON that cannot be used, and texts that are too long to be worth tokenizing."""

import json
import random

import pytest

from baton.core.errors import InvalidRequest
from baton_router.api.parsing.json_limits import MAX_CONTAINERS
from baton_router.api.routes.table import GENERATING

START = b'{"model": "a \\" {[", "metadata": {"inner": ["x"]},\n  "%b": '


def refusal(data, path="/v1/completions"):
    with pytest.raises(InvalidRequest) as caught:
        GENERATING[path].parse(data)
    return caught.value


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("prompt", rb'"\ud800"', "lone surrogate"),
        ("messages", rb'[{"role": "user", "content": "half \udc00"}]', "lone surrogate"),
        ("stop", rb'["\ud83d\u0041"]', "lone surrogate"),
        ("prompt", b"[" * 10000 + b"]" * 10000, "200 levels"),
        ("guided_json", b'{"items": ' * 300 + b"{}" + b"}" * 300, "200 levels"),
        ("seed", b"1" * 5000, "too many digits"),
        ("temperature", b'"warm"', "valid number"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_valid_json_is_refused_by_its_field(field, value, cause):
    more = b"" if field in ("prompt", "messages") else b', "prompt": "Hi"'
    error = refusal(START % field.encode() + value + more + b"}")
    assert error.param == field
    assert str(error).startswith(field)
    assert cause in str(error)
    assert "JSON" not in str(error)


@pytest.mark.parametrize("data", [b'{"prompt": "Hi', b'{"prompt": "\\u12"}', b"{prompt: 1}", b'{"prompt": "\xff"}'])
def test_what_is_not_json_is_called_that(data):
    assert "Invalid JSON" in str(refusal(data))


@pytest.mark.parametrize("padding", [0, 9 * MAX_CONTAINERS])
def test_a_body_of_too_many_arrays_is_refused_before_it_is_parsed(padding):
    error = refusal(b'{"user": "%b", "prompt": [%b and then no JSON' % (b"a" * padding, b"[1]," * MAX_CONTAINERS))
    assert (error.code, str(error)) == ("request_too_large", f"The body has over {MAX_CONTAINERS} arrays and objects.")


def test_brackets_in_text_are_not_counted():
    prompt = '\\"[{' * MAX_CONTAINERS
    assert GENERATING["/v1/completions"].parse(json.dumps({"prompt": prompt}).encode()).prompt == prompt


@pytest.mark.parametrize("word", ["the runner passes ", "\u4e2d\u6587", " ", "\n"])
def test_a_text_far_past_the_limit_is_not_tokenized_whole(tiny_tokenizer, monkeypatch, word):
    lengths, tokenize = [], tiny_tokenizer._tokenize
    monkeypatch.setattr(tiny_tokenizer, "_tokenize", lambda text: lengths.append(len(text)) or tokenize(text))
    with pytest.raises(InvalidRequest, match="prompt is too long") as caught:
        tiny_tokenizer.encode(word * (600_000 // len(word)), 50_000)
    assert caught.value.code == "context_length_exceeded"
    assert sum(lengths) < 300_000


def test_a_text_that_just_fits_is_never_refused_early(tiny_tokenizer):
    vocabulary = sorted(map(tiny_tokenizer.token_text, range(2, 300)), key=len)
    for seed in range(4):
        text = "".join(random.Random(seed).choices(vocabulary[-(3**seed) :], k=25_000))
        count = len(tiny_tokenizer.encode(text, 10**6))
        assert not tiny_tokenizer._is_surely_longer(text, text.encode(), count)
        assert tiny_tokenizer._is_surely_longer(text, text.encode(), count // 20)
