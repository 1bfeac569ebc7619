"""CUDA graphs of a forward pass, at a range of sizes. A step is padded to the smallest that holds it."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from baton.engine.inputs import Inputs, Padding, StepLimits, filler
from baton.engine.kv_cache.tensors import KVCache
from baton.kernels.device import Gpu
from baton.kernels.interface import MOST_GRAPHED_TOKENS

# Close together, so that there is little padding. A larger step's work on the GPU should outlast its launches.
_DECODE_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 513, 16))
_MIXED_SIZES = (4, 8, 16, 32, 48, 64, 96, *range(128, 512, 64), *range(512, MOST_GRAPHED_TOKENS + 1, 128))

Forward = Callable[[int, int], tuple[Tensor, ...]]
"""Runs what has been uploaded, given its tokens and its sequences. A result has a row for each token or sequence."""


def graph_sizes(limits: StepLimits, *, mixed: bool = True) -> list[tuple[int, int]]:
    """Tokens and sequences, which are equal in a decode step. A mixed step, with prompts or drafts, has more tokens."""

    def up_to(sizes: tuple[int, ...], limit: int) -> list[int]:
        return sorted({min(size, limit) for size in sizes})

    with_prompts = [(size, min(size - 1, limits.sequences)) for size in up_to(_MIXED_SIZES, limits.tokens) if size > 1]
    return [(size, size) for size in up_to(_DECODE_SIZES, limits.sequences)] + with_prompts * mixed


class Graphs:
    """Until they are captured, every step runs eagerly."""

    def __init__(self, inputs: Inputs, cache: KVCache) -> None:
        self._inputs, self._cache = inputs, cache
        self._replays: dict[tuple[int, int], Callable[[], None]] = {}
        self._results: list[Tensor] = []

    def __len__(self) -> int:
        return len(self._replays)

    def capture(self, gpu: Gpu, sizes: list[tuple[int, int]], forward: Forward) -> None:
        for size in sorted(sizes, reverse=True):  # largest first, so that the others fit in its memory
            self._inputs.upload([filler(1, self._cache)], Padding(*size, self._cache.spare_blocks))
            self._replays[size] = gpu.capture(partial(self._keep_results, forward, *size))

    def padding(self, tokens: int, sequences: int) -> Padding | None:
        is_decode = tokens == sequences
        sizes = [size for size in self._replays if size[0] >= tokens and (size[0] == size[1]) == is_decode]
        return Padding(*min(sizes), self._cache.spare_blocks) if sizes else None

    def run(self, forward: Forward, tokens: int, sequences: int) -> tuple[Tensor, ...]:
        """The results last until the next step."""
        if (tokens, sequences) not in self._replays:
            return forward(tokens, sequences)
        self._replays[tokens, sequences]()
        return tuple(result[:tokens] for result in self._results)

    def _keep_results(self, forward: Forward, tokens: int, sequences: int) -> None:
        results = forward(tokens, sequences)
        self._results = self._results or [result.clone() for result in results]
        for kept, result in zip(self._results, results, strict=True):
            kept[: len(result)] = result
