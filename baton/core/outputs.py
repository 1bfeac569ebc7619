"""What `LLM` returns. The names are vLLM's."""

from dataclasses import dataclass

from baton.core.request import TokenLogprobs


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    logprobs: list[dict[int, Logprob]] | None
    """For each token, its own logprob and those of the likeliest tokens, by token id."""
    stop_reason: str | int | None = None
    """The stop string or token id that ended it. None for EOS and for the limit."""


@dataclass
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    """The first token has None, since nothing predicts it."""


@dataclass
class BeamSearchSequence:
    tokens: list[int]
    """The prompt's, then the beam's. So too `text`."""
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    text: str
    finish_reason: str | None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """Best first."""


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class EmbeddingRequestOutput:
    prompt_token_ids: list[int]
    outputs: EmbeddingOutput


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ScoringRequestOutput:
    prompt_token_ids: list[int]
    outputs: ScoringOutput


def ranked(token_id: int, logprobs: TokenLogprobs) -> list[tuple[int, float, int]]:
    """The id, logprob and rank of a token, and then of the likeliest ones."""
    likeliest = [(top_id, logprob, rank) for rank, (top_id, logprob) in enumerate(logprobs.top, start=1)]
    return [(token_id, logprobs.logprob, logprobs.rank), *likeliest]
