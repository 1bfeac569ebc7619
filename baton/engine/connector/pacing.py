"""How long a transfer is worth waiting for, and how fast loads have been. It reads no clock."""

import math

from baton.engine.compute_rate import ComputeRate

# It sets deadlines until the first step has shown how fast this engine computes.
_ASSUMED_BYTES_PER_SECOND = 50e6
_LOAD_RATE_SECONDS = 30


def worth(num_bytes: int, bytes_per_token: float, rate: ComputeRate) -> float:
    """Moving blocks is worth as much time as it would take to compute that much of the first group's KV."""
    return rate.seconds_for(round(num_bytes / bytes_per_token)) or num_bytes / _ASSUMED_BYTES_PER_SECOND


class LoadRate:
    def __init__(self) -> None:
        self._rate, self._ended = ComputeRate(), -math.inf

    def record(self, tokens: int, started: float, ended: float) -> None:
        """Loads overlap, so only the time since the last one's end counts."""
        if tokens:
            self._rate = self._rate if ended < self._ended + _LOAD_RATE_SECONDS else ComputeRate()
            self._rate.record(tokens, max(0, ended - max(started, self._ended)))
            self._ended = max(ended, self._ended)

    def seconds_per_token(self, now: float) -> float:
        """0 with no recent load, so that a link that was avoided for being slow is tried again."""
        return self._rate.seconds_for(1) if now < self._ended + _LOAD_RATE_SECONDS else 0.0
