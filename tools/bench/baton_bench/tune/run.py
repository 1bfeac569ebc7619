"""`baton bench tune`: the search, run against real fleets on this machine."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

import uvloop

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import TOKEN_BUDGET, EngineConfig, ModelChoice
from baton.core.errors import BatonError
from baton_bench.client.probe import discover
from baton_bench.client.server import Server
from baton_bench.config import OutputConfig, ServerConfig, TuneConfig
from baton_bench.prompts import Lexicon, load_tokenizer
from baton_bench.results.output import check_output, save
from baton_bench.results.report import describe, failures, figure, say, target_flags, verdict
from baton_bench.serve import warm_up
from baton_bench.summary import Outcome, Summary, Targets, summarize
from baton_bench.sweep.trials import HEADER, TrialRunner, require_a_rate, row
from baton_bench.tune.plot import draw_trials
from baton_bench.tune.search import Limits, Trial, best_trial, search
from baton_bench.workload import NUM_PROMPTS, Workload, WorkloadConfig, at_rate, load_workload

_WARM_UPS = 2
_LIMITS = "{:>14}  {:>8}  "
_HEADER = _LIMITS.format("batched tokens", "seqs") + HEADER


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
    require_a_rate(workload, load)
    say(
        f"{model.name} with {tuning.fleet.prefill} prefill and {tuning.fleet.decode} decode workers", describe(workload)
    )
    say(f"Up to {tuning.budget.max_trials} trials, in at most {tuning.budget.max_minutes:g} minutes.")
    start = Limits(engine.max_num_batched_tokens, engine.max_num_seqs)
    default_tokens = TOKEN_BUDGET["cuda" if tuning.fleet.has_gpus(engine.device) else "cpu"]
    runner = TrialRunner(targets, tuning.budget.max_minutes)
    with runner.until_stopped(), closing(bench := _Bench(tuning, runner, workload, tokenizer)):
        search(bench.measure, targets, start, default_tokens, tuning.budget.max_trials, load.request_rate)
    if trials := bench.trials:
        best = best_trial(trials, targets)
        notes = [*workload.notes, *runner.notes, *_doubts(trials, best)]
        result = {"model": model.name, "prefill": tuning.fleet.prefill, "decode": tuning.fleet.decode}
        result |= {"engine": asdict(engine), "workload": asdict(load), "targets": asdict(targets)}
        result |= {"flags": best.limits.flags, "best": asdict(best), "trials": [asdict(trial) for trial in trials]}
        result |= {"interrupted": runner.interrupted, "notes": notes}
        try:
            say("", *notes, *conclusion(best, targets))
        finally:
            save(output, "tune", result, lambda canvas: draw_trials(canvas, model.name, trials, best))
    runner.raise_unless_measured([trial.summary for trial in trials])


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
    def __init__(self, tuning: Tuning, runner: TrialRunner, workload: Workload, tokenizer: str) -> None:
        self._tuning, self._runner, self._workload, self._tokenizer = tuning, runner, workload, tokenizer
        self._fleet = tuning.fleet
        self._running: tuple[Limits, Server] | None = None
        self.trials: list[Trial] = []

    def measure(self, limits: Limits, rate: float) -> Summary:
        workload = at_rate(self._workload, rate, self._tuning.load)
        try:
            self._runner.require_time(workload.duration)
            summary = self._runner.run(self._server(limits), workload)
        except BatonError as error:
            if not self.trials:
                raise
            # Larger batches may not fit, which only rules them out.
            self._runner.notes.append(f"With {limits.flags} the fleet did not start: {error}")
            summary = summarize([Outcome(sent=0, error=str(error))] * len(workload.items), self._tuning.targets)
        self.trials.append(Trial(rate, summary, limits))
        say(*(["", _HEADER] if len(self.trials) == 1 else []), _row(self.trials[-1]))
        return summary

    def close(self) -> None:
        self._fleet.stop()

    def _server(self, limits: Limits) -> Server:
        if self._running is None or self._running[0] != limits:
            self._running, tuning = None, self._tuning
            settings = asdict(tuning.model) | asdict(tuning.engine) | asdict(limits)
            settings |= {"target_ttft": tuning.targets.target_ttft, "target_tpot": tuning.targets.target_tpot}
            config = replace(self._fleet.restart(settings, self._runner.require_time), tokenizer=self._tokenizer)
            server = uvloop.run(discover(config, has_text=any(item.text for item in self._workload.items)))
            warm_up(server, self._workload, _WARM_UPS)
            self._running = limits, server
        return self._running[1]


def _row(trial: Trial) -> str:
    return _LIMITS.format(trial.limits.max_num_batched_tokens or "default", trial.limits.max_num_seqs) + row(trial)
