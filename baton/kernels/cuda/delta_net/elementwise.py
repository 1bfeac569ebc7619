"""What comes before and after the delta rule, for streams and prompts alike."""

import triton
import triton.language as tl

from baton.kernels.recurrent import L2_NORM_EPS

_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)


@triton.jit
def find_states(
    slots: tl.tensor, sequence: tl.tensor, layer: tl.int32, layers: tl.int32, head: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a head's state is read and where it is written, as indices into a pool of [blocks, layers, HEADS]."""
    source = (tl.load(slots + 2 * sequence).to(tl.int64) * layers + layer) * HEADS + head
    target = (tl.load(slots + 2 * sequence + 1).to(tl.int64) * layers + layer) * HEADS + head
    return source, target


@triton.jit
def load_inputs(
    new: tl.tensor,
    past: tl.tensor,
    has_past: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    ROW: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The convolution's inputs. `tokens` count from the sequence's first in this step, so the past's are negative."""
    own = tl.load(new + tokens.to(tl.int64) * ROW + channels, inside & (tokens >= 0), 0.0).to(tl.float32)
    return own + tl.load(past + (tokens + TAPS - 1) * CHANNELS + channels, inside & (tokens < 0) & has_past, 0.0)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def l2_norm(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _L2_NORM_EPS)


@triton.jit
def load_gates(b_at: tl.tensor, rates: tl.tensor, inside: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """Beta and the decay's logarithm. `rates` points at the head's exp(a_log), and its dt_bias is a row further on."""
    b = tl.load(b_at, inside, 0.0).to(tl.float32)
    a = tl.load(b_at + HEADS, inside, 0.0).to(tl.float32) + tl.load(rates + HEADS)
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    return 1 / (1 + tl.exp(-b)), -tl.load(rates) * softplus


@triton.jit
def gated_norm(x: tl.tensor, z: tl.tensor, weight: tl.tensor, eps: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / DIM + eps) * weight * silu(z.to(tl.float32))


@triton.jit
def delta_norm(
    out: tl.tensor,
    qkvz: tl.tensor,
    norm: tl.tensor,
    eps: tl.float32,
    ROW: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SPAN: tl.constexpr,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Some heads of one token, in place."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)[None, :]
    heads = (tl.program_id(1) * HEAD_SPAN + tl.arange(0, HEAD_SPAN))[:, None]
    inside, columns = (heads < HEADS) & (dims < DIM), heads * DIM + dims
    at, z = out + token * HEADS * DIM + columns, tl.load(qkvz + (token + 1) * ROW - HEADS * DIM + columns, inside, 0.0)
    result = gated_norm(tl.load(at, inside, 0.0).to(tl.float32), z, tl.load(norm + dims, dims < DIM, 0.0), eps, DIM)
    tl.debug_barrier()  # several threads may hold one element, and all must read before any writes
    tl.store(at, result.to(out.dtype.element_ty), inside)
