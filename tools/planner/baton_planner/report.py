"""A plan as text."""

import math
from collections.abc import Callable, Iterable, Mapping

from rich.console import Console
from rich.table import Column, Table

from baton.core.cache_spec import BLOCK_SIZE, LatentSpec, RecurrentSpec, SlidingWindowSpec
from baton.engine.kv_cache.groups import PoolConfig
from baton_bench.results.report import failures, figure, percent, say, target_flags, verdict
from baton_bench.summary import TARGETED, Targets
from baton_bench.workload import Workload
from baton_planner.deploy import store_replicas
from baton_planner.fleet import Fleet
from baton_planner.search import Plan
from baton_planner.setup import Setup
from baton_planner.sim.replay import Result
from baton_router.placement.snapshot import Kept

_NOTABLE_SHARE = 0.05
_SETTLING_LIFETIMES = 10
_KEPT: dict[str, str] = {
    Kept.NO_PREFILL_POOL: "there was no prefill worker at the time",
    Kept.NO_PATH: "they fit only one pool's workers, or the store was too slow to use",
    Kept.FEW_TOKENS: "fewer than --min-handoff-tokens were uncached",
    Kept.SHARED_CORES: "the decode worker was busy, and a prefill worker would have taken its cores",
    Kept.DECODE_FULL: "every decode worker was full, so a prefill worker streamed the answer",
    Kept.SLOW_LINK: "the KV's trip at --network-gbps would have cost more than it saved",
    Kept.PREFILL_BUSY: "the prefill pool's queue was too long",
    Kept.DECODE_QUICKER: "a decode worker had more of the prompt, or more GPUs",
}


def describe_hardware(setup: Setup) -> str:
    source = "an ESTIMATE from its data sheet" if setup.is_estimate else "fitted by `baton bench latency`"
    cores = f", {setup.threads} cores {'shared by all workers' if setup.is_local else 'a worker'}"
    network = f"{setup.network_bytes_per_second * 8 / 1e9:g} Gbit/s a rank"
    network += f" and {setup.host_bytes_per_second * 8 / 1e9:g} a host" * (setup.host_bytes_per_second < math.inf)
    return f"{setup.hardware}{cores * (setup.device == 'cpu')} ({source}), {network}"


def describe_pools(setup: Setup, fleets: Iterable[Fleet]) -> list[str]:
    def holding(pool: PoolConfig) -> str:
        if isinstance(pool.spec, RecurrentSpec):
            return f"{pool.num_blocks:,} recurrent states"
        if isinstance(pool.spec, SlidingWindowSpec):
            return f"{pool.num_blocks:,} blocks of {BLOCK_SIZE} tokens for windows of {pool.spec.window:,}"
        kind = "full attention"
        if isinstance(pool.spec, LatentSpec):
            kind = "latents" + " with an indexer's keys" * bool(pool.spec.index_dim)
        return f"{pool.num_blocks * BLOCK_SIZE:,} tokens of {kind}"

    return [
        f"A worker{f' (TP {size})' * (size > 1)} holds {' and '.join(map(holding, setup.kinds[size].pools))}. "
        f"Its longest request is {setup.longest_request(size):,} tokens."
        for size in sorted({size for fleet in fleets for size in fleet.splits})
    ]


def describe_trial(result: Result) -> str:
    verdict = f"{percent(result.summary.share_met)} met the targets" if result.is_whole else "given up"
    causes = (
        f"{count:,} " + (name if name == "failed" else f"missed {name.upper()}")
        for name, count in result.missed.items()
    )
    return verdict + (f": {', '.join(causes)}" if result.missed else "")


def print_fleets(setup: Setup, results: Mapping[str, Result]) -> None:
    def latency(name: str) -> Callable[[Result], str]:
        def cell(result: Result) -> str:
            spread = getattr(result.summary, name)
            return " / ".join(figure(1000 * each) for each in (spread.p50, spread.p90, spread.p99)) if spread else "-"

        return cell

    def store(result: Result) -> str:
        if not (gib := result.fleet.store_gib):
            return "none"
        return f"{gib:,g} GiB" if setup.is_local else "{} x {} GiB".format(*store_replicas(setup, result))

    def gpus(result: Result) -> str:
        used = [sum(count * result.fleet.sizes[role] for role, count in each.items()) for _, each in result.history]
        return f"{min(used)} to {max(used)}" if min(used) < max(used) else str(used[0])

    unit = "GPU" if setup.device == "cuda" else "worker"
    rows: dict[str, Callable[[Result], str]] = {
        "fleet": lambda result: f"autoscaled from {result.fleet}" if result.fleet.scaling else str(result.fleet),
        f"{unit}s": gpus,
        f"{unit}-hours": lambda result: figure(result.gpu_hours),
        "store": store,
        "met the targets": lambda result: percent(result.summary.share_met),
        "failed": lambda result: f"{result.summary.failed:,}",
        "goodput, requests/s": lambda result: figure(result.summary.goodput),
        "output tokens/s": lambda result: figure(result.summary.output_throughput),
        **{f"{name.upper()} p50 / p90 / p99, ms": latency(name) for name in TARGETED},
        "prompt tokens cached": lambda result: percent(result.hit_rate),
        "requests handed off": lambda result: percent(result.handoffs / result.summary.requests),
        "preemptions": lambda result: f"{result.preemptions:,}",
        "time busy": lambda result: " and ".join(map(percent, result.busy_share.values())),
    }
    table = Table("simulated", *(Column(title, justify="right") for title in results), box=None, pad_edge=False)
    for title, cell in rows.items():
        table.add_row(title, *map(cell, results.values()))
    say("")
    Console(width=120).print(table)
    for title, result in results.items():
        if lines := [*failures(result.summary), *_warnings(result)]:
            say("", *[f"{title}:"] * (len(results) > 1), *lines)


def conclusion(plan: Plan, setup: Setup, targets: Targets, rate: float) -> list[str]:
    best, unit = plan.best, "GPU" if setup.device == "cuda" else "worker"
    other = plan.colocated if best is plan.disaggregated else plan.disaggregated
    kinds = ("Disaggregated", "colocated") if best is plan.disaggregated else ("Colocated", "disaggregated")
    if not best.meets_targets:
        lines = [f"No fleet that was tried within the budget meets the targets. The nearest is {best.fleet}."]
        lines += verdict(best.summary, targets)
        if share := plan.load_share:
            lines.append(f"It meets yours at {percent(share)} of the load, {figure(share * rate)} requests a second.")
        return lines
    if not other:
        against = "Two pools need room for a worker each, and with --kv-transfer store a store"
    elif not other.meets_targets:
        against = f"No {kinds[1]} fleet that was tried within the budget does"
    elif other.fleet.gpus > best.fleet.gpus:
        against = f"The best {kinds[1]} fleet needs {other.fleet.gpus}"
    else:
        against = f"A {kinds[1]} fleet needs as many, and {'is no better' if best is plan.colocated else 'misses more'}"
    amount = f"{best.fleet.gpus} {unit}{'s' * (best.fleet.gpus > 1)}"
    return [f"{kinds[0]} wins: {best.fleet} meets {target_flags(targets)} on {amount}. {against}."]


def doubts(workload: Workload, best: Result, targets: Targets) -> list[str]:
    """Over a short time, a fleet that falls behind may still meet the targets."""
    if not workload.duration:
        return ["The requests came all at once. Give --request-rate to plan for steady traffic."]
    settles = _SETTLING_LIFETIMES * max(targets.target_ttft, best.summary.e2el.p50 if best.summary.e2el else 0)
    if workload.duration >= settles or not best.meets_targets:
        return []
    return [
        f"The requests came over {figure(workload.duration)} s, and queues may take {figure(settles)} s to settle. "
        "Steady traffic at this rate may need more; plan with more requests."
    ]


def _warnings(result: Result) -> list[str]:
    lines, summary = [], result.summary
    if (share := result.recomputed_tokens / max(1, summary.prompt_tokens)) >= _NOTABLE_SHARE:
        lines.append(f"{percent(share)} of prompt tokens were computed twice: the network or the store lost their KV.")
    for reason, count in result.not_handed_off.items() if any(each["prefill"] for _, each in result.history) else ():
        lines.append(f"{count:,} prompts were not handed off: {_KEPT[reason]}.")
    return lines
