"""Shares a step's attention out among programs, once for all the layers that follow one block table.

A tile is as many of one sequence's tokens as a program takes. A tile with far more keys than its share of the whole
is split among several programs, so that neither a small batch nor one long context leaves the GPU idle. The plan is
made on the GPU, and its size depends on the batch's shape alone, as a CUDA graph needs.
"""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.interface import Batch, BlockTables

_FIELDS, _SPAN = tl.constexpr(8), tl.constexpr(256)


class Division(NamedTuple):
    shortest: int
    longest: int
    """The plan is for the sequences that have from `shortest` to this many tokens in the step."""
    tile_tokens: int
    window: int
    parts: int
    """The keys are cut into at most this many shares."""
    least_keys: int
    """The smallest share, since each one adds a part to write and merge."""


Planner = Callable[[Division], Tensor]


class Plans:
    """Keeps each for as long as its step's batch lives. Tables may serve several steps, with new values."""

    def __init__(self) -> None:
        self._plans: WeakKeyDictionary[Batch, dict[tuple[BlockTables, Division], Tensor]] = WeakKeyDictionary()

    def planner(self, batch: Batch, tables: BlockTables) -> Planner:
        def plan(division: Division) -> Tensor:
            if (tables, division) not in (plans := self._plans.setdefault(batch, {})):
                plans[tables, division] = _plan_attention(batch, tables, division)
            return plans[tables, division]

        return plan


def last_seen_in(batch: Batch) -> Tensor:
    """Kernels always read it, so that the first image compiles nothing."""
    return batch.positions if batch.last_seen is None else batch.last_seen


def _plan_attention(batch: Batch, tables: BlockTables, division: Division) -> Tensor:
    """A row for each program's job. The first `parts` are for tiles that are split, and spare ones have no tokens."""
    tokens, sequences = len(batch.positions), len(batch.starts) - 1
    tiles = min(sequences, tokens // division.shortest)
    tiles += tokens // division.tile_tokens if division.longest > division.tile_tokens else 0
    jobs = batch.starts.new_zeros(division.parts + tiles, _FIELDS.value, dtype=torch.int32)
    _plan[(sequences,)](jobs, batch.starts, batch.positions, last_seen_in(batch), tables.starts, sequences, *division)
    return jobs


@triton.jit
def read_job(jobs: tl.tensor, index: tl.tensor) -> tl.tuple:
    """The tile's first token, its count of them, its first position, its table's start, and which split of how many."""
    job = jobs + index * _FIELDS
    return (
        tl.load(job).to(tl.int64),
        tl.load(job + 1),
        tl.load(job + 2),
        tl.load(job + 3),
        tl.load(job + 4),
        tl.load(job + 5),
    )


@triton.jit
def read_last_seen(jobs: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The last position that any of the tile's tokens sees."""
    return tl.load(jobs + index * _FIELDS + 6)


@triton.jit(do_not_specialize=["sequences", *Division._fields])
def _plan(
    jobs: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    last_seen: tl.tensor,
    table_starts: tl.tensor,
    sequences: tl.int32,
    shortest: tl.int32,
    longest: tl.int32,
    tile_tokens: tl.int32,
    window: tl.int32,
    parts: tl.int32,
    least_keys: tl.int32,
) -> None:
    """One sequence's jobs."""
    sequence, span, sizes = tl.program_id(0), tl.arange(0, _SPAN), (shortest, longest, tile_tokens, window)
    work = tl.zeros([_SPAN], tl.int64)
    for base in range(0, sequences, _SPAN):
        each_tiles, each_keys = _measure(starts, positions, base + span, sequences, sizes)
        work += each_tiles * each_keys
    share = tl.maximum(tl.cdiv(tl.sum(work), parts), least_keys)

    split_before, whole_before = tl.zeros([_SPAN], tl.int64), tl.zeros([_SPAN], tl.int64)
    for base in range(0, sequence, _SPAN):
        each_tiles, each_keys = _measure(starts, positions, base + span, sequence, sizes)
        split_before += tl.where(each_keys // share > 1, each_tiles * (each_keys // share), 0)
        whole_before += tl.where(each_keys // share > 1, 0, each_tiles)

    tiles, keys = _measure(starts, positions, sequence, sequences, sizes)
    splits = tl.maximum(keys // share, 1)
    first_job = tl.where(splits > 1, tl.sum(split_before), parts + tl.sum(whole_before))
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    for base in range(0, (tiles * splits).to(tl.int32), _SPAN):
        own, exists = base + span, base + span < tiles * splits
        # From the end, so that a prompt's longest tiles start first and short ones fill the gaps.
        first_token, job = start + (tiles - 1 - own // splits) * tile_tokens, jobs + (first_job + own) * _FIELDS
        tl.store(job, first_token, exists)
        count = tl.minimum(end - first_token, tile_tokens)
        tl.store(job + 1, count, exists)
        tl.store(job + 2, tl.load(positions + first_token, exists), exists)
        tl.store(job + 3, tl.load(table_starts + sequence), exists)
        tl.store(job + 4, own % splits, exists)
        tl.store(job + 5, splits, exists)
        tl.store(job + 6, tl.load(last_seen + first_token + count - 1, exists), exists)


@triton.jit
def _measure(starts: tl.tensor, positions: tl.tensor, each: tl.tensor, count: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """Each sequence's tiles, which are none if it is not in the plan, and the keys that its last token sees."""
    shortest, longest, tile_tokens, window = sizes
    end = tl.load(starts + each + 1, each < count, 0)
    tokens = end - tl.load(starts + each, each < count, 0)
    is_planned = (tokens >= shortest) & (tokens <= longest)
    keys = tl.minimum(tl.load(positions + end - 1, is_planned, 0) + 1, window)
    return tl.where(is_planned, tl.cdiv(tokens, tile_tokens), 0), keys
