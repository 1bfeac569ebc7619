"""Simulated: how near each routing policy comes to the hit rate of one pooled cache, on 64 colocated H100 workers.

python -m benchmarks.plan_placement mooncake-conversation.jsonl [POLICY...]
"""

import sys
import time
from collections import OrderedDict
from itertools import takewhile
from pathlib import Path

from baton.checkpoint.files import read_json
from baton.checkpoint.parse import parse_model_config
from baton.core.cache_spec import BLOCK_SIZE
from baton_bench.summary import Targets
from baton_bench.workload import Workload, WorkloadConfig, load_workload
from baton_planner.config import HardwareConfig, Tuning
from baton_planner.fleet import Fleet
from baton_planner.setup import make_setup
from baton_planner.sim.replay import replay
from baton_planner.sim.traffic import make_traffic

LLAMA_8B = parse_model_config(read_json(Path(__file__).with_name("llama-3.1-8b.json")))
WORKERS, KV_TOKENS = 64, 480_000


def pooled_hit_rate(workload: Workload, tokens: int) -> float:
    """Of one LRU cache that holds only prompts, has each the moment that it arrives, and also hits partial blocks."""
    cache: OrderedDict[int, None] = OrderedDict()
    hits = 0
    for item in workload.items:
        blocks = len([*takewhile(cache.__contains__, item.prefix_ids)])
        hits += min(item.prompt_tokens, blocks * workload.prefix_block)
        for block in reversed(item.prefix_ids):
            cache[block] = cache.pop(block, None)
        while len(cache) > tokens // workload.prefix_block:
            cache.popitem(last=False)
    return hits / sum(item.prompt_tokens for item in workload.items)


def main(trace: str, *policies: str) -> None:
    workload = load_workload(WorkloadConfig(dataset_path=trace), len)
    for kv_tokens in (KV_TOKENS, KV_TOKENS // 3):
        pooled = pooled_hit_rate(workload, WORKERS * kv_tokens)
        print(f"{WORKERS} workers of {kv_tokens:,} tokens: one pooled cache hits {pooled:.1%}")
        for policy in policies or ("prefix-aware", "least-loaded"):
            blocks, start = kv_tokens // BLOCK_SIZE, time.perf_counter()
            tuning = Tuning(num_gpu_blocks_override=blocks, gpu_memory_utilization=0.98, routing_policy=policy)
            setup = make_setup(LLAMA_8B, HardwareConfig(gpu="h100"), tuning, {1})
            result = replay(setup, Fleet(0, WORKERS), make_traffic(workload), Targets())
            print(
                f"  {policy}: {result.hit_rate:.1%}, which is {result.hit_rate / pooled:.0%} of that; mean TTFT "
                f"{1000 * result.summary.ttft.mean:.0f} ms, {result.summary.failed} failed; replayed in "
                f"{time.perf_counter() - start:.0f} s"
            )


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
