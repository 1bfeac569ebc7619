"""The subcommands of `baton bench`. Like the others, each imports its code only when it runs."""

from typing import Annotated

import cyclopts
from cyclopts import Parameter

from baton.config.engine import EngineConfig, ModelChoice
from baton_bench.config import OutputConfig, RateSweepConfig, ServerConfig, SweepConfig, TuneConfig
from baton_bench.summary import Targets
from baton_bench.workload import RequestsConfig, WorkloadConfig
from baton_cli.config import FleetConfig

Model = Annotated[ModelChoice, Parameter(name="*", negative_iterable=())]
Engine = Annotated[EngineConfig, Parameter(name="*", group="Engine", negative_iterable=())]
Fleet = Annotated[FleetConfig, Parameter(name="*")]
Server = Annotated[ServerConfig, Parameter(name="*")]
Budget = Annotated[TuneConfig, Parameter(name="*")]
RateSweep = Annotated[RateSweepConfig, Parameter(name="*", group="Sweep")]
Sweep = Annotated[SweepConfig, Parameter(name="*")]
Requests = Annotated[RequestsConfig, Parameter(name="*", group="Workload")]
Load = Annotated[WorkloadConfig, Parameter(name="*", group="Workload")]
Goals = Annotated[Targets, Parameter(name="*", group="Targets")]
Output = Annotated[OutputConfig, Parameter(name="*", group="Output")]
Goodput = Annotated[
    tuple[str, ...] | None,
    Parameter(
        consume_multiple=True,
        negative=(),
        group="Targets",
        help="Targets as vLLM spells them, in milliseconds: `ttft:500 tpot:50 e2el:4000`. They win over the others.",
    ),
]

bench = cyclopts.App(name="bench")


@bench.command(sort_key=1)
def serve(
    *,
    server: Server = ServerConfig(),
    load: Load = WorkloadConfig(),
    targets: Goals = Targets(),
    goodput: Goodput = None,
    rates: RateSweep = RateSweepConfig(),
    output: Output = OutputConfig(),
) -> None:
    """Measure any OpenAI-compatible server under a workload, or find the highest request rate that it bears."""
    from baton_bench.serve import bench_serve
    from baton_bench.sweep.run import bench_sweep

    targets = targets.with_goodput(goodput or ())
    if rates.sweep:
        bench_sweep(server, load, targets, rates, output)
    else:
        bench_serve(server, load, targets, output)


@bench.command(sort_key=2)
def throughput(
    model: Model = ModelChoice(),
    *,
    load: Requests = RequestsConfig(),
    engine: Engine = EngineConfig(),
    output: Output = OutputConfig(),
) -> None:
    """Give a whole workload at once to an engine in this process."""
    from baton_bench.throughput import bench_throughput

    bench_throughput(model, engine, load, output)


@bench.command(sort_key=3)
def latency(
    model: Model = ModelChoice(),
    *,
    sweep: Sweep = SweepConfig(),
    engine: Engine = EngineConfig(),
    output: Output = OutputConfig(),
) -> None:
    """Time an engine's steps at each batch size against this machine's roofline, and fit a profile for `baton plan`."""
    from baton_bench.latency.run import bench_latency

    bench_latency(model, engine, sweep, output)


@bench.command(sort_key=4)
def tune(
    model: Model = ModelChoice(),
    *,
    budget: Budget = TuneConfig(),
    fleet: Fleet = FleetConfig(),
    load: Load = WorkloadConfig(),
    targets: Goals = Targets(),
    goodput: Goodput = None,
    engine: Engine = EngineConfig(),
    output: Output = OutputConfig(),
) -> None:
    """Search local fleets for the batch limits and the request rate with the best goodput."""
    from baton_bench.tune.run import Tuning, bench_tune
    from baton_cli.tools.trial_fleet import TrialFleet

    bench_tune(Tuning(model, TrialFleet(fleet), engine, load, targets.with_goodput(goodput or ()), budget), output)
