"""Stop strings among special tokens and reasoning."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton import SamplingParams
from baton.core.request import Finish, Output
from baton.text.answer import Answer
from baton.text.message import Kind
from baton.text.reasoning import THOUGHT_CHANNEL
from baton.text.stops import StopStrings
from baton.text.turn import Thinking, Turn
from tests.support.tiny import BOS, EOS, byte_tokens


def run(tokenizer, pieces, turn=None, finish=Finish.LENGTH, **params):
    """A piece is a token id, or text that comes a byte at a time."""
    tokens = [t for piece in pieces for t in ([piece] if isinstance(piece, int) else byte_tokens(tokenizer, piece))]
    answer, streamed = Answer(tokenizer, SamplingParams(max_tokens=None, **params), turn), []
    while not answer.finish:
        token = tokens.pop(0)
        streamed += answer.push(Output(0, [token], finish=None if tokens else finish)).pieces
    assert "".join(text for _, text, _ in streamed) == "".join(part.text for part in answer.parts)
    return answer


def joined(answer, kind):
    return "".join(part.text for part in answer.parts if part.kind is kind)


@pytest.mark.parametrize("turn", [None, Turn()], ids=["completion", "chat"])
@pytest.mark.parametrize(
    ("pieces", "params", "text", "count", "reason"),
    [
        ([BOS, "ab"], {"stop": "<s>"}, "", 1, "<s>"),
        (["a<s>b"], {"stop": "<s>"}, "a", 4, "<s>"),
        (["a", BOS, "b"], {"stop": "<s>", "include_stop_str_in_output": True}, "a<s>", 2, "<s>"),
        (["a", BOS, "xa", BOS, "bc"], {"stop": "a<s>b"}, "ax", 6, "a<s>b"),
        (["a", BOS, EOS, "b"], {"stop": "<s></s>"}, "a", 3, "<s></s>"),
        (["a", BOS], {"stop": "<s>b"}, "a", 2, None),
        (["a", BOS, "bc"], {"stop": ["s", "<"]}, "abc", 4, None),
        (["xa", BOS, "bc"], {"stop": "ab"}, "x", 4, "ab"),
        (["a", BOS, "b", BOS, "c"], {"stop": "<s>", "min_tokens": 2}, "ab", 4, "<s>"),
    ],
)
def test_a_stop_string_that_spells_a_special_token(tiny_tokenizer, turn, pieces, params, text, count, reason):
    answer = run(tiny_tokenizer, pieces, turn, **params)
    assert (joined(answer, Kind.TEXT) if turn else answer.text) == text
    assert (len(answer.token_ids), answer.stop_reason, answer.finish) == (count, reason, "stop" if reason else "length")


def test_stop_reason_names_any_token_but_eos(tiny_tokenizer):
    assert [run(tiny_tokenizer, ["a", end], finish=Finish.STOP).stop_reason for end in (EOS, 70)] == [None, 70]


@pytest.mark.parametrize(
    ("pieces", "stop", "reasoning", "text", "reason"),
    [
        (["<think>three four five</think>It is four."], "four", "three four five", "It is ", "four"),
        (["<think>a\nb\n</think>\n\nOne\nTwo"], "\n", "a\nb", "One", "\n"),
        (["<think>a</think>b"], ["<", "think", ">b", "ab"], "a", "b", None),
        (["<think>a", BOS, "b</think>c", BOS, "d"], "<s>", "ab", "c", "<s>"),
        (["<think>a</think>b"], "</think>", "a", "", "</think>"),
        (["<think>a</think>b"], "<think>", "", "", "<think>"),
        (["<think>never four"], "four", "never four", "", None),
        (["<thing>"], "hi", "", "<t", "hi"),
        (["<thi"], "hi", "", "<t", "hi"),
        (["<thi"], "hit", "", "<thi", None),
    ],
)
def test_stop_strings_end_the_content_and_not_the_reasoning(tiny_tokenizer, pieces, stop, reasoning, text, reason):
    answer = run(tiny_tokenizer, pieces, Turn(), stop=stop)
    assert (joined(answer, Kind.REASONING), joined(answer, Kind.TEXT), answer.stop_reason) == (reasoning, text, reason)
    assert answer.finish == ("stop" if reason else "length")


def test_leading_whitespace_is_stopped_at_once(tiny_tokenizer):
    assert len(run(tiny_tokenizer, ["\n" * 9], Turn(), stop="\n\n").token_ids) == 2


def test_reasoning_in_the_middle_of_an_answer(tiny_tokenizer):
    answer = run(
        tiny_tokenizer, ["a<|channel>thought\nfour<channel|>b four"], Turn(reasoning=THOUGHT_CHANNEL), stop="four"
    )
    assert [part.text for part in answer.parts] == ["a", "four", "b "]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.text("ab<\n"), st.text("ab<\n", min_size=1), st.lists(st.text("ab<>\n", min_size=1, max_size=3), max_size=3))
def test_the_content_is_cut_as_if_no_reasoning_came_before(tiny_tokenizer, reasoning, content, stops):
    answer = run(tiny_tokenizer, [f"{reasoning}</think>\n\nx{content}"], Turn(thinking=Thinking.BEGUN), stop=stops)
    alone = run(tiny_tokenizer, [f"x{content}"], stop=stops)
    assert joined(answer, Kind.REASONING) == reasoning.strip("\n")
    assert (joined(answer, Kind.TEXT), answer.stop_reason) == (alone.text, alone.stop_reason)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.text("ab", min_size=1, max_size=6), min_size=1), st.lists(st.text("abc", max_size=4)))
def test_just_the_longest_ending_that_begins_a_stop_is_held(stops, pieces):
    finder, text, shown = StopStrings(stops, keep=False), "", ""
    finder.are_active = False
    for piece in pieces:
        text, shown = text + piece, shown + finder.push(piece)
        held = max(length for stop in stops for length in range(len(stop)) if text.endswith(stop[:length]))
        assert shown == text[: len(text) - held]
