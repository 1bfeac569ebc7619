"""Figures as pictures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from baton.core.host.terminal import printable
from baton_bench.measurement import Measurement
from baton_bench.results.report import LATENCIES, figure
from baton_bench.summary import Outcome, Targets, latencies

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


def drawable(title: str) -> str:
    return printable(title).encode(errors="replace").decode()[:140]
