"""The search for the highest request rate that meets the targets. It knows servers only by `measure`."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from baton_bench.summary import Summary, Targets

NOISE = 1.05
_FIRST_LOAD = 0.7
_SHORTEST_STRIDE, _LONGEST_STRIDE = 1.2, 2
# A trial that ends at less than this share of the rate sent has built up a queue.
_KEEPING_UP = 0.8


@dataclass(frozen=True)
class Trial:
    rate: float
    summary: Summary


AnyTrial = TypeVar("AnyTrial", bound=Trial)


class SearchOver(Exception):
    """Raised by `measure` when there is to be no further trial."""


def sweep(
    measure: Callable[[float], Summary], targets: Targets, max_trials: int, rate: float | None = None
) -> list[Trial]:
    trials: list[Trial] = []

    def run(rate: float) -> Trial:
        trials.append(Trial(rate, measure(rate)))
        if not trials[-1].summary.completed:
            raise SearchOver  # a server that has gone would seem to bear less and less
        return trials[-1]

    with suppress(SearchOver):
        begin(run, rate)
        narrow(run, trials, targets, max_trials - len(trials), close_enough=NOISE)
        # The search stays near the edge. A light load shows how much of the latency there is the queue's.
        met, _ = bracket(trials)
        if met and len(trials) < max_trials and min(trial.rate for trial in trials) > _FIRST_LOAD * met.rate:
            run(_rounded(met.rate / 2))
    return trials


def begin(run: Callable[[float], Trial], rate: float | None) -> None:
    """At `rate`, or else a little under the capacity that a trial with all requests at once shows."""
    first = run(rate or math.inf)
    if not first.summary.completed:
        raise SearchOver
    if first.rate == math.inf:
        run(_rounded(_FIRST_LOAD * first.summary.request_throughput))


def narrow(
    run: Callable[[float], Trial], earlier: Sequence[Trial], targets: Targets, count: int, close_enough: float
) -> None:
    """Stride until one rate meets the targets and one misses them, and then bisect. It runs at most `count` trials."""
    trials = list(earlier)
    for _ in range(count):
        met, missed = bracket(trials)
        if met and missed and missed.rate / met.rate > close_enough:
            trial = run(_rounded(math.sqrt(met.rate * missed.rate)))
        elif met and not missed:
            trial = run(_rounded(met.rate * _stride(_strain(met, targets) ** -0.5)))
            if trial.summary.targets_met and trial.summary.goodput < NOISE * met.summary.goodput:
                return  # the server is at its capacity
        elif missed and not met:
            trial = run(_rounded(missed.rate / _stride(_strain(missed, targets))))
            if not (trial.summary.targets_met or _is_load_to_blame(trial, missed, targets)):
                return
        else:
            return
        trials.append(trial)


def bracket(trials: Sequence[AnyTrial]) -> tuple[AnyTrial | None, AnyTrial | None]:
    """The trial with the highest rate that met the targets, and the next one above it."""
    paced = sorted((trial for trial in trials if trial.rate < math.inf), key=lambda trial: trial.rate)
    met = next((trial for trial in reversed(paced) if trial.summary.targets_met), None)
    return met, next((trial for trial in paced if met is None or trial.rate > met.rate), None)


def is_easier(trial: Trial, other: Trial, targets: Targets) -> bool:
    return NOISE * _strain(trial, targets) < _strain(other, targets)


def kept_up(trial: Trial) -> bool:
    return trial.summary.requests >= _KEEPING_UP * trial.rate * trial.summary.duration


def _is_load_to_blame(slower: Trial, faster: Trial, targets: Targets) -> bool:
    """Latency alone may not show it: a server may shed load, or be so far past its capacity that rates feel alike."""
    more_are_met = slower.summary.share_met > NOISE * faster.summary.share_met
    return more_are_met or is_easier(slower, faster, targets) or not kept_up(slower)


def _strain(trial: Trial, targets: Targets) -> float:
    """The latency that is worst for its target, as a multiple of it. It is over 1 where the targets are missed."""
    summary = trial.summary
    return min(1, max(1e-9, summary.p90_share_of(targets))) if summary.targets_met else summary.excess_over(targets)


def _stride(factor: float) -> float:
    return min(max(factor, _SHORTEST_STRIDE), _LONGEST_STRIDE)


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
