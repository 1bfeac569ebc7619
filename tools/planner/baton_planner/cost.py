"""How long a step takes, and how much arithmetic and memory traffic it holds."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from baton.checkpoint.model_config import ModelConfig
from baton.core.cache_spec import DTYPE_BYTES


class Shape(NamedTuple):
    """All that a step's time depends on."""

    tokens: int
    rows: int
    """The sequences that get a token."""
    context: int
    """The tokens whose KV is read."""
    pairs: int
    """Of a query and a key, in the chunks of prompts."""

    @classmethod
    def of(cls, spans: Iterable[tuple[int, int]], rows: int) -> Self:
        """A span is the first and the end of one sequence's tokens in the step."""
        tokens = context = pairs = 0
        for start, end in spans:
            tokens, context = tokens + end - start, context + end
            if end - start > 1:
                pairs += (end - start) * (start + end + 1) // 2
        return cls(tokens, rows, context, pairs)


@dataclass(frozen=True, kw_only=True)
class StepCost:
    tokens: tuple[int, ...]
    seconds: tuple[float, ...]
    """Of a step with that many tokens, before the three costs below. Straight lines join the points."""
    per_row: float
    per_context_token: float
    per_pair: float

    def __call__(self, shape: Shape) -> float:
        extra = self.per_row * shape.rows + self.per_context_token * shape.context + self.per_pair * shape.pairs
        return self._base(shape.tokens) + extra

    def _base(self, tokens: int) -> float:
        above = bisect_left(self.tokens, tokens)
        if above == len(self.tokens):
            return self.seconds[-1] * tokens / self.tokens[-1]
        if not above:
            return self.seconds[0]
        share = (tokens - self.tokens[above - 1]) / (self.tokens[above] - self.tokens[above - 1])
        return self.seconds[above - 1] + share * (self.seconds[above] - self.seconds[above - 1])


class Arithmetic:
    """The least that any implementation must read and compute, if every layer sees the whole context."""

    def __init__(self, model: ModelConfig, weight_dtype: str, kv_dtype: str) -> None:
        table = model.vocab_size * model.hidden_size
        only_looked_up = (0 if model.tied_embeddings else table) + (
            0 if model.rope else model.max_len * model.hidden_size
        )
        in_experts, self._active_share = 0, 1.0
        if experts := model.experts:
            in_experts = len(experts.layers) * experts.count * 3 * experts.intermediate_size * model.hidden_size
            self._active_share = experts.active / experts.count
        self._expert_bytes = in_experts * (1 if model.fp8 else DTYPE_BYTES[weight_dtype])
        self._weight_bytes = model.weight_bytes(weight_dtype) - only_looked_up * DTYPE_BYTES[weight_dtype]
        self.kv_bytes = model.kv_bytes_per_token(kv_dtype)
        self.token_flops = 2 * (model.num_parameters - only_looked_up - table - in_experts * (1 - self._active_share))
        self.row_flops = 2 * table
        self.pair_flops = 4 * model.num_layers * model.num_heads * model.head_dim

    def weight_bytes(self, tokens: int) -> float:
        """What a step reads of the weights, if tokens choose their experts evenly."""
        return self._weight_bytes - self._expert_bytes * (1 - self._active_share) ** tokens

    def bytes_read(self, shape: Shape) -> float:
        return self.weight_bytes(shape.tokens) + self.kv_bytes * shape.context

    def flops(self, shape: Shape) -> float:
        """For a step of streams alone, or of prompts alone."""
        pairs = shape.pairs or shape.context
        return self.token_flops * shape.tokens + self.row_flops * shape.rows + self.pair_flops * pairs
