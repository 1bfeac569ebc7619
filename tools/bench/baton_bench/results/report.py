"""Figures as text."""

import math
import sys
from dataclasses import astuple

from rich.console import Console
from rich.table import Column, Table

from baton.config.engine import flag
from baton.core.host.terminal import printable
from baton_bench.measurement import Measurement
from baton_bench.summary import Summary, Targets
from baton_bench.workload import Workload

LATENCIES = {
    "ttft": "time to first token",
    "itl": "time between tokens",
    "tpot": "time per output token",
    "e2el": "end to end",
}
LONGEST_GAP = {"max_itl": "a request's longest gap"}
_MOST_CAUSES = 10


def say(*lines: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable("\n".join(lines)).encode(encoding, "replace").decode(encoding), flush=True)


def describe(workload: Workload) -> str:
    items = workload.items
    prompt = sum(item.prompt_tokens for item in items) / len(items)
    output = sum(item.output_tokens for item in items) / len(items)
    return f"{len(items):,} requests of {prompt:,.0f} prompt and {output:,.0f} output tokens on average"


def pace(workload: Workload) -> str:
    if not workload.duration:
        return "all at once"
    return f"over {workload.duration:,.1f} s ({figure(workload.request_rate)} a second)"


def figure(value: float) -> str:
    """At least three digits, and no exponent."""
    if not 0 < value < math.inf:
        return f"{value:g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def percent(share: float) -> str:
    """Rounded down, so that a share that misses a target never seems to meet it."""
    return f"{math.floor(round(1000 * share, 6)) / 10:g}%"


def target_flags(targets: Targets) -> str:
    return " ".join(f"{flag('target_' + name)} {limit:g}" for name, limit in targets.limits.items())


def print_measurement(measurement: Measurement, targets: Targets | None) -> None:
    summary = measurement.summary
    cached = f" ({summary.cached_tokens:,} cached)" if summary.cached_tokens else ""
    say(
        "",
        f"requests    {summary.completed:,} completed and {summary.failed:,} failed in {figure(summary.duration)} s",
        f"tokens      {summary.prompt_tokens:,} prompt{cached}, {summary.output_tokens:,} output",
        f"throughput  {figure(summary.request_throughput)} requests/s, {figure(summary.output_throughput)} output "
        f"tokens/s, {figure(summary.total_token_throughput)} total tokens/s",
    )
    if targets:
        say(f"goodput     {figure(summary.goodput)} requests/s")
    if summary.completed:
        columns = (Column(title, justify="right") for title in ("mean", "median", "p90", "p99", "max"))
        unit = "milliseconds" + f", of the {summary.completed:,} completed" * bool(summary.failed)
        table = Table(unit, *columns, box=None, pad_edge=False)
        longest = LONGEST_GAP if targets and targets.target_max_itl else {}
        for name, title in (LATENCIES | longest).items():
            if spread := getattr(summary, name):
                table.add_row(title, *(f"{1000 * seconds:,.1f}" for seconds in astuple(spread)))
        say("")
        Console(width=120).print(table)
    if summary.failed:
        say("", *failures(summary))
    if targets:
        say("", *verdict(summary, targets))
    if measurement.notes:
        say("", *measurement.notes)


def failures(summary: Summary) -> list[str]:
    causes = list(summary.errors.items())
    lines = [f"{count:>7,} failed: {cause}" for cause, count in causes[:_MOST_CAUSES]]
    if others := sum(count for _, count in causes[_MOST_CAUSES:]):
        lines.append(f"{others:>7,} failed of other causes")
    return lines


def verdict(summary: Summary, targets: Targets) -> list[str]:
    share = f"{percent(summary.share_met)} of requests met {target_flags(targets)}"
    state = "met" if summary.targets_met else "NOT met"
    lines = [f"The targets are {state}: {share}, and {100 * targets.target_share:g}% must."]
    if summary.nearest_targets is None:
        lines.append("No looser ones are met either, since too many requests failed.")
    elif not summary.targets_met:
        lines.append(f"The nearest that are met: {target_flags(summary.nearest_targets)}")
    return lines
