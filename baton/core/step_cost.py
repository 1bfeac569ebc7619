"""How long a step takes."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self


class Window(NamedTuple):
    """The attention layers that see only the last `size` positions."""

    size: int
    bytes_share: float
    """Of the KV that all layers would read for a token."""
    flops_share: float
    """Of the arithmetic that all layers would do for a pair."""

    def hidden_pairs(self, end: int) -> int:
        """How many keys the first `end` queries do not see, between them."""
        past = max(0, end - self.size)
        return past * (past + 1) // 2


class Shape(NamedTuple):
    """All that a step's time depends on. What a window hides from some layers counts for only the others' share."""

    tokens: int
    rows: int
    """The sequences that get a token."""
    context: float
    """The tokens whose KV is read."""
    pairs: float
    """Of a query and a key, in the chunks of prompts."""
    stream_pairs: float = 0
    """The same in chunks of one token, whose time goes to reading the KV."""
    sequences: int = 0
    """Each reads and writes its recurrent state, if the model has one."""

    @classmethod
    def of(cls, spans: Iterable[tuple[int, int]], rows: int, windows: Sequence[Window] = ()) -> Self:
        """A span is the first and the end of one sequence's tokens in the step."""
        tokens = sequences = 0
        context = pairs = stream_pairs = 0.0
        for start, end in spans:
            tokens, context, sequences = tokens + end - start, context + end, sequences + 1
            own: float = (end - start) * (start + end + 1) // 2
            for window in windows:
                if end > window.size:
                    context -= window.bytes_share * max(0, start + 1 - window.size)
                    own -= window.flops_share * (window.hidden_pairs(end) - window.hidden_pairs(start))
            if end - start > 1:
                pairs += own
            else:
                stream_pairs += own
        return cls(tokens, rows, context, pairs, stream_pairs, sequences)


@dataclass(frozen=True, kw_only=True)
class StepCost:
    tokens: tuple[int, ...]
    seconds: tuple[float, ...]
    """Of a step with that many tokens, before the costs below. Straight lines join the points."""
    per_row: float
    per_context_token: float
    per_pair: float
    per_sequence: float = 0
    """A fit cannot tell it from `per_row`, and leaves it there."""

    def __call__(self, shape: Shape) -> float:
        extra = self.per_row * shape.rows + self.per_context_token * shape.context + self.per_pair * shape.pairs
        return self._base(shape.tokens) + extra + self.per_sequence * shape.sequences

    def _base(self, tokens: int) -> float:
        above = bisect_left(self.tokens, tokens)
        if above == len(self.tokens):
            return self.seconds[-1] * tokens / self.tokens[-1]
        if not above:
            return self.seconds[0]
        share = (tokens - self.tokens[above - 1]) / (self.tokens[above] - self.tokens[above - 1])
        return self.seconds[above - 1] + share * (self.seconds[above] - self.seconds[above - 1])
