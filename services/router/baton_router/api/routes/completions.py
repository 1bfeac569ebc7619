"""/v1/completions."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any

from pydantic import StrictInt

from baton.core.errors import InvalidRequest
from baton.core.request import Finish, Request, TokenLogprobs
from baton.text.answer import Answer, Delta
from baton.text.prompts import count_bos, longest_text, truncate
from baton.text.tokenizer import Tokenizer
from baton.text.turn import Thinking, Turn
from baton_router.api.choices import ChoicesBody, ChoicesWriter
from baton_router.api.logprobs import finite
from baton_router.api.parsing.bodies import Items, Json
from baton_router.api.parsing.sampling import MAX_CHOICES_IN_ALL
from baton_router.api.plan import Plan
from baton_router.model import ServedModel


@dataclass(frozen=True)
class Echo:
    text: str
    token_ids: list[int]
    offsets: list[int]


class CompletionBody(ChoicesBody):
    unsupported = {**ChoicesBody.unsupported, "tools": ([],)}  # noqa: RUF012 - a ClassVar

    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    logprobs: int | None = None
    add_special_tokens: bool = True

    @property
    def only_echoes(self) -> bool:
        """A worker always samples, so that token is left out of the reply."""
        return self.echo and self.max_tokens == 0

    def count_choices(self) -> int:
        return min(super().count_choices() * len(self._prompts()), MAX_CHOICES_IN_ALL)

    def plan(self, model: ServedModel, max_len: int) -> Plan:
        own: Json = {"max_tokens": 1} if self.only_echoes else {}
        echoes_text = self.echo and not self.return_token_ids  # or else the ids stand for it
        params = self.params_with_logprobs(model, self.logprobs, self.logprobs if echoes_text else None, **own)
        prompts = self._prompts()
        if len(prompts) * params.n > MAX_CHOICES_IN_ALL:
            raise InvalidRequest(f"The number of prompts times n must be {MAX_CHOICES_IN_ALL} or less.", "prompt")
        shape, shape_field = self.shape()
        grammar = model.grammar(Turn(thinking=Thinking.NEVER, shape=shape, shape_field=shape_field))
        requests, echoes, tokenizer = [], [], model.tokenizer
        for prompt in prompts:
            # Empty text stays empty, and is refused, even where the tokenizer would add a BOS.
            is_text, special = prompt and isinstance(prompt, str), self.add_special_tokens
            with longest_text(max_len, must_fit=params.truncate_prompt_tokens is None) as longest:
                whole = tokenizer.encode(prompt, longest, add_special_tokens=special) if is_text else [*prompt]
            added_by = tokenizer if is_text and special else None
            ids = truncate(whole, params, max_len, self.truncation_side, added_by)
            requests.append(replace(self.request(ids, "prompt", params, model, max_len), grammar=grammar))
            if echoes_text:
                text = prompt if is_text and ids is whole else tokenizer.decode(ids[count_bos(ids, added_by) :])
                echoes += [_echo(text, ids, tokenizer)] * params.n
        return self.make_plan(model, CompletionWriter(self, model, requests, echoes))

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

    def __init__(
        self, body: CompletionBody, model: ServedModel, requests: list[Request], echoes: Sequence[Echo] = ()
    ) -> None:
        super().__init__(body, model, requests)
        self._echoes, self._only_echoes, self._width = echoes, body.only_echoes, body.logprobs

    def choice(self, index: int, answer: Answer) -> Json:
        [choice] = self.chunks(index, answer, Delta(answer.text, range(len(answer.token_ids)), answer.finish))
        return choice | {"token_ids": choice.get("token_ids")} | self._about_prompt(index, answer)

    def chunks(self, index: int, answer: Answer, delta: Delta) -> list[Json]:
        reason = answer.stop_reason if delta.finish else None
        if self._only_echoes:
            delta, reason = Delta("", range(0), Finish.LENGTH), None
        echo, tokens = self._echoes[index] if self._echoes else None, delta.tokens
        text = echo.text + delta.text if echo and not tokens.start else delta.text
        logprobs = self._logprobs(answer, tokens, echo) if answer.logprobs else None
        choice = {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": delta.finish,
            "stop_reason": reason,
        }
        if self._returns_ids:
            prompt = None if tokens.start else self._request(index).token_ids
            return [choice | {"prompt_token_ids": prompt, "token_ids": answer.token_ids[tokens.start : tokens.stop]}]
        return [choice] if text or delta.finish or logprobs else []

    def _counts(self, prompt_tokens: int, completion_tokens: int) -> Json:
        return super()._counts(prompt_tokens, 0 if self._only_echoes else completion_tokens)

    def _logprobs(self, answer: Answer, tokens: range, echo: Echo | None) -> Json:
        shift, writer, own = len(echo.text) if echo else 0, self._tokens, slice(tokens.start, tokens.stop)
        echo = None if tokens.start else echo
        token_ids = (echo.token_ids if echo else []) + answer.token_ids[own]

        def reports() -> Iterator[TokenLogprobs | None]:
            return chain([None], answer.prompt_logprobs, answer.logprobs[own]) if echo else iter(answer.logprobs[own])

        scored = zip(token_ids, reports(), strict=True)
        return {
            "tokens": map(writer.text, token_ids),
            "token_logprobs": (report and finite(report.logprob) for report in reports()),
            "top_logprobs": (report and writer.by_text(token_id, report, self._width) for token_id, report in scored),
            "text_offset": (echo.offsets if echo else []) + [shift + offset for offset in answer.offsets[own]],
        }
