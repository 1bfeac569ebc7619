"""Builds the operations for a device."""

import logging
from pathlib import Path

import torch

from baton.core.errors import first_line
from baton.kernels.device import Gpu
from baton.kernels.interface import Ops
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import Share, find_fault, kernels_of

log = logging.getLogger(__name__)

_FIRST_WITH_FP8 = (8, 9)


def create_cpu_ops(threads: int, dtype: str = "float32", shared_folder: Path | None = None) -> Ops:
    """Workers that name the same folder hold one copy of the weights between them."""
    from baton.kernels.cpu import CpuOps, sharing, target

    torch.set_num_threads(min(threads, torch.get_num_threads()))
    if target.SUPPORTED:
        share = sharing.SharedArrays(shared_folder) if shared_folder else sharing.unshared
        return CpuOps(threads, may_round=dtype == "bfloat16", integers=dtype != "float32", share=share)
    log.warning("This processor has no float16 conversion (F16C), so Baton uses its slow reference kernels.")
    return ReferenceOps()


def create_gpu_ops(gpu: Gpu, dtype: torch.dtype, shares: list[Share]) -> tuple[Ops, list[str]]:
    """Triton's operations, and the names of any that failed their check and were replaced by the reference."""
    reference = ReferenceOps(gpu.torch_device, dtype)
    trials = [(name, share) for share in shares for name in kernels_of(share.model)]
    try:
        from baton.kernels.cuda import TritonOps
    except Exception as error:  # noqa: BLE001 - Triton may be missing, or broken in any way
        log.error("TRITON DOES NOT LOAD, and slow kernels stand in: %s", first_line(error))
        return reference, list(dict(trials))
    failed: list[str] = []
    for name, share in trials:
        if name not in failed and (fault := find_fault(name, TritonOps(gpu, dtype, failed), reference, share)):
            log.error("THE GPU KERNEL %s FAILED ITS CHECK, and a slow one stands in: %s", name, fault)
            failed.append(name)
    obstacle = _w8a8_obstacle(gpu, TritonOps(gpu, dtype, failed, w8a8=True), reference, shares)
    if any(share.model.fp8 for share in shares):
        log.info("FP8 products are %s", f"W8A16: {obstacle}" if obstacle else "W8A8 in large steps, else W8A16")
    ops = TritonOps(gpu, dtype, failed, w8a8=not obstacle, grouped=True)
    with_experts = [share for share in shares if share.model.experts and dtype == torch.bfloat16]
    if fault := next(filter(None, (find_fault("grouped_mm", ops, reference, share) for share in with_experts)), None):
        log.warning("Torch's grouped products failed their check, so experts use Baton's own kernel: %s", fault)
        return TritonOps(gpu, dtype, failed, w8a8=not obstacle), failed
    return ops, failed


def _w8a8_obstacle(gpu: Gpu, ops: Ops, reference: ReferenceOps, shares: list[Share]) -> str | None:
    if gpu.info.capability < _FIRST_WITH_FP8 or reference.dtype != torch.bfloat16:
        return "W8A8 needs compute capability 8.9 and --dtype bfloat16"
    if not all(share.model.fp8.w8a8 for share in shares if share.model.fp8):
        return "the checkpoint quantizes only its weights"
    faults = (find_fault("w8a8", ops, reference, share) for share in shares if share.model.fp8)
    return next((f"W8A8 failed its check ({fault})" for fault in faults if fault), None)
