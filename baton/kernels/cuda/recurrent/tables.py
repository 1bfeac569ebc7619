"""Where a sequence's tokens and states are.

A stream has one token, or keeps a state after each of several, as drafts do. It goes token by token. Any other sequence
is a prompt, which goes chunk by chunk.
"""

import triton
import triton.language as tl

# What every kernel here takes, in this order.
BATCH = ["starts", "positions", "blocks", "table_starts", "layer", "layers"]


@triton.jit
def read_sequence(starts: tl.tensor, table_starts: tl.tensor, sequence: tl.tensor) -> tl.tuple:
    """Its first token and its count of them, its table's start, how many states it writes, and whether it is a stream.

    The table of a sequence with no tokens is stale, and must not be followed.
    """
    start, table = tl.load(starts + sequence), tl.load(table_starts + sequence)
    length = (tl.load(starts + sequence + 1) - start).to(tl.int32)
    kept = (tl.load(table_starts + sequence + 1) - table).to(tl.int32) - 1
    return start, length, table, kept, (length == 1) | (kept > 1)


@triton.jit
def find_state(entry: tl.tensor, layer: tl.int32, layers: tl.int32, head: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """A head's state in the block that a table's entry names, as an index into a pool of [blocks, layers, HEADS]."""
    return (tl.load(entry).to(tl.int64) * layers + layer) * HEADS + head


@triton.jit
def find_chunk(chunk: tl.tensor, starts: tl.tensor, sequences: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    """The chunk's sequence, first token and token count. Sequence s has chunks from starts[s] // TOKENS + s on."""
    begun = tl.zeros([256], tl.int32)
    for base in range(0, sequences, 256):
        each = base + tl.arange(0, 256)
        first_chunks = tl.load(starts + each, each < sequences, 0).to(tl.int32) // TOKENS + each
        begun += ((each < sequences) & (first_chunks <= chunk)).to(tl.int32)
    sequence = tl.sum(begun) - 1
    start = tl.load(starts + sequence)
    first_token = start + (chunk - start // TOKENS - sequence) * TOKENS
    left = tl.maximum(tl.load(starts + sequence + 1) - first_token, 0)
    return sequence, first_token, tl.minimum(left, TOKENS).to(tl.int32)
