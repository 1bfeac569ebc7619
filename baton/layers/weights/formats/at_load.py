"""The linear method of --quantization. Groups lie as in the whole matrix, so weights do not depend on the split."""

from torch import Tensor

from baton.checkpoint.quantization import Scheme, WeightFormats
from baton.kernels.weight import Weight, dequantize
from baton.layers.weights.formats.codes import own_groups
from baton.layers.weights.formats.fp8 import with_scales
from baton.layers.weights.formats.plain import LinearMethod
from baton.layers.weights.quantize import quantize_fp8, quantize_integers
from baton.layers.weights.sources import ALL, Weights


class AtLoadLinearMethod(LinearMethod):
    def __init__(self, weights: Weights, formats: WeightFormats) -> None:
        super().__init__(weights)
        self._formats = formats

    def read(self, name: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL) -> Weight:
        scheme = self._formats.scheme_of(name.removesuffix(".weight")) if len(shape) == 2 else None
        return self._quantized(name, shape, rows, columns, scheme)

    def read_head(self, name: str, shape: tuple[int, int], rows: slice) -> Weight:
        return self._quantized(name, shape, rows, ALL, self._formats.scheme_of("lm_head"))

    def _quantized(
        self, name: str, shape: tuple[int, ...], rows: slice, columns: slice, scheme: Scheme | None
    ) -> Weight:
        if not scheme or (scheme.kind != "fp8" and shape[1] % scheme.group):
            return super().read(name, shape, rows, columns)
        own = range(shape[1])[columns]
        if scheme.kind == "fp8":  # a group may reach past a rank's columns
            values, scales = quantize_fp8(self._plain(name, shape, rows, ALL), scheme.group)
            return with_scales(values[:, columns].contiguous(), scales, (1, scheme.group), range(len(values)), own)
        own_groups(name, scheme, shape[1], own)
        return quantize_integers(self._plain(name, shape, rows, columns), scheme)

    def _plain(self, name: str, shape: tuple[int, ...], rows: slice, columns: slice) -> Tensor:
        return dequantize(super().read(name, shape, rows, columns))
