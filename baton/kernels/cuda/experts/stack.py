"""All of a layer's experts on the GPU, laid out as `multiply` reads them."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from baton.kernels.cuda.matmul import Matrix
from baton.kernels.cuda.narrow import pack_mxfp4
from baton.kernels.weight import Expert, Mxfp4Weight


class ExpertStack:
    """It has the fields of an `Expert`, each with the experts as its first dimension."""

    def __init__(self, weights: Iterable[Expert], count: int, device: torch.device, dtype: torch.dtype) -> None:
        self._count, self._device, self._dtype = count, device, dtype
        self.memory: list[Tensor] = []
        for index, expert in enumerate(weights):
            placed = (matrix.to(device) for matrix in (expert.up, expert.down))
            matrices = [pack_mxfp4(each) if isinstance(each, Mxfp4Weight) else each for each in placed]
            biases = expert.up_bias, expert.down_bias
            if index == 0:
                self.up, self.down = map(self._room, matrices)
                self.up_bias, self.down_bias = (None if each is None else self._empty(each, dtype) for each in biases)
            sources = [part for each in matrices for part in _as_stored(each)]
            sources += [each.to(device) for each in biases if each is not None]
            for target, source in zip(self.memory, sources, strict=True):
                target[index] = source

    def _room(self, like: Matrix) -> Matrix:
        if isinstance(like, Tensor):
            return self._empty(like, self._dtype)
        values, scales = (self._empty(each, each.dtype) for each in _as_stored(like))
        return replace(like, values=values, scales=scales.mT)

    def _empty(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        self.memory.append(torch.empty(self._count, *like.shape, dtype=dtype, device=self._device))
        return self.memory[-1]


def _as_stored(matrix: Matrix) -> list[Tensor]:
    return [matrix] if isinstance(matrix, Tensor) else [matrix.values, matrix.scales.T]
