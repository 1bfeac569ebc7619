"""The settings that depend on the device and the model."""

from dataclasses import replace

import torch

from baton.checkpoint.model_config import ModelConfig
from baton.config.engine import TOKEN_BUDGET, EngineConfig
from baton.core.errors import BatonError
from baton.kernels.device import GpuInfo

_FIRST_WITH_BFLOAT16 = (8, 0)
# No stream waits for an encoder's step, so it may be larger than a CPU's usual one.
_ENCODER_TOKENS = 512


def settle_defaults(config: EngineConfig, model: ModelConfig, gpu_info: GpuInfo | None) -> EngineConfig:
    usual = TOKEN_BUDGET["cuda" if gpu_info else "cpu"]
    tokens = config.max_num_batched_tokens or (max(usual, _ENCODER_TOKENS) if model.family.is_encoder else usual)
    overlaps = gpu_info is not None if config.async_scheduling is None else config.async_scheduling
    return replace(
        config,
        device="cuda" if gpu_info else "cpu",
        dtype=_gpu_dtype(config.dtype, model, gpu_info) if gpu_info else _cpu_dtype(config.dtype, model.dtype),  # type: ignore[arg-type]
        max_num_batched_tokens=tokens,
        max_num_seqs=min(config.max_num_seqs, tokens),
        async_scheduling=overlaps and config.pipeline_parallel_size == 1,  # a pipeline has its own way of keeping busy
    )


def count_gpus(config: EngineConfig) -> int:
    """How many this host's ranks will use; 0 on a CPU."""
    found = 0 if config.device == "cpu" or not torch.cuda.is_available() else torch.cuda.device_count()
    if found or config.device == "cuda":
        config.require_gpus(found)
    return found and config.ranks_per_host


def _cpu_dtype(asked: str, weight_dtype: str) -> str:
    """The same on every processor, so that unlike machines can share KV."""
    return asked if asked != "auto" else "bfloat16" if weight_dtype == "bfloat16" else "float16"


def _gpu_dtype(asked: str, model: ModelConfig, gpu_info: GpuInfo) -> str:
    has_bfloat16 = gpu_info.capability >= _FIRST_WITH_BFLOAT16
    # Vectors and scores are the answer itself, so they gain from float16's three more bits. vLLM chooses alike.
    prefers_float16 = not has_bfloat16 or (not model.generates and model.family.fits_float16)
    sixteen_bits = model.dtype if model.dtype != "float32" else "float16" if prefers_float16 else "bfloat16"
    dtype = sixteen_bits if asked == "auto" else asked
    if dtype == "bfloat16" and not has_bfloat16:
        capability = ".".join(map(str, gpu_info.capability))
        raise BatonError(
            f"bfloat16 needs compute capability 8.0, and {gpu_info.name} has {capability}; pass --dtype float16."
        )
    return dtype
