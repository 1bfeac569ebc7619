"""A thread's working arrays, for one key head and one chunk of tokens."""

from typing import NamedTuple

from baton.kernels.cpu.jit import allocating_helper
from baton.kernels.cpu.simd import empty_floats
from baton.kernels.cpu.target import TILE_ROWS, WIDTH, Array

# Whole tiles, and no more than a vector. The work between a chunk's tokens grows with its square.
CHUNK = 2 * TILE_ROWS
# The rows of `gates`. The last two are products of decays: from the chunk's start to a token, and from it to the end.
BETA, DECAY, SINCE_START, UNTIL_END = range(4)


class Scratch(NamedTuple):
    """Rows are padded to whole vectors. Those of `keys` and of each panel are padded to whole tiles."""

    inputs: Array
    """[past and new tokens, channel], before the convolution."""
    mixed: Array
    """[token, channel], after it."""
    qk: Array
    """[2 * token, key_dim]: each token's query and then its key."""
    gates: Array
    """[4, token]"""
    out: Array
    """[token, value_dim]"""
    keys: Array
    """[key_dim, token]"""
    scores: Array
    """[2 * token, token]: `qk` times `keys`."""
    faded: Array
    """The scores, times the decay between their two tokens."""
    recalled: Array
    """[2 * token, WIDTH]: `qk` times a panel."""
    updates: Array
    """[token, WIDTH]"""
    panels: Array
    """[value head and panel and key_dim, WIDTH]: a prompt's states."""


@allocating_helper
def make_scratch(conv_width: int, channels: int, key_dim: int, value_dim: int, states: int) -> Scratch:
    """`channels` and `value_dim` are padded already."""
    # Numba would compile `empty_floats` anew for each literal.
    tokens, lanes, gates = int(CHUNK), int(WIDTH), UNTIL_END + 1
    key_rows = (key_dim + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
    return Scratch(
        inputs=empty_floats(conv_width - 1 + tokens, channels),
        mixed=empty_floats(tokens, channels),
        qk=empty_floats(2 * tokens, (key_dim + lanes - 1) // lanes * lanes),
        gates=empty_floats(gates, lanes),
        out=empty_floats(tokens, value_dim),
        keys=empty_floats(key_rows, lanes),
        scores=empty_floats(2 * tokens, lanes),
        faded=empty_floats(2 * tokens, lanes),
        recalled=empty_floats(2 * tokens, lanes),
        updates=empty_floats(tokens, lanes),
        panels=empty_floats(states * value_dim // lanes * key_rows, lanes),
    )
