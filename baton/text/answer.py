"""The one state machine from a choice's tokens to its text and its parts, streamed or not."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic_core import from_json

from baton.core.request import Finish, Output, TokenLogprobs
from baton.core.sampling_params import SamplingParams
from baton.text.message import Kind, Part, Piece
from baton.text.scanner import start_of_partial_match
from baton.text.tokenizer import Tokenizer
from baton.text.turn import Turn, TurnReader

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(slots=True)
class Delta:
    """What an output added to an answer. All of its text is final."""

    text: str
    tokens: range
    """Indices into the answer's `token_ids` and `logprobs`."""
    finish: Finish | None
    pieces: Sequence[Piece] = ()
    """The same text, as it divides into the parts of a chat's turn."""


class Answer:
    """Holds back half a character, and text that may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, turn: Turn | None = None) -> None:
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.offsets: list[int] = []
        """Where each token begins in the text."""
        self.finish: Finish | None = None
        self.stop_string: str | None = None
        self.cached_tokens = 0
        self.prompt_logprobs: Sequence[TokenLogprobs] = ()
        self.reader = TurnReader(turn) if turn else None
        self._tokenizer, self._min_tokens, self._stops = tokenizer, params.min_tokens, params.stop_strings
        self._hidden = tokenizer.special_tokens if params.skip_special_tokens else {}
        self._tags, self._keeps_stop = self.reader.tags if self.reader else (), params.include_stop_str_in_output
        self._utf8 = _Utf8Decoder(errors="replace")
        self._released: list[str] = []
        self._held = ""
        self._length = 0

    @property
    def text(self) -> str:
        return "".join(self._released)

    @property
    def parts(self) -> list[Part]:
        return self.reader.message.parts if self.reader else []

    @property
    def has_calls(self) -> bool:
        """Not if a stop string has cut the last one short."""
        calls = [part for part in self.parts if part.kind is Kind.CALL]
        try:
            return bool(calls) and (not self.stop_string or from_json(calls[-1].text) is not None)
        except ValueError:
            return False

    def push(self, output: Output) -> Delta:
        first, text, reader = len(self.token_ids), "", self.reader
        if not first:  # later legs hit what the first one computed
            self.cached_tokens, self.prompt_logprobs = output.cached_tokens, output.prompt_logprobs
        for index, token_id in enumerate(output.token_ids):
            self.token_ids.append(token_id)
            self.logprobs += output.logprobs[index : index + 1]
            self.offsets.append(self._length)
            is_stop_token = output.finish is Finish.STOP and index == len(output.token_ids) - 1
            if not is_stop_token and (token_id not in self._hidden or self._hidden[token_id] in self._tags):
                text += (new := self._release(self._utf8.decode(self._tokenizer.token_bytes(token_id))))
                if reader:
                    reader.feed(new)
                    self.finish = Finish.STOP if reader.is_over else self.finish
            if self.finish:
                break
        rest = ""
        if not self.finish and output.finish in (Finish.STOP, Finish.LENGTH):
            # Held text can no longer become a stop string. A character that the limit cut short is dropped.
            self.finish, rest = output.finish, self._held
            text += rest
        if reader and self.finish:
            reader.end(rest)
        self._released.append(text)
        return Delta(text, range(first, len(self.token_ids)), self.finish, reader.take_events() if reader else ())

    def _release(self, new: str) -> str:
        self._length += len(new)
        if not self._stops:
            return new
        text = self._held + new
        if len(self.token_ids) > self._min_tokens:
            # Only a stop that ends in the new text counts: one that ended earlier came before min_tokens.
            starts = [text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops]
            if found := [(start, stop) for start, stop in zip(starts, self._stops, strict=True) if start >= 0]:
                (start, self.stop_string), self.finish = min(found), Finish.STOP
                return text[: start + self._keeps_stop * len(self.stop_string)]
        cut = min(start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]
