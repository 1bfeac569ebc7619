"""Simulated: the autoscaler against colocated fleets, on a load whose mix shifts from long prompts to long answers.

python -m benchmarks.plan_autoscale [gradual] [sudden]
"""

import math
import random
import sys
from collections.abc import Callable
from dataclasses import replace

from baton_bench.summary import Targets
from baton_bench.workload import Item, Workload
from baton_planner.choice import choose_fleets
from baton_planner.config import FleetChoice, HardwareConfig, Tuning
from baton_planner.setup import make_setup
from baton_planner.sim.replay import Result, replay
from baton_planner.sim.traffic import make_traffic
from benchmarks.plan_placement import LLAMA_8B

SECONDS, RATE, BUDGET, START = 7200, 3, 12, (4, 4)
DOCUMENT, CHAT = (8000, 100), (1000, 2000)
SHIFTS: dict[str, Callable[[float], float]] = {
    "gradual": lambda progress: (1 - math.cos(math.pi * progress)) / 2,
    "sudden": lambda progress: float(progress > 0.5),
}


def shifting_load(chat_share: Callable[[float], float]) -> Workload:
    chance, items, now = random.Random(0), [], 0.0
    while now < SECONDS:
        lengths = CHAT if chance.random() < chat_share(now / SECONDS) else DOCUMENT
        items.append(Item(now, *(round(length * chance.uniform(0.5, 1.5)) for length in lengths)))
        now += chance.expovariate(RATE)
    return Workload(tuple(items))


def compare(shift: str) -> None:
    """Colocated fleets grow from the autoscaler's mean size, rounded down, until one meets the targets as often."""
    setup = make_setup(LLAMA_8B, HardwareConfig(gpu="l40s"), Tuning())
    traffic = make_traffic(shifting_load(SHIFTS[shift]))
    print(f"A {shift} shift: {len(traffic.prompts):,} requests, and a budget of {BUDGET} L40S")

    def run(label: str, choice: FleetChoice) -> Result:
        result = replay(setup, choose_fleets(choice, setup, Targets()), traffic, Targets(), gives_up=True)
        figures = f"{result.summary.share_met:.2%} met the targets in {result.gpu_hours:.2f} GPU-hours"
        print(f"  {label}: {figures if result.is_whole else 'given up'}", flush=True)
        return result

    scaling = FleetChoice(prefill=START[0], decode=START[1], gpu_budget=BUDGET, autoscale=True)
    run("Autoscaled", scaling)
    scaled = run("Autoscaled, with --min-prefill 0", replace(scaling, min_prefill=0))
    for gpus in range(int(scaled.gpu_hours * 3600 / scaled.summary.duration), BUDGET + 1):
        fixed = run(f"Colocated on {gpus}", FleetChoice(decode=gpus))
        if fixed.is_whole and fixed.summary.share_met >= scaled.summary.share_met:
            break


if __name__ == "__main__":
    for name in sys.argv[1:] or SHIFTS:
        compare(name)
