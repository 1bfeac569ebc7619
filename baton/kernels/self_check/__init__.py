"""Tries each GPU operation against its reference at start, in the rank's own widths and on the real GPU."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from baton.core.errors import first_line
from baton.kernels.interface import Ops
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import mixers, rows
from baton.kernels.self_check.trial import Share, Trial, make_batch, runs_through_transformers
from baton.kernels.weight import FP8

__all__ = ["TOLERANCES", "Share", "find_fault", "kernels_of", "make_batch", "relative_error"]

# For values near 1, after a few roundings in the type. A real fault is off by far more.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# FP8 keeps four bits of an activation, so there it is the whole result that must be near.
_W8A8_ERROR = 0.1
# A last bit of float32 can tip a key's rounding to FP8. So a few may differ, and attention feels it.
_MOST_TIPPED, _FP8_KV_TOLERANCE = 1e-3, 3e-2
_READ_KV = ("attention", "latent_attention", "long_prompts")
# Each yields its results on the same small inputs every time.
_TRIALS: dict[str, Callable[[Trial], Iterator[Tensor]]] = {
    "linear": rows.linear,
    "norm": rows.norm,
    "gated_linear": rows.gated_linear,
    "relu2_linear": rows.relu2_linear,
    "lora": rows.lora,
    "experts": rows.experts,
    "grouped_mm": rows.grouped_experts,
    "w8a8": rows.products,
    "sample": rows.sample,
    "attention": mixers.attention,
    "latent_attention": mixers.latent_attention,
    "long_prompts": mixers.long_prompts,
    "delta_net": mixers.delta_net,
    "mamba2": mixers.mamba2,
    "short_conv": mixers.short_conv,
}


def kernels_of(share: Share) -> list[str]:
    """The trials that this model needs. Norms and activations run in plain torch in GPT-2 and in Transformers' code."""
    model = share.model
    has_our_layers = not (model.has_learned_positions or runs_through_transformers(model))
    needed = {
        "linear": True,
        "norm": has_our_layers,
        "relu2_linear" if "relu2" in model.family.activations else "gated_linear": has_our_layers,
        "lora": share.lora_rank,
        "experts": model.experts,
        str(model.family.mixer): model.is_recurrent,
        "attention": any(not each.latent for each in model.attention.values()),
        "latent_attention": any(each.latent for each in model.attention.values()),
        "sample": True,
    }
    return [name for name, is_needed in needed.items() if is_needed]


def find_fault(name: str, ops: Ops, reference: ReferenceOps, share: Share) -> str | None:
    may_quantize = name in ("w8a8", "grouped_mm") and share.model.fp8
    tolerance = max(TOLERANCES[reference.dtype], _FP8_KV_TOLERANCE if share.fp8_kv and name in _READ_KV else 0)
    try:
        ours, theirs = (_TRIALS[name](Trial(each, reference, share)) for each in (ops, reference))
        for actual, expected in zip(ours, theirs, strict=True):
            if expected.dtype == FP8:
                if (tipped := float((actual.float() != expected.float()).float().mean())) > _MOST_TIPPED:
                    return f"{tipped:.1%} of its FP8 KV differs"
            elif not may_quantize:
                margin = tolerance if actual.is_floating_point() else 0
                torch.testing.assert_close(actual, expected, atol=margin, rtol=margin)
            elif not (error := relative_error(actual, expected)) < _W8A8_ERROR:
                return f"it is off by {error:.0%}"
    except Exception as failure:  # noqa: BLE001 - Triton may fail to compile in any way
        return first_line(failure)
    return None


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float(torch.dist(actual.float(), expected.float()) / expected.float().norm())
