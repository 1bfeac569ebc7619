"""The linear method for weights that are not quantized, which the others extend."""

from baton.core.errors import BatonError
from baton.kernels.weight import FP8, Weight, dequantize
from baton.layers.weights.sources import ALL, Weights

# The matrices that published checkpoints quantize.
PROJECTIONS = ("_proj.weight", "_qkv.weight", "_qkvz.weight", "_z.weight", "_mqa.weight")


class LinearMethod:
    """Reads a rank's slice of a matrix, as a `Weight` that kernels multiply."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def read(self, name: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL) -> Weight:
        """A range of a tensor whose whole has this shape."""
        values = self.weights.get(name, shape, rows, columns)
        if values.dtype == FP8:
            raise BatonError(
                f"the tensor {name} is FP8, which needs a matrix and a quantization_config in config.json."
            )
        return values

    def read_head(self, name: str, shape: tuple[int, int], rows: slice) -> Weight:
        """It may be stored as the embedding."""
        return self.read(name, shape, rows)

    def read_stacked(self, name: str, shape: tuple[int, int, int], expert: int, columns: slice = ALL) -> Weight:
        """One of a stack of [experts, outputs, inputs], which gpt-oss stores with the inputs first."""
        count, outputs, inputs = shape
        return (
            dequantize(self.read(name, (count, inputs, outputs), slice(expert, expert + 1)))[0]
            .T[:, columns]
            .contiguous()
        )
