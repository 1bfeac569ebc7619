"""Penalties, and sampling with no sort. A filter is a cut on the gap below the best logit, found by bisection."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from baton.kernels import noise
from baton.kernels.cpu.jit import allocating_helper, helper, kernel
from baton.kernels.cpu.simd import exp, load, store
from baton.kernels.cpu.target import WIDTH, Array
from baton.kernels.interface import GENERATED, Sampling
from baton.kernels.noise import LARGEST_UNIFORM

_noise_bits = helper(noise.noise_bits)
_HALF, _STEP, _LARGEST = np.float32(0.5), np.float32(2.0**-32), np.float32(LARGEST_UNIFORM)


@kernel(parallel=True)
def penalize_rows(
    logits: Array,
    counts: Array,
    rows: Array,
    slots: Array,
    repetition: Array,
    presence: Array,
    frequency: Array,
    drafts: Array,
) -> None:
    unchanged = np.empty(drafts.shape, np.float32)
    for each in prange(len(rows)):
        amounts = repetition[each], presence[each], frequency[each]
        _penalize(logits[rows[each]], counts[slots[each]], amounts, drafts[each], unchanged[each])


@helper
def _penalize(
    logits: Array, counts: Array, amounts: tuple[float, float, float], drafts: Array, unchanged: Array
) -> None:
    for index, draft in enumerate(drafts):
        unchanged[index] = logits[draft]
    for token in range(len(logits)):
        logits[token] = _penalized(logits[token], counts[token], amounts)
    for index, draft in enumerate(drafts):
        if draft >= 0:
            times = 0
            for other in drafts:
                times += other == draft
            logits[draft] = _penalized(unchanged[index], np.int32(counts[draft] + GENERATED * times), amounts)


@helper
def _penalized(logit: float, count: Any, amounts: tuple[float, float, float]) -> Any:
    """With no branch, so that it vectorizes."""
    repetition, presence, frequency = amounts
    scaled = logit / repetition if logit > 0 else logit * repetition
    logit = scaled if count > 0 else logit
    amount = presence + frequency * np.float32(np.uint32(count) // np.uint32(GENERATED))
    return logit - amount if count >= GENERATED else logit


def sample(logits: Tensor, sampling: Sampling) -> Tensor:
    rows, temperature = logits.numpy(), sampling.temperature.numpy()
    tokens = rows.argmax(axis=1)
    if any(temperature.tolist()):
        filters = sampling.top_k.numpy(), sampling.top_p.numpy(), sampling.min_p.numpy()
        draw_rows(np.ascontiguousarray(rows), temperature, *filters, sampling.seed.numpy(), tokens)
    return torch.from_numpy(tokens)


@kernel(parallel=True)
def draw_rows(
    logits: Array, temperature: Array, top_k: Array, top_p: Array, min_p: Array, seed: Array, tokens: Array
) -> None:
    """`tokens` holds each row's greedy choice, which a drawn one replaces."""
    for row in prange(len(logits)):
        peak = logits[row, tokens[row]]
        if temperature[row] > 0 and np.isfinite(peak):
            tokens[row] = _draw(logits[row], peak, temperature[row], top_k[row], top_p[row], min_p[row], seed[row])


@allocating_helper
def _draw(logits: Array, peak: float, temperature: float, top_k: int, top_p: float, min_p: float, seed: int) -> int:
    size = len(logits)
    gaps, weights = np.empty(size + WIDTH, np.float32), np.empty(size + WIDTH, np.float32)
    for token in range(size):
        gaps[token], weights[token] = abs(peak - logits[token]), 1
    # Floats of one sign are in the same order as their bits.
    gap_bits = gaps[:size].view(np.int32)

    cut = np.float32(abs(temperature * np.log(min_p))).view(np.int32)
    if top_k > 0:
        cut = _lowest_cut(gap_bits, weights, np.float32(top_k), cut)
    for token in range(0, size, WIDTH):
        store(weights, (token,), exp(load(gaps, (token,)) / -temperature))
    if top_p < 1:
        cut = _lowest_cut(gap_bits, weights, np.float32(top_p * _weight_within(gap_bits, weights, cut)), cut)

    uniforms = np.empty(size, np.float32)
    for token in range(size):  # a loop of its own, which vectorizes
        uniforms[token] = min((np.float32(_noise_bits(seed, token)) + _HALF) * _STEP, _LARGEST)
        weights[token] *= np.float32(gap_bits[token] <= cut)

    # Adding Gumbel noise to a logit is dividing its weight by an exponential draw. That draw is above the uniform
    # number that it is made from, so few tokens need the logarithm.
    winner, best = 0, np.float32(0)
    for token in range(size):
        if weights[token] > best * uniforms[token]:
            score = weights[token] / -np.log1p(-uniforms[token])
            if score > best:
                winner, best = token, score
    return winner


@helper
def _lowest_cut(gap_bits: Array, weights: Array, needed: np.float32, highest: np.int32) -> np.int32:
    """The lowest cut that keeps `needed` weight, or `highest` if none under it does."""
    low, high = 0, int(highest)
    while low < high:
        middle = (low + high) // 2
        if _weight_within(gap_bits, weights, np.int32(middle)) >= needed:
            high = middle
        else:
            low = middle + 1
    return np.int32(high)


@helper
def _weight_within(gap_bits: Array, weights: Array, cut: np.int32) -> np.float32:
    weight = np.float32(0)
    for token in range(len(gap_bits)):
        weight += weights[token] * np.float32(gap_bits[token] <= cut)
    return weight
