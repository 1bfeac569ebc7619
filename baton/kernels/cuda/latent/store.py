"""Norms, turns and stores what a token leaves in the cache, and turns its queries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.common import wait_for_inputs
from baton.kernels.cuda.narrow import as_bits, store_kv
from baton.kernels.device import GpuInfo
from baton.kernels.latent import LATENT_NORM_EPS

_HEAD_SPAN = 16


def store_latents(
    kv: Tensor,
    norm: Tensor,
    eps: float,
    rotary: Tensor,
    positions: Tensor,
    slots: Tensor,
    pool: Tensor,
    gpu_info: GpuInfo,
) -> None:
    _store[(len(kv),)](
        *(kv, norm, None, rotary, positions, slots, as_bits(pool)),
        **_sizes(kv, rotary, pool),
        TURNS_FROM=len(norm),
        EPS=eps,
        num_warps=2,
        launch_pdl=gpu_info.has_pdl,
    )


def store_index_keys(
    k: Tensor,
    norm: Tensor,
    bias: Tensor,
    rotary: Tensor,
    positions: Tensor,
    slots: Tensor,
    pool: Tensor,
    gpu_info: GpuInfo,
) -> None:
    _store[(len(k),)](
        *(k, norm, bias, rotary, positions, slots, as_bits(pool)),
        **_sizes(k, rotary, pool),
        TURNS_FROM=0,
        EPS=LATENT_NORM_EPS,
        num_warps=1,
        launch_pdl=gpu_info.has_pdl,
    )


def turn(queries: Tensor, rotary: Tensor, positions: Tensor, gpu_info: GpuInfo) -> Tensor:
    """A contiguous copy of [tokens, heads, dim], with the first elements of each head turned."""
    (tokens, heads, dim), out = queries.shape, queries.new_empty(queries.shape)
    _turn[tokens, triton.cdiv(heads, _HEAD_SPAN)](
        *(queries, rotary, positions, out),
        ROW=queries.stride(0),
        HEAD_STEP=queries.stride(1),
        HEADS=heads,
        HEAD_SPAN=_HEAD_SPAN,
        DIM=dim,
        SPAN=triton.next_power_of_2(dim),
        HALF=rotary.shape[1] // 2,
        launch_pdl=gpu_info.has_pdl,
    )
    return out


def _sizes(x: Tensor, rotary: Tensor, pool: Tensor) -> dict[str, float]:
    sizes = {"ROW": x.stride(0), "DIM": x.shape[1], "SPAN": triton.next_power_of_2(x.shape[1])}
    return {**sizes, "HALF": rotary.shape[1] // 2, "LARGEST": torch.finfo(pool.dtype).max}


@triton.jit
def _rope(angles: tl.tensor, dims: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    """For each element: how far off its partner is, its own factor and its partner's. Rope starts at `dims` 0."""
    is_low, is_high = (dims >= 0) & (dims < HALF), (dims >= HALF) & (dims < 2 * HALF)
    at, turns = angles + tl.where(is_high, dims - HALF, dims), is_low | is_high
    side = is_high.to(tl.int32) - is_low.to(tl.int32)
    return -side * HALF, tl.load(at, turns, 1.0), side * tl.load(at + HALF, turns, 0.0)


@triton.jit
def _store(
    x: tl.tensor,
    norm: tl.tensor,
    bias: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    pool: tl.tensor,
    ROW: tl.constexpr,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
    HALF: tl.constexpr,
    LARGEST: tl.constexpr,
    TURNS_FROM: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """One token's. With a bias, all of it has a LayerNorm. Otherwise the part before the turning has an RMSNorm."""
    wait_for_inputs()
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    values = tl.load(x + token * ROW + dims, dims < DIM, 0.0).to(tl.float32)
    NORMED: tl.constexpr = TURNS_FROM if bias is None else DIM
    is_normed = dims < NORMED
    centred = tl.where(is_normed, values if bias is None else values - tl.sum(values) / DIM, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / NORMED + EPS) * tl.load(norm + dims, is_normed, 0.0)
    if bias is not None:
        normed += tl.load(bias + dims, is_normed, 0.0)
    values = tl.where(is_normed, normed, values)
    to_partner, cos, sin = _rope(rotary + tl.load(positions + token) * 2 * HALF, dims - TURNS_FROM, HALF)
    turned = values * cos + tl.gather(values, dims + to_partner, 0) * sin
    store_kv(pool + tl.load(slots + token) * DIM + dims, turned, dims < DIM, LARGEST)


@triton.jit
def _turn(
    queries: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    ROW: tl.constexpr,
    HEAD_STEP: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SPAN: tl.constexpr,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)[None, :]
    heads = (tl.program_id(1) * HEAD_SPAN + tl.arange(0, HEAD_SPAN))[:, None]
    at, inside = queries + token * ROW + heads * HEAD_STEP + dims, (heads < HEADS) & (dims < DIM)
    to_partner, cos, sin = _rope(rotary + tl.load(positions + token) * 2 * HALF, dims, HALF)
    turned = tl.load(at, inside, 0.0).to(tl.float32) * cos + tl.load(at + to_partner, inside, 0.0).to(tl.float32) * sin
    tl.store(out + (token * HEADS + heads) * DIM + dims, turned.to(out.dtype.element_ty), inside)
