"""Fits a step cost to timed steps."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from baton.core.step_cost import Shape, StepCost

_SHORTEST_SECONDS = 1e-6


def fit_cost(timings: Mapping[Shape, float]) -> StepCost:
    """By least relative error, with no cost below zero, so that more work never takes less time."""
    knots = sorted({shape.tokens for shape in timings})
    terms = [
        [1, *(shape.tokens >= knot for knot in knots[1:]), shape.rows, shape.context, shape.pairs] for shape in timings
    ]
    *rises, per_row, per_context_token, per_pair = _solve(np.array(terms) / np.array([[*timings.values()]]).T).tolist()
    return StepCost(
        tokens=tuple(knots),
        seconds=tuple(np.maximum(np.cumsum(rises), _SHORTEST_SECONDS).tolist()),
        per_row=per_row,
        per_context_token=per_context_token,
        per_pair=per_pair,
    )


def worst_error(cost: StepCost, timings: Mapping[Shape, float]) -> float:
    return max(abs(cost(shape) / seconds - 1) for shape, seconds in timings.items())


def _solve(terms: NDArray[np.float64]) -> NDArray[np.float64]:
    """Weights that bring each row's sum near 1. The term that is most negative goes, until none is."""
    scales = np.maximum(terms.max(axis=0), 1e-12)
    kept = np.ones(len(scales), bool)
    while True:
        weights = np.zeros(len(scales))
        weights[kept] = np.linalg.lstsq((terms / scales)[:, kept], np.ones(len(terms)))[0]
        if weights.min() >= 0:
            return np.asarray(weights / scales)
        kept[weights.argmin()] = False
