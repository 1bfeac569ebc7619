"""The search for the batch limits and the request rate with the best goodput. It knows fleets only by `measure`."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from baton.config.engine import flag
from baton_bench.summary import Summary, Targets

_FIRST_LOAD = 0.7
_SHORTEST_STRIDE, _LONGEST_STRIDE = 1.2, 2
_CLOSE_ENOUGH = 1.12
_NOISE = 1.05
_FEWEST_TOKENS = 16


@dataclass(frozen=True)
class Limits:
    max_num_batched_tokens: int | None
    """None leaves each role its own default."""
    max_num_seqs: int

    @property
    def flags(self) -> str:
        return " ".join(f"{flag(name)} {value}" for name, value in asdict(self).items() if value is not None)


@dataclass(frozen=True)
class Trial:
    limits: Limits
    rate: float
    summary: Summary


class SearchOver(Exception):
    """Raised by `measure` when there is to be no further trial."""


Measure = Callable[[Limits, float], Summary]


def search(
    measure: Measure, targets: Targets, start: Limits, default_tokens: int, max_trials: int, rate: float | None = None
) -> list[Trial]:
    """Find about the highest rate that `start` bears, compare other limits at that rate, and find the winner's own."""
    state = _Search(measure, targets, default_tokens, max_trials)
    with suppress(SearchOver):
        first = state.run(start, rate or math.inf)
        if not first.summary.completed:
            return state.trials
        if first.rate == math.inf:
            state.run(start, _FIRST_LOAD * first.summary.request_throughput)
        state.settle_rate(start, trials=max_trials // 6)
        leader, kept_for_the_rate = state.at_the_edge(start), max_trials // 4
        for step in (_fewer_tokens, _more_tokens, _fewer_seqs, _more_seqs):
            while len(state.trials) < max_trials - kept_for_the_rate:
                if (winner := state.challenge(leader, step(leader, default_tokens))) is leader:
                    break
                leader = winner
        state.settle_rate(leader.limits, trials=max_trials)
    return state.trials


def best_trial(trials: Sequence[Trial], targets: Targets) -> Trial:
    """The best goodput that meets the targets, or else the nearest miss. A later trial must win by more than noise."""
    paced = [trial for trial in trials if trial.rate < math.inf] or trials
    best = paced[0]
    for trial in paced[1:]:
        if trial.summary.targets_met != best.summary.targets_met:
            best = trial if trial.summary.targets_met else best
        elif trial.summary.targets_met:
            best = trial if trial.summary.goodput > _NOISE * best.summary.goodput else best
        elif _is_easier(trial, best, targets):
            best = trial
    return best


class _Search:
    def __init__(self, measure: Measure, targets: Targets, default_tokens: int, max_trials: int) -> None:
        self._measure, self._targets = measure, targets
        self._default_tokens, self._max_trials = default_tokens, max_trials
        self.trials: list[Trial] = []

    def run(self, limits: Limits, rate: float) -> Trial:
        if len(self.trials) == self._max_trials:
            raise SearchOver
        rate = float(f"{rate:.3g}")
        self.trials.append(Trial(limits, rate, self._measure(limits, rate)))
        return self.trials[-1]

    def settle_rate(self, limits: Limits, trials: int) -> None:
        for _ in range(trials):
            met, missed = self._bracket(limits)
            if met and missed:
                if missed.rate / met.rate > _CLOSE_ENOUGH:
                    self.run(limits, math.sqrt(met.rate * missed.rate))
            elif met:
                trial = self.run(limits, met.rate * _stride(_strain(met, self._targets) ** -0.5))
                if trial.summary.targets_met and trial.summary.goodput < _NOISE * met.summary.goodput:
                    return  # the fleet is at its capacity
            elif missed:
                trial = self.run(limits, missed.rate / _stride(_strain(missed, self._targets)))
                if not (trial.summary.targets_met or _is_easier(trial, missed, self._targets)):
                    return  # the load is not why the targets are missed

    def at_the_edge(self, limits: Limits) -> Trial:
        """The trial in which other limits have the most to gain."""
        met, missed = self._bracket(limits)
        return missed or met or self.trials[0]

    def challenge(self, leader: Trial, limits: Limits | None) -> Trial:
        """The better of the two, on the very same arrivals."""
        if limits is None or self._spelled_out(limits) in [self._spelled_out(trial.limits) for trial in self.trials]:
            return leader
        trial = self.run(limits, leader.rate)
        return trial if _is_easier(trial, leader, self._targets) else leader

    def _spelled_out(self, limits: Limits) -> Limits:
        return replace(limits, max_num_batched_tokens=limits.max_num_batched_tokens or self._default_tokens)

    def _bracket(self, limits: Limits) -> tuple[Trial | None, Trial | None]:
        """The trial with the highest rate that met the targets, and the next one above it."""
        own = [trial for trial in self.trials if trial.limits == limits and trial.rate < math.inf]
        own.sort(key=lambda trial: trial.rate)
        met = next((trial for trial in reversed(own) if trial.summary.targets_met), None)
        return met, next((trial for trial in own if met is None or trial.rate > met.rate), None)


def _strain(trial: Trial, targets: Targets) -> float:
    """The latency that is worst for its target, as a multiple of it. It is over 1 where the targets are missed."""
    summary = trial.summary
    return min(1, max(1e-9, summary.p90_share_of(targets))) if summary.targets_met else summary.excess_over(targets)


def _is_easier(trial: Trial, other: Trial, targets: Targets) -> bool:
    return _NOISE * _strain(trial, targets) < _strain(other, targets)


def _stride(factor: float) -> float:
    return min(max(factor, _SHORTEST_STRIDE), _LONGEST_STRIDE)


def _fewer_tokens(leader: Trial, default: int) -> Limits | None:
    tokens = (leader.limits.max_num_batched_tokens or default) // 2
    return replace(leader.limits, max_num_batched_tokens=tokens) if tokens >= _FEWEST_TOKENS else None


def _more_tokens(leader: Trial, default: int) -> Limits:
    return replace(leader.limits, max_num_batched_tokens=2 * (leader.limits.max_num_batched_tokens or default))


def _fewer_seqs(leader: Trial, _: int) -> Limits | None:
    """Low enough to bind: a limit far above what was in flight changes nothing."""
    seqs = min(leader.limits.max_num_seqs // 2, 2 ** math.ceil(math.log2(max(1, _in_flight(leader)))))
    return replace(leader.limits, max_num_seqs=seqs) if seqs else None


def _more_seqs(leader: Trial, _: int) -> Limits | None:
    seqs = leader.limits.max_num_seqs
    return replace(leader.limits, max_num_seqs=2 * seqs) if 2 * _in_flight(leader) > seqs else None


def _in_flight(trial: Trial) -> float:
    """On average, by Little's law."""
    return trial.summary.request_throughput * trial.summary.e2el.mean if trial.summary.e2el else 0
