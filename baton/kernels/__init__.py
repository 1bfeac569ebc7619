"""The few operations that a model is made of. `interface` defines them, and each subpackage implements them."""

import logging
from collections.abc import Iterable
from pathlib import Path

import torch

from baton.checkpoint.model_config import ModelConfig
from baton.kernels.device import Gpu
from baton.kernels.interface import Ops
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import checked_ops

log = logging.getLogger(__name__)


def create_cpu_ops(threads: int, dtype: str = "float32", shared_folder: Path | None = None) -> Ops:
    """Workers that name the same folder hold one copy of the weights between them."""
    from baton.kernels.cpu import CpuOps, sharing, target

    torch.set_num_threads(min(threads, torch.get_num_threads()))
    if target.SUPPORTED:
        share = sharing.SharedArrays(shared_folder) if shared_folder else sharing.unshared
        return CpuOps(threads, may_round=dtype == "bfloat16", share=share)
    log.warning("This processor has no float16 conversion (F16C), so Baton uses its slow reference kernels.")
    return ReferenceOps()


def create_gpu_ops(
    gpu: Gpu, dtype: torch.dtype, model: ModelConfig, vocab_size: int, names: Iterable[str]
) -> tuple[Ops, list[str]]:
    """Triton's operations, and the names of any that failed their check and were replaced by the reference."""

    def triton_ops() -> Ops:
        from baton.kernels.cuda import TritonOps

        return TritonOps(gpu, dtype)

    return checked_ops(triton_ops, ReferenceOps(gpu.torch_device, dtype), model, vocab_size, names)
