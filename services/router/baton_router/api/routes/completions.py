"""/v1/completions."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from pydantic import StrictInt

from baton.core.errors import InvalidRequest
from baton.core.request import Finish, Limits, TokenLogprobs
from baton.core.sampling_params import SamplingParams
from baton.text.answer import Answer, Delta
from baton.text.tokenizer import Tokenizer
from baton.text.turn import Thinking, Turn
from baton_router.api.bodies import Items, Json
from baton_router.api.choices import ChoicesWriter, StreamOptions, finite
from baton_router.api.plan import Plan, PlannedBody
from baton_router.api.sampling import MAX_CHOICES_IN_ALL
from baton_router.api.shapes import ShapeFields
from baton_router.model import ServedModel
from baton_router.serving.generation import Generation

Scored = tuple[int, TokenLogprobs | None, int]
"""A token's id, its logprobs, and where it begins in the text."""


@dataclass(frozen=True)
class Echo:
    text: str
    token_ids: list[int]
    offsets: list[int]


class CompletionBody(PlannedBody, ShapeFields):
    unsupported = {**PlannedBody.unsupported, "tools": ([],)}  # noqa: RUF012 - a ClassVar

    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True
    stream_options: StreamOptions = StreamOptions()

    @property
    def only_echoes(self) -> bool:
        """A worker always samples, so that token is left out of the reply."""
        return self.echo and self.max_tokens == 0

    def count_choices(self) -> int:
        return min(super().count_choices() * len(self._prompts()), MAX_CHOICES_IN_ALL)

    def plan(self, model: ServedModel, max_len: int) -> Plan:
        given: Json = model.sampling_defaults | self.sampling_fields() | ({"max_tokens": 1} if self.only_echoes else {})
        params, prompts = SamplingParams(**given, logprobs=self.logprobs), self._prompts()
        params = replace(params, prompt_logprobs=self.logprobs) if self.echo else params
        if len(prompts) * params.n > MAX_CHOICES_IN_ALL:
            raise InvalidRequest(f"The number of prompts times n must be {MAX_CHOICES_IN_ALL} or less.", "prompt")
        shape, shape_field = self.shape()
        grammar = model.grammar(Turn(thinking=Thinking.NEVER, shape=shape, shape_field=shape_field))
        requests, echoes, tokenizer = [], [], model.tokenizer
        for prompt in prompts:
            # Empty text stays empty, and is refused, even where the tokenizer would add a BOS.
            is_text = prompt and isinstance(prompt, str)
            ids = (
                tokenizer.encode(prompt, max_len, add_special_tokens=self.add_special_tokens) if is_text else [*prompt]
            )
            requests.append(self.request(ids, "prompt", params, Limits(max_len, model.vocab_size), grammar))
            if self.echo:
                echoes += [_echo(prompt if is_text else tokenizer.decode(ids), ids, tokenizer)] * params.n
        return Plan(requests, CompletionWriter(self, model, echoes))

    def _prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_batch else [self.prompt]


def _echo(text: str, token_ids: list[int], tokenizer: Tokenizer) -> Echo:
    utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
    *starts, end = accumulate((len(utf8.decode(tokenizer.token_bytes(token))) for token in token_ids), initial=0)
    added = max(0, end - len(text))  # a BOS, or the space that SentencePiece puts first
    return Echo(text, token_ids, [max(0, start - added) for start in starts])


class CompletionWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, model: ServedModel, echoes: Sequence[Echo] = ()) -> None:
        super().__init__(model.name, body.stream_options)
        self._text, self._echoes, self._only_echoes = model.tokenizer.token_text, echoes, body.only_echoes

    def choice(self, index: int, answer: Answer) -> Json:
        return self.chunks(index, answer, Delta(answer.text, range(len(answer.token_ids)), answer.finish))[0]

    def chunks(self, index: int, answer: Answer, delta: Delta) -> list[Json]:
        if self._only_echoes:
            delta = Delta("", range(0), Finish.LENGTH)
        echo = self._echoes[index] if self._echoes else None
        text = echo.text + delta.text if echo and not delta.tokens.start else delta.text
        logprobs = self._logprobs(answer, delta.tokens, echo) if answer.logprobs else None
        choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish}
        return [choice] if text or delta.finish or logprobs else []

    def usage(self, generation: Generation) -> Json:
        nothing = {"completion_tokens": 0, "total_tokens": generation.prompt_tokens}
        return super().usage(generation) | (nothing if self._only_echoes else {})

    def _logprobs(self, answer: Answer, tokens: range, echo: Echo | None) -> Json:
        shift = len(echo.text) if echo else 0
        scored: list[Scored] = [(answer.token_ids[i], answer.logprobs[i], shift + answer.offsets[i]) for i in tokens]
        if echo and not tokens.start:
            scored[:0] = zip(echo.token_ids, [None, *answer.prompt_logprobs], echo.offsets, strict=True)
        return {
            "tokens": [self._text(token_id) for token_id, _, _ in scored],
            "token_logprobs": [logprobs and finite(logprobs.logprob) for _, logprobs, _ in scored],
            "top_logprobs": [logprobs and self._top(token_id, logprobs) for token_id, logprobs, _ in scored],
            "text_offset": [offset for _, _, offset in scored],
        }

    def _top(self, token_id: int, logprobs: TokenLogprobs) -> dict[str, float]:
        return {self._text(each): finite(logprob) for each, logprob in [*logprobs.top, (token_id, logprobs.logprob)]}
