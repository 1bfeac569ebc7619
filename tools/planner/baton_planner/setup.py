"""What every fleet in a plan has in common: the model on its hardware, the network and the flags."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from baton.checkpoint.model_config import ModelConfig
from baton.config.engine import PREFILL_BUDGET
from baton.core.cache_spec import BLOCK_SIZE
from baton.core.errors import BatonError
from baton.core.machine import GpuMemory
from baton.engine.kv_cache.capacity import MAX_QUEUED_SAVE_BYTES, longest_request, plan_gpu_capacity
from baton_bench.config import user_path
from baton_bench.latency.profile import Profile, read_profile
from baton_decode import ROLE as DECODE
from baton_planner.config import HardwareConfig, Tuning
from baton_planner.cost import StepCost
from baton_planner.gpus import DataSheet, choose_gpu, estimate_cost

GIB = 2**30
_SPLITS = (1, 2, 4, 8)
# A guess at the largest step's activations, which a real worker measures.
_WORKING_BYTES = GIB


@dataclass(frozen=True)
class WorkerKind:
    cost: StepCost
    kv_tokens: int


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
    kv_bytes: int
    """For each token."""
    network_bytes_per_second: float
    network_latency: float
    tuning: Tuning
    is_local: bool = False
    notes: tuple[str, ...] = ()

    def default_budget(self, role: str) -> int:
        return int(getattr(DECODE.token_budget if role == "decode" else PREFILL_BUDGET, self.device))

    def token_budget(self, role: str) -> int:
        """`role` may also be "colocated". A prefill worker's queue for the store must hold two steps' KV."""
        room = MAX_QUEUED_SAVE_BYTES // (2 * self.kv_bytes * BLOCK_SIZE) * BLOCK_SIZE
        default = self.default_budget(role)
        return self.tuning.max_num_batched_tokens or (min(default, max(1, room)) if role == "prefill" else default)


def make_setup(model: ModelConfig, hardware: HardwareConfig, tuning: Tuning, sizes: set[int] | None = None) -> Setup:
    """`sizes` are tensor parallel sizes that must be there. With none, some of the usual ones must."""
    max_len = longest_request(tuning.engine(), model)
    profiles = [read_profile(user_path(path), model) for path in hardware.profile]
    notes: tuple[str, ...] = ()
    if profiles:
        first, kinds = profiles[0], _measured_kinds(profiles, sizes or set())
        name, device, threads, kv_dtype = first.hardware, first.device, first.threads, first.kv_dtype
    else:
        gpu_info = choose_gpu(hardware)
        kinds, notes = _estimated_kinds(gpu_info, model, tuning, sizes or set())
        name, device, threads, kv_dtype = gpu_info.name, "cuda", 1, "bfloat16"
    if hardware.local and (device != "cpu" or len(profiles) > 1):
        raise BatonError("--local is for workers that share a CPU; give it one --profile from that machine.")
    if blocks := tuning.num_gpu_blocks_override:
        kinds = {size: replace(kind, kv_tokens=blocks * BLOCK_SIZE) for size, kind in kinds.items()}
    return Setup(
        hardware=name,
        is_estimate=not profiles,
        device=device,
        threads=threads,
        kinds=dict(sorted(kinds.items())),
        max_len=max_len,
        kv_dtype=kv_dtype,
        kv_bytes=model.kv_bytes_per_token(kv_dtype),
        network_bytes_per_second=hardware.network_gbps * 1e9 / 8,
        network_latency=hardware.network_latency,
        tuning=tuning,
        is_local=hardware.local,
        notes=notes,
    )


def _measured_kinds(profiles: list[Profile], sizes: set[int]) -> dict[int, WorkerKind]:
    kinds = {each.tensor_parallel_size: WorkerKind(each.cost, each.kv_tokens) for each in profiles}
    if len(kinds) < len(profiles) or len({(each.hardware, each.kv_dtype) for each in profiles}) > 1:
        raise BatonError("the profiles must share their hardware and --dtype, and differ in --tensor-parallel-size.")
    if lacking := sizes - set(kinds):
        raise BatonError(f"no --profile was fitted with --tensor-parallel-size {min(lacking)}.")
    return kinds


def _estimated_kinds(
    gpu_info: DataSheet, model: ModelConfig, tuning: Tuning, sizes: set[int]
) -> tuple[dict[int, WorkerKind], tuple[str, ...]]:
    """Also why a worker has no fewer GPUs."""
    kinds, faults, memory = {}, {}, int(gpu_info.memory_gib * GIB)
    for size in sorted({*_SPLITS, *sizes}):
        try:
            engine = replace(tuning.engine(), dtype="bfloat16", tensor_parallel_size=size)
            model.check_split(engine.split)
        except BatonError:
            if size in sizes:
                raise
            continue
        try:
            working = _WORKING_BYTES + MAX_QUEUED_SAVE_BYTES // size
            blocks = plan_gpu_capacity(engine, model, GpuMemory(memory, memory), working).num_blocks
            kinds[size] = WorkerKind(estimate_cost(gpu_info, model, size), blocks * BLOCK_SIZE)
        except BatonError as error:
            faults[size] = error
    if at_fault := sizes & set(faults) or (not kinds and set(faults)):
        raise BatonError(f"on {max(at_fault)} x {gpu_info.name}, {faults[max(at_fault)]}")
    if not faults or sizes:
        return kinds, ()
    return kinds, (f"A worker takes {min(kinds)} GPUs or more. On {max(faults)}, {faults[max(faults)]}",)
