"""Sequences of one token: their convolution, then all the rest in a kernel that reads and writes each state once."""

import triton
import triton.language as tl

from baton.kernels.cuda.delta_net.elementwise import find_states, gated_norm, l2_norm, load_gates, load_inputs, silu


@triton.jit(do_not_specialize=["starts", "positions", "slots", "layer", "layers"])
def delta_convolve(
    qkvz: tl.tensor,
    taps: tl.tensor,
    pasts: tl.tensor,
    mixed: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    layer: tl.int32,
    layers: tl.int32,
    ROW: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPAN: tl.constexpr,
    TAPS: tl.constexpr,
    TAP_SPAN: tl.constexpr,
) -> None:
    """Some channels of one key head, whose past no other program touches. `mixed` has a row for each sequence.

    It saves the past of longer sequences too, and so must follow the kernel that reads theirs.
    """
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start = tl.load(starts + sequence)
    length = (tl.load(starts + sequence + 1) - start).to(tl.int32)
    if length == 0:
        return
    has_past = tl.load(positions + start) > 0
    source, target = find_states(slots, sequence, layer, layers, head, KEY_HEADS)
    new, past = qkvz + start * ROW + head * CHANNELS, pasts + source * (TAPS - 1) * CHANNELS
    each, channels = tl.arange(0, TAP_SPAN)[:, None], (tl.program_id(2) * SPAN + tl.arange(0, SPAN))[None, :]
    inside = (each < TAPS) & (channels < CHANNELS)

    window = load_inputs(new, past, has_past, length - TAPS + each, channels, inside, ROW, CHANNELS, TAPS)
    total = tl.sum(window * tl.load(taps + (head * TAPS + each) * CHANNELS + channels, inside, 0.0), 0, keep_dims=True)
    tl.debug_barrier()  # the past moves up in place
    tl.store(pasts + (target * (TAPS - 1) + each - 1) * CHANNELS + channels, window, inside & (each > 0))
    tl.store(mixed + (sequence * KEY_HEADS + head) * CHANNELS + channels, silu(total), channels < CHANNELS)


@triton.jit(do_not_specialize=["starts", "positions", "slots", "layer", "layers"])
def delta_step(
    mixed: tl.tensor,
    qkvz: tl.tensor,
    ba: tl.tensor,
    rates: tl.tensor,
    norm: tl.tensor,
    eps: tl.float32,
    states: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    layer: tl.int32,
    layers: tl.int32,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_SPAN: tl.constexpr,
    VALUE_SPAN: tl.constexpr,
) -> None:
    """One value head of one sequence."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    ROW: tl.constexpr = KEY_HEADS * CHANNELS + HEADS * VALUE_DIM
    head, sequence = tl.program_id(0), tl.program_id(1).to(tl.int64)
    token = tl.load(starts + sequence)
    is_stream = tl.load(starts + sequence + 1) == token + 1
    if not is_stream:
        return
    source, target = find_states(slots, sequence, layer, layers, head, HEADS)
    rows, dims = tl.arange(0, KEY_SPAN), tl.arange(0, VALUE_SPAN)
    is_row, in_dim = rows < KEY_DIM, dims < VALUE_DIM
    cells, inside = rows[:, None] * VALUE_DIM + dims[None, :], is_row[:, None] & in_dim[None, :]
    state = tl.load(states + source * KEY_DIM * VALUE_DIM + cells, inside & (tl.load(positions + token) > 0), 0.0)

    own = mixed + (sequence * KEY_HEADS + head // GROUP) * CHANNELS
    q = l2_norm(tl.load(own + rows, is_row, 0.0))[:, None] * KEY_DIM**-0.5
    k = l2_norm(tl.load(own + KEY_DIM + rows, is_row, 0.0))[:, None]
    v = tl.load(own + 2 * KEY_DIM + head % GROUP * VALUE_DIM + dims, in_dim, 0.0)
    z = tl.load(qkvz + (token + 1) * ROW - (HEADS - head) * VALUE_DIM + dims, in_dim, 0.0)
    beta, log_decay = load_gates(ba + token * 2 * HEADS + head, rates + head, is_stream, HEADS)
    state *= tl.exp(log_decay)
    state += k * (beta * (v - tl.sum(state * k, 0)))[None, :]
    tl.debug_barrier()  # several threads may hold one element, and all must read before any writes
    tl.store(states + target * KEY_DIM * VALUE_DIM + cells, state, inside)
    result = gated_norm(tl.sum(state * q, 0), z, tl.load(norm + dims, in_dim, 0.0), eps, VALUE_DIM)
    tl.store(out + (token * HEADS + head) * VALUE_DIM + dims, result.to(out.dtype.element_ty), in_dim)
