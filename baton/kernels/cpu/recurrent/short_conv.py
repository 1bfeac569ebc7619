"""A gated short convolution. Beside the projections around it, it is too little work to share between threads."""

from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.recurrent.elementwise import copy_rows
from baton.kernels.cpu.recurrent.schedule import Sequences
from baton.kernels.cpu.simd import empty_floats, load, store
from baton.kernels.cpu.simd.masked import load_first, store_first
from baton.kernels.cpu.simd.modes import keep_loops_rolled
from baton.kernels.cpu.target import WIDTH, Array


@kernel(parallel=False)
def short_conv(bcx: Array, taps: Array, past: Array, layer: int, batch: Sequences, out: Array) -> None:
    keep_loops_rolled()
    (positions, _, starts, blocks, table_starts), (heads, kept, channels), width = batch, past.shape[2:], out.shape[1]
    window = empty_floats(kept, taps.shape[2])
    for sequence in range(len(starts) - 1):
        start, end = starts[sequence], starts[sequence + 1]
        table = blocks[table_starts[sequence] : table_starts[sequence + 1]]
        for head in range(heads):
            copy_rows(past[table[0], layer, head], window, kept, channels, positions[start] == 0)
            for token in range(start, end):
                for i in range(0, channels, WIDTH):
                    at, left = head * channels + i, channels - i
                    newer = load_first(bcx, (token, at), left) * load_first(bcx, (token, 2 * width + at), left)
                    mixed = newer * load(taps, (head, kept, i)) + load(taps, (head, kept + 1, i))
                    for tap in range(kept - 1, -1, -1):  # each input moves back by one as it is used
                        older = load(window, (tap, i))
                        store(window, (tap, i), newer)
                        mixed, newer = mixed + older * load(taps, (head, tap, i)), older
                    store_first(out, (token, at), left, mixed * load_first(bcx, (token, width + at), left))
                if end - token < len(table):
                    copy_rows(window, past[table[token - end], layer, head], kept, channels, False)
