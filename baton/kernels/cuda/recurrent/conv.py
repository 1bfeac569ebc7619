"""The causal convolution that every recurrent mixer begins with.

A SiLU follows it, unless it is GATED. Then a row has every b, every c and every x, and the result is c * conv(b * x).
"""

import triton
import triton.language as tl

from baton.kernels.cuda.recurrent.elementwise import silu
from baton.kernels.cuda.recurrent.tables import BATCH, find_chunk, find_state, read_sequence


@triton.jit
def convolve(
    new: tl.tensor,
    past: tl.tensor,
    has_past: tl.tensor,
    taps: tl.tensor,
    tokens: tl.tensor,
    is_token: tl.tensor,
    channels: tl.tensor,
    is_channel: tl.tensor,
    ROW: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TO_X: tl.constexpr = 0,
) -> tl.tensor:
    total = tl.zeros([tokens.shape[0], channels.shape[1]], tl.float32)
    for tap in range(TAPS):
        earlier = tokens + tap - (TAPS - 1)
        x = _load_inputs(new, past, has_past, earlier, channels, is_token & is_channel, ROW, CHANNELS, TAPS, TO_X)
        total += x * tl.load(taps + tap * CHANNELS + channels, is_channel, 0.0)
    return total


@triton.jit(do_not_specialize=[*BATCH, "sequences"])
def conv_prompts(
    inputs: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    pasts: tl.tensor,
    mixed: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    table_starts: tl.tensor,
    layer: tl.int32,
    layers: tl.int32,
    sequences: tl.int32,
    ROW: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPAN: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Some channels of one key head, for some tokens of a prompt."""
    WIDTH: tl.constexpr = KEY_HEADS * CHANNELS
    sequence, first, count = find_chunk(tl.program_id(0), starts, sequences, TOKENS)
    start, _, table, _, is_stream = read_sequence(starts, table_starts, sequence)
    if (count == 0) | is_stream:
        return
    head, rows = tl.program_id(1), tl.arange(0, TOKENS)[:, None]
    channels = (tl.program_id(2) * SPAN + tl.arange(0, SPAN))[None, :]
    past = pasts + find_state(blocks + table, layer, layers, head, KEY_HEADS) * (TAPS - 1) * CHANNELS
    new, own_taps = inputs + start * ROW + head * CHANNELS, taps + head * TAPS * CHANNELS
    has_past, local = tl.load(positions + start) > 0, (first - start).to(tl.int32) + rows
    is_row, is_channel = rows < count, channels < CHANNELS
    TO_X: tl.constexpr = 2 * WIDTH * GATED
    total = convolve(new, past, has_past, own_taps, local, is_row, channels, is_channel, ROW, CHANNELS, TAPS, TO_X)
    columns = head * CHANNELS + channels
    _store_results(total, inputs, bias, mixed, first + rows, is_row, columns, is_channel, ROW, WIDTH, GATED)


@triton.jit(do_not_specialize=BATCH)
def conv_streams(
    inputs: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    pasts: tl.tensor,
    mixed: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    table_starts: tl.tensor,
    layer: tl.int32,
    layers: tl.int32,
    ROW: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPAN: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    TAP_SPAN: tl.constexpr,
) -> None:
    """Some channels of one key head of one sequence, whose past no other program touches.

    It saves the past of prompts too, and so must follow the kernel that reads theirs.
    """
    WIDTH: tl.constexpr = KEY_HEADS * CHANNELS
    TO_X: tl.constexpr = 2 * WIDTH * GATED
    start, length, table, kept, is_stream = read_sequence(starts, table_starts, tl.program_id(0))
    if length == 0:
        return
    head, each = tl.program_id(1), tl.arange(0, TAP_SPAN)[:, None]
    channels = (tl.program_id(2) * SPAN + tl.arange(0, SPAN))[None, :]
    is_channel, columns = channels < CHANNELS, head * CHANNELS + channels
    is_past, later = (each > 0) & (each < TAPS) & is_channel, tl.minimum(each + 1, TAP_SPAN - 1)
    own_taps = tl.load(taps + (head * TAPS + each) * CHANNELS + channels, (each < TAPS) & is_channel, 0.0)
    past = pasts + find_state(blocks + table, layer, layers, head, KEY_HEADS) * (TAPS - 1) * CHANNELS
    new, has_past = inputs + start * ROW + head * CHANNELS, tl.load(positions + start) > 0

    first = tl.where(is_stream, 0, length - 1)
    window = _load_inputs(new, past, has_past, first - TAPS + each, channels, is_past, ROW, CHANNELS, TAPS, TO_X)
    tl.debug_barrier()  # the block that was read may be one of those that are written
    for token in range(first, length):
        x = _load_new(inputs + (start + token) * ROW + columns, is_channel, TO_X)
        window = tl.where(each == TAPS - 1, x, tl.gather(window, tl.broadcast_to(later, window.shape), 0))
        total = tl.sum(window * own_taps, 0, keep_dims=True)
        _store_results(total, inputs, bias, mixed, start + token, is_stream, columns, is_channel, ROW, WIDTH, GATED)
        if length - token <= kept:
            target = find_state(blocks + table + 1 + kept + token - length, layer, layers, head, KEY_HEADS)
            tl.store(pasts + (target * (TAPS - 1) + each - 1) * CHANNELS + channels, window, is_past)


@triton.jit
def _load_new(at: tl.tensor, inside: tl.tensor, TO_X: tl.constexpr) -> tl.tensor:
    """`TO_X` is how far a gated convolution's x is from its b."""
    x = tl.load(at, inside, 0.0).to(tl.float32)
    if TO_X > 0:
        x *= tl.load(at + TO_X, inside, 0.0).to(tl.float32)
    return x


@triton.jit
def _load_inputs(
    new: tl.tensor,
    past: tl.tensor,
    has_past: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    ROW: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TO_X: tl.constexpr,
) -> tl.tensor:
    """`tokens` count from the sequence's first in this step, so the past's are negative."""
    own = _load_new(new + tokens.to(tl.int64) * ROW + channels, inside & (tokens >= 0), TO_X)
    return own + tl.load(past + (tokens + TAPS - 1) * CHANNELS + channels, inside & (tokens < 0) & has_past, 0.0)


@triton.jit
def _store_results(
    total: tl.tensor,
    inputs: tl.tensor,
    bias: tl.tensor,
    mixed: tl.tensor,
    tokens: tl.tensor,
    is_token: tl.tensor,
    columns: tl.tensor,
    is_column: tl.tensor,
    ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    inside = is_token & is_column
    if bias is not None:
        total += tl.load(bias + columns, is_column, 0.0)
    result = total * _load_new(inputs + tokens * ROW + WIDTH + columns, inside, 0) if GATED else silu(total)
    tl.store(mixed + tokens * WIDTH + columns, result.to(mixed.dtype.element_ty), inside)
