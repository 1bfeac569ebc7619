"""Builds the operations for a device."""

import logging
from pathlib import Path

import torch

from baton.core.errors import first_line
from baton.kernels.device import Gpu
from baton.kernels.interface import Ops
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import Share, kernels_of

log = logging.getLogger(__name__)


def create_cpu_ops(threads: int, dtype: str = "float32", shared_folder: Path | None = None) -> Ops:
    """Workers that name the same folder hold one copy of the weights between them."""
    from baton.kernels.cpu import CpuOps, sharing, target

    torch.set_num_threads(min(threads, torch.get_num_threads()))
    if target.SUPPORTED:
        share = sharing.SharedArrays(shared_folder) if shared_folder else sharing.unshared
        return CpuOps(threads, may_round=dtype == "bfloat16", integers=dtype != "float32", share=share)
    log.warning("This processor has no float16 conversion (F16C), so Baton uses its slow reference kernels.")
    return ReferenceOps()


def create_gpu_ops(
    gpu: Gpu, dtype: torch.dtype, shares: list[Share], attention_backend: str = "auto"
) -> tuple[Ops, list[str]]:
    """Triton's operations, and the names of any that failed their check and were replaced by the reference."""
    reference = ReferenceOps(gpu.torch_device, dtype)
    try:
        from baton.kernels.cuda.choice import choose_kernels
    except Exception as error:  # noqa: BLE001 - Triton may be missing, or broken in any way
        log.error("TRITON DOES NOT LOAD, and slow kernels stand in: %s", first_line(error))
        return reference, list(dict.fromkeys(name for share in shares for name in kernels_of(share)))
    return choose_kernels(gpu, reference, shares, attention_backend)
