"""AWQ's GEMM packing. It has GPTQ's tensors, but a word holds eight outputs' codes for one input."""

from torch import Tensor

from baton.checkpoint.quantization import Scheme
from baton.layers.weights.formats.codes import count_groups, unpack, words
from baton.layers.weights.formats.gptq import GptqLinearMethod
from baton.layers.weights.formats.packed import Shape, StoredMatrix


class AwqLinearMethod(GptqLinearMethod):
    def shapes(self, matrix: StoredMatrix, scheme: Scheme) -> tuple[Shape, Shape]:
        rows, columns = matrix.shape
        return (columns, words(rows, 4)), (count_groups(scheme, columns), rows)

    def values(self, matrix: StoredMatrix, scheme: Scheme, columns: range) -> Tensor:
        packed = matrix.read("qweight", self.shapes(matrix, scheme)[0], ["I32"], slice(columns.start, columns.stop))
        first, skipped = divmod(matrix.rows.start, 8)
        codes = _unpack(packed[:, first : words(matrix.rows.stop, 4)])[:, skipped : matrix.rows.stop - 8 * first]
        return (codes[::2] | codes[1::2] << 4).T

    def unpack_zeros(self, packed: Tensor, scheme: Scheme) -> Tensor:
        return _unpack(packed)


def _unpack(packed: Tensor) -> Tensor:
    """A word has its four even outputs, and then its four odd ones."""
    return unpack(packed, 4).view(len(packed), -1, 2, 4).mT.flatten(1)
