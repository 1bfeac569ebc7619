"""`baton bench serve --sweep`: the search for a rate, run against any server."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace

from baton.core.errors import BatonError
from baton_bench.config import OutputConfig, RateSweepConfig, ServerConfig
from baton_bench.results.output import check_output, save
from baton_bench.results.report import describe, failures, figure, say, target_flags, verdict
from baton_bench.serve import prepare, settings, warm_up
from baton_bench.summary import Summary, Targets
from baton_bench.sweep.plot import draw_sweep
from baton_bench.sweep.search import Trial, bracket, kept_up, sweep
from baton_bench.sweep.trials import HEADER, TrialRunner, require_a_rate, row
from baton_bench.workload import NUM_PROMPTS, Workload, WorkloadConfig, at_rate

_MOST_REQUESTS = 10_000


def bench_sweep(
    config: ServerConfig, load: WorkloadConfig, targets: Targets, budget: RateSweepConfig, output: OutputConfig
) -> None:
    if config.max_concurrency:
        raise BatonError(
            "--sweep does not go with --max-concurrency, which hides the queue that too high a rate builds."
        )
    check_output(output, load.dataset_path)
    server, requests = prepare(config, replace(load, request_rate=1), _MOST_REQUESTS)
    require_a_rate(first := trial_workload(requests, math.inf, load, budget.trial_seconds), load)
    say(f"{server.model} at {server.url}", ("" if load.num_prompts else "At least ") + describe(first))
    say(f"Up to {budget.max_trials} trials, in at most {budget.max_minutes:g} minutes.")
    runner = TrialRunner(targets, budget.max_minutes)
    trials: list[Trial] = []

    def measure(rate: float) -> Summary:
        workload = trial_workload(requests, rate, load, budget.trial_seconds)
        runner.require_time(workload.duration)
        trials.append(Trial(rate, runner.run(server, workload)))
        say(*(["", HEADER] if len(trials) == 1 else []), row(trials[-1]))
        return trials[-1].summary

    with runner.until_stopped():
        warm_up(server, first, config.num_warmups)
        sweep(measure, targets, budget.max_trials, load.request_rate)
    if trials:
        best, _ = bracket(trials)
        notes = [*requests.notes, *server.notes, *runner.notes, *doubts(trials)]
        result = settings(server, load, targets) | {"best": best and asdict(best), "trials": [*map(asdict, trials)]}
        result |= {"interrupted": runner.interrupted, "notes": notes}
        try:
            say("", *notes, *conclusion(trials, targets))
        finally:  # whoever read the output may have gone
            save(output, "sweep", result, lambda canvas: draw_sweep(canvas, server.model, trials, targets))
    runner.raise_unless_measured([trial.summary for trial in trials])


def trial_workload(requests: Workload, rate: float, load: WorkloadConfig, seconds: float) -> Workload:
    """A higher rate gets more requests, since a short trial ends before a queue has grown."""
    worth = math.ceil(rate * seconds) if rate < math.inf else 0
    count = load.num_prompts or min(max(NUM_PROMPTS, worth), _MOST_REQUESTS)
    return at_rate(replace(requests, items=requests.items[:count]), rate, load)


def conclusion(trials: Sequence[Trial], targets: Targets) -> list[str]:
    met, missed = bracket(trials)
    if met:
        lead = f"The highest rate that met {target_flags(targets)} is {met.rate:g} requests/s, "
        lead += f"with {figure(met.summary.output_throughput)} output tokens/s."
        if not missed:
            return [lead, "No rate that was tried missed them."]
        return [lead, f"At {missed.rate:g} requests/s:", *failures(missed.summary), *verdict(missed.summary, targets)]
    if missed:
        lead = f"No rate that was tried met the targets. At the lowest, {missed.rate:g} requests/s:"
        return [lead, *failures(missed.summary), *verdict(missed.summary, targets)]
    return ["No rate was tried.", *failures(trials[-1].summary)]


def doubts(trials: Sequence[Trial]) -> list[str]:
    notes, (met, _) = [], bracket(trials)
    if not trials[-1].summary.completed:
        notes.append("The search ended at a trial in which every request failed.")
    if met and not kept_up(met):
        notes.append(
            f"At {met.rate:g} requests/s the server completed only {figure(met.summary.request_throughput)} a second, "
            "so a longer run may miss the targets; raise --trial-seconds or --num-prompts to see."
        )
    return notes
