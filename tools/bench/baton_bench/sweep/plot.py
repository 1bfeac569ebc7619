"""A sweep as a picture: goodput, and each latency that has a target, against the rate."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from baton_bench.results.plots import drawable
from baton_bench.results.report import LATENCIES, LONGEST_GAP
from baton_bench.summary import Targets
from baton_bench.sweep.search import Trial, bracket

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def draw_sweep(canvas: "Figure", title: str, trials: Sequence[Trial], targets: Targets) -> None:
    paced = sorted((trial for trial in trials if trial.rate < math.inf), key=lambda trial: trial.rate)
    best, _ = bracket(paced)
    headline = (
        f"The highest rate that met the targets is {best.rate:g} requests/s" if best else "No rate met the targets"
    )
    canvas.set_size_inches(4 * (1 + len(targets.limits)), 4.5)
    canvas.suptitle(f"{drawable(title)}\n{headline}")
    panels = canvas.subplots(1, 1 + len(targets.limits), sharex=True)
    _draw_goodput(panels[0], paced)
    for axes, (name, limit) in zip(panels[1:], targets.limits.items(), strict=True):
        _draw_latency(axes, paced, name, limit)
    for axes in panels:
        if best:
            axes.axvline(best.rate, color="C2", linestyle=":", zorder=0)
        axes.set(xlabel="requests/s sent", xlim=(0, None))
        axes.legend(fontsize="small")


def _draw_goodput(axes: "Axes", trials: Sequence[Trial]) -> None:
    rates = [trial.rate for trial in trials]
    axes.plot(rates, [trial.summary.request_throughput for trial in trials], ".-", color="gray", label="completed")
    for met, style, label in ((True, "C2o", "goodput, targets met"), (False, "C3x", "goodput, targets missed")):
        if points := [(each.rate, each.summary.goodput) for each in trials if each.summary.targets_met == met]:
            axes.plot(*zip(*points, strict=True), style, label=label, clip_on=False)
    axes.set(ylabel="requests/s", ylim=(0, None))


def _draw_latency(axes: "Axes", trials: Sequence[Trial], name: str, limit: float) -> None:
    spreads = {trial.rate: spread for trial in trials if (spread := getattr(trial.summary, name))}
    for percentile in ("p99", "p90", "p50"):
        axes.plot([*spreads], [1000 * getattr(each, percentile) for each in spreads.values()], ".-", label=percentile)
    axes.axhline(1000 * limit, color="gray", linestyle="--", label="target")
    axes.set(ylabel=f"{(LATENCIES | LONGEST_GAP)[name]} (ms)", yscale="log")
    # The usual labels of a log axis are mathtext, which is off so that a model's name stays text.
    axes.yaxis.set_major_formatter("{x:,g}")
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, high / 10), high)  # so that a few labels fall within it
    axes.yaxis.set_minor_formatter(lambda value, _: f"{value:,g}" if f"{value:e}"[0] in "25" else "")
