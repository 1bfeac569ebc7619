"""The check at start: for each operation, the first kernel that is right on this GPU."""

import importlib.util
import logging
from dataclasses import replace

import torch

from baton.checkpoint.model_config import ModelConfig
from baton.core.errors import first_line
from baton.kernels.cuda import TritonOps
from baton.kernels.cuda.prompts import LATENT_ROOM, ROOM, Limits, LongPrompts
from baton.kernels.cuda.prompts.libraries import LIBRARIES
from baton.kernels.device import Gpu, GpuInfo
from baton.kernels.interface import Ops
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import Share, find_fault, kernels_of

log = logging.getLogger(__name__)

_FIRST_WITH_FP8 = (8, 9)
_OWN_ATTENTION = ("TRITON_ATTN", "TRITON")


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
    if fault := _first_fault("grouped_mm", ops, reference, with_experts):
        log.warning("Torch's grouped products failed their check, so experts use Baton's own kernel: %s", fault)
    names = [] if failed else libraries_to_try(attention_backend, gpu.info, dtype, shares[0].model)
    long = next(filter(None, (open_library(name, gpu, reference, shares) for name in names)), None)
    log.info("Attention for long prompts is %s", f"by {type(long.library).__name__}" if long else "Baton's own")
    return TritonOps(gpu, dtype, failed, w8a8=not obstacle, grouped=not fault, long_prompts=long), failed


def libraries_to_try(asked: str, gpu_info: GpuInfo, dtype: torch.dtype, model: ModelConfig) -> list[str]:
    """In order. `asked` has one of vLLM's names, which end in _MLA for latent attention."""
    name, layers = asked.upper().removesuffix("_MLA"), model.attention.values()
    has_flashinfer = importlib.util.find_spec("flashinfer") is not None
    if name == "FLASHINFER" and not has_flashinfer:
        log.warning("--attention-backend %s needs `pip install 'baton-serve[flashinfer]'`, so it is auto.", asked)
        name = "AUTO"
    elif name not in ("AUTO", *_OWN_ATTENTION, *LIBRARIES):
        log.warning("Baton has no --attention-backend %.40r, so it is auto.", asked)
        name = "AUTO"
    is_sparse = all(each.latent and each.latent.top_k for each in layers)
    is_unsuited = is_sparse or model.family.is_encoder or model.family.model_type == "gpt_oss"  # the last has sinks
    if name in _OWN_ATTENTION or is_unsuited or dtype == torch.float32 or gpu_info.capability < (8, 0):
        return []
    if name != "AUTO":
        return [name]
    # Torch's is FlashAttention-2. Unlike our kernel it has no use for the newer tensor cores of Hopper and Blackwell.
    should_gain = gpu_info.capability[0] not in (9, 10) or any(each.latent for each in layers)
    return ["FLASHINFER"] * has_flashinfer + ["FLASH_ATTN"] * should_gain


def open_library(name: str, gpu: Gpu, reference: ReferenceOps, shares: list[Share]) -> LongPrompts | None:
    """If it passes its check."""
    room = LATENT_ROOM if any(each.latent for each in shares[0].model.attention.values()) else ROOM
    try:
        library = LIBRARIES[name](gpu.torch_device)
    except Exception as error:  # noqa: BLE001 - it may fail to load in any way
        fault: str | None = first_line(error)
    else:
        long = LongPrompts.create(library, room, reference.dtype, gpu)
        ops = TritonOps(gpu, reference.dtype, long_prompts=replace(long, limits=Limits(room, 2, 0)))
        if not (fault := _first_fault("long_prompts", ops, reference, shares)):
            return long
    log.warning("The attention backend %s failed its check: %s", name, fault)
    return None


def _first_fault(name: str, ops: Ops, reference: ReferenceOps, shares: list[Share]) -> str | None:
    return next(filter(None, (find_fault(name, ops, reference, share) for share in shares)), None)


def _w8a8_obstacle(gpu: Gpu, ops: Ops, reference: ReferenceOps, shares: list[Share]) -> str | None:
    if gpu.info.capability < _FIRST_WITH_FP8 or reference.dtype != torch.bfloat16:
        return "W8A8 needs compute capability 8.9 and --dtype bfloat16"
    if not all(share.model.fp8.w8a8 for share in shares if share.model.fp8):
        return "the checkpoint quantizes only its weights"
    fault = _first_fault("w8a8", ops, reference, [share for share in shares if share.model.fp8])
    return fault and f"W8A8 failed its check ({fault})"
