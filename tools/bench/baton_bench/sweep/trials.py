"""Running a search's trials within its time, and showing each as it ends."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from baton.core.errors import BatonError
from baton_bench.client.load import drive
from baton_bench.client.server import Server
from baton_bench.measurement import judge, notes_on_answers
from baton_bench.results.report import figure, percent
from baton_bench.summary import Summary, Targets
from baton_bench.sweep.search import SearchOver, Trial
from baton_bench.workload import Workload, WorkloadConfig

_ROW = "{:>11}  {:>8}  {:>6}  {:>6}  {:>11}  {:>11}"
HEADER = _ROW.format("requests/s", "goodput", "met", "failed", "p90 TTFT ms", "p90 TPOT ms")


class TrialRunner:
    def __init__(self, targets: Targets, max_minutes: float) -> None:
        self._targets, self._deadline = targets, time.monotonic() + 60 * max_minutes
        self.notes: list[str] = []
        self.interrupted = False
        self._is_first = True

    @contextmanager
    def until_stopped(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM end the search, and leave its trials to be reported."""
        on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            yield
        except KeyboardInterrupt:
            self.interrupted = True
            self.notes.append("The search was stopped early.")
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)

    def run(self, server: Server, workload: Workload) -> Summary:
        run = drive(server, workload, max(0, self._deadline - time.monotonic()))
        if run.interrupted:
            raise KeyboardInterrupt
        if run.timed_out:
            self.require_time(math.inf)
        measurement = judge(run, server, workload, self._targets)
        if self._is_first:  # the others would say the same with other numbers
            self._is_first = False
            self.notes += notes_on_answers(run, measurement.summary)
        note = "The client could not keep up in some trials, which makes their latencies too long."
        # It seldom keeps up with everything at once, but that trial's latencies decide nothing.
        if workload.duration and measurement.client and not measurement.client.kept_up and note not in self.notes:
            self.notes.append(note)
        return measurement.summary

    def require_time(self, seconds: float = 0) -> None:
        if time.monotonic() + seconds > self._deadline:
            self.notes.append("The search ran out of time; --max-minutes gives it more.")
            raise SearchOver

    def raise_unless_measured(self, summaries: list[Summary]) -> None:
        if self.interrupted:
            raise KeyboardInterrupt
        if not summaries:
            raise BatonError("no trial ended in time; raise --max-minutes, or lower --num-prompts.")
        if not any(summary.completed for summary in summaries):
            raise BatonError("every request failed.")


def require_a_rate(workload: Workload, load: WorkloadConfig) -> None:
    if len(workload.items) <= load.burst_size:
        raise BatonError("a request rate needs more requests than one burst holds; raise --num-prompts.")


def row(trial: Trial) -> str:
    summary = trial.summary
    return _ROW.format(
        "all at once" if trial.rate == math.inf else f"{trial.rate:g}",
        figure(summary.goodput),
        percent(summary.share_met),
        summary.failed,
        *(f"{1000 * spread.p90:,.1f}" if spread else "" for spread in (summary.ttft, summary.tpot)),
    )
