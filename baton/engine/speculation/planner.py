"""How many drafts each sequence gets: those that add tokens faster than they add time."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

# The costs are only roughly known, so a plan must promise this much to be tried.
_LEAST_GAIN = 1.03


@dataclass(frozen=True)
class StepCosts:
    """Seconds for steps of these many tokens."""

    sizes: list[int]
    plain: list[float]
    drafted: list[float]
    """Of one sequence with drafts, not of as many sequences."""

    _plain_seconds: dict[int, float] = field(default_factory=dict)

    def plain_seconds(self, tokens: int) -> float:
        """Remembered, since every step asks."""
        if tokens not in self._plain_seconds:
            self._plain_seconds[tokens] = float(self.seconds(tokens, drafted=False))
        return self._plain_seconds[tokens]

    def seconds(self, tokens: Any, *, drafted: bool) -> Any:
        """Past the last size, time goes on as it grew on the way there."""
        times = np.maximum.accumulate(self.drafted if drafted else self.plain)
        slope = (times[-1] - times[0]) / max(1, self.sizes[-1] - self.sizes[0])
        return np.interp(tokens, self.sizes, times) + slope * np.maximum(0, tokens - self.sizes[-1])


def plan_lengths(
    rates: list[float], limits: list[int], tokens: int, spare: int, costs: StepCosts, seconds_per_round: float
) -> list[int]:
    """For a step of `tokens` with room for `spare` drafts. A sequence's rate is the chance of accepting its next.

    The proposer takes a round for each token of the longest run.
    """
    plain = costs.plain_seconds(tokens)
    if sum(rates) / tokens <= seconds_per_round / plain:  # not even the first round could pay
        return [0] * len(limits)
    depths = np.arange(1, max(limits, default=0) + 1)
    owners, columns = (depths <= np.array(limits)[:, None]).nonzero()
    gains = np.array(rates)[owners] ** depths[columns]
    best = np.argsort(-gains, kind="stable")[:spare]
    seconds = costs.seconds(tokens + np.arange(1, len(best) + 1), drafted=True)
    speeds = (tokens + gains[best].cumsum()) / (seconds + seconds_per_round * np.maximum.accumulate(columns[best] + 1))
    count = np.argmax([_LEAST_GAIN * tokens / plain, *speeds])
    lengths: list[int] = np.bincount(owners[best[:count]], minlength=len(limits)).tolist()
    return lengths
