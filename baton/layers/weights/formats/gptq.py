"""GPTQ. Its tensors have the inputs first. A word holds one output's codes for several inputs."""

from torch import Tensor

from baton.checkpoint.quantization import Scheme
from baton.core.errors import BatonError
from baton.layers.weights.formats.codes import bytes_of, count_groups, unpack, words
from baton.layers.weights.formats.packed import SCALE_DTYPES, PackedLinearMethod, Shape, StoredMatrix

_ONES = {4: 0x11111111, 8: 0x01010101}


class GptqLinearMethod(PackedLinearMethod):
    scales_name = "scales"

    def shapes(self, matrix: StoredMatrix, scheme: Scheme) -> tuple[Shape, Shape]:
        rows, columns = matrix.shape
        return (words(columns, scheme.bits), rows), (count_groups(scheme, columns), rows)

    def values(self, matrix: StoredMatrix, scheme: Scheme, columns: range) -> Tensor:
        first, skipped = divmod(columns.start, 32 // scheme.bits)
        own = slice(first, words(columns.stop, scheme.bits))
        packed = matrix.read("qweight", self.shapes(matrix, scheme)[0], ["I32"], own)[:, matrix.rows].T
        return bytes_of(packed, scheme.bits, range(skipped, skipped + len(columns)))

    def scales(self, matrix: StoredMatrix, scheme: Scheme) -> Tensor:
        return matrix.read("scales", self.shapes(matrix, scheme)[1], SCALE_DTYPES)[:, matrix.rows].T

    def zeros(self, matrix: StoredMatrix, scheme: Scheme) -> Tensor | None:
        shape = count_groups(scheme, matrix.shape[1]), words(matrix.shape[0], scheme.bits)
        zeros = self.unpack_zeros(matrix.read("qzeros", shape, ["I32"]), scheme)[:, matrix.rows].T
        if scheme.symmetric and (zeros == 2 ** (scheme.bits - 1)).all():
            return None
        if all(each.symmetric for each in self.formats.schemes):  # a v2 checkpoint that calls itself v1, say
            raise BatonError(
                f"the tensor {matrix.find('qzeros').name} has zero points that symmetric {self.formats.packing} "
                "weights cannot have; check sym, zero_point and checkpoint_format in config.json."
            )
        return zeros

    def unpack_zeros(self, packed: Tensor, scheme: Scheme) -> Tensor:
        """The first version stores each less 1. GPTQModel subtracts from whole words, so a 0 borrows from the next."""
        return unpack(packed + _ONES[scheme.bits] if self.formats.packing == "gptq" else packed, scheme.bits)
