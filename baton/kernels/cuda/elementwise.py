"""The residual add fused with RMSNorm, RMSNorm on heads, and a gate's activation fused with its multiply."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.interface import Activation

_GATE_SPAN = 1024
_HEAD_SPAN = 8


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """With no update it is a plain RMSNorm."""
    rows, width = residual.shape
    out, span = torch.empty_like(residual), triton.next_power_of_2(width)
    _add_norm[(rows,)](residual, update, weight, out, eps, WIDTH=width, SPAN=span, num_warps=4 if span <= 2048 else 8)
    return out


def head_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    (rows, width), (heads, dim) = x.shape, weight.shape
    _head_norm[rows, triton.cdiv(heads, _HEAD_SPAN)](
        x, weight, eps, WIDTH=width, HEADS=heads, HEAD_SPAN=_HEAD_SPAN, DIM=dim, SPAN=triton.next_power_of_2(dim)
    )
    return x


def activate_and_multiply(gate_and_up: Tensor, activation: Activation) -> Tensor:
    rows, width = len(gate_and_up), gate_and_up.shape[1] // 2
    out = gate_and_up.new_empty(rows, width)
    _activate_and_multiply[rows, triton.cdiv(width, _GATE_SPAN)](
        gate_and_up, out, WIDTH=width, SPAN=_GATE_SPAN, GELU=activation == "gelu"
    )
    return out


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    columns = tl.arange(0, SPAN)
    inside, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if update is not None:
        rounded = (x + tl.load(update + at, inside, 0.0).to(tl.float32)).to(out.dtype.element_ty)
        tl.store(residual + at, rounded, inside)
        x = rounded.to(tl.float32)
    normed = x / tl.sqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(weight + columns, inside, 0.0).to(tl.float32)
    tl.store(out + at, normed.to(out.dtype.element_ty), inside)


@triton.jit
def _head_norm(
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SPAN: tl.constexpr,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    heads, dims = (tl.program_id(1) * HEAD_SPAN + tl.arange(0, HEAD_SPAN))[:, None], tl.arange(0, SPAN)[None, :]
    inside, columns = (heads < HEADS) & (dims < DIM), heads * DIM + dims
    at = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    values, scale = tl.load(at, inside, 0.0).to(tl.float32), tl.load(weight + columns, inside, 0.0).to(tl.float32)
    normed = values / tl.sqrt(tl.sum(values * values, 1) / DIM + eps)[:, None] * scale
    tl.debug_barrier()  # several threads may hold one element, and all must read before any writes
    tl.store(at, normed.to(x.dtype.element_ty), inside)


@triton.jit
def _activate_and_multiply(
    gate_and_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr, GELU: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside, source = columns < WIDTH, gate_and_up + row * 2 * WIDTH + columns
    gate, up = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    # (1 + tanh(u)) / 2 is the sigmoid of 2u, and the factor is 2 * sqrt(2 / pi).
    logit = 1.5957691216 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    tl.store(out + row * WIDTH + columns, (gate / (1 + tl.exp(-logit)) * up).to(out.dtype.element_ty), inside)
