"""Copies a stretch of one sequence's KV out of its blocks."""

import triton
import triton.language as tl
from torch import Tensor

from baton.core.cache_spec import BLOCK_SIZE
from baton.kernels.cuda.narrow import as_bits, load_kv
from baton.kernels.interface import BlockTables

_KEYS, _SPAN = tl.constexpr(32), tl.constexpr(128)


def gather(pool: Tensor, tables: BlockTables, sequence: int, positions: range, first_head: int, out: Tensor) -> None:
    """From [block, head, token, dim] to [positions, some of the heads, dim], in the type of `out`."""
    count, heads, dim = out.shape
    _gather[triton.cdiv(count, _KEYS.value), heads, triton.cdiv(dim, _SPAN.value)](
        *(as_bits(pool), tables.blocks, tables.starts, out, sequence, positions.start, count, first_head),
        HEADS=pool.shape[1],
        DIM=dim,
        BLOCK=BLOCK_SIZE,
    )


@triton.jit(do_not_specialize=["sequence", "first", "count", "first_head"])
def _gather(
    pool: tl.tensor,
    tables: tl.tensor,
    table_starts: tl.tensor,
    out: tl.tensor,
    sequence: tl.int32,
    first: tl.int32,
    count: tl.int32,
    first_head: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    each, head = tl.program_id(0).to(tl.int64) * _KEYS + tl.arange(0, _KEYS), tl.program_id(1)
    dims, positions = (tl.program_id(2) * _SPAN + tl.arange(0, _SPAN))[None, :], first + each
    blocks = tl.load(tables + tl.load(table_starts + sequence) + positions // BLOCK, each < count, 0).to(tl.int64)
    source = pool + (((blocks * HEADS + first_head + head) * BLOCK + positions % BLOCK) * DIM)[:, None] + dims
    target, inside = (
        out + ((each * tl.num_programs(1) + head) * DIM)[:, None] + dims,
        (each < count)[:, None] & (dims < DIM),
    )
    tl.store(target, load_kv(source, inside, out.dtype.element_ty), inside)
