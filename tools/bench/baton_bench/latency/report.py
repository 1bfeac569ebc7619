"""Timed steps beside the roofline, as a table and as a picture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table

from baton.core.step_cost import Shape
from baton_bench.latency.arithmetic import Arithmetic
from baton_bench.latency.roofline import Roofline
from baton_bench.results.plots import drawable
from baton_bench.results.report import figure, say

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SIZES = {"decode": "streams", "prefill": "prompt tokens"}


@dataclass(frozen=True, kw_only=True)
class Row:
    phase: str
    tokens: int
    seconds: float
    tokens_per_second: float
    bytes_per_second: float
    flops_per_second: float
    roofline_share: float
    bound: str


def judge_steps(seconds: Mapping[Shape, float], work: Arithmetic, roofline: Roofline) -> tuple[Roofline, list[Row]]:
    """Where Baton itself beats the libraries, the roofline rises to it."""
    for shape, taken in seconds.items():
        roofline = roofline.raised_to(work.bytes_read(shape) / taken, work.flops(shape) / taken, "Baton")
    rows = []
    for shape, taken in seconds.items():
        bandwidth, flops = work.bytes_read(shape) / taken, work.flops(shape) / taken
        share, bound = max((bandwidth / roofline.bandwidth.rate, "memory"), (flops / roofline.flops.rate, "compute"))
        row = Row(
            phase="prefill" if shape.pairs else "decode",
            tokens=shape.tokens,
            seconds=taken,
            tokens_per_second=shape.tokens / taken,
            bytes_per_second=bandwidth,
            flops_per_second=flops,
            roofline_share=share,
            bound=bound,
        )
        rows.append(row)
    return roofline, rows


def print_sweep(roofline: Roofline, rows: Sequence[Row]) -> None:
    peaks = (roofline.bandwidth, "GB/s"), (roofline.flops, "GFLOP/s")
    say("Roofline: " + ", ".join(f"{figure(peak.rate / 1e9)} {unit} ({peak.source})" for peak, unit in peaks))
    for phase, size in _SIZES.items():
        titles = size.rjust(13), "step, ms", "tokens/s", "GB/s", "GFLOP/s", "of roofline", "bound by"
        table = Table(*(Column(title, justify="right") for title in titles), box=None, pad_edge=False)
        for row in (row for row in rows if row.phase == phase):
            rates = 1000 * row.seconds, row.tokens_per_second, row.bytes_per_second / 1e9, row.flops_per_second / 1e9
            table.add_row(str(row.tokens), *map(figure, rates), f"{row.roofline_share:.0%}", row.bound)
        say("")
        Console(width=120).print(table)


def draw_sweep(canvas: "Figure", title: str, rows: Sequence[Row]) -> None:
    canvas.set_size_inches(10, 4.5)
    canvas.suptitle(drawable(title))
    for axes, (phase, size) in zip(canvas.subplots(1, 2), _SIZES.items(), strict=True):
        own = [row for row in rows if row.phase == phase]
        sizes = [row.tokens for row in own]
        axes.plot(sizes, [row.tokens_per_second / row.roofline_share for row in own], "--", c="gray", label="roofline")
        axes.plot(sizes, [row.tokens_per_second for row in own], "o-", label="Baton")
        axes.set(title=phase, xlabel=f"{size} in a step", ylabel="tokens/s", xscale="log", ylim=(0, None))
        axes.set_xticks(sizes, map(str, sizes))
        axes.minorticks_off()
        axes.legend()
