"""The search for the batch limits and the request rate with the best goodput. It knows fleets only by `measure`."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial

from baton.config.engine import flag
from baton_bench.summary import Summary, Targets
from baton_bench.sweep import search as rates
from baton_bench.sweep.search import NOISE, SearchOver, is_easier

_CLOSE_ENOUGH = 1.12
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
class Trial(rates.Trial):
    limits: Limits


Measure = Callable[[Limits, float], Summary]


def search(
    measure: Measure, targets: Targets, start: Limits, default_tokens: int, max_trials: int, rate: float | None = None
) -> list[Trial]:
    """Find about the highest rate that `start` bears, compare other limits at that rate, and find the winner's own."""
    state = _Search(measure, targets, default_tokens, max_trials)
    with suppress(SearchOver):
        rates.begin(partial(state.run, start), rate)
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
            best = trial if trial.summary.goodput > NOISE * best.summary.goodput else best
        elif is_easier(trial, best, targets):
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
        self.trials.append(Trial(rate, self._measure(limits, rate), limits))
        return self.trials[-1]

    def settle_rate(self, limits: Limits, trials: int) -> None:
        rates.narrow(partial(self.run, limits), self._with(limits), self._targets, trials, _CLOSE_ENOUGH)

    def at_the_edge(self, limits: Limits) -> Trial:
        """The trial in which other limits have the most to gain."""
        met, missed = rates.bracket(self._with(limits))
        return missed or met or self.trials[0]

    def challenge(self, leader: Trial, limits: Limits | None) -> Trial:
        """The better of the two, on the very same arrivals."""
        if limits is None or self._spelled_out(limits) in [self._spelled_out(trial.limits) for trial in self.trials]:
            return leader
        trial = self.run(limits, leader.rate)
        return trial if is_easier(trial, leader, self._targets) else leader

    def _spelled_out(self, limits: Limits) -> Limits:
        return replace(limits, max_num_batched_tokens=limits.max_num_batched_tokens or self._default_tokens)

    def _with(self, limits: Limits) -> list[Trial]:
        return [trial for trial in self.trials if trial.limits == limits]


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
