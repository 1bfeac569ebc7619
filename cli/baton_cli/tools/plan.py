"""The flags of `baton plan`."""

from typing import Annotated

from cyclopts import Parameter

from baton.config.engine import ModelChoice
from baton_bench.config import OutputConfig
from baton_bench.summary import Targets
from baton_bench.workload import WorkloadConfig
from baton_cli.tools.bench import Goals, Goodput, Load, Model, Output
from baton_planner.config import FleetChoice, HardwareConfig, Tuning


def plan(
    model: Model = ModelChoice(),
    *,
    hardware: Annotated[HardwareConfig, Parameter(name="*", group="Hardware")] = HardwareConfig(),
    fleet: Annotated[FleetChoice, Parameter(name="*", group="Fleet")] = FleetChoice(),
    load: Load = WorkloadConfig(),
    targets: Goals = Targets(),
    goodput: Goodput = None,
    tuning: Annotated[Tuning, Parameter(name="*", group="Tuning")] = Tuning(),
    output: Output = OutputConfig(),
    helm_values: Annotated[str | None, Parameter(group="Output", help="Save the chart's values in this file.")] = None,
) -> None:
    """Find by simulation the smallest fleet that meets latency targets on a workload, or replay it on one fleet.

    MODEL needs no weights, and may be just a config.json.
    """
    from baton_planner.run import Question, run_plan

    run_plan(Question(model, hardware, fleet, load, targets.with_goodput(goodput or ()), tuning), output, helm_values)
