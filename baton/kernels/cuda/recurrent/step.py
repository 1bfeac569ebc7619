"""A stream's state, token by token. It is read once, and stays in registers."""

import triton
import triton.language as tl

from baton.kernels.cuda.recurrent.elementwise import SKIP, gate_and_norm, l2_norm, load_gates
from baton.kernels.cuda.recurrent.tables import BATCH, find_state, read_sequence


@triton.jit(do_not_specialize=BATCH)
def scan_streams(
    mixed: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    z: tl.tensor,
    norm: tl.tensor,
    eps: tl.float32,
    states: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    table_starts: tl.tensor,
    layer: tl.int32,
    layers: tl.int32,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_SPAN: tl.constexpr,
    GATE_ROW: tl.constexpr,
    DELTA: tl.constexpr,
    VALUE_SPAN: tl.constexpr,
    ROW: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> None:
    """One value head of one sequence. It applies a delta net's norm, but not Mamba2's, which spans several heads."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    start, length, table, kept, is_stream = read_sequence(starts, table_starts, tl.program_id(1))
    if (length == 0) | ~is_stream:
        return
    head, rows, dims = tl.program_id(0), tl.arange(0, KEY_SPAN), tl.arange(0, VALUE_SPAN)
    is_row, in_dim = rows < KEY_DIM, dims < VALUE_DIM
    cells, inside = rows[:, None] * VALUE_DIM + dims[None, :], is_row[:, None] & in_dim[None, :]
    source = states + find_state(blocks + table, layer, layers, head, HEADS) * KEY_DIM * VALUE_DIM
    state = tl.load(source + cells, inside & (tl.load(positions + start) > 0), 0.0)

    for done in range(length if DRAFTS else 1):  # without the loop it needs far fewer registers
        token = start + done
        own = mixed + (token * KEY_HEADS + head // GROUP) * CHANNELS
        q = tl.load(own + rows, is_row, 0.0).to(tl.float32)
        k = tl.load(own + KEY_DIM + rows, is_row, 0.0).to(tl.float32)
        v = tl.load(own + 2 * KEY_DIM + head % GROUP * VALUE_DIM + dims, in_dim, 0.0).to(tl.float32)
        weight, log_decay = load_gates(gates + token * GATE_ROW + head, rates + head, is_stream, HEADS, DELTA)
        state *= tl.exp(log_decay)
        if DELTA:
            q, k = l2_norm(q) * KEY_DIM**-0.5, l2_norm(k)
            v -= tl.sum(state * k[:, None], 0)
        state += k[:, None] * (weight * v)[None, :]
        tl.debug_barrier()  # several threads may hold one element, and all must read before any writes
        if length - done <= kept:
            target = find_state(blocks + table + 1 + kept + done - length, layer, layers, head, HEADS)
            tl.store(states + target * KEY_DIM * VALUE_DIM + cells, state, inside)
        result = tl.sum(state * q[:, None], 0)
        if DELTA:
            gate = tl.load(z + token * ROW + head * VALUE_DIM + dims, in_dim, 0.0)
            result = gate_and_norm(result, gate, tl.load(norm + dims, in_dim, 0.0), eps, VALUE_DIM, DELTA)
        else:
            result += tl.load(rates + SKIP * HEADS + head) * v
        tl.store(out + (token * HEADS + head) * VALUE_DIM + dims, result.to(out.dtype.element_ty), in_dim)
