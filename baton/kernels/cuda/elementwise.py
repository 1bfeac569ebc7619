"""The residual add fused with RMSNorm, RMSNorm on heads, an MLP's activation, and FP8 activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.checkpoint.experts_config import ExpertActivation
from baton.kernels.cuda.common import activate, describe_activation, wait_for_inputs
from baton.kernels.device import GpuInfo
from baton.kernels.weight import FP8, Fp8Weight

_GATE_SPAN = 2048
_HEAD_SPAN = 8
_LARGEST_FP8 = tl.constexpr(torch.finfo(FP8).max)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, gpu_info: GpuInfo) -> Tensor:
    """With no update it is a plain RMSNorm."""
    rows, width = residual.shape
    out, span = torch.empty_like(residual), triton.next_power_of_2(width)
    _add_norm[(rows,)](
        residual, update, weight, out, eps, WIDTH=width, SPAN=span, num_warps=_warps(span), launch_pdl=gpu_info.has_pdl
    )
    return out


def head_norm(x: Tensor, weight: Tensor, eps: float, gpu_info: GpuInfo) -> Tensor:
    (rows, width), (heads, dim) = x.shape, weight.shape
    _head_norm[rows, triton.cdiv(heads, _HEAD_SPAN)](
        *(x, weight, eps),
        WIDTH=width,
        HEADS=heads,
        HEAD_SPAN=_HEAD_SPAN,
        DIM=dim,
        SPAN=triton.next_power_of_2(dim),
        launch_pdl=gpu_info.has_pdl,
    )
    return x


def apply_activation(
    x: Tensor,
    activation: ExpertActivation,
    gpu_info: GpuInfo,
    experts: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """With `experts`, each row first gets its expert's `bias`, and a row whose expert is negative is skipped."""
    constants = describe_activation(activation)
    out = x.new_empty(len(x), width := x.shape[1] // constants["SIDES"])
    _activate[len(x), triton.cdiv(width, _GATE_SPAN)](
        x, experts, bias, out, WIDTH=width, SPAN=_GATE_SPAN, **constants, launch_pdl=gpu_info.has_pdl
    )
    return out


def quantize(x: Tensor, group: int, gpu_info: GpuInfo) -> Fp8Weight:
    """With a scale for each group of a row. Rows of zeros fill it up to a multiple of 4, which cuBLAS needs."""
    (rows, width), group = x.shape, min(group, x.shape[1])
    padded, groups = 4 * triton.cdiv(rows, 4), triton.cdiv(width, group)
    values, scales = x.new_empty(padded, width, dtype=FP8), x.new_empty(groups, padded, dtype=torch.float32)
    group_span, span = triton.next_power_of_2(groups), triton.next_power_of_2(group)
    _quantize[(padded,)](
        *(x.contiguous(), values, scales, rows),
        WIDTH=width,
        GROUP=group,
        GROUP_SPAN=group_span,
        SPAN=span,
        num_warps=_warps(group_span * span),
        launch_pdl=gpu_info.has_pdl,
    )
    return Fp8Weight(values, scales.T, group)


def _warps(elements: int) -> int:
    return 4 if elements <= 2048 else 8 if elements <= 8192 else 16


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
    scale = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    wait_for_inputs()
    x = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if update is not None:
        rounded = (x + tl.load(update + at, inside, 0.0).to(tl.float32)).to(out.dtype.element_ty)
        tl.store(residual + at, rounded, inside)
        x = rounded.to(tl.float32)
    normed = x / tl.sqrt(tl.sum(x * x) / WIDTH + eps) * scale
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
    wait_for_inputs()
    heads, dims = (tl.program_id(1) * HEAD_SPAN + tl.arange(0, HEAD_SPAN))[:, None], tl.arange(0, SPAN)[None, :]
    inside, columns = (heads < HEADS) & (dims < DIM), heads * DIM + dims
    at = x + tl.program_id(0).to(tl.int64) * WIDTH + columns
    values, scale = tl.load(at, inside, 0.0).to(tl.float32), tl.load(weight + columns, inside, 0.0).to(tl.float32)
    normed = values / tl.sqrt(tl.sum(values * values, 1) / DIM + eps)[:, None] * scale
    tl.debug_barrier()  # several threads may hold one element, and all must read before any writes
    tl.store(at, normed.to(x.dtype.element_ty), inside)


@triton.jit
def _activate(
    x: tl.tensor,
    experts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SIDES: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside, source = columns < WIDTH, x + row * SIDES * WIDTH + columns
    if experts is not None:
        expert = tl.load(experts + row)
        inside &= expert >= 0
    TO_UP: tl.constexpr = (SIDES - 1) * WIDTH
    gate, up = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + TO_UP, inside, 0.0).to(tl.float32)
    if bias is not None:
        shift = bias + expert * SIDES * WIDTH + columns
        gate += tl.load(shift, inside, 0.0).to(tl.float32)
        up += tl.load(shift + TO_UP, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, activate(gate, up, ACTIVATION, ALPHA, LIMIT).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def _quantize(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_SPAN: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, groups, within = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP_SPAN), tl.arange(0, SPAN)[None, :]
    columns = groups[:, None] * GROUP + within
    inside = (within < GROUP) & (columns < WIDTH)
    values = tl.load(x + row * WIDTH + columns, inside & (row < rows), 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / _LARGEST_FP8
    tl.store(scales + groups * tl.num_programs(0) + row, scale, groups * GROUP < WIDTH)
    tl.store(out + row * WIDTH + columns, (values * (1 / scale)[:, None]).to(out.dtype.element_ty), inside)
