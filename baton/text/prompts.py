"""The sampling fields that the edge turns into token ids: `truncate_prompt_tokens` and `bad_words`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

from baton.core.errors import InvalidRequest, context_length_exceeded
from baton.core.sampling_params import SamplingParams
from baton.text.chat import ChatPrompt
from baton.text.tokenizer import MAX_TOKENIZED, Tokenizer

Side = Literal["left", "right"]


@contextmanager
def longest_text(max_len: int, *, must_fit: bool) -> Iterator[int]:
    """What the tokenizer may refuse text past. Text that is only counted, or will be truncated, need not fit."""
    longest = max_len if must_fit else max(max_len, MAX_TOKENIZED)
    try:
        yield longest
    except InvalidRequest as error:
        if longest == max_len or error.code != "context_length_exceeded":
            raise
        detail = f"it has over {longest} tokens, which is too many to count or to truncate"
        raise context_length_exceeded(max_len, detail, error.param or "prompt") from error


def truncate(
    token_ids: list[int], params: SamplingParams, max_len: int, side: Side = "left", added_by: Tokenizer | None = None
) -> list[int]:
    """Cut from one side to `truncate_prompt_tokens`. A BOS that was `added_by` a tokenizer stays."""
    if (count := params.truncate_prompt_tokens) is None:
        return token_ids
    if count > max_len:
        message = f"truncate_prompt_tokens must be at most {max_len}, the model's limit, or -1 for as many as fit."
        raise InvalidRequest(message, "truncate_prompt_tokens")
    if count in (-1, max_len):
        answer = params.max_tokens or max(params.min_tokens, 1)
        count = max_len - (answer if answer < max_len else 1)
    if len(token_ids) <= count:
        return token_ids
    if side == "right":
        return token_ids[:count]
    bos = count_bos(token_ids, added_by)
    return token_ids[:bos] + token_ids[len(token_ids) - count + bos :]


def truncate_chat(prompt: ChatPrompt, params: SamplingParams, max_len: int, side: Side = "left") -> ChatPrompt:
    return keep_tokens(prompt, len(truncate(prompt.token_ids, params, max_len, side)), side)


def keep_tokens(prompt: ChatPrompt, count: int, side: Side) -> ChatPrompt:
    """Cut from one side to at most that many. An image that the cut would pass through goes whole."""
    length = len(prompt.token_ids)
    start, end = (0, count) if side == "right" else (max(0, length - count), length)
    kept = []
    for image in prompt.images:
        first, last = image.spans[0][0], image.spans[-1][1]
        if start <= first and last <= end:
            kept.append(replace(image, spans=tuple((a - start, b - start) for a, b in image.spans)))
        elif first < start < last:
            start = last
        elif first < end < last:
            end = first
    return replace(prompt, token_ids=prompt.token_ids[start:end], images=tuple(kept))


def count_bos(token_ids: list[int], added_by: Tokenizer | None) -> int:
    return int(added_by is not None and added_by.encode("", 1)[:1] == token_ids[:1])


def with_bad_words(params: SamplingParams, tokenizer: Tokenizer) -> SamplingParams:
    """A word has one spelling at the start of a text and another after a space."""
    if not params.bad_words:
        return params
    spellings = dict.fromkeys(map(tuple, params.bad_words_token_ids or ()))
    for word in params.bad_words:
        try:
            bare, spaced = (
                tokenizer.encode(space + word.lstrip(), MAX_TOKENIZED, add_special_tokens=False) for space in ("", " ")
            )
        except InvalidRequest as error:
            raise InvalidRequest(str(error).replace("prompt", "bad_words", 1), "bad_words") from error
        if not bare:
            raise InvalidRequest(f"bad_words holds {word!r:.40}, which comes to no token.", "bad_words")
        spellings |= dict.fromkeys(map(tuple, (bare, spaced)))
    return replace(params, bad_words_token_ids=list(spellings))
