"""How long a transfer is worth waiting for, and how fast loads have been. It reads no clock."""

from baton.engine.compute_rate import ComputeRate

# It sets deadlines until the first step has shown how fast this engine computes.
_ASSUMED_BYTES_PER_SECOND = 50e6
_LOAD_RATE_SECONDS = 30


def worth(num_bytes: int, bytes_per_token: float, rate: ComputeRate) -> float:
    """Moving blocks is worth as much time as it would take to compute that much of the first group's KV."""
    return rate.seconds_for(round(num_bytes / bytes_per_token)) or num_bytes / _ASSUMED_BYTES_PER_SECOND


class LoadRate:
    def __init__(self) -> None:
        self._rate, self._expires = ComputeRate(), 0.0

    def record(self, tokens: int, seconds: float, now: float) -> None:
        if tokens:
            self._rate = self._rate if now < self._expires else ComputeRate()
            self._rate.record(tokens, seconds)
            self._expires = now + _LOAD_RATE_SECONDS

    def seconds_per_token(self, now: float) -> float:
        """0 with no recent load, so that a store that was avoided for being slow is tried again."""
        return self._rate.seconds_for(1) if now < self._expires else 0.0
