"""`baton plan`: reads the question, simulates, and reports."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any

from tqdm import tqdm

from baton.checkpoint.at_load import with_quantization
from baton.checkpoint.files import Checkpoint, find_tokenizer, open_checkpoint, read_config
from baton.checkpoint.overrides import apply_overrides
from baton.checkpoint.parse import parse_model_config
from baton.config.engine import ModelChoice
from baton.core.errors import BatonError
from baton_bench.config import OutputConfig, user_path
from baton_bench.prompts import Lexicon, load_tokenizer
from baton_bench.results.output import check_output, save, write_text
from baton_bench.results.plots import drawable
from baton_bench.results.report import describe, pace, percent, say, verdict
from baton_bench.summary import Targets
from baton_bench.workload import NUM_PROMPTS, WorkloadConfig, load_workload
from baton_planner import deploy, report
from baton_planner.choice import asked_sizes, choose_fleets
from baton_planner.config import FleetChoice, HardwareConfig, Tuning
from baton_planner.fleet import Fleet
from baton_planner.plot import draw_plan
from baton_planner.record import result_record, trial_record
from baton_planner.search import search
from baton_planner.setup import Setup, make_setup
from baton_planner.sim.replay import Result, replay
from baton_planner.sim.traffic import Traffic, make_traffic

_USUAL_SECONDS, _MOST_USUAL_REQUESTS = 60, 20_000


@dataclass(frozen=True)
class Question:
    model: ModelChoice
    hardware: HardwareConfig
    fleet: FleetChoice
    workload: WorkloadConfig
    targets: Targets
    tuning: Tuning


def run_plan(question: Question, output: OutputConfig, values_path: str | None) -> None:
    model, targets = question.model, question.targets
    inputs = [("MODEL", model.model), *(("--profile", path) for path in question.hardware.profile)]
    check_output(output, question.workload.dataset_path, [("--helm-values", values_path)], inputs)
    checkpoint = _open(model)
    if not checkpoint.config.generates:
        raise BatonError(f"{model.name} gives embeddings or scores, and `baton plan` is for models that generate text.")
    setup = make_setup(checkpoint.config, question.hardware, question.tuning, asked_sizes(question.fleet))
    wanted = choose_fleets(question.fleet, setup, targets)
    if values_path is not None and setup.is_local:
        raise BatonError("--helm-values: the chart does not run --local workers, which share one machine's cores.")
    workload = load_workload(question.workload, _token_counter(checkpoint), _usual_count(question.workload))
    heading = f"{model.name} on {report.describe_hardware(setup)}", f"{describe(workload)}, {pace(workload)}"
    say(*heading)
    traffic = make_traffic(workload, window=setup.shortest_window)

    record: dict[str, Any] = {name: asdict(value) for name, value in vars(question).items()}
    record |= {"model": model.name, "is_estimate": setup.is_estimate, "block_size": traffic.block_size}
    if isinstance(wanted, Fleet):
        best = _replay(setup, wanted, traffic, targets, gives_up=False)
        results, trials, lines = {"replay": best}, [], verdict(best.summary, targets)
    else:
        say("")
        plan = search(partial(_trial, setup, traffic, targets), wanted, targets)
        kinds = {"disaggregated": plan.disaggregated, "colocated": plan.colocated}
        best, results, trials = plan.best, {kind: each for kind, each in kinds.items() if each}, [*plan.trials]
        lines = report.conclusion(plan, setup, targets, workload.request_rate)
        record |= kinds | {"load_share": plan.load_share, "trials": [*map(trial_record, trials)]}

    notes = [*setup.notes, *workload.notes, *report.doubts(workload, best, targets)]
    values = None if setup.is_local else deploy.helm_values(model, checkpoint.config, setup, best, targets)
    record |= {kind: result_record(setup, each) for kind, each in results.items()} | {"notes": notes}
    record |= {"best": next(kind for kind, each in results.items() if each is best), "helm_values": values}
    as_text = deploy.as_yaml(values, is_local=user_path(model.model).exists()) if values else ""
    try:
        report.print_fleets(setup, results)
        say("", *report.describe_pools(setup, [each.fleet for each in results.values()]), "", *lines, *notes)
        if values:
            caveat = "" if best.meets_targets else ", for a fleet that misses the targets"
            say("", f"Helm values{caveat}:", *(f"  {line}" for line in as_text.splitlines()))
        else:
            say("", f"  {deploy.serve_command(model, setup, best.fleet, targets)}")
    finally:  # whoever read the output may have gone
        if values and values_path is not None:
            write_text(values_path, as_text)
        title = "\n".join(map(drawable, (heading[0], f"Simulated: {heading[1]}")))
        save(output, "plan", record, lambda canvas: draw_plan(canvas, title, results, trials, targets))


def _open(model: ModelChoice) -> Checkpoint:
    path = user_path(model.model)
    if path.suffix.lower() == ".json" and not path.is_dir():
        if not path.is_file():
            raise BatonError(f"the model's config {model.model} is missing.")
        folder, raw = path.absolute().parent, apply_overrides(read_config(path), model.hf_overrides or {})
        return Checkpoint(
            folder,
            with_quantization(parse_model_config(raw, model.model_impl), model.quantization),
            find_tokenizer(model),
            model,
        )
    return open_checkpoint(model, weights=False)


def _usual_count(config: WorkloadConfig) -> int:
    """Enough requests for a queue to show, where a benchmark's hundred would be a blip."""
    if config.request_rate is None or config.request_rate == math.inf:
        return NUM_PROMPTS
    return max(NUM_PROMPTS, round(min(_USUAL_SECONDS * config.request_rate, _MOST_USUAL_REQUESTS)))


def _token_counter(checkpoint: Checkpoint) -> Callable[[str], int]:
    @cache
    def lexicon() -> Lexicon:
        if not checkpoint.vocab:
            path = checkpoint.tokenizer_folder / "tokenizer.json"
            raise BatonError(f"the workload holds text, so its tokens must be counted, but {path} is missing.")
        return Lexicon(load_tokenizer(str(checkpoint.tokenizer_file), download=False))

    return lambda text: lexicon().count(text)


def _trial(
    setup: Setup,
    traffic: Traffic,
    asked: Targets,
    fleet: Fleet,
    *,
    gives_up: bool,
    prompts_only: bool = False,
    slowdown: float = 1,
    targets: Targets | None = None,
) -> Result:
    label = str(fleet) + f", {fleet.store_gib:,g} GiB store" * bool(fleet.store_gib)
    if prompts_only:
        traffic, label = traffic.without_answers(), f"{fleet}, prompts alone".replace("colocated", "prefill")
    if slowdown != 1:
        traffic, label = traffic.slowed(slowdown), f"{fleet}, at {percent(1 / slowdown)} of the load"
    label = f"{fleet}, with looser targets" if targets else label
    result = _replay(setup, fleet, traffic, targets or asked, gives_up=gives_up)
    say(f"  {label:<58} {report.describe_trial(result)}")
    return result


def _replay(setup: Setup, fleet: Fleet, traffic: Traffic, targets: Targets, *, gives_up: bool) -> Result:
    with tqdm(desc=str(fleet), total=len(traffic.prompts), unit="request", disable=None, leave=False) as bar:
        return replay(setup, fleet, traffic, targets, gives_up=gives_up, on_arrival=bar.update)
