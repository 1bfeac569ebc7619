"""From texts to pooling requests, and from their vectors to embeddings and scores."""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.checkpoint.pooling import PoolingConfig
from baton.core.errors import InvalidRequest, context_length_exceeded
from baton.core.request import Limits, Request
from baton.core.sampling_params import SamplingParams, check_number
from baton.text.prompts import Side, longest_text
from baton.text.tokenizer import Tokenizer

_PARAMS = SamplingParams(temperature=0, max_tokens=1)


class Cut(NamedTuple):
    """What may become of the inputs of one call."""

    longest: int
    side: Side | None
    """From which a longer one is cut. With none, it is refused."""
    most_in_all: float


class PoolingInputs:
    def __init__(self, tokenizer: Tokenizer, config: PoolingConfig, vocab_size: int) -> None:
        self.config, self._tokenizer, self._vocab_size = config, tokenizer, vocab_size
        # The special tokens around one text or a pair, which stay when the texts are cut.
        sample = tokenizer.pretrained.backend_tokenizer.encode(*["a"] * (1 + (config.task == "score")))
        self._around: list[list[int]] = [[], [], []]
        passed = 0
        for token_id, text in zip(sample.ids, sample.sequence_ids, strict=True):
            if text is None:
                self._around[passed].append(token_id)
            else:
                passed = text + 1
        self._has_types = "token_type_ids" in tokenizer.pretrained.model_input_names and any(sample.type_ids)
        self._template_end = 0
        if config.message_format:
            first, second = (tokenizer.encode(self._prompt(each), 2**20, add_special_tokens=False) for each in "01")
            self._template_end = [*map(operator.eq, first[::-1], second[::-1]), False].index(False)
            self._around = [[], [], []]

    def config_with(self, use_activation: bool | None) -> PoolingConfig:
        return self.config if use_activation is None else replace(self.config, use_activation=use_activation)

    def cut(self, max_len: int, truncate_prompt_tokens: int | None, side: Side, most_in_all: float = np.inf) -> Cut:
        longest = min(max_len, self.config.max_len or max_len)
        if truncate_prompt_tokens not in (None, -1):
            fewest = sum(map(len, self._around)) + self._template_end + 1
            check_number("truncate_prompt_tokens", truncate_prompt_tokens or 0, Integral, fewest, longest)
            longest = truncate_prompt_tokens or longest
        return Cut(longest, side if truncate_prompt_tokens else None, most_in_all)

    def to_embed(self, inputs: Sequence[str | Sequence[int]], cut: Cut, dimensions: int | None = None) -> list[Request]:
        """Token ids are taken as they are, with no special tokens added."""
        if self.config.task != "embed":
            raise InvalidRequest("This model scores pairs of texts, and gives no embeddings.", "model")
        if dimensions is not None:
            check_number("dimensions", dimensions, Integral, 1, self.config.width)
        return _within((self._one(each, cut, "input") for each in inputs), cut, "input")

    def to_score(
        self, firsts: Sequence[str], seconds: Sequence[str], cut: Cut, fields: tuple[str, str] = ("text_1", "text_2")
    ) -> list[Request]:
        """One for each pair, or with an embedding model one for each first text and then for each second."""
        if len(firsts) not in (1, len(seconds)):
            message = f"{fields[0]} has {len(firsts)} texts for {len(seconds)}; give one, or as many."
            raise InvalidRequest(message, fields[0])
        if self.config.task == "embed":
            named = zip((firsts, seconds), fields, strict=True)
            return _within((self._one(text, cut, field) for texts, field in named for text in texts), cut, fields[1])
        encode = functools.cache(lambda text, field: self._encode(text, cut, field))
        pairs = zip([*firsts] * len(seconds) if len(firsts) == 1 else firsts, seconds, strict=True)
        encoded = ((encode(first, fields[0]), encode(second, fields[1])) for first, second in pairs)
        return _within((self._pair(*pair, cut, fields[1]) for pair in encoded), cut, fields[1])

    def _one(self, given: str | Sequence[int], cut: Cut, field: str) -> Request:
        if not isinstance(given, str):
            Limits(cut.longest, self._vocab_size).check_ids(field, given)
            return _request(_trim([*given], cut.longest, cut.side), cut, field)
        before, after, _ = self._around
        token_ids = self._encode(self._prompt(given), cut, field)
        if end := self._template_end:
            token_ids, after = token_ids[:-end], token_ids[-end:]
        return _request(before + _trim(token_ids, cut.longest - len(before + after), cut.side) + after, cut, field)

    def _prompt(self, text: str) -> str:
        if not (form := self.config.message_format):
            return self.config.prompt + text
        turns = [("system", self.config.prompt)] * bool(self.config.prompt) + [("user", text)]
        messages = [
            {"role": role, "content": each if form == "flat" else [{"type": "text", "text": each}]}
            for role, each in turns
        ]
        return str(self._tokenizer.pretrained.apply_chat_template(messages, tokenize=False))

    def _pair(self, first: list[int], second: list[int], cut: Cut, field: str) -> Request:
        before, between, after = self._around
        kept = fit_pair(len(first), len(second), cut.longest - len(before + between + after))
        start = before + _trim(first, kept[0], cut.side) + between
        return _request(start + _trim(second, kept[1], cut.side) + after, cut, field, len(start) * self._has_types)

    def _encode(self, text: str, cut: Cut, field: str) -> list[int]:
        try:
            # These tokenizers drop whitespace, so a text's length says little of its tokens.
            with longest_text(cut.longest, must_fit=False) as longest:
                text = text.lower() if self.config.lower_case else text
                return self._tokenizer.encode(text, longest, add_special_tokens=False)
        except InvalidRequest as error:
            raise InvalidRequest(str(error), field, error.code) from error


def fit_pair(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text may keep. As in Transformers, the longer one is cut first."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def embedding(pooled: bytes, config: PoolingConfig, dimensions: int | None = None) -> NDArray[np.float32]:
    vector = np.frombuffer(pooled, np.float32)[:dimensions]
    return _unit(vector) if config.use_activation else vector


def scores(pooled: Sequence[bytes], config: PoolingConfig, pairs: int) -> list[float]:
    """Of the vectors of `to_score`'s requests. An embedding model's score is the cosine."""
    vectors = np.frombuffer(b"".join(pooled), np.float32).reshape(len(pooled), -1)
    if config.task == "embed":
        found = (_unit(vectors[:-pairs]) * _unit(vectors[-pairs:])).sum(axis=1)
    else:
        found = np.exp(-np.logaddexp(0, -vectors[:, 0])) if config.use_activation else vectors[:, 0]
    return [*found.tolist()]


def _unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    scaled: NDArray[np.float32] = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return scaled


def _trim(token_ids: list[int], most: int, side: Side | None) -> list[int]:
    if not side or len(token_ids) <= most:
        return token_ids
    return token_ids[:most] if side == "right" else token_ids[len(token_ids) - most :]


def _request(token_ids: list[int], cut: Cut, field: str, second_text: int = 0) -> Request:
    if not (length := len(token_ids)):
        raise InvalidRequest(f"{field} is empty.", field)
    if length > cut.longest:
        detail = f"one has {length} tokens; shorten it, or have it cut with truncate_prompt_tokens: -1"
        raise context_length_exceeded(cut.longest, detail, field)
    return Request(id=0, token_ids=token_ids, prompt_len=length, params=_PARAMS, pooling=True, second_text=second_text)


def _within(requests: Iterable[Request], cut: Cut, field: str) -> list[Request]:
    """It stops tokenizing at the limit."""
    taken, tokens = [], 0
    for request in requests:
        taken.append(request)
        if (tokens := tokens + request.prompt_len) > cut.most_in_all:
            raise InvalidRequest(f"{field} has over {cut.most_in_all} tokens in all; send it in parts.", field)
    return taken
