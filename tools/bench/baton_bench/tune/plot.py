"""A search's trials as a picture."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from baton_bench.results.plots import drawable
from baton_bench.tune.search import Trial

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
