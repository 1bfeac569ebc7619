"""How large the KV pool is, and whether an engine fits in memory."""

import math
from dataclasses import dataclass, replace

from baton.checkpoint.model_config import ModelConfig
from baton.config.engine import EngineConfig
from baton.core.cache_spec import BLOCK_SIZE
from baton.core.errors import BatonError
from baton.core.machine import GpuMemory

MIB = 2**20
DEFAULT_POOL_BYTES = 512 * MIB
# Torch, the kernel compiler and one step's activations.
RUNTIME_BYTES = 400 * MIB
# What a profiling pass does not see: the CUDA context, compiled kernels and graphs.
GPU_RUNTIME_BYTES = 1024 * MIB
# Blocks that would pass this while they wait for the store are not saved, and whoever needs them computes them.
MAX_QUEUED_SAVE_BYTES = 2**30


@dataclass(frozen=True)
class Capacity:
    num_blocks: int
    max_len: int
    """The longest request, which a small pool can cut below the model's limit."""


def plan_capacity(
    config: EngineConfig, model: ModelConfig, free_bytes: int, engines: int = 1, draft: ModelConfig | None = None
) -> Capacity:
    """For engines on the CPU. Those that are not split hold one copy of the weights between them."""
    max_len, block_bytes = longest_request(config, model), _block_bytes(config, model, draft)
    weight_bytes = model.weight_bytes(model.dtype) // config.split.ranks
    weight_bytes += draft.weight_bytes(draft.dtype) if draft else 0
    engines *= config.ranks_per_host
    all_weights = weight_bytes * (engines if config.split.ranks > 1 else 1)
    default_blocks = max(DEFAULT_POOL_BYTES // config.split.ranks // block_bytes, math.ceil(max_len / BLOCK_SIZE))
    num_blocks = config.num_gpu_blocks_override or default_blocks

    blocks_that_fit = ((free_bytes - all_weights) // engines - RUNTIME_BYTES) // block_bytes
    if num_blocks > blocks_that_fit:
        need = all_weights + engines * (RUNTIME_BYTES + num_blocks * block_bytes)
        raise BatonError(
            f"too little memory: {need // MIB} MiB is needed for {all_weights // MIB} MiB of weights and "
            f"{engines} x ({num_blocks * block_bytes // MIB} of KV and {RUNTIME_BYTES // MIB} of runtime), and "
            f"{free_bytes // MIB} MiB is free; {_smaller_pool(blocks_that_fit) or 'choose a smaller model'}"
            f"{', or run fewer workers' if engines > 1 else ''}."
        )
    return Capacity(num_blocks, min(max_len, num_blocks * BLOCK_SIZE))


def plan_gpu_capacity(
    config: EngineConfig,
    model: ModelConfig,
    memory: GpuMemory,
    working_bytes: int = 0,
    draft: ModelConfig | None = None,
) -> Capacity:
    """The pool is what the weights and `working_bytes` leave. `config.dtype` must have been settled."""
    max_len, block_bytes = longest_request(config, model), _block_bytes(config, model, draft)
    weight_bytes, working_bytes = (
        model.weight_bytes(config.dtype) // config.split.ranks,
        working_bytes + GPU_RUNTIME_BYTES,
    )
    share = int(config.gpu_memory_utilization * memory.total)
    blocks_that_fit = (min(share, memory.available) - weight_bytes - working_bytes) // block_bytes

    # A length that was asked for is a promise, while the model's own limit may be cut to what fits.
    wanted = config.num_gpu_blocks_override or math.ceil((config.max_model_len or 1) / BLOCK_SIZE)
    if wanted > blocks_that_fit:
        remedies = ["raise --gpu-memory-utilization" if share < memory.available else "free the GPU of other processes"]
        if blocks_that_fit > 0 and not config.num_gpu_blocks_override:
            remedies.append(f"pass --max-model-len {blocks_that_fit * BLOCK_SIZE} or less")
        else:
            remedies.append(_smaller_pool(blocks_that_fit) or "choose a smaller model or --dtype")
        raise BatonError(
            f"the model does not fit the GPU: it needs {weight_bytes // MIB} MiB of weights, {working_bytes // MIB} to "
            f"work in and {math.ceil(wanted * block_bytes / MIB)} of KV, but --gpu-memory-utilization "
            f"{config.gpu_memory_utilization:g} allows {share // MIB} of {memory.total // MIB} MiB, and "
            f"{memory.available // MIB} is free; {', or '.join(remedies)}."
        )
    num_blocks = config.num_gpu_blocks_override or blocks_that_fit
    return Capacity(num_blocks, min(max_len, num_blocks * BLOCK_SIZE))


def longest_request(config: EngineConfig, model: ModelConfig) -> int:
    max_len = config.max_model_len or model.max_len
    if max_len > model.max_len:
        raise BatonError(f"--max-model-len {max_len} is past this model's limit; give {model.max_len} or less.")
    return max_len


def _block_bytes(config: EngineConfig, model: ModelConfig, draft: ModelConfig | None) -> int:
    """On the rank that holds the most."""
    layers, heads = math.ceil(model.num_layers / config.split.pipeline), len(config.split.kv_heads(model.num_kv_heads))
    models = [replace(model, num_layers=layers, num_kv_heads=heads), *([draft] if draft else [])]
    return BLOCK_SIZE * sum(each.kv_bytes_per_token(config.kv_dtype) for each in models)


def _smaller_pool(blocks_that_fit: int) -> str | None:
    return f"pass --num-gpu-blocks-override {blocks_that_fit} or less" if blocks_that_fit > 0 else None
