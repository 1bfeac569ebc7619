"""How tokens choose their experts."""

import numpy as np
from torch import Tensor

from baton.checkpoint.experts_config import SigmoidRouting
from baton.kernels.cpu.arrays import as_array
from baton.kernels.cpu.jit import helper, kernel
from baton.kernels.cpu.target import Array
from baton.kernels.interface import Linear


def top_k(logits: Array, count: int, normalize: bool) -> tuple[Array, Array]:
    chosen, shares = _empty_choice(len(logits), count)
    softmax_top_k(logits, normalize, chosen, shares)
    return chosen, shares


class SigmoidRouter:
    def __init__(self, gate: Linear, bias: Tensor, routing: SigmoidRouting) -> None:
        self._gate, self._bias, self._active = gate, as_array(bias.float()), routing.active
        self._rule = routing.groups, routing.active_groups, routing.normalize, float(routing.scale), float(routing.eps)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        chosen, shares = _empty_choice(len(x), self._active)
        sigmoid_top_k(self._gate(x), self._bias, self._rule, chosen, shares)
        return chosen, shares


def _empty_choice(tokens: int, active: int) -> tuple[Array, Array]:
    return np.empty((tokens, active), np.int64), np.empty((tokens, active), np.float32)


@kernel(parallel=False)
def softmax_top_k(logits: Array, normalize: bool, chosen: Array, shares: Array) -> None:
    is_open = np.empty(logits.shape[1], np.bool_)
    for token in range(len(logits)):
        scores = logits[token]
        is_open.fill(True)
        _choose(scores, is_open, chosen[token])
        peak, total = scores[chosen[token, 0]], np.float32(0)
        for expert in range(len(scores)):
            if not (is_open[expert] and normalize):
                total += np.exp(scores[expert] - peak)
        for rank in range(chosen.shape[1]):
            shares[token, rank] = np.exp(scores[chosen[token, rank]] - peak) / total


@kernel(parallel=False)
def sigmoid_top_k(
    logits: Array, bias: Array, rule: tuple[int, int, bool, float, float], chosen: Array, shares: Array
) -> None:
    """`logits` end as the scores."""
    (groups, active_groups, normalize, scale, eps), one = rule, np.float32(1)
    biased, is_open, size = np.empty(len(bias), np.float32), np.empty(len(bias), np.bool_), len(bias) // groups
    worth, is_left_out = np.zeros(groups, np.float32), np.empty(groups, np.bool_)
    pair, best_groups = np.empty(2, np.int64), np.empty(active_groups, np.int64)
    for token in range(len(logits)):
        scores = logits[token]
        for expert in range(len(scores)):
            scores[expert] = one / (one + np.exp(-scores[expert]))
            biased[expert], is_open[expert] = scores[expert] + bias[expert], True
        if active_groups < groups:
            for group in range(groups):
                own = biased[group * size : (group + 1) * size]
                _choose(own, is_open[group * size :], pair)
                worth[group], is_left_out[group] = own[pair[0]] + own[pair[1]], True
            _choose(worth, is_left_out, best_groups)
            for expert in range(len(scores)):
                is_open[expert] = not is_left_out[expert // size]
        _choose(biased, is_open, chosen[token])
        total = eps
        for expert in chosen[token]:
            total += scores[expert]
        for rank in range(chosen.shape[1]):
            shares[token, rank] = scores[chosen[token, rank]] * scale / (total if normalize else 1)


@helper
def _choose(scores: Array, is_open: Array, chosen: Array) -> None:
    """The best of those that are open, which it closes. Every index is a valid one, even among NaNs."""
    for rank in range(len(chosen)):
        best = -1
        for index in range(len(scores)):
            if is_open[index] and (best < 0 or scores[index] > scores[best]):
                best = index
        is_open[max(best, 0)], chosen[rank] = False, max(best, 0)
