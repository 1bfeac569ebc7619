"""What every fleet in a plan has in common: the model on its hardware, the network and the flags."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from baton.checkpoint.model_config import ModelConfig
from baton.config.engine import TOKEN_BUDGET
from baton.core.cache_spec import BLOCK_SIZE, FP8_KV, CacheGroup, RecurrentSpec, SlidingWindowSpec
from baton.core.errors import BatonError
from baton.engine.kv_cache.capacity import longest_request
from baton_bench.config import user_path
from baton_bench.latency.profile import read_profile
from baton_planner.config import HardwareConfig, Tuning
from baton_planner.gpus import choose_gpu
from baton_planner.worker_kinds import WorkerKind, estimated_kinds, measured_kinds

GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Setup:
    hardware: str
    is_estimate: bool
    device: str
    threads: int
    kinds: Mapping[int, WorkerKind]
    """By tensor parallel size."""
    max_len: int
    kv_dtype: str
    groups: tuple[CacheGroup, ...]
    network_bytes_per_second: float
    """Of a rank."""
    host_bytes_per_second: float
    gpus_per_host: int
    network_latency: float
    tuning: Tuning
    is_local: bool = False
    notes: tuple[str, ...] = ()

    @property
    def token_budget(self) -> int:
        return self.tuning.max_num_batched_tokens or TOKEN_BUDGET[self.device]

    @property
    def kv_bytes(self) -> int:
        """What a token adds to the store, at most: its KV in every group, and its share of a state's checkpoint."""
        pools = next(iter(self.kinds.values())).pools
        return sum(
            size // (pool.checkpoint_interval if isinstance(pool.spec, RecurrentSpec) else BLOCK_SIZE)
            for pool, size in zip(pools, self.block_bytes(), strict=True)
        )

    @property
    def shortest_window(self) -> int:
        """Of those whose blocks are freed, or else the longest request."""
        windows = [group.spec.window for group in self.groups if isinstance(group.spec, SlidingWindowSpec)]
        return min(windows, default=self.max_len)

    def longest_request(self, gpus: int) -> int:
        return min(self.max_len, self.kinds[gpus].pools[0].num_blocks * BLOCK_SIZE)

    def block_bytes(self, block_size: int = BLOCK_SIZE) -> list[int]:
        """Of each cache group in the store. A state is as large whatever the size of a block."""
        return [
            group.block_bytes(self.kv_dtype)
            * (1 if isinstance(group.spec, RecurrentSpec) else block_size // BLOCK_SIZE)
            for group in self.groups
        ]


def make_setup(model: ModelConfig, hardware: HardwareConfig, tuning: Tuning, sizes: set[int] | None = None) -> Setup:
    """`sizes` are tensor parallel sizes that must be there. With none, some of the usual ones must."""
    max_len = longest_request(tuning.engine(), model)
    profiles = [read_profile(user_path(path), model) for path in hardware.profile]
    notes: tuple[str, ...] = ()
    kv_dtype: str
    if profiles:
        first, kinds = profiles[0], measured_kinds(profiles, model, tuning, sizes or set())
        name, device, threads, kv_dtype = first.hardware, first.device, first.threads, first.kv_dtype
        if (kv_dtype == FP8_KV) != (tuning.kv_cache_dtype == "fp8"):
            raise BatonError("give --kv-cache-dtype fp8 if the profile was fitted with it, and only then.")
    else:
        sheet = choose_gpu(hardware)
        kinds, notes = estimated_kinds(sheet, model, tuning, sizes or set())
        name, device, threads, kv_dtype = sheet.name, "cuda", 1, replace(tuning.engine(), dtype="bfloat16").kv_dtype
    if hardware.local and (device != "cpu" or len(profiles) > 1):
        raise BatonError("--local is for workers that share a CPU; give it one --profile from that machine.")
    return Setup(
        hardware=name,
        is_estimate=not profiles,
        device=device,
        threads=threads,
        kinds=dict(sorted(kinds.items())),
        max_len=max_len,
        kv_dtype=kv_dtype,
        groups=model.cache_groups,
        network_bytes_per_second=hardware.network_gbps * 1e9 / 8,
        host_bytes_per_second=(hardware.host_gbps or math.inf) * 1e9 / 8,
        gpus_per_host=hardware.gpus_per_host,
        network_latency=hardware.network_latency,
        tuning=tuning,
        is_local=hardware.local,
        notes=notes,
    )
