"""compressed-tensors: integers in words or in bytes of their own, NVFP4 and MXFP4. Each is stored a row at a time."""

import torch
from torch import Tensor

from baton.checkpoint.quantization import Scheme
from baton.kernels.weight import e8m0_scales
from baton.layers.weights.formats.codes import bytes_of, count_groups, unpack, words
from baton.layers.weights.formats.packed import SCALE_DTYPES, PackedLinearMethod, Shape, StoredMatrix


class CompressedTensorsLinearMethod(PackedLinearMethod):
    g_idx_name = "weight_g_idx"

    def shapes(self, matrix: StoredMatrix, scheme: Scheme) -> tuple[Shape, Shape]:
        rows, columns = matrix.shape
        width = {"U8": columns // 2, "I8": columns, "I32": words(columns, scheme.bits)}[_dtype(matrix, scheme)]
        return (rows, width), (matrix.fused_height, count_groups(scheme, columns))

    def values(self, matrix: StoredMatrix, scheme: Scheme, columns: range) -> Tensor:
        packed = matrix.read("weight", self.shapes(matrix, scheme)[0], [_dtype(matrix, scheme)], matrix.rows)
        values = bytes_of(packed, scheme.bits, columns)
        return values ^ 128 if packed.dtype == torch.int8 else values  # in words they already count from the lowest

    def scales(self, matrix: StoredMatrix, scheme: Scheme) -> Tensor:
        groups = count_groups(scheme, matrix.shape[1])
        if scheme.kind == "mxfp4":
            return e8m0_scales(matrix.by_row("weight_scale", groups, ["U8"]))
        if scheme.kind == "nvfp4":
            return matrix.by_row("weight_scale", groups, ["F8_E4M3"]).bfloat16()
        return matrix.by_row("weight_scale", groups, SCALE_DTYPES)

    def zeros(self, matrix: StoredMatrix, scheme: Scheme) -> Tensor | None:
        if not scheme.kind.startswith("int") or (scheme.symmetric and not matrix.has("weight_zero_point")):
            return None
        groups, middle = count_groups(scheme, matrix.shape[1]), 2 ** (scheme.bits - 1)
        if matrix.find("weight_zero_point").dtype == "I32":  # packed down the rows
            packed = matrix.read("weight_zero_point", (words(matrix.fused_height, scheme.bits), groups), ["I32"])
            zeros = unpack(packed.T, scheme.bits).T[matrix.fused_rows]
        else:
            zeros = (matrix.by_row("weight_zero_point", groups, ["I8"]).int() + middle).byte()
        # The first versions saved them for symmetric weights too.
        return None if scheme.symmetric and (zeros == middle).all() else zeros

    def row_scales(self, matrix: StoredMatrix, scheme: Scheme) -> Tensor | None:
        if scheme.kind != "nvfp4":
            return None
        return 1 / matrix.by_row("weight_global_scale", 1, SCALE_DTYPES).float().flatten()


def _dtype(matrix: StoredMatrix, scheme: Scheme) -> str:
    if scheme.kind == "int8" and matrix.packed.dtype == "I8":
        return "I8"
    return "I32" if scheme.kind.startswith("int") else "U8"
