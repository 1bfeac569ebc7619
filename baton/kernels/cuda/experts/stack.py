"""All of a layer's experts on the GPU, laid out as `multiply` reads them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from baton.kernels.cuda.codes import pack_codes
from baton.kernels.cuda.matmul import Matrix
from baton.kernels.weight import Expert, Fp8Weight, QuantizedWeight, Weight


class ExpertStack:
    """It has the fields of an `Expert`, each with the experts as its first dimension."""

    def __init__(self, weights: Iterable[Expert], count: int, device: torch.device, dtype: torch.dtype) -> None:
        self._count, self._device, self._dtype = count, device, dtype
        self.memory: list[Tensor] = []
        for index, expert in enumerate(weights):
            matrices = [_packed(matrix.to(device)) for matrix in (expert.up, expert.down)]
            biases = expert.up_bias, expert.down_bias
            if index == 0:
                self.up, self.down = map(self._room, matrices)
                self.up_bias, self.down_bias = (None if each is None else self._empty(each, dtype) for each in biases)
            sources = [part for each in matrices for part in _as_stored(each).values()]
            sources += [each.to(device) for each in biases if each is not None]
            for target, source in zip(self.memory, sources, strict=True):
                target[index] = source

    def _room(self, like: Matrix) -> Matrix:
        if isinstance(like, Tensor):
            return self._empty(like, self._dtype)
        room: dict[str, Any] = {name: self._empty(each, each.dtype) for name, each in _as_stored(like).items()}
        return (
            Fp8Weight(room["values"], room["scales"].mT, like.group)
            if isinstance(like, Fp8Weight)
            else replace(like, **room)
        )

    def _empty(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        self.memory.append(torch.empty(self._count, *like.shape, dtype=dtype, device=self._device))
        return self.memory[-1]


def _packed(weight: Weight) -> Matrix:
    return pack_codes(weight) if isinstance(weight, QuantizedWeight) else weight


def _as_stored(matrix: Matrix) -> dict[str, Tensor]:
    if isinstance(matrix, Tensor):
        return {"values": matrix}
    if isinstance(matrix, Fp8Weight):
        return {"values": matrix.values, "scales": matrix.scales.T}
    return {name: each for name, each in vars(matrix).items() if isinstance(each, Tensor)}
