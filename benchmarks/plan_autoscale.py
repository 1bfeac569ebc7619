"""Simulated: the autoscaler against every fixed ratio, on a load whose mix shifts from long prompts to long answers.

python -m benchmarks.plan_autoscale [gradual] [sudden]
"""

import math
import random
import sys
from collections.abc import Callable, Iterable

from baton_bench.summary import Targets
from baton_bench.workload import Item, Workload
from baton_planner.choice import choose_fleets
from baton_planner.config import FleetChoice, HardwareConfig, Tuning
from baton_planner.fleet import Fleet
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


def show(label: str, result: Result | None) -> None:
    figures = f"under {Targets.target_share:.0%} met the targets"
    if result:
        figures = f"{result.fleet}, {result.summary.share_met:.2%} met the targets in {result.gpu_hours:.2f} GPU-hours"
    print(f"  {label}: {figures}", flush=True)


def compare(shift: str) -> None:
    """Fixed fleets grow from the autoscaler's mean size, rounded down, until a ratio meets the targets as often."""
    setup = make_setup(LLAMA_8B, HardwareConfig(gpu="l40s"), Tuning())
    traffic = make_traffic(shifting_load(SHIFTS[shift]))
    print(f"A {shift} shift: {len(traffic.prompts):,} requests, and a budget of {BUDGET} L40S")

    def fleet(prefill: int, decode: int, *, autoscale: bool = False) -> Fleet:
        choice = FleetChoice(prefill=prefill, decode=decode, gpu_budget=BUDGET, autoscale=autoscale)
        return choose_fleets(choice, setup, Targets())

    def best_of(fleets: Iterable[Fleet]) -> Result | None:
        """A replay is given up once it cannot match the best so far."""
        best = None
        for each in fleets:
            targets = Targets(target_share=best.summary.share_met) if best else Targets()
            if (result := replay(setup, each, traffic, targets, gives_up=True)).meets_targets:
                best = result
        return best

    show("Autoscaled from", scaled := replay(setup, fleet(*START, autoscale=True), traffic, Targets()))
    for gpus in range(int(scaled.gpu_hours * 3600 / scaled.summary.duration), BUDGET + 1):
        evenest_first = sorted(range(1, gpus), key=lambda prefill, gpus=gpus: abs(gpus - 2 * prefill))
        show(f"The best ratio on {gpus}", best := best_of(fleet(each, gpus - each) for each in evenest_first))
        show(f"Colocated on {gpus}", best_of([fleet(0, gpus)]))
        if best and best.summary.share_met >= scaled.summary.share_met:
            break


if __name__ == "__main__":
    for name in sys.argv[1:] or SHIFTS:
        compare(name)
