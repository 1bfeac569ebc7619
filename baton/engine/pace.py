"""How many prompt tokens a step may take beside its streams, by what steps have cost here. It reads no clock."""

import math
from operator import mul

from baton.core.step_cost import Shape
from baton.engine.compute_rate import ComputeRate

# Steps aim a little under the target, since they are not all alike.
AIM = 0.985
# A step's first tokens ride free on its reading of the weights, so even chunks get more done than ones that fill each
# step exactly. A step may be off the aim by this share for that, and the chunk drifts until their mean is not.
_LEEWAY, _GAIN = 0.1, 0.015
# No step is over the aim once streams are this many tokens behind, or further than their tokens so far make up for.
_MOST_DEBT = 4
# Every step with a prompt in it takes this many, so no target can starve one.
FEWEST_TOKENS = 16
# Each step counts this much less than the one after it.
_DECAY = 0.99
_LEVEL_STEP = 0.2
_SWEEPS = 4
# The fit is trusted for this many times the largest step so far, and at first for this many tokens.
_REACH, _FIRST_REACH = 2, 64


class StepFit:
    """Seconds as a sum over a step's tokens, itself, the KV that it reads, and its prompts' query-key pairs."""

    def __init__(self) -> None:
        self.weights, self.level = [0.0] * 4, 1.0
        self._products, self._moments = [[0.0] * 4 for _ in range(4)], [0.0] * 4

    def seconds(self, tokens: float, context: float, pairs: float = 0) -> float:
        return self.level * sum(map(mul, self.weights, (tokens, 1, context, pairs)))

    def record(self, shape: Shape, seconds: float) -> None:
        """Least squares in relative error with no weight below zero, by a few sweeps from the last solution."""
        row, weights = [each / seconds for each in (shape.tokens, 1, shape.context, shape.pairs)], self.weights
        for index, value in enumerate(row):
            self._products[index] = [
                _DECAY * old + value * new for old, new in zip(self._products[index], row, strict=True)
            ]
            self._moments[index] = _DECAY * self._moments[index] + value
        for _ in range(_SWEEPS):
            for index, products in enumerate(self._products):
                if products[index]:
                    change = (self._moments[index] - sum(map(mul, products, weights))) / products[index]
                    weights[index] = max(0.0, weights[index] + change)
        # No straight line fits every step, so the latest ones correct it.
        ratio = 1 / (self.level * sum(map(mul, weights, row)))
        self.level *= min(2, max(0.5, ratio)) ** _LEVEL_STEP


class Pace:
    def __init__(self) -> None:
        self.target = math.inf
        """The seconds between a stream's tokens."""
        self.fit, self._reach, self.usual_tokens = StepFit(), _FIRST_REACH, 0.0
        self._rates = ComputeRate(), ComputeRate()
        """Of steps with no streams, and of those with some."""
        self.prompt_seconds = self.debt = 0.0
        """All the time of steps with prompts; and by how many seconds its streams have lately fallen behind."""

    @property
    def seconds_per_token(self) -> float:
        """Of a prompt by itself; 0 until it has been measured. Steps with streams only show that it is no more."""
        return min(filter(None, (rate.seconds_for(1) for rate in self._rates)), default=0.0)

    def record(self, spans: list[tuple[int, int]], seconds: float) -> None:
        """Of a step with a part of a prompt, since only those are sized."""
        if seconds <= 0:
            return
        self.fit.record(shape := Shape.of(spans, 0), seconds)
        self._reach = max(self._reach, _REACH * shape.tokens)
        sizes = [end - start for start, end in spans]
        if max(sizes) >= FEWEST_TOKENS:
            self.prompt_seconds += seconds
        if shape.tokens >= FEWEST_TOKENS * len(sizes):
            self._rates[1 in sizes].record(shape.tokens, seconds)

    def record_gaps(self, seconds: float, steps: int = 1) -> None:
        """Its streams have waited that long for that many tokens."""
        if self.target < math.inf:
            self.debt = min(max(0, self.debt + seconds - steps * AIM * self.target), 1.5 * _MOST_DEBT * self.target)

    def spare_seconds(self, streams: int, context: int) -> float:
        """What those streams leave of a step."""
        own = self.fit.seconds(streams, context)
        # Where not even one stream could meet the target, prompts would only be held up for nothing.
        return AIM * self.target - own if self.fit.seconds(1, 0) < AIM * self.target else own

    def tokens_within(self, seconds: float, start: int) -> int:
        """Of a prompt, from that position on."""
        per_token, _, per_context, per_pair = (self.fit.level * each for each in self.fit.weights)
        linear, seconds = per_token + per_context + per_pair * start, seconds - per_context * start
        if seconds <= 0:
            return 0
        if not (divisor := linear + math.sqrt(linear**2 + 2 * per_pair * seconds)):
            return self._reach
        return int(min(self._reach, 2 * seconds / divisor))

    def chunk_seconds(self, start: int, end: int) -> float:
        return self.fit.seconds(end - start, end, (end - start) * (start + end + 1) / 2) - self.fit.seconds(0, 0)


class StepBudget:
    """What is left of one step for prompts: tokens, and time if it has streams."""

    def __init__(self, tokens: int, pace: Pace, seconds: float = math.inf, generated: float = 0) -> None:
        """`generated` is the mean of its streams' tokens so far."""
        self.tokens, self._pace, self._seconds, self._spent = tokens, pace, seconds, 0
        self._most_debt = min(_MOST_DEBT, (1 - AIM) * max(1, generated))

    def most(self, start: int) -> int:
        if self._seconds == math.inf:
            return self.tokens
        pace = self._pace
        over = min(1, max(-1, 2 * (1 - pace.debt / pace.target / self._most_debt)))
        changes = -_LEEWAY * pace.target, over * _LEEWAY * pace.target
        least, most = (pace.tokens_within(self._seconds + change, start) for change in changes)
        steady = min(most, max(least, round(pace.usual_tokens) - self._spent))
        return min(self.tokens, max(steady, FEWEST_TOKENS - self._spent))

    def spend(self, start: int, end: int, *, is_cut_short: bool) -> None:
        self.tokens, self._spent = self.tokens - (end - start), self._spent + end - start
        if self._seconds < math.inf and end > start:
            self._seconds -= self._pace.chunk_seconds(start, end)
            if is_cut_short and self.tokens:
                self._pace.usual_tokens = self._spent * (1 + _GAIN * max(-_LEEWAY, self._seconds / self._pace.target))
