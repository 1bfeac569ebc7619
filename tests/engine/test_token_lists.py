"""`allowed_token_ids` and bad words, against Transformers' own processors."""

import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, NoBadWordsLogitsProcessor

from baton import SamplingParams
from baton.core.errors import InvalidRequest
from baton.core.request import Finish, Limits
from baton.stores import open_store
from tests.engine.test_guides import endings
from tests.support.engines import hand_off, make_engine, make_request, run
from tests.support.tiny import EOS, random_tokens

PROMPT, LENGTH = random_tokens(37, 0), 30
A, B, C, D = ALLOWED = [66, 67, 68, 299]
# So few tokens that drafts are often right, and every word is met.
LISTS = {"allowed_token_ids": ALLOWED, "bad_words_token_ids": [[A, A], [B, C], [D, D, D], [C, A, B], [B, B, B]]}


@pytest.fixture(scope="module")
def engine(tiny_checkpoint):
    return make_engine(tiny_checkpoint)


@pytest.fixture(scope="module")
def expected(tiny_model):
    """As in vLLM, only the answer can begin a bad word."""
    model, answer = AutoModelForCausalLM.from_pretrained(tiny_model), []
    forbid = NoBadWordsLogitsProcessor(LISTS["bad_words_token_ids"])
    with torch.no_grad():
        while len(answer) < LENGTH:
            logits = model(torch.tensor([PROMPT + answer])).logits[:, -1]
            answer.append(ALLOWED[forbid(torch.tensor([[EOS] * 3 + answer]), logits)[0, ALLOWED].argmax()])
    return answer


def test_the_answer_is_transformers_also_from_any_cut(engine, expected):
    only_allowed, plain = make_request(PROMPT, allowed_token_ids=ALLOWED, max_tokens=LENGTH), make_request(PROMPT)
    found = run(engine, make_request(PROMPT, max_tokens=LENGTH, **LISTS), only_allowed, plain)
    assert found[0] == expected != found[1]
    assert set(found[1]) <= set(ALLOWED)
    assert found[2:] == run(engine, make_request(PROMPT))
    resumed = [make_request(PROMPT, expected[:cut], max_tokens=LENGTH, **LISTS) for cut in range(1, 12)]
    assert run(engine, *resumed) == [expected[cut:] for cut in range(1, 12)]


def test_so_is_one_that_is_handed_off_and_overlapped(tiny_checkpoint, tmp_path, expected):
    prefill, decode = (make_engine(tiny_checkpoint, open_store(tmp_path.as_uri()), async_scheduling=True) for _ in "pd")
    assert hand_off(prefill, decode, PROMPT, max_tokens=LENGTH, **LISTS) == expected


@pytest.mark.parametrize("overlaps", [False, True])
def test_drafts_change_no_answer(tiny_checkpoint, engine, expected, overlaps):
    drafting = make_engine(
        tiny_checkpoint, speculative_config={"method": "ngram", "adaptive": False}, async_scheduling=overlaps
    )
    assert run(drafting, make_request(PROMPT, max_tokens=LENGTH, **LISTS)) == [expected]
    more = {"temperature": 2, "max_tokens": 99, "min_tokens": 60, "stop_token_ids": [D], "frequency_penalty": 0.1}
    requests = [make_request(PROMPT, seed=seed, **more, **LISTS) for seed in range(3)]
    requests += [replace(make_request(PROMPT, seed=9, **more, **LISTS), grammar="start: /[ab]{30}[a-c]*/")]
    assert run(drafting, *requests) == run(engine, *requests)
    assert 0 < drafting.stats().accepted_draft_tokens < drafting.stats().draft_tokens


def test_the_prompt_begins_no_bad_word(engine):
    [[first]] = run(engine, make_request(PROMPT, max_tokens=1))
    words = [[PROMPT[-1], first]], [[first]]
    same, other = run(engine, *(make_request(PROMPT, max_tokens=1, bad_words_token_ids=each) for each in words))
    assert same == [first] != other


def test_they_narrow_a_grammar_and_outweigh_a_bias(engine, tiny_tokenizer):
    lists = {"allowed_token_ids": [A, B, C, EOS], "bad_words_token_ids": [[B, B]], "logit_bias": {B: 100, D: 100}}
    [answer] = run(engine, replace(make_request(PROMPT, **lists), grammar="start: /[b-z]{5}/"))
    assert re.fullmatch("bcbcb", tiny_tokenizer.decode(answer[:-1]))
    assert answer[-1] == EOS


def test_min_tokens_holds_back_an_allowed_stop(engine):
    params = {"allowed_token_ids": [A, EOS], "logit_bias": {EOS: 100}, "ignore_eos": False, "min_tokens": 3}
    assert run(engine, make_request(PROMPT, **params)) == [[A, A, A, EOS]]


def test_a_request_that_leaves_itself_no_token_ends_alone(engine):
    requests = [
        make_request(PROMPT, allowed_token_ids=[A], bad_words_token_ids=[[A, A, A]]),
        make_request(PROMPT, allowed_token_ids=[EOS], ignore_eos=False, min_tokens=1),
        make_request(PROMPT, stop_token_ids=range(300), min_tokens=1),
        replace(make_request(PROMPT, allowed_token_ids=[A]), grammar='start: "b"'),
    ]
    assert endings(engine, *requests, make_request(PROMPT)) == [Finish.RULED_OUT] * 4 + [Finish.LENGTH]


@pytest.mark.parametrize(
    ("params", "field"),
    [
        ({"allowed_token_ids": [5, 300]}, "allowed_token_ids"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids"),
        ({"allowed_token_ids": [True]}, "allowed_token_ids"),
        ({"allowed_token_ids": [2**70]}, "allowed_token_ids"),
        ({"allowed_token_ids": "5"}, "allowed_token_ids"),
        ({"bad_words_token_ids": [[300, 5]]}, "bad_words"),
        ({"bad_words_token_ids": [[]]}, "bad_words"),
        ({"bad_words_token_ids": [[5] * 20000]}, "bad_words"),
        ({"bad_words": "word"}, "bad_words"),
        ({"bad_words": [""]}, "bad_words"),
    ],
    ids=lambda value: f"{value!s:.40}",
)
def test_a_bad_list_is_refused_by_its_name(params, field):
    with pytest.raises(InvalidRequest, match=field) as caught:
        Limits(99, 300).check(make_request([5], **params))
    assert caught.value.param == field


def test_an_empty_list_is_as_none():
    assert SamplingParams(allowed_token_ids=[], bad_words_token_ids=[]) == SamplingParams()
