"""`baton bench serve`: a workload against a running server."""

from dataclasses import asdict, replace
from functools import cache
from typing import Any

import uvloop

from baton.core.errors import BatonError
from baton_bench.client.load import drive
from baton_bench.client.probe import discover
from baton_bench.client.server import Server
from baton_bench.config import OutputConfig, ServerConfig
from baton_bench.measurement import Measurement, judge
from baton_bench.results.output import check_output, save
from baton_bench.results.plots import draw_measurement
from baton_bench.results.report import describe, pace, print_measurement, say
from baton_bench.summary import Targets
from baton_bench.workload import NUM_PROMPTS, Workload, WorkloadConfig, load_workload


def bench_serve(config: ServerConfig, load: WorkloadConfig, targets: Targets, output: OutputConfig) -> None:
    check_output(output, load.dataset_path)
    server, workload = prepare(config, load)
    arrivals = pace(workload) + f", but at most {config.max_concurrency} at a time" * bool(config.max_concurrency)
    say(f"{server.model} at {server.url}", f"{describe(workload)}, {arrivals}")
    warm_up(server, workload, config.num_warmups)
    measurement = judge(drive(server, workload), server, workload, targets)
    result = settings(server, load, targets) | {"max_concurrency": config.max_concurrency} | measurement.as_json()
    title = f"{server.model}, {arrivals}"
    try:
        print_measurement(measurement, targets)
    finally:  # whoever read the output may have gone
        save(output, "serve", result, lambda canvas: draw_measurement(canvas, title, measurement, targets))
    raise_unless_measured(measurement)


def prepare(config: ServerConfig, load: WorkloadConfig, usual_count: int = NUM_PROMPTS) -> tuple[Server, Workload]:
    @cache
    def connect(has_text: bool) -> Server:
        return uvloop.run(discover(config, has_text=has_text))

    # The server names the tokenizer, but is not touched before the file is known to be sound.
    workload = load_workload(load, lambda text: connect(True).lexicon.count(text), usual_count)
    return connect(any(item.text for item in workload.items)), workload


def settings(server: Server, load: WorkloadConfig, targets: Targets) -> dict[str, Any]:
    """As they are saved."""
    asked = {"model": server.model, "url": server.url, "fields": server.fields | server.config.extra_fields}
    return asked | {"workload": asdict(load), "targets": asdict(targets)}


def warm_up(server: Server, workload: Workload, count: int) -> None:
    """With made-up prompts of the workload's lengths, so that none of its own gets cached."""
    items = workload.items
    like = tuple(replace(items[index % len(items)], arrival=0.0, text=None) for index in range(count))
    if like and drive(server, replace(workload, items=like)).interrupted:
        raise KeyboardInterrupt


def raise_unless_measured(measurement: Measurement) -> None:
    if measurement.interrupted:
        raise KeyboardInterrupt
    if not measurement.summary.completed:
        raise BatonError("every request failed.")
