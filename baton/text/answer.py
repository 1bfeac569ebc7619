"""The one state machine from a choice's tokens to its text and its parts, streamed or not."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic_core import from_json

from baton.core.request import Finish, Output, TokenLogprobs
from baton.core.sampling_params import SamplingParams
from baton.text.message import Kind, Part, Piece
from baton.text.stops import StopStrings
from baton.text.tokenizer import Tokenizer
from baton.text.turn import Turn, TurnReader

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(slots=True)
class Delta:
    """What an output added to an answer. All of its text is final."""

    text: str
    """In a chat's turn, all that the model wrote, with its tags and any stop string."""
    tokens: range
    """Indices into the answer's `token_ids` and `logprobs`."""
    finish: Finish | None
    pieces: Sequence[Piece] = ()
    """The text, as it divides into the parts of a chat's turn."""


class Answer:
    """Holds back half a character, and text that may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams, turn: Turn | None = None) -> None:
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.offsets: list[int] = []
        """Where each token begins in the text."""
        self.finish: Finish | None = None
        self.stop_reason: str | int | None = None
        """The stop string or token that ended it, unless that was the tokenizer's EOS."""
        self.cached_tokens = 0
        self.prompt_logprobs: Sequence[TokenLogprobs] = ()
        self.pooled = b""
        self._stops = None
        if stops := params.stop_strings:
            self._stops = StopStrings(stops, keep=params.include_stop_str_in_output)
        self.reader = TurnReader(turn, self._stops) if turn else None
        self._tokenizer, self._min_tokens = tokenizer, params.min_tokens
        self._hidden = tokenizer.special_tokens if params.skip_special_tokens else {}
        self._tags = self.reader.tags if self.reader else ()
        self._utf8 = _Utf8Decoder(errors="replace")
        self._released: list[str] = []
        self._length = 0

    @property
    def stop_string(self) -> str | None:
        return self._stops.found if self._stops else None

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
        first, text, reader, stops = len(self.token_ids), "", self.reader, self._stops
        if not first:  # later legs hit what the first one computed
            self.cached_tokens, self.prompt_logprobs = output.cached_tokens, output.prompt_logprobs
            self.pooled = output.pooled
        for index, token_id in enumerate(output.token_ids):
            self.token_ids.append(token_id)
            self.logprobs += output.logprobs[index : index + 1]
            self.offsets.append(self._length)
            if reader:
                reader.message.token_count = len(self.token_ids)
            if output.finish is Finish.STOP and index == len(output.token_ids) - 1:
                self.stop_reason = None if token_id == self._tokenizer.pretrained.eos_token_id else token_id
                break
            if stops:
                stops.are_active = len(self.token_ids) > self._min_tokens
            if token_id not in self._hidden or any(self._hidden[token_id] in tag for tag in self._tags):
                new = self._utf8.decode(self._tokenizer.token_bytes(token_id))
                self._length += len(new)
                text += new if reader or not stops else stops.push(new)
                if reader:
                    reader.feed(new)
            elif stops and not (reader and reader.is_thinking):
                text += self._match_hidden(token_id, stops)
            if (stops and stops.found) or (reader and reader.is_over):
                self.finish = Finish.STOP
                break
        if self.finish or output.finish in (Finish.STOP, Finish.LENGTH):
            text += self._end(self.finish or output.finish)
        self._released.append(text)
        return Delta(text, range(first, len(self.token_ids)), self.finish, reader.take_events() if reader else ())

    def _match_hidden(self, token_id: int, stops: StopStrings) -> str:
        placeholder = stops.placeholder(token_id, self._hidden[token_id])
        if not self.reader:
            return stops.push(placeholder)
        self.reader.feed(placeholder)
        return ""

    def _end(self, finish: Finish | None) -> str:
        """Held text can no longer become a stop string. A character that the limit cut short is dropped."""
        if self.reader:
            self.reader.end()
        self.finish = Finish.STOP if self.stop_string else finish
        self.stop_reason = self.stop_string or self.stop_reason
        return self._stops.flush() if self._stops else ""
