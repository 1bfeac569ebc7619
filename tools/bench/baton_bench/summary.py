"""From what each request met to percentiles, throughput and goodput. All times are seconds."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.config.engine import flag
from baton.core.errors import BatonError
from baton_router.scaling.config import ScalingConfig

TARGETED = ("ttft", "tpot", "e2el", "max_itl")


@dataclass(frozen=True, kw_only=True)
class Targets:
    target_ttft: float = ScalingConfig.target_ttft
    """The most seconds to a request's first token."""
    target_tpot: float = ScalingConfig.target_tpot
    """The most seconds between a request's tokens, on average."""
    target_e2el: float | None = None
    """The most seconds to a request's last token. By default, any."""
    target_max_itl: float | None = None
    """The most seconds between any two of a request's tokens. By default, any."""
    target_share: float = 0.9
    """The share of requests that must meet all of those."""

    def __post_init__(self) -> None:
        for name, seconds in self.limits.items():
            if not 0 < seconds < math.inf:
                raise BatonError(f"{flag('target_' + name)} must be a number of seconds above 0, not {seconds!r}.")
        if not 0 < self.target_share <= 1:
            raise BatonError(f"--target-share must be above 0 and at most 1, not {self.target_share!r}.")

    @property
    def limits(self) -> dict[str, float]:
        return {name: limit for name in TARGETED if (limit := getattr(self, f"target_{name}")) is not None}

    def with_goodput(self, pairs: Sequence[str]) -> "Targets":
        """Apply vLLM's `--goodput ttft:500 tpot:50`."""
        seconds = {}
        for pair in " ".join(pairs).split():
            if not (match := re.fullmatch(r"(ttft|tpot|e2el):(\d+\.?\d*)", pair)) or not float(match[2]):
                raise BatonError(f"--goodput takes ttft, tpot or e2el and milliseconds, as in ttft:500, not {pair!r}.")
            seconds[f"target_{match[1]}"] = float(match[2]) / 1000
        return replace(self, **seconds)

    def met_by(self, outcome: "Outcome") -> bool:
        return outcome.ok and not self.missed_by(outcome)

    def missed_by(self, outcome: "Outcome") -> list[str]:
        return [name for name, limit in self.limits.items() if (getattr(outcome, name) or 0) > limit]


@dataclass(frozen=True, kw_only=True, slots=True)
class Outcome:
    sent: float
    """When the request was due, from the start of the run. Latencies count from here."""
    first_token: float | None = None
    last_token: float | None = None
    """For a request that failed, when it did."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    gaps: Sequence[float] = ()
    """The times between its tokens, where they are known."""
    longest_gap: float = 0
    """Where only that one is known."""
    error: str | None = None

    @property
    def ok(self) -> bool:
        return self.error is None and self.first_token is not None and self.last_token is not None

    @property
    def ttft(self) -> float | None:
        return None if self.first_token is None else self.first_token - self.sent

    @property
    def e2el(self) -> float | None:
        return None if self.last_token is None else self.last_token - self.sent

    @property
    def max_itl(self) -> float | None:
        return max(self.gaps, default=self.longest_gap) if self.output_tokens > 1 else None

    @property
    def tpot(self) -> float | None:
        if self.first_token is None or self.last_token is None or self.output_tokens < 2:
            return None
        return (self.last_token - self.first_token) / (self.output_tokens - 1)


@dataclass(frozen=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, kw_only=True)
class Summary:
    requests: int
    completed: int
    failed: int
    errors: dict[str, int]
    """How many requests failed of each cause, the commonest first."""
    duration: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int
    request_throughput: float
    output_throughput: float
    total_token_throughput: float
    goodput: float
    """Requests a second that met the targets."""
    share_met: float
    """Of all requests, the failed ones too."""
    targets_met: bool
    nearest_targets: Targets | None
    """The targets themselves if they are met, or else looser ones that are. None if too many requests failed."""
    ttft: Spread | None
    itl: Spread | None
    tpot: Spread | None
    e2el: Spread | None
    max_itl: Spread | None = None
    """Of each request's longest gap."""

    def excess_over(self, targets: Targets) -> float:
        """By what factor the targets must loosen to be met."""
        if self.nearest_targets is None:
            return math.inf
        return max(self.nearest_targets.limits[name] / limit for name, limit in targets.limits.items())

    def p90_share_of(self, targets: Targets) -> float:
        """The 90th percentile that is highest for its target, as a share of that."""
        shares = [spread.p90 / limit for name, limit in targets.limits.items() if (spread := getattr(self, name))]
        return float(max(shares, default=0))


def summarize(outcomes: Sequence[Outcome], targets: Targets, duration: float | None = None) -> Summary:
    """Tokens and latencies are those of the completed requests. By default the run lasts until the last one ends."""
    done = [outcome for outcome in outcomes if outcome.ok]
    if duration is None:
        ends = (outcome.sent if outcome.last_token is None else outcome.last_token for outcome in outcomes)
        duration = max(ends, default=0.0) - min((outcome.sent for outcome in outcomes), default=0.0)
    per_second = 1 / duration if duration > 0 else 0.0
    good = sum(map(targets.met_by, done))
    prompt, output = sum(each.prompt_tokens for each in done), sum(each.output_tokens for each in done)
    return Summary(
        requests=len(outcomes),
        completed=len(done),
        failed=len(outcomes) - len(done),
        errors=_by_cause([each.error or "no answer" for each in outcomes if not each.ok]),
        duration=duration,
        prompt_tokens=prompt,
        output_tokens=output,
        cached_tokens=sum(each.cached_tokens for each in done),
        request_throughput=len(done) * per_second,
        output_throughput=output * per_second,
        total_token_throughput=(prompt + output) * per_second,
        goodput=good * per_second,
        share_met=good / max(1, len(outcomes)),
        targets_met=good >= _needed(len(outcomes), targets),
        nearest_targets=_nearest(done, _needed(len(outcomes), targets), targets),
        ttft=_spread(latencies(done, "ttft")),
        itl=_spread(latencies(done, "itl")),
        tpot=_spread(latencies(done, "tpot")),
        e2el=_spread(latencies(done, "e2el")),
        max_itl=_spread(latencies(done, "max_itl")),
    )


def latencies(outcomes: Sequence[Outcome], name: str) -> list[float]:
    """The completed requests' ttft, itl, tpot, e2el or max_itl."""
    if name == "itl":
        return [gap for outcome in outcomes if outcome.ok for gap in outcome.gaps]
    return [value for outcome in outcomes if outcome.ok and (value := getattr(outcome, name)) is not None]


def _by_cause(errors: Sequence[str]) -> dict[str, int]:
    """Messages that differ only in their numbers are one cause, which the first of them stands for."""
    firsts: dict[str, str] = {}
    causes = (firsts.setdefault(re.sub(r"(?<!HTTP )\b[\w-]*\d[\w-]*", "", error), error) for error in errors)
    return dict(Counter(causes).most_common())


def _needed(requests: int, targets: Targets) -> int:
    return max(1, math.ceil(round(requests * targets.target_share, 9)))


def _nearest(done: Sequence[Outcome], needed: int, targets: Targets) -> Targets | None:
    """Loosen the targets just enough for the requests that miss them by the smallest factor."""
    if len(done) < needed:
        return None
    limits = targets.limits
    closest = sorted(done, key=lambda each: max((getattr(each, name) or 0) / limits[name] for name in limits))[:needed]
    worst = {name: max(latencies(closest, name), default=0.0) for name in limits}
    looser = {
        f"target_{name}": limit if worst[name] <= limit else _round_up(worst[name]) for name, limit in limits.items()
    }
    return Targets(**looser, target_share=targets.target_share)


def _round_up(seconds: float) -> float:
    digits = 2 - math.floor(math.log10(seconds))
    return round(math.floor(seconds * 10.0**digits + 1) / 10.0**digits, digits)


def _spread(values: Sequence[float]) -> Spread | None:
    import numpy as np  # every command imports this module, for its flags

    if not values:
        return None
    array = np.asarray(values)
    return Spread(float(array.mean()), *map(float, np.percentile(array, [50, 90, 99, 100])))
