"""The check at start: for each operation, the first kernel that is right on this GPU."""

import logging

import torch

from baton.kernels.cuda import TritonOps
from baton.kernels.device import Gpu
from baton.kernels.interface import Ops
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import Share, find_fault, kernels_of

log = logging.getLogger(__name__)

_FIRST_WITH_FP8 = (8, 9)


def choose_kernels(
    gpu: Gpu, reference: ReferenceOps, shares: list[Share], attention_backend: str
) -> tuple[Ops, list[str]]:
    dtype, failed = reference.dtype, list[str]()
    trials = [(name, share) for share in shares for name in kernels_of(share)]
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
