"""Tokens and their logprobs, as replies spell them. The lists are lazy, since a long one is written in pieces."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from baton.core.outputs import ranked
from baton.core.request import TokenLogprobs
from baton.text.answer import Answer
from baton.text.tokenizer import Tokenizer
from baton_router.api.parsing.bodies import Json


def finite(logprob: float) -> float:
    """JSON has no minus infinity, and this is what OpenAI sends for it."""
    return logprob if logprob > -9999 else -9999.0


class TokenWriter:
    def __init__(self, tokenizer: Tokenizer, *, as_ids: bool = False) -> None:
        self._tokenizer, self._as_ids = tokenizer, as_ids

    def text(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self._as_ids else self._tokenizer.token_text(token_id)

    def chat_entries(self, answer: Answer, tokens: Iterable[int]) -> Iterator[Json]:
        """`tokens` are indices into the answer's."""
        for index in tokens:
            logprobs = answer.logprobs[index]
            top = [self._chat_entry(*candidate) for candidate in logprobs.top]
            yield self._chat_entry(answer.token_ids[index], logprobs.logprob) | {"top_logprobs": top}

    def by_text(self, token_id: int, logprobs: TokenLogprobs, width: int | None) -> dict[str, float]:
        """The likeliest tokens, and this one."""
        candidates = [*logprobs.top[:width], (token_id, logprobs.logprob)]
        return {self.text(each): finite(logprob) for each, logprob in candidates}

    def prompt_entries(
        self, token_ids: Sequence[int], reports: Iterable[TokenLogprobs], width: int
    ) -> Iterator[dict[int, Json] | None]:
        yield None  # nothing predicts the first token
        text = self._tokenizer.token_text
        for token_id, logprobs in zip(islice(token_ids, 1, None), reports, strict=True):
            yield {
                each: {"logprob": finite(logprob), "rank": rank, "decoded_token": text(each)}
                for each, logprob, rank in ranked(token_id, logprobs)[: 1 + width]
            }

    def _chat_entry(self, token_id: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token_id)
        return {"token": self.text(token_id), "logprob": finite(logprob), "bytes": list(data)}
