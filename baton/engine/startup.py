"""Loads a model onto its device, sizes the KV pool, and gets a runner ready."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from baton.checkpoint.files import Checkpoint
from baton.checkpoint.speculative import Speculation
from baton.config.engine import EngineConfig, TokenBudget
from baton.core.cache_spec import BLOCK_SIZE
from baton.core.errors import BatonError
from baton.core.machine import free_memory, usable_cores
from baton.core.phases import phase
from baton.engine.executor.blocks import SplitBlocks
from baton.engine.executor.links import Links
from baton.engine.executor.runner import RankRunner
from baton.engine.inputs import StepLimits
from baton.engine.kv_cache.capacity import (
    MAX_QUEUED_SAVE_BYTES,
    Capacity,
    longest_request,
    plan_capacity,
    plan_gpu_capacity,
)
from baton.engine.kv_cache.tensors import Blocks, KVCache, WithExtraLayer
from baton.engine.runner import Runner
from baton.engine.speculation.proposer import Proposer
from baton.engine.speculation.setup import Drafter, load_drafter
from baton.kernels import create_cpu_ops, create_gpu_ops
from baton.kernels.device import Device, Gpu, GpuInfo
from baton.kernels.interface import Ops
from baton.models import ARCHITECTURES, load_model
from baton.models.peers import ALONE

log = logging.getLogger(__name__)

_FIRST_WITH_BFLOAT16 = (8, 0)


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    blocks: Blocks
    capacity: Capacity
    limits: StepLimits
    proposer: Proposer | None
    failed_kernels: list[str]


def settle_defaults(
    config: EngineConfig, weight_dtype: str, gpu_info: GpuInfo | None, budget: TokenBudget
) -> EngineConfig:
    """Fill in the settings whose defaults depend on the device."""
    tokens = config.max_num_batched_tokens or (budget.cuda if gpu_info else budget.cpu)
    overlaps = gpu_info is not None if config.async_scheduling is None else config.async_scheduling
    return replace(
        config,
        device="cuda" if gpu_info else "cpu",
        dtype=_gpu_dtype(config.dtype, weight_dtype, gpu_info) if gpu_info else _cpu_dtype(config.dtype, weight_dtype),  # type: ignore[arg-type]
        max_num_batched_tokens=tokens,
        max_num_seqs=min(config.max_num_seqs, tokens),
        # Drafts follow from the last step's tokens, and a pipeline has its own way of keeping busy.
        async_scheduling=overlaps and not config.speculative_config and config.pipeline_parallel_size == 1,
    )


def count_gpus(config: EngineConfig) -> int:
    """How many this host's ranks will use; 0 on a CPU."""
    found = 0 if config.device == "cpu" or not torch.cuda.is_available() else torch.cuda.device_count()
    if found or config.device == "cuda":
        config.require_gpus(found)
    return found and config.ranks_per_host


def load(
    checkpoint: Checkpoint,
    config: EngineConfig,
    device: Device,
    ops: Ops | None,
    speculation: Speculation | None,
    links: Links | None,
    shared_weights: Path | None = None,
    *,
    saves: bool,
) -> Loaded:
    """Every rank calls it, with settled defaults. Only rank 0 has a `speculation`."""
    loader = _Loader(checkpoint, config, device, speculation, links)
    if not isinstance(device, Gpu):
        return loader.on_cpu(ops, shared_weights)
    memory = device.memory()
    try:
        return loader.on_gpu(device, ops, saves=saves)
    except torch.OutOfMemoryError as error:
        raise BatonError(
            f"the GPU ran out of memory at start, with {memory.available >> 20} of {memory.total >> 20} MiB free "
            f"before; lower --max-num-batched-tokens ({config.max_num_batched_tokens}), --max-num-seqs "
            f"({config.max_num_seqs}) or --gpu-memory-utilization ({config.gpu_memory_utilization:g})."
        ) from error


class _Loader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: EngineConfig,
        device: Device,
        spec: Speculation | None,
        links: Links | None,
    ) -> None:
        self._checkpoint, self._config, self._device, self._links = checkpoint, config, device, links
        self._speculation, self._draft = spec, spec.checkpoint.config if spec and spec.checkpoint else None
        self._drafter: Drafter | None = None

    def on_cpu(self, ops: Ops | None, shared_weights: Path | None) -> Loaded:
        config = self._config
        capacity = self._agree(plan_capacity(config, self._checkpoint.config, free_memory(), draft=self._draft))
        threads = max(1, (config.threads or usable_cores()) // config.ranks_per_host)
        self._load_weights(ops or create_cpu_ops(threads, config.dtype, shared_weights))
        return self._get_ready(capacity, [], None, [])

    def on_gpu(self, gpu: Gpu, ops: Ops | None, *, saves: bool) -> Loaded:
        config, shape = self._config, self._checkpoint.config
        plan = partial(plan_gpu_capacity, config, shape, gpu.memory(), draft=self._draft)
        plan()  # so that weights that cannot fit are refused before they are read
        ops, failed = (ops, []) if ops else _check_kernels(self._checkpoint, config, gpu)
        held = gpu.held_bytes()
        self._load_weights(ops)
        # The plan does not know of the rotary table, a drafter, or layers that an FP8 checkpoint leaves in 16 bits.
        unplanned = max(0, gpu.held_bytes() - held - shape.weight_bytes(config.dtype) // config.split.ranks)
        no_pool = Capacity(0, longest_request(config, shape))
        with phase("Measured the largest step"):
            working = unplanned + gpu.peak_bytes(lambda: self._make_runner(no_pool)[0].run_largest_step())
        # Blocks that wait for the store wait on the GPU.
        capacity = self._agree(plan(working + saves * MAX_QUEUED_SAVE_BYTES // config.split.ranks))
        if self._links and not self._links.least(not failed):
            failed = failed or ["a kernel of another rank"]
        # Reference kernels read values on the host, and stages wait for each other. A graph can do neither.
        is_eager = config.enforce_eager or failed or config.pipeline_parallel_size > 1
        return self._get_ready(capacity, [1, config.max_num_seqs], None if is_eager else gpu, failed)

    def _agree(self, capacity: Capacity) -> Capacity:
        blocks = self._links.least(capacity.num_blocks) if self._links else capacity.num_blocks
        return Capacity(blocks, min(capacity.max_len, blocks * BLOCK_SIZE))

    def _load_weights(self, ops: Ops) -> None:
        dummy, self._ops = self._config.dummy_weights, ops
        with phase("Loaded the weights"):
            self._model = load_model(self._within_reach(self._checkpoint), ops, self._links or ALONE, dummy=dummy)
            if self._speculation:
                own = self._speculation.checkpoint
                speculation = replace(self._speculation, checkpoint=own and self._within_reach(own))
                self._drafter = load_drafter(speculation, self._model, ops, dummy=dummy)

    def _within_reach(self, checkpoint: Checkpoint) -> Checkpoint:
        """A rotary table for a million positions would take half a gigabyte."""
        shape, longest = checkpoint.config, longest_request(self._config, self._checkpoint.config)
        return (
            replace(checkpoint, config=replace(shape, max_len=min(shape.max_len, longest)))
            if shape.rope
            else checkpoint
        )

    def _make_runner(self, capacity: Capacity) -> tuple[Runner, KVCache, StepLimits]:
        config, model, ops, device = self._config, self._model, self._ops, self._device
        cache = KVCache(ops, device, model.kv_shapes, capacity.num_blocks, config.kv_dtype)
        tokens = config.max_num_batched_tokens or 0
        limits = StepLimits(tokens, config.max_num_seqs, capacity.max_len, config.pipeline_parallel_size)
        make = partial(RankRunner, self._links) if self._links else Runner
        taps = self._drafter.taps if self._drafter else None
        return make(model, ops, device, cache, limits, self._checkpoint.vocab_size, taps), cache, limits

    def _get_ready(self, capacity: Capacity, rows: list[int], graphs_on: Gpu | None, failed: list[str]) -> Loaded:
        (runner, cache, limits), dtype, proposer = self._make_runner(capacity), self._config.kv_dtype, None
        log.info("Warming up (slow the first time)")
        with phase("Warmed up"):
            runner.warm_up(rows)
            if not isinstance(self._device, Gpu):  # in proportion, so that a small model still starts quickly
                cache.touch(2 * self._checkpoint.config.weight_bytes(self._checkpoint.config.dtype))
            if self._drafter:
                sizes = limits, self._checkpoint.vocab_size, capacity.num_blocks, dtype
                proposer = self._drafter.make_proposer(self._ops, self._device, *sizes, graphs=bool(graphs_on))
        if graphs_on:
            with phase("Captured the graphs"):
                runner.capture_graphs(graphs_on)
        blocks: Blocks = SplitBlocks(cache, self._links, self._checkpoint.config, dtype) if self._links else cache
        blocks = WithExtraLayer(blocks, proposer.cache) if proposer and proposer.cache else blocks
        return Loaded(runner, blocks, capacity, limits, proposer, failed)


def _cpu_dtype(asked: str, weight_dtype: str) -> str:
    """The same on every processor, so that unlike machines can share KV."""
    return asked if asked != "auto" else "bfloat16" if weight_dtype == "bfloat16" else "float16"


def _gpu_dtype(asked: str, weight_dtype: str, gpu_info: GpuInfo) -> str:
    has_bfloat16 = gpu_info.capability >= _FIRST_WITH_BFLOAT16
    sixteen_bits = weight_dtype if weight_dtype != "float32" else "bfloat16" if has_bfloat16 else "float16"
    dtype = sixteen_bits if asked == "auto" else asked
    if dtype == "bfloat16" and not has_bfloat16:
        capability = ".".join(map(str, gpu_info.capability))
        raise BatonError(
            f"bfloat16 needs compute capability 8.0, and {gpu_info.name} has {capability}; pass --dtype float16."
        )
    return dtype


def _check_kernels(checkpoint: Checkpoint, config: EngineConfig, gpu: Gpu) -> tuple[Ops, list[str]]:
    log.info("Checking the kernels on %s (slow the first time)", gpu.info.name)
    names = ARCHITECTURES[checkpoint.config.architecture].checked_ops
    with phase("Checked the kernels"):
        return create_gpu_ops(gpu, getattr(torch, config.dtype), checkpoint.config, checkpoint.vocab_size, names)
