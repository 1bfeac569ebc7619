"""Simulated: the requests a second that two pools and a colocated fleet serve in target, on the same H100s.

python -m benchmarks.plan_pools [--azure FILE.csv] [--mooncake FILE.jsonl] [--only "70B tight"] [--processes 2]
"""

import argparse
import itertools
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean

from baton.checkpoint.files import read_json
from baton.checkpoint.parse import parse_model_config
from baton_bench.summary import Targets
from baton_bench.workload import Workload, WorkloadConfig, at_rate, load_workload
from baton_planner.config import HardwareConfig, Tuning
from baton_planner.fleet import FIXED_CHUNKS, NO_STEP_TARGET, STORE_GIB_PER_GPU, Fleet
from baton_planner.setup import Setup, make_setup
from baton_planner.sim.replay import replay
from baton_planner.sim.traffic import make_traffic

HARDWARE = HardwareConfig(gpu="h100", network_gbps=25, host_gbps=200)
# The traces have fewer, so that a run's requests last long enough for queues to show.
GPUS, TRACE_GPUS = {"70B": 24, "8B": 8}, {"70B": 16, "8B": 4}
SIZES = {"70B": (8, 4, 2), "8B": (1, 2, 4)}
TARGETS = {"70B tight": (3, 0.025), "70B loose": (5, 0.06), "8B tight": (2, 0.015), "8B loose": (5, 0.06)}
SEEDS, SECONDS, MOST_REQUESTS, MOST_OF_A_TRACE = 3, 120, 3000, 1500
FEWEST_REQUESTS = 200
# Rates are searched on a scale of these steps. A fleet that misses the targets at a tenth of a request a second has 0.
STEP, LOWEST = 1.01, -232


@dataclass(frozen=True)
class Case:
    row: str
    workload: str
    path: str | None

    @property
    def model(self) -> str:
        return self.row.split()[0]


@cache
def setup_of(model: str) -> Setup:
    config = read_json(Path(__file__).with_name(f"llama-3.1-{model.lower()}.json"))
    return make_setup(parse_model_config(config), HARDWARE, Tuning(), set(SIZES[model]))


@cache
def requests_of(path: str | None, seed: int) -> Workload:
    """Each seed has its own stretch of a trace."""
    if not path:
        lengths = {"random_input_len": 8000, "random_output_len": 500, "num_prompts": MOST_REQUESTS, "seed": seed}
        return load_workload(WorkloadConfig(**lengths, random_range_ratio=0.5), len)  # type: ignore[arg-type]
    whole = load_workload(WorkloadConfig(dataset_path=path), len)
    return replace(whole, items=whole.items[seed * MOST_OF_A_TRACE :][:MOST_OF_A_TRACE])


@cache
def meets(case: Case, fleet: Fleet, seed: int, level: int) -> bool:
    rate, whole, (ttft, tpot) = STEP**level, requests_of(case.path, seed), TARGETS[case.row]
    count = max(FEWEST_REQUESTS, round(SECONDS * rate))
    workload = at_rate(replace(whole, items=whole.items[:count]), rate, WorkloadConfig(seed=seed))
    fleet = replace(fleet, store_gib=STORE_GIB_PER_GPU * fleet.gpus * any(item.prefix_ids for item in whole.items))
    targets = Targets(target_ttft=ttft, target_tpot=tpot)
    return replay(setup_of(case.model), fleet, make_traffic(workload), targets, gives_up=True).meets_targets


def highest(case: Case, fleet: Fleet, seed: int, guess: int, stride: int) -> int:
    """The level of the highest rate in target. Strides double away from the guess, and then halve."""
    passed = meets(case, fleet, seed, guess)
    step = stride if passed else -stride
    while guess + step > LOWEST and meets(case, fleet, seed, guess + step) == passed:
        guess, step = guess + step, 2 * step
    low, high = sorted((guess, max(LOWEST, guess + step)))
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if meets(case, fleet, seed, middle) else (low, middle)
    return low


def best_of(case: Case, fleets: list[Fleet], guess: int, stride: int) -> tuple[Fleet, list[int]]:
    """The first seed chooses among the fleets, and every seed measures that one."""
    best, level = fleets[0], highest(case, fleets[0], 0, guess, stride)
    for fleet in fleets[1:]:
        if meets(case, fleet, 0, level + 1):
            best, level = fleet, highest(case, fleet, 0, level + 1, 4)
    return best, [level, *(highest(case, best, seed, level, 2) for seed in range(1, SEEDS))]


def compare(case: Case) -> str:
    gpus, sizes = (TRACE_GPUS if case.path else GPUS)[case.model], SIZES[case.model]
    paced, by_time = best_of(case, [Fleet(0, gpus // size, decode_gpus=size) for size in sizes], 250, 32)
    shapes = itertools.product(sorted(sizes, key=lambda size: size != paced.decode_gpus), FIXED_CHUNKS["cuda"])
    fixed = [Fleet(0, gpus // n, decode_gpus=n, chunk=chunk, step_target=NO_STEP_TARGET) for n, chunk in shapes]
    tuned, by_chunk = best_of(case, fixed, by_time[0], 4)
    pools = [
        Fleet((gpus - decode) // prefill_size, decode // decode_size, prefill_size, decode_size)
        for decode in sorted(range(1, gpus), key=lambda each: abs(each - gpus / 3))
        for prefill_size, decode_size in itertools.product(sorted(sizes), sorted(sizes, reverse=True))
        if not ((gpus - decode) % prefill_size or decode % decode_size) and prefill_size <= decode_size
    ]
    split, apart = best_of(case, pools, by_time[0], 8)

    def rates(levels: list[int]) -> list[float]:
        return [STEP**level * (level > LOWEST) for level in levels]

    def ratio(levels: list[int]) -> str:
        if not all(colocated):
            return "-"
        each = [own / other for own, other in zip(rates(levels), colocated, strict=True)]
        return f"{fmean(rates(levels)) / fmean(colocated):.2f} ({min(each):.2f})"

    colocated = rates([*map(max, by_time, by_chunk)])
    cells = [
        f"{case.row}, {case.workload}",
        f"{fmean(rates(by_chunk)):.1f} ({tuned.decode} x TP{tuned.decode_gpus}, {tuned.chunk})",
        f"{fmean(rates(by_time)):.1f} ({paced.decode} x TP{paced.decode_gpus})",
        f"{fmean(rates(apart)):.1f} ({split.prefill} x TP{split.prefill_gpus}, {split.decode} x TP{split.decode_gpus})",
        ratio(apart),
        ratio(apart if apart[0] > by_time[0] else by_time),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--azure", "--mooncake", "--only"):
        parser.add_argument(name)
    parser.add_argument("--processes", type=int)
    given = parser.parse_args()
    traces = {"Azure": given.azure, "Mooncake": given.mooncake}
    workloads = {"fixed": None} | {name: path for name, path in traces.items() if path}
    cases = [Case(row, *each) for each in workloads.items() for row in TARGETS]
    print("| Case | Colocated, best chunk | Colocated, default | Two pools | Two pools / colocated | Best default |")
    print("|---" * 6 + "|")
    with ProcessPoolExecutor(given.processes) as pool:
        for line in pool.map(compare, [each for each in cases if (given.only or "") in f"{each.row}, {each.workload}"]):
            print(line, flush=True)


if __name__ == "__main__":
    main()
