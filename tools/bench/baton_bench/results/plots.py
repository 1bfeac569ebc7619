"""Figures as pictures."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from baton.core.terminal import printable
from baton_bench.measurement import Measurement
from baton_bench.results.report import LATENCIES, figure
from baton_bench.summary import Outcome, Targets, latencies
from baton_bench.tune.search import Trial

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def draw_measurement(canvas: "Figure", title: str, measurement: Measurement, targets: Targets | None) -> None:
    summary = measurement.summary
    headline = f"{summary.completed:,} completed, {summary.failed:,} failed, "
    headline += f"{figure(summary.output_throughput)} output tokens/s"
    if targets:
        headline += f", goodput {figure(summary.goodput)} requests/s"
    if measurement.client and not measurement.client.kept_up:
        headline += " (the client could not keep up)"
    canvas.set_size_inches(12, 6.5)
    canvas.suptitle(f"{drawable(title)}\n{headline}")
    panels = canvas.subplot_mosaic([[*LATENCIES], ["timeline"] * len(LATENCIES)])
    for name, label in LATENCIES.items():
        axes = panels[name]
        if values := latencies(measurement.outcomes, name):
            axes.ecdf([1000 * value for value in values])
        limit = targets.limits.get(name) if targets else None
        if limit:
            axes.axvline(1000 * limit, color="gray", linestyle="--", label="target")
            axes.legend(loc="lower right")
        axes.set(xlabel=f"{label} (ms)", xlim=(0, None), ylim=(0, 1.02))
        axes.locator_params(axis="x", nbins=5)
    panels["ttft"].set_ylabel("share of completed requests")
    _draw_timeline(panels["timeline"], measurement.outcomes, targets)


def _draw_timeline(axes: "Axes", outcomes: Sequence[Outcome], targets: Targets | None) -> None:
    """Against the order of arrival if all came at once."""
    spread = any(outcome.sent for outcome in outcomes)
    styles = {"completed": "C0.", "met the targets": "C0.", "missed a target": "C1.", "failed (when it did)": "C3x"}
    points: dict[str, list[tuple[float, float]]] = {label: [] for label in styles}
    for index, outcome in enumerate(outcomes, start=1):
        label = "completed" if not targets else "met the targets" if targets.met_by(outcome) else "missed a target"
        seconds = outcome.ttft if outcome.ok else outcome.e2el
        points[label if outcome.ok else "failed (when it did)"].append(
            (outcome.sent if spread else index, seconds or 0)
        )
    for label, style in styles.items():
        if points[label]:
            axes.plot(*zip(*points[label], strict=True), style, label=label, clip_on=False)
    axes.set(xlabel="arrival (s)" if spread else "request", ylabel="time to first token (s)", ylim=(0, None))
    if outcomes:
        axes.legend()


def draw_trials(canvas: "Figure", title: str, trials: Sequence[Trial], best: Trial) -> None:
    canvas.set_size_inches(10, 5)
    canvas.suptitle(f"{drawable(title)}\nA filled mark met the targets, and the ring is the choice")
    axes = canvas.subplots()
    at_once = 1.25 * max((trial.rate for trial in trials if trial.rate < math.inf), default=1)
    for index, limits in enumerate(dict.fromkeys(trial.limits for trial in trials)):
        style = {"color": f"C{index}", "marker": "osD^v<>"[index % 7], "linestyle": "none"}
        axes.plot([], [], label=limits.flags, **style)  # type: ignore[arg-type]
        for trial in (trial for trial in trials if trial.limits == limits):
            fill = "full" if trial.summary.targets_met else "none"
            axes.plot(min(trial.rate, at_once), trial.summary.goodput, fillstyle=fill, clip_on=False, **style)  # type: ignore[arg-type]
    axes.plot(min(best.rate, at_once), best.summary.goodput, "ko", markersize=16, fillstyle="none", clip_on=False)
    axes.axline((0, 0), slope=1, color="lightgray", zorder=0)
    if any(trial.rate == math.inf for trial in trials):
        ticks = [tick for tick in axes.get_xticks() if 0 <= tick < 0.9 * at_once]
        axes.set_xticks([*ticks, at_once], [*(f"{tick:g}" for tick in ticks), "all at once"])
    axes.set(xlabel="requests/s sent", ylabel="goodput (requests/s)", xlim=(0, 1.05 * at_once), ylim=(0, None))
    axes.legend(loc="upper left", fontsize="small")


def drawable(title: str) -> str:
    return printable(title).encode(errors="replace").decode()[:140]
