"""The gates and norms around a state's update, for streams and prompts alike. Without DELTA, they are Mamba2's."""

import triton
import triton.language as tl

from baton.kernels.recurrent import L2_NORM_EPS

_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)
# The rows of `rates`, which has a column for each value head. A delta net has the first two.
RATE, DT_BIAS, SKIP, LEAST_DT, MOST_DT = map(tl.constexpr, range(5))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def l2_norm(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _L2_NORM_EPS)


@triton.jit
def load_gates(
    gates: tl.tensor, rates: tl.tensor, inside: tl.tensor, HEADS: tl.constexpr, DELTA: tl.constexpr
) -> tl.tuple:
    """The update's weight, which is beta or dt, and the decay's logarithm. Both pointers are at the head's column."""
    a = tl.load(gates + HEADS * DELTA, inside, 0.0).to(tl.float32) + tl.load(rates + DT_BIAS * HEADS)
    small = tl.exp(-tl.abs(a))
    dt = tl.maximum(a, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))  # softplus
    if DELTA:
        weight = 1 / (1 + tl.exp(-tl.load(gates, inside, 0.0).to(tl.float32)))
    else:
        dt = tl.minimum(tl.maximum(dt, tl.load(rates + LEAST_DT * HEADS)), tl.load(rates + MOST_DT * HEADS))
        weight = dt
    return weight, -tl.load(rates + RATE * HEADS) * dt


@triton.jit
def gate_and_norm(
    x: tl.tensor, z: tl.tensor, weight: tl.tensor, eps: tl.tensor, DIM: tl.constexpr, DELTA: tl.constexpr
) -> tl.tensor:
    """A delta net gates after the norm, and Mamba2 before it."""
    gated = x * silu(z.to(tl.float32))
    measured = x if DELTA else gated
    return gated * tl.rsqrt(tl.sum(measured * measured, -1, keep_dims=True) / DIM + eps) * weight


@triton.jit
def gated_norm(
    out: tl.tensor,
    z: tl.tensor,
    norm: tl.tensor,
    eps: tl.float32,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SPAN: tl.constexpr,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
    DELTA: tl.constexpr,
) -> None:
    """Some heads of one token, in place. In Mamba2 these are the groups, and each has weights of its own."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)[None, :]
    heads = (tl.program_id(1) * HEAD_SPAN + tl.arange(0, HEAD_SPAN))[:, None]
    inside, columns = (heads < HEADS) & (dims < DIM), heads * DIM + dims
    weight = tl.load(norm + dims, dims < DIM, 0.0) if DELTA else tl.load(norm + columns, inside, 0.0)
    at, gate = out + token * HEADS * DIM + columns, tl.load(z + token * ROW + columns, inside, 0.0)
    result = gate_and_norm(tl.load(at, inside, 0.0).to(tl.float32), gate, weight, eps, DIM, DELTA)
    tl.debug_barrier()  # several threads may hold one element, and all must read before any writes
    tl.store(at, result.to(out.dtype.element_ty), inside)
