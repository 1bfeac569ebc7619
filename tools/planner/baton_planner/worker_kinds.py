"""What a worker's steps cost and its pools hold, at each tensor parallel size."""

from dataclasses import dataclass, replace
from typing import Any, cast

from baton.checkpoint.model_config import ModelConfig
from baton.core.cache_spec import BLOCK_SIZE, FP8_KV
from baton.core.errors import BatonError
from baton.core.host.machine import GpuMemory
from baton.core.step_cost import StepCost, Window
from baton.engine.kv_cache.capacity import plan_gpu_capacity, pool_configs, transfer_bytes
from baton.engine.kv_cache.groups import PoolConfig
from baton_bench.latency.arithmetic import Arithmetic
from baton_bench.latency.pools import pools_with
from baton_bench.latency.profile import Profile
from baton_planner.config import Tuning
from baton_planner.gpus import DataSheet, estimate_cost

_SPLITS = (1, 2, 4, 8)
# A guess at the largest step's activations, which a real worker measures.
_WORKING_BYTES = 2**30


@dataclass(frozen=True)
class WorkerKind:
    cost: StepCost
    windows: tuple[Window, ...]
    """For the shapes that `cost` is given."""
    pools: tuple[PoolConfig, ...]


def measured_kinds(
    profiles: list[Profile], model: ModelConfig, tuning: Tuning, sizes: set[int]
) -> dict[int, WorkerKind]:
    kinds = {each.tensor_parallel_size: _measured_kind(each, model, tuning) for each in profiles}
    if len(kinds) < len(profiles) or len({(each.hardware, each.kv_dtype) for each in profiles}) > 1:
        raise BatonError("the profiles must share their hardware and --dtype, and differ in --tensor-parallel-size.")
    if lacking := sizes - set(kinds):
        raise BatonError(f"no --profile was fitted with --tensor-parallel-size {min(lacking)}.")
    return kinds


def estimated_kinds(
    sheet: DataSheet, model: ModelConfig, tuning: Tuning, sizes: set[int]
) -> tuple[dict[int, WorkerKind], tuple[str, ...]]:
    """Also why a worker has no fewer GPUs."""
    kinds, faults, memory = {}, {}, int(sheet.memory_gib * 2**30)
    for size in sorted({*_SPLITS, *sizes}):
        try:
            engine = replace(tuning.engine(), dtype="bfloat16", tensor_parallel_size=size)
            model.check_split(engine.split)
        except BatonError:
            if size in sizes:
                raise
            continue
        try:
            working = _WORKING_BYTES + transfer_bytes(model, engine.kv_dtype)
            capacity = plan_gpu_capacity(engine, model, GpuMemory(memory, memory), working)
        except BatonError as error:
            faults[size] = error
            continue
        windows = Arithmetic(model, engine.dtype, engine.kv_dtype, size).windows
        pools = pool_configs(model, capacity, engine.kv_dtype)
        kinds[size] = WorkerKind(estimate_cost(sheet, model, size, engine.kv_dtype), windows, pools)
    if at_fault := sizes & set(faults) or (not kinds and set(faults)):
        raise BatonError(f"on {max(at_fault)} x {sheet.name}, {faults[max(at_fault)]}")
    if not faults or sizes:
        return kinds, ()
    return kinds, (f"A worker takes {min(kinds)} GPUs or more. On {max(faults)}, {faults[max(faults)]}",)


def _measured_kind(profile: Profile, model: ModelConfig, tuning: Tuning) -> WorkerKind:
    size, dtype = (
        profile.tensor_parallel_size,
        cast(Any, "bfloat16" if profile.kv_dtype == FP8_KV else profile.kv_dtype),
    )
    blocks = tuning.num_gpu_blocks_override or profile.kv_tokens // BLOCK_SIZE
    engine = replace(tuning.engine(), device=profile.device, dtype=dtype, tensor_parallel_size=size)
    model.check_split(engine.split)
    windows = Arithmetic(model, dtype, profile.kv_dtype, size).windows if profile.heeds_windows else ()
    return WorkerKind(profile.cost, windows, pools_with(blocks, engine, model))
