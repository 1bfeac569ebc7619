"""ModelOpt's NVFP4. Its FP8 is stored as everyone's is."""

from torch import Tensor

from baton.checkpoint.quantization import Scheme
from baton.layers.weights.formats.codes import bytes_of, count_groups
from baton.layers.weights.formats.packed import SCALE_DTYPES, PackedLinearMethod, Shape, StoredMatrix


class ModelOptLinearMethod(PackedLinearMethod):
    def shapes(self, matrix: StoredMatrix, scheme: Scheme) -> tuple[Shape, Shape]:
        rows, columns = matrix.shape
        return (rows, columns // 2), (matrix.fused_height, count_groups(scheme, columns))

    def values(self, matrix: StoredMatrix, scheme: Scheme, columns: range) -> Tensor:
        return bytes_of(matrix.read("weight", self.shapes(matrix, scheme)[0], ["U8"], matrix.rows), 4, columns)

    def scales(self, matrix: StoredMatrix, scheme: Scheme) -> Tensor:
        return matrix.by_row("weight_scale", count_groups(scheme, matrix.shape[1]), ["F8_E4M3"]).bfloat16()

    def row_scales(self, matrix: StoredMatrix, scheme: Scheme) -> Tensor:
        """It multiplies, where that of compressed-tensors divides."""
        return matrix.by_row("weight_scale_2", 1, SCALE_DTYPES).float().flatten()
