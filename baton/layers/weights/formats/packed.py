"""What the formats that become a `QuantizedWeight` share: finding a matrix's scheme, and slicing it for a rank."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from baton.checkpoint.quantization import Scheme, WeightFormats
from baton.core.errors import BatonError
from baton.kernels.weight import QuantizedWeight, Weight, dequantize
from baton.layers.weights.formats.codes import count_groups, own_groups, pack, quantized_weight, unpack
from baton.layers.weights.formats.plain import LinearMethod
from baton.layers.weights.shards import FLOATS, StoredTensor
from baton.layers.weights.sources import ALL, StoredWeights

log = logging.getLogger(__name__)

SCALE_DTYPES = ("BF16", "F16", "F32")
# Each takes part in a product, so without it the logits would be wrong.
_NOT_APPLIED = (".pre_quant_scale", "._pre_quant_scale", ".svdquant_lora_a", ".act.scales")

Shape = tuple[int, ...]


@dataclass(frozen=True)
class StoredMatrix:
    """The tensors of one module, and the rows that a rank wants of them."""

    weights: StoredWeights
    module: str
    shape: Shape
    rows: slice

    @property
    def packed(self) -> StoredTensor:
        return self.find("weight")

    @property
    def fused_height(self) -> int:
        """How many rows its scales cover. An expert's gate and up projection may share their tensors."""
        return self.packed.place[1] * self.shape[0]

    @property
    def fused_rows(self) -> slice:
        first = self.packed.place[0] * self.shape[0]
        return slice(first + self.rows.start, first + self.rows.stop)

    def has(self, part: str) -> bool:
        return f"{self.module}.{part}" in self.weights

    def find(self, part: str) -> StoredTensor:
        return self.weights.find(f"{self.module}.{part}")

    def read(self, part: str, shape: Shape, dtypes: Collection[str], rows: slice = ALL) -> Tensor:
        return self.find(part).check(shape, dtypes).read(rows, dtypes)

    def by_row(self, part: str, width: int, dtypes: Collection[str]) -> Tensor:
        """[rows, width]. With a width of 1, the whole matrix may share one value."""
        stored, (index, count) = self.find(part), self.packed.place
        if width == 1 and prod(stored.shape) in (1, count):
            return stored.read(ALL, dtypes).flatten().expand(count)[index].repeat(self.rows.stop - self.rows.start, 1)
        return self.read(part, (self.fused_height, width), dtypes, self.fused_rows)


class PackedLinearMethod(LinearMethod, ABC):
    """A format says where its codes, scales and zero points lie. Any matrix may have been left `unpacked`."""

    scales_name = "weight_scale"
    g_idx_name = "g_idx"

    def __init__(self, weights: StoredWeights, formats: WeightFormats, unpacked: LinearMethod) -> None:
        super().__init__(weights)
        self._stored, self.formats, self._unpacked, self._has_warned = weights, formats, unpacked, False
        self._schemes = [scheme for scheme in formats.schemes if scheme.kind != "fp8"]
        if name := next((name for name in weights.stored if name.endswith(_NOT_APPLIED)), None):
            raise BatonError(f"the tensor {name} is not supported; choose a checkpoint that was made without it.")

    @abstractmethod
    def shapes(self, matrix: StoredMatrix, scheme: Scheme) -> tuple[Shape, Shape]:
        """Of the stored codes and scales."""

    @abstractmethod
    def values(self, matrix: StoredMatrix, scheme: Scheme, columns: range) -> Tensor:
        """As `QuantizedWeight` has them."""

    @abstractmethod
    def scales(self, matrix: StoredMatrix, scheme: Scheme) -> Tensor:
        """[rows, groups], for all the columns."""

    def zeros(self, matrix: StoredMatrix, scheme: Scheme) -> Tensor | None:
        return None

    def row_scales(self, matrix: StoredMatrix, scheme: Scheme) -> Tensor | None:
        return None

    def read(self, name: str, shape: Shape, rows: slice = ALL, columns: slice = ALL) -> Weight:
        if len(shape) != 2 or not self._schemes or self._stored.find(name).dtype in FLOATS:
            return self._unpacked.read(name, shape, rows, columns)
        matrix = StoredMatrix(self._stored, name.removesuffix(".weight"), shape, slice(*rows.indices(shape[0])))
        scheme, own = self._scheme(matrix), range(shape[1])[columns]
        if (order := self._order(matrix, scheme)) is None:
            return self._slice(matrix, scheme, own)
        whole = self._slice(matrix, scheme, range(shape[1]))
        whole = replace(whole, values=pack(unpack(whole.values, scheme.bits)[:, order], scheme.bits), order=order)
        if len(own) == shape[1]:
            return whole
        # A rank's inputs fall unevenly among the groups.
        if not self._has_warned:
            self._has_warned = True
            log.warning("With desc_act, tensor parallelism dequantizes %s and the other row-parallel matrices", name)
        return dequantize(whole)[:, columns].contiguous()

    def _scheme(self, matrix: StoredMatrix) -> Scheme:
        """The one that its tensors fit best, and of several the one that its name has. Reading finds any misfit."""
        packed, scales = matrix.packed.shape, matrix.find(self.scales_name).shape

        def fit(scheme: Scheme) -> int:
            wanted = self.shapes(matrix, scheme)
            return 2 * (packed == wanted[0]) + (scales == wanted[1] or (prod(scales) == 1 and not scheme.group))

        most = max(map(fit, self._schemes))
        best = [scheme for scheme in self._schemes if fit(scheme) == most]
        named = self.formats.scheme_of(matrix.module) if len(best) > 1 else None
        return named if named and named in best else best[0]

    def _slice(self, matrix: StoredMatrix, scheme: Scheme, columns: range) -> QuantizedWeight:
        groups = own_groups(matrix.packed.name, scheme, matrix.shape[1], columns)
        values, scales = self.values(matrix, scheme, columns), self.scales(matrix, scheme)[:, groups]
        zeros = None if (stored := self.zeros(matrix, scheme)) is None else stored[:, groups]
        return quantized_weight(scheme, values, scales, zeros, self.row_scales(matrix, scheme))

    def _order(self, matrix: StoredMatrix, scheme: Scheme) -> Tensor | None:
        """The columns in the order of their groups, if they are not stored so."""
        width = matrix.shape[1]
        if count_groups(scheme, width) == 1 or not (scheme.actorder or matrix.has(self.g_idx_name)):
            return None
        g_idx, name = matrix.read(self.g_idx_name, (width,), ("I32", "I64")).long(), matrix.find(self.g_idx_name).name
        in_order = torch.arange(width) // scheme.group
        if torch.equal(g_idx, in_order):
            return None
        if not torch.equal(g_idx[order := g_idx.argsort(stable=True)], in_order):
            raise BatonError(f"the tensor {name} does not put {scheme.group} columns in each group.")
        if ".experts." in matrix.module:
            raise BatonError(f"the tensor {name} reorders an expert's columns; choose a checkpoint without desc_act.")
        return order
