"""Qwen3-VL's published experts, which are stacks of [experts, inputs, outputs], as one usual matrix for each."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import Tensor

from baton.core.errors import BatonError
from baton.layers.weights.shards import StoredTensor
from baton.layers.weights.sources import ALL, StoredWeights


@dataclass(frozen=True, kw_only=True)
class _Transposed(StoredTensor):
    stack: StoredTensor
    expert: int
    first_row: int

    def read(self, rows: slice = ALL, dtypes: Collection[str] = ()) -> Tensor:
        matrix = self.stack.read(slice(self.expert, self.expert + 1), dtypes)[0].T
        return matrix[self.first_row :][: self.shape[0]][rows].contiguous()


class TransposedExperts(StoredWeights):
    def __init__(self, weights: StoredWeights, name: str) -> None:
        """The same tensors, but for the experts under this name."""
        self.stored, self._tensors = weights.stored, dict(weights._tensors)
        for parts, ending in product((["gate", "up"], ["down"]), ("", "_scale_inv")):
            stem = f"{name}.{'_'.join(parts)}_proj{ending}"
            if ending and stem not in weights:
                continue
            if len((stack := weights.find(stem)).shape) != 3:
                raise BatonError(f"the tensor {stack.name} is {list(stack.shape)}, which is no stack of experts.")
            count, inputs, outputs = stack.shape
            for expert, (index, part) in product(range(count), enumerate(parts)):
                # Scales stay whole, since a block of them may reach from the gate into the up projection.
                rows, first = (outputs, 0) if ending else (outputs // len(parts), index * outputs // len(parts))
                own: dict[str, Any] = vars(stack) | {"shape": (rows, inputs), "place": (index, len(parts))}
                piece = _Transposed(**own, stack=stack, expert=expert, first_row=first)
                self._tensors[f"{name}.{expert}.{part}_proj.weight{ending}"] = piece
