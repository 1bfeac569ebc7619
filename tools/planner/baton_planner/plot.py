"""A plan as a picture."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from baton_bench.results.report import LATENCIES
from baton_bench.summary import Targets, latencies
from baton_planner.sim.replay import Result
from baton_router.scaling.config import ROLES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def draw_plan(
    canvas: "Figure", title: str, results: Mapping[str, Result], trials: Sequence[Result], targets: Targets
) -> None:
    canvas.set_size_inches(13, 4.6)
    canvas.suptitle(title)
    first, *panels = canvas.subplots(1, 1 + len(targets.limits))
    if trials:
        _draw_trials(first, results, trials, targets)
    else:
        _draw_workers(first, *results.values())
    first.locator_params(axis="x" if trials else "y", integer=True)
    for axes, (name, limit) in zip(panels, targets.limits.items(), strict=True):
        for result in results.values():
            if values := sorted(latencies(result.outcomes, name)):
                # Failed requests keep the curve from reaching the top.
                total = len(values) + result.summary.failed
                shares = [100 * rank / total for rank in range(len(values) + 1)]
                label = "autoscaled" if result.fleet.scaling else str(result.fleet)
                axes.step(
                    [1000 * each for each in values[:1] + values], shares, _colour(result), where="post", label=label
                )
        axes.axvline(1000 * limit, color="gray", linestyle="--", label="target")
        low, high = axes.dataLim.intervalx
        axes.set(
            xlabel=f"{LATENCIES.get(name, 'longest time between tokens')} (ms)", ylabel="% of requests", ylim=(0, 102)
        )
        if high > 100 * low:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:,.10g}")
            axes.xaxis.set_minor_formatter("")
    panels[-1].legend(loc="lower right", fontsize="small")


def _draw_trials(axes: "Axes", results: Mapping[str, Result], trials: Sequence[Result], targets: Targets) -> None:
    for trial in trials:
        point = trial.fleet.gpus, 100 * trial.summary.share_met * trial.is_whole  # one that was given up has no share
        axes.plot(
            *point, _colour(trial) + _marker(trial), fillstyle="full" if trial.is_whole else "none", clip_on=False
        )
    for kind, result in results.items():
        axes.plot([], [], _colour(result) + _marker(result), label=kind)
        axes.plot(
            result.fleet.gpus,
            100 * result.summary.share_met,
            _colour(result) + "o",
            ms=15,
            fillstyle="none",
            clip_on=False,
        )
    axes.plot([], [], "o", color="gray", fillstyle="none", label="given up: too many missed")
    axes.axhline(100 * targets.target_share, color="gray", linestyle="--")
    axes.set(xlabel="GPUs or CPU workers (a ring is the best of its kind)", ylabel="% of requests that met the targets")
    axes.set(xlim=(0, None), ylim=(0, 102))
    axes.legend(loc="center right", fontsize="small")


def _draw_workers(axes: "Axes", result: Result) -> None:
    times = [*(time for time, _ in result.history), result.summary.duration]
    for role, style in zip(ROLES, ("C2-", "C4--"), strict=True):
        if any(counts := [each[role] for _, each in result.history]):
            axes.step(times, [*counts, counts[-1]], style, where="post", label=result.fleet.name_of(role))
    axes.set(xlabel="seconds", ylabel="workers", ylim=(0, 1.3 * max(max(each.values()) for _, each in result.history)))
    axes.legend(loc="upper right", ncols=2, fontsize="small")


def _colour(result: Result) -> str:
    return "C0" if result.fleet.prefill else "C1"


def _marker(result: Result) -> str:
    return "o" if result.fleet.prefill else "s"
