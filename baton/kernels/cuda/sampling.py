"""Penalties, and sampling with no sort: a program for each row, which reads it a few times.

A filter keeps the tokens whose gap below the largest logit is at most some cut. Top-p's cut is never computed: the
best-scoring token is drawn, and only if top-p rules it out is there another draw, among the likelier ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import noise
from baton.kernels.interface import GENERATED, Penalties, Sampling

_SPAN, _PENALTY_SPAN = 8192, 2048
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = tl.constexpr(noise.FIRST_MULTIPLIER), tl.constexpr(noise.SECOND_MULTIPLIER)
_LARGEST_UNIFORM, _GENERATED = tl.constexpr(noise.LARGEST_UNIFORM), tl.constexpr(GENERATED)
_INFINITY = tl.constexpr(float("inf"))


def penalize(logits: Tensor, penalties: Penalties) -> None:
    size, (rows, width) = logits.shape[1], penalties.drafts.shape
    _penalize[rows, triton.cdiv(size, _PENALTY_SPAN)](logits, *penalties, width, SIZE=size, SPAN=_PENALTY_SPAN)


def sample(logits: Tensor, sampling: Sampling) -> Tensor:
    rows, vocab_size = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int64)
    settings = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.seed
    span = min(_SPAN, triton.next_power_of_2(vocab_size))
    _sample[(rows,)](logits.contiguous(), *settings, tokens, SIZE=vocab_size, SPAN=span, num_warps=16)
    return tokens


@triton.jit(do_not_specialize=[*Penalties._fields[1:], "width"])
def _penalize(
    logits: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    repetition: tl.tensor,
    presence: tl.tensor,
    frequency: tl.tensor,
    drafts: tl.tensor,
    width: tl.int32,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    index, ids = tl.program_id(0), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    seen = tl.load(counts + tl.load(slots + index) * SIZE + ids, ids < SIZE, 0)
    for column in range(width):
        seen += tl.where(ids == tl.load(drafts + index * width + column), _GENERATED, 0)
    at, factor = logits + tl.load(rows + index) * SIZE + ids, tl.load(repetition + index)
    values = tl.load(at, seen > 0, 0.0)
    values = tl.where(values > 0, tl.div_rn(values, factor), values * factor)
    amounts = tl.load(presence + index) + tl.load(frequency + index) * (seen // _GENERATED)
    tl.store(at, tl.where(seen >= _GENERATED, values - amounts, values), seen > 0)


@triton.jit
def _sample(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    seeds: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * SIZE // 4 * 4, (index * SIZE % 4).to(tl.int32) if SIZE % 4 else 0
    temperature = tl.load(temperatures + index)

    # Each lane's two largest.
    best, winners = tl.full([SPAN], -_INFINITY, tl.float32), tl.zeros([SPAN], tl.int32)
    second = best
    for start in range(0, SIZE + row[1], SPAN):
        ids, values = _read(row, start, SIZE, SPAN)
        values = tl.where(values != values, _INFINITY, values)  # NaN wins, so that it is noticed
        second = tl.maximum(second, tl.minimum(best, values))
        best, winners = tl.maximum(best, values), tl.where(values > best, ids, winners)
    peak = tl.max(best)
    token = tl.min(tl.where(best == peak, winners, SIZE))

    if (temperature > 0) & (tl.abs(peak) < _INFINITY):
        top_k, top_p, seed = tl.load(top_ks + index), tl.load(top_ps + index), tl.load(seeds + index)
        cut = tl.abs(temperature * tl.log(tl.load(min_ps + index)))
        if (top_k > 0) & (top_k < SIZE):
            cut = _top_k_cut(row, peak, peak - best, peak - second, top_k.to(tl.float32), cut, SIZE, SPAN)
        token, total = _draw(row, peak, temperature, cut, seed, SIZE, SPAN)
        is_settled = top_p >= 1
        while not is_settled:
            gap = peak - tl.load(logits + index * SIZE + token)
            is_settled = gap <= 0
            if not is_settled:
                is_settled = _weight_within(row, peak, 1 / temperature, _below(gap), SIZE, SPAN) < top_p * total
            if not is_settled:
                token = _draw(row, peak, temperature, _below(gap), seed, SIZE, SPAN)[0]
    tl.store(tokens + index, token.to(tl.int64))


@triton.jit
def _read(row: tl.tuple, start: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    """Token ids and their logits, 16 bytes at a time. A `row` is the border before it, and how far past that it is."""
    border, skipped = row
    at = start + tl.arange(0, SPAN)
    ids, values = at - skipped, tl.load(border + at, at < (SIZE + skipped + 3) // 4 * 4, -_INFINITY)
    return ids, tl.where((ids >= 0) & (ids < SIZE), values, -_INFINITY) if SIZE % 4 else values


@triton.jit
def _below(gap: tl.tensor) -> tl.tensor:
    """The next smaller float. Floats of one sign are ordered as their bits."""
    return (gap.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)


@triton.jit
def _weight_within(
    row: tl.tuple, peak: tl.tensor, coldness: tl.tensor, cut: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """The summed weight of the tokens whose gap is at most `cut`. With no coldness, that is their count."""
    sums = tl.zeros([SPAN], tl.float32)
    for start in range(0, SIZE + row[1], SPAN):
        gaps = peak - _read(row, start, SIZE, SPAN)[1]
        sums += tl.where((gaps <= cut) & (gaps < _INFINITY), tl.exp(-gaps * coldness), 0.0)
    return tl.sum(sums)


@triton.jit
def _top_k_cut(
    row: tl.tuple,
    peak: tl.tensor,
    first_gaps: tl.tensor,
    second_gaps: tl.tensor,
    top_k: tl.tensor,
    highest: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """The lowest cut that keeps `top_k` tokens, or else `highest`, by bisection.

    The lanes' two smallest gaps give it with no reading, unless a lane had three of those tokens. One pass tells.
    """
    high = highest.to(tl.int32, bitcast=True)
    low = high * 0
    while low < high:
        middle = low + (high - low) // 2
        cut = middle.to(tl.float32, bitcast=True)
        enough = tl.sum((first_gaps <= cut).to(tl.int32) + (second_gaps <= cut).to(tl.int32)) >= top_k
        low, high = tl.where(enough, low, middle + 1), tl.where(enough, middle, high)
    low, middle = high * 0, high - 1
    while low < high:
        enough = _weight_within(row, peak, 0.0, middle.to(tl.float32, bitcast=True), SIZE, SPAN) >= top_k
        low, high = tl.where(enough, low, middle + 1), tl.where(enough, middle, high)
        middle = low + (high - low) // 2
    return high.to(tl.float32, bitcast=True)


@triton.jit
def _draw(
    row: tl.tuple,
    peak: tl.tensor,
    temperature: tl.tensor,
    cut: tl.tensor,
    seed: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """The best-scoring of the tokens within `cut`, and their summed weight."""
    best, winners = tl.full([SPAN], -_INFINITY, tl.float32), tl.zeros([SPAN], tl.int32)
    sums = tl.zeros([SPAN], tl.float32)
    for start in range(0, SIZE + row[1], SPAN):
        ids, values = _read(row, start, SIZE, SPAN)
        gaps = peak - values
        bits = _mix(_mix(ids.to(tl.uint32) ^ seed.to(tl.uint32)) ^ (seed >> 32).to(tl.uint32))
        u = tl.minimum((bits.to(tl.float32) + 0.5) * (1 / 4294967296), _LARGEST_UNIFORM)
        # -log(1 - u), by its series where 1 - u would lose u's digits.
        exponential = tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5)))), -tl.log(1 - u))
        tempered = tl.where(gaps <= cut, -gaps / temperature, -_INFINITY)
        scores = tempered - tl.log(exponential)
        best, winners = tl.maximum(best, scores), tl.where(scores > best, ids, winners)
        sums += tl.exp(tempered)
    return tl.min(tl.where(best == tl.max(best), winners, SIZE)), tl.sum(sums)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    """One round of `noise_bits`, in 32-bit arithmetic that wraps."""
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 15)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 15)
