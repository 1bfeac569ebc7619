"""A prompt's state, in the chunked form of Yang et al.'s "Gated Delta Networks" (the UT transform).

In a chunk, let g be each token's decay since the chunk began, and D[i, j] = g[i] / g[j] for j <= i. With
    T = inverse(I + strictly_lower(beta * D * K K')) * beta'  and  P = D * Q K',
the updates are U = T (V - g * K S), the outputs g * Q S + P U, and the next state g[-1] * S + K' (D[-1] * U).
T and P need no state, so one kernel finds them for all chunks at once, and only the second goes from chunk to chunk.

Mamba2's updates are just U = dt * V. It has no T, and needs only the second kernel, which then finds P itself.
"""

import triton
import triton.language as tl

from baton.kernels.cuda.common import product
from baton.kernels.cuda.recurrent.conv import convolve
from baton.kernels.cuda.recurrent.elementwise import SKIP, l2_norm, load_gates, silu
from baton.kernels.cuda.recurrent.tables import BATCH, find_chunk, find_state, read_sequence

# A decay this strong already leaves nothing, and larger logarithms would cost their running sum its precision.
_LEAST_LOG_DECAY = tl.constexpr(-20.0)


@triton.jit(do_not_specialize=[*BATCH, "sequences"])
def delta_prepare(
    qkvz: tl.tensor,
    ba: tl.tensor,
    taps: tl.tensor,
    rates: tl.tensor,
    pasts: tl.tensor,
    mixed: tl.tensor,
    matrices: tl.tensor,
    logs: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    table_starts: tl.tensor,
    layer: tl.int32,
    layers: tl.int32,
    sequences: tl.int32,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_SPAN: tl.constexpr,
    GATE_ROW: tl.constexpr,
    DELTA: tl.constexpr,
    VALUE_SPAN: tl.constexpr,
    ROW: tl.constexpr,
    TAPS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One key head of one chunk: q, k and v into `mixed`, T and P into `matrices`, and log g into `logs`."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    dtype: tl.constexpr = mixed.dtype.element_ty
    sequence, first, count = find_chunk(tl.program_id(0), starts, sequences, CHUNK)
    start, _, table, _, is_stream = read_sequence(starts, table_starts, sequence)
    if (count == 0) | is_stream:
        return
    head = tl.program_id(1)
    source = find_state(blocks + table, layer, layers, head, KEY_HEADS)
    new, past = qkvz + start * ROW + head * CHANNELS, pasts + source * (TAPS - 1) * CHANNELS
    has_past, own_taps = tl.load(positions + start) > 0, taps + head * TAPS * CHANNELS
    each = tl.arange(0, CHUNK)
    rows, columns, exists = each[:, None], each[None, :], each < count
    local, is_row = (first - start).to(tl.int32) + rows, rows < count
    # Pointers go to the chunk's first token before any tile is added, so that tiles hold 32-bit offsets.
    mixed, mixed_rows = mixed + (first * KEY_HEADS + head) * CHANNELS, rows * KEY_HEADS * CHANNELS
    ba, logs, matrices = ba + first * GATE_ROW, logs + first * HEADS, matrices + first * HEADS * 2 * CHUNK

    for member in range(GROUP):  # first, while no registers hold q and k
        channels = 2 * KEY_DIM + member * VALUE_DIM + tl.arange(0, VALUE_SPAN)[None, :]
        is_value = tl.arange(0, VALUE_SPAN)[None, :] < VALUE_DIM
        v = convolve(new, past, has_past, own_taps, local, is_row, channels, is_value, ROW, CHANNELS, TAPS)
        tl.store(mixed + (mixed_rows + channels), silu(v).to(dtype), is_row & is_value)
    dims = tl.arange(0, KEY_SPAN)[None, :]
    in_dim = dims < KEY_DIM
    q = convolve(new, past, has_past, own_taps, local, is_row, dims, in_dim, ROW, CHANNELS, TAPS)
    q = (l2_norm(silu(q)) * KEY_DIM**-0.5).to(dtype)
    tl.store(mixed + (mixed_rows + dims), q, is_row & in_dim)
    k = convolve(new, past, has_past, own_taps, local, is_row, KEY_DIM + dims, in_dim, ROW, CHANNELS, TAPS)
    k = l2_norm(silu(k)).to(dtype)
    tl.store(mixed + KEY_DIM + (mixed_rows + dims), k, is_row & in_dim)

    for for_t in tl.static_range(2):  # every P and then every T, since sm_80 lacks the registers for both products
        pairs = product(k if for_t else q, tl.trans(k))
        for member in range(GROUP):
            own = head * GROUP + member
            beta, log_decay = load_gates(ba + own + each * GATE_ROW, rates + own, exists, HEADS, DELTA)
            log_g, fade = _decays(log_decay, CHUNK)
            at = matrices + own * 2 * CHUNK + (rows * HEADS * 2 * CHUNK + columns)
            if for_t:
                # No element passes 1 by much, so float16 serves bfloat16 too, with three more bits.
                lower = (pairs * fade * beta[:, None]).to(tl.float32 if dtype == tl.float32 else tl.float16)
                tl.store(at, (_invert(lower, rows, columns, CHUNK) * beta[None, :]).to(dtype), is_row)
            else:
                tl.store(logs + own + each * HEADS, log_g, exists)
                tl.store(at + CHUNK, (pairs * fade).to(dtype), is_row)


@triton.jit
def _decays(log_decay: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    """log g and D."""
    each, log_g = tl.arange(0, CHUNK), tl.cumsum(tl.maximum(log_decay, _LEAST_LOG_DECAY), 0)
    return log_g, tl.exp(tl.where(each[None, :] <= each[:, None], log_g[:, None] - log_g[None, :], float("-inf")))


@triton.jit
def _invert(lower: tl.tensor, rows: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """inverse(I + strictly_lower(lower)), by doubling the diagonal blocks that are inverted.

    A series in powers of the matrix would take as many products, and blows up when a token repeats.
    """
    apart = tl.where(columns < rows, rows ^ columns, 0)
    inverse = tl.where(rows == columns, 1.0, tl.where(apart == 1, -lower.to(tl.float32), 0.0))
    block = 2
    while block < SIZE:
        corners = tl.where((apart >= block) & (apart < 2 * block), lower, 0.0).to(lower.dtype)
        known = inverse.to(lower.dtype)
        inverse -= product(product(known, corners).to(lower.dtype), known)
        block *= 2
    return inverse


@triton.jit(do_not_specialize=BATCH)
def scan_prompts(
    mixed: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    matrices: tl.tensor,
    logs: tl.tensor,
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
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Some columns of one value head's state, which stay in registers through all of a sequence's chunks."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    dtype: tl.constexpr = mixed.dtype.element_ty
    start, length, table, _, is_stream = read_sequence(starts, table_starts, tl.program_id(2))
    if (length == 0) | is_stream:
        return
    head, each, dims = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, KEY_SPAN)
    source = find_state(blocks + table, layer, layers, head, HEADS)
    rows, columns = each[:, None], (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    cells, is_cell = dims[:, None] * VALUE_DIM + columns, (dims < KEY_DIM)[:, None] & (columns < VALUE_DIM)
    state = tl.load(states + source * KEY_DIM * VALUE_DIM + cells, is_cell & (tl.load(positions + start) > 0), 0.0)

    for done in range(0, length, CHUNK):
        first, count = start + done, tl.minimum(length - done, CHUNK)
        exists, own = rows < count, first * HEADS + head
        is_key, is_value = exists & (dims < KEY_DIM)[None, :], exists & (columns < VALUE_DIM)
        q_at, mixed_rows = mixed + (first * KEY_HEADS + head // GROUP) * CHANNELS, rows * KEY_HEADS * CHANNELS
        q = tl.load(q_at + (mixed_rows + dims[None, :]), is_key, 0.0)
        k = tl.load(q_at + KEY_DIM + (mixed_rows + dims[None, :]), is_key, 0.0)
        v_at = q_at + 2 * KEY_DIM + head % GROUP * VALUE_DIM
        v = tl.load(v_at + (mixed_rows + columns), is_value, 0.0).to(tl.float32)
        rounded = state.to(dtype)
        if DELTA:
            matrix_at = matrices + own * 2 * CHUNK + (rows * HEADS * 2 * CHUNK + each[None, :])
            log_g, log_last = tl.load(logs + own + rows * HEADS, exists, 0.0), tl.load(logs + own + (count - 1) * HEADS)
            misses = (v - tl.exp(log_g) * product(k, rounded)).to(dtype)
            updates = product(tl.load(matrix_at, exists, 0.0), misses)
            scores = tl.load(matrix_at + CHUNK, exists, 0.0)  # no sooner, since it waits in registers
        else:
            gate_at, is_token = gates + first * GATE_ROW + head + each * GATE_ROW, each < count
            dt, log_decay = load_gates(gate_at, rates + head, is_token, HEADS, DELTA)
            falling, fade = _decays(tl.where(is_token, log_decay, 0.0), CHUNK)
            log_g, log_last = falling[:, None], tl.min(falling)
            updates, scores = dt[:, None] * v, (product(q, tl.trans(k)) * fade).to(dtype)

        result = tl.exp(log_g) * product(q, rounded) + product(scores, updates.to(dtype))
        if not DELTA:
            result += tl.load(rates + SKIP * HEADS + head) * v
        tl.store(out + own * VALUE_DIM + (rows * HEADS * VALUE_DIM + columns), result.to(dtype), is_value)
        state = state * tl.exp(log_last) + product(tl.trans(k), (updates * tl.exp(log_last - log_g)).to(dtype))
    target = find_state(blocks + table + 1, layer, layers, head, HEADS)
    tl.debug_barrier()  # several threads may hold one element, and all must read before any writes
    tl.store(states + target * KEY_DIM * VALUE_DIM + cells, state, is_cell)
