"""The online softmax that every kind of attention shares, and the merge of a tile whose keys were split.

A program's rows are GROUP query heads for each of its job's tokens. There are KV_HEADS programs to a job.
"""

import math

import triton
import triton.language as tl

from baton.kernels.cuda.attention_plan import read_job
from baton.kernels.cuda.common import product, wait_for_inputs

# The running maximum starts finite, so that a row with nothing visible yet gives 0 and not NaN.
LOWEST = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def add_keys(
    scores: tl.tensor, values: tl.tensor, mixed: tl.tensor, peak: tl.tensor, weight: tl.tensor, SCALE: tl.constexpr
) -> tl.tuple:
    """The last three, after these keys. `peak` is a base-2 logarithm."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * LOG2_E))
    shares, fade = tl.exp2(scores * (SCALE * LOG2_E) - new_peak[:, None]), tl.exp2(peak - new_peak)
    return product(shares.to(values.dtype), values, mixed * fade[:, None]), new_peak, weight * fade + tl.sum(shares, 1)


@triton.jit
def store_results(
    mixed: tl.tensor,
    peak: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,
    weights: tl.tensor,
    is_row: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """`out` points at each row's place, where its result goes unless `merge` must finish it."""
    weight, dims = tl.maximum(weight, 1e-30), tl.arange(0, mixed.shape[1])[None, :]  # a split may have had no keys
    mixed, inside = mixed * (1 / weight)[:, None], is_row[:, None] & (dims < DIM)
    if splits == 1:
        tl.store(out[:, None] + dims, mixed.to(out.dtype.element_ty), inside)
    else:
        part_rows = tl.program_id(0) * mixed.shape[0] + tl.arange(0, mixed.shape[0])
        tl.store(means + part_rows[:, None] * DIM + dims, mixed, inside)
        tl.store(weights + part_rows, peak + tl.log2(weight), is_row)


@triton.jit
def merge(
    means: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    jobs: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """One query head of a tile that was split: the mean of its parts, whose weights are base-2 logarithms."""
    wait_for_inputs()
    head, job, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM_SPAN)
    first_token, count, _, _, split, splits = read_job(jobs, job)
    for token in range(tl.where(split == 0, count, 0)):
        peak, total = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
        mixed = tl.zeros([DIM_SPAN], tl.float32)
        for base in range(0, splits, SPAN):
            each = base + tl.arange(0, SPAN)
            at = ((job + each) * KV_HEADS + head // GROUP) * ROWS + token * GROUP + head % GROUP
            logs = tl.load(weights + at, each < splits, float("-inf"))
            parts = tl.load(means + at[:, None] * DIM + dims[None, :], (each < splits)[:, None] & (dims < DIM), 0.0)
            new_peak = tl.maximum(peak, tl.max(logs))
            shares, fade = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
            mixed, total = mixed * fade + tl.sum(parts * shares[:, None], 0), total * fade + tl.sum(shares)
            peak = new_peak
        out_at = ((first_token + token) * KV_HEADS * GROUP + head) * DIM + dims
        tl.store(out + out_at, (mixed / total).to(out.dtype.element_ty), dims < DIM)
