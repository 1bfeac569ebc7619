"""`baton bench tune`: the search, run against real fleets on this machine."""

import math
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

import uvloop

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import TOKEN_BUDGET, EngineConfig, ModelChoice
from baton.core.errors import BatonError
from baton_bench.client.load import drive
from baton_bench.client.probe import discover
from baton_bench.client.server import Server
from baton_bench.config import OutputConfig, ServerConfig, TuneConfig
from baton_bench.measurement import judge
from baton_bench.prompts import Lexicon, load_tokenizer
from baton_bench.results.output import check_output, save
from baton_bench.results.report import describe, failures, figure, percent, say, target_flags, verdict
from baton_bench.serve import warm_up
from baton_bench.summary import Outcome, Summary, Targets, summarize
from baton_bench.tune.plot import draw_trials
from baton_bench.tune.search import Limits, SearchOver, Trial, best_trial, search
from baton_bench.workload import NUM_PROMPTS, Workload, WorkloadConfig, at_rate, load_workload

_WARM_UPS = 2
_ROW = "{:>14}  {:>8}  {:>11}  {:>8}  {:>6}  {:>6}  {:>11}  {:>11}"
_HEADER = _ROW.format("batched tokens", "seqs", "requests/s", "goodput", "met", "failed", "p90 TTFT ms", "p90 TPOT ms")


class LocalFleet(Protocol):
    """What runs `baton serve` for the trials."""

    prefill: int
    decode: int

    def has_gpus(self, device: str) -> bool: ...

    def restart(self, settings: Mapping[str, Any], while_waiting: Callable[[], None]) -> ServerConfig:
        """It returns when every worker is ready."""

    def stop(self) -> None: ...


@dataclass(frozen=True)
class Tuning:
    model: ModelChoice
    fleet: LocalFleet
    engine: EngineConfig
    load: WorkloadConfig
    targets: Targets
    budget: TuneConfig


def bench_tune(tuning: Tuning, output: OutputConfig) -> None:
    model, engine, load, targets = tuning.model, tuning.engine, tuning.load, tuning.targets
    check_output(output, load.dataset_path)
    tokenizer = str(open_checkpoint(model, weights=False).tokenizer_file)
    workload = load_workload(replace(load, request_rate=1), Lexicon(load_tokenizer(tokenizer, download=False)).count)
    workload = replace(workload, items=workload.items[: load.num_prompts or NUM_PROMPTS])
    if len(workload.items) <= load.burst_size:
        raise BatonError("a request rate needs more requests than one burst holds; raise --num-prompts.")
    say(
        f"{model.name} with {tuning.fleet.prefill} prefill and {tuning.fleet.decode} decode workers", describe(workload)
    )
    say(f"Up to {tuning.budget.max_trials} trials, in at most {tuning.budget.max_minutes:g} minutes.")
    start = Limits(engine.max_num_batched_tokens, engine.max_num_seqs)
    default_tokens = TOKEN_BUDGET["cuda" if tuning.fleet.has_gpus(engine.device) else "cpu"]
    interrupted = False
    with closing(_Bench(tuning, workload, tokenizer)) as bench:
        try:
            search(bench.measure, targets, start, default_tokens, tuning.budget.max_trials, load.request_rate)
        except KeyboardInterrupt:
            interrupted = True
            bench.notes.append("The search was stopped early.")
    if trials := bench.trials:
        best = best_trial(trials, targets)
        notes = [*workload.notes, *bench.notes, *_doubts(trials, best)]
        result = {"model": model.name, "prefill": tuning.fleet.prefill, "decode": tuning.fleet.decode}
        result |= {"engine": asdict(engine), "workload": asdict(load), "targets": asdict(targets)}
        result |= {"flags": best.limits.flags, "best": asdict(best), "trials": [asdict(trial) for trial in trials]}
        result |= {"interrupted": interrupted, "notes": notes}
        try:
            say("", *notes, *conclusion(best, targets))
        finally:
            save(output, "tune", result, lambda canvas: draw_trials(canvas, model.name, trials, best))
    if interrupted:
        raise KeyboardInterrupt
    if not trials:
        raise BatonError("no trial ended in time; raise --max-minutes, or lower --num-prompts.")
    if not any(trial.summary.completed for trial in trials):
        raise BatonError("every request failed.")


def conclusion(best: Trial, targets: Targets) -> list[str]:
    summary = best.summary
    rate = "with all requests at once" if best.rate == math.inf else f"at {best.rate:g} requests/s"
    if summary.targets_met:
        lead = f"The best goodput is {figure(summary.goodput)} requests/s, {rate}."
    elif summary.nearest_targets:
        lead = f"No trial met {target_flags(targets)}. The nearest miss was {rate}."
    else:
        return [*failures(summary), *verdict(summary, targets)]
    default = "" if best.limits.max_num_batched_tokens else ", and leave --max-num-batched-tokens at its default"
    advice = f"Add this to the flags of `baton serve`{default}:"
    return [lead, *failures(summary), *verdict(summary, targets), advice, "", f"  {best.limits.flags}"]


def _doubts(trials: list[Trial], best: Trial) -> list[str]:
    if best.summary.targets_met and all(trial.summary.targets_met for trial in trials if trial.limits == best.limits):
        return ["These limits met the targets at every rate tried. A longer run may not; raise --num-prompts to see."]
    return []


class _Bench:
    def __init__(self, tuning: Tuning, workload: Workload, tokenizer: str) -> None:
        self._tuning, self._workload, self._tokenizer = tuning, workload, tokenizer
        self._deadline = time.monotonic() + 60 * tuning.budget.max_minutes
        self._fleet = tuning.fleet
        self._running: tuple[Limits, Server] | None = None
        self._on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
        self.trials: list[Trial] = []
        self.notes: list[str] = []

    def measure(self, limits: Limits, rate: float) -> Summary:
        workload = at_rate(self._workload, rate, self._tuning.load)
        try:
            self._require_time(workload.duration)
            summary = self._run(self._server(limits), workload)
        except BatonError as error:
            if not self.trials:
                raise
            # Larger batches may not fit, which only rules them out.
            self.notes.append(f"With {limits.flags} the fleet did not start: {error}")
            summary = summarize([Outcome(sent=0, error=str(error))] * len(workload.items), self._tuning.targets)
        self.trials.append(Trial(limits, rate, summary))
        say(*(["", _HEADER] if len(self.trials) == 1 else []), _row(self.trials[-1]))
        return summary

    def close(self) -> None:
        self._fleet.stop()
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def _server(self, limits: Limits) -> Server:
        if self._running is None or self._running[0] != limits:
            self._running, tuning = None, self._tuning
            settings = asdict(tuning.model) | asdict(tuning.engine) | asdict(limits)
            settings |= {"target_ttft": tuning.targets.target_ttft, "target_tpot": tuning.targets.target_tpot}
            config = replace(self._fleet.restart(settings, self._require_time), tokenizer=self._tokenizer)
            server = uvloop.run(discover(config, has_text=any(item.text for item in self._workload.items)))
            warm_up(server, self._workload, _WARM_UPS)
            self._running = limits, server
        return self._running[1]

    def _run(self, server: Server, workload: Workload) -> Summary:
        run = drive(server, workload, max(0, self._deadline - time.monotonic()))
        if run.interrupted:
            raise KeyboardInterrupt
        if run.timed_out:
            self._require_time(math.inf)
        measurement = judge(run, server, workload, self._tuning.targets)
        note = "The client could not keep up in some trials, which makes their latencies too long."
        if measurement.client and not measurement.client.kept_up and note not in self.notes:
            self.notes.append(note)
        return measurement.summary

    def _require_time(self, seconds: float = 0) -> None:
        if time.monotonic() + seconds > self._deadline:
            self.notes.append("The search ran out of time; --max-minutes gives it more.")
            raise SearchOver


def _row(trial: Trial) -> str:
    summary, limits = trial.summary, trial.limits
    return _ROW.format(
        limits.max_num_batched_tokens or "default",
        limits.max_num_seqs,
        "all at once" if trial.rate == math.inf else f"{trial.rate:g}",
        figure(summary.goodput),
        percent(summary.share_met),
        summary.failed,
        *(f"{1000 * spread.p90:,.1f}" if spread else "" for spread in (summary.ttft, summary.tpot)),
    )
