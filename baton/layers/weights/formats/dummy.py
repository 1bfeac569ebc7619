"""Random weights, each quantized as the config says."""

import torch
from torch import Tensor

from baton.checkpoint.quantization import WeightFormats
from baton.kernels.weight import Weight
from baton.layers.weights.formats.codes import bytes_of, count_groups, own_groups, quantized_weight
from baton.layers.weights.formats.plain import PROJECTIONS, LinearMethod
from baton.layers.weights.sources import ALL, DummyWeights

# With these, each kind's numbers are spread about as widely as from -1 to 1.
_PEAKS = {"int8": 128, "int4": 8, "nvfp4": 5, "mxfp4": 5}


class DummyLinearMethod(LinearMethod):
    def __init__(self, weights: DummyWeights, formats: WeightFormats, fp8: LinearMethod) -> None:
        super().__init__(weights)
        self._dummy, self._formats, self._fp8 = weights, formats, fp8

    def read(self, name: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL) -> Weight:
        is_linear = len(shape) == 2 and name.endswith((*PROJECTIONS, "lm_head.weight"))
        if not is_linear or not (scheme := self._formats.scheme_of(name.removesuffix(".weight"))):
            return super().read(name, shape, rows, columns)
        if scheme.kind == "fp8":
            return self._fp8.read(name, shape, rows, columns)
        own, size = range(shape[1])[columns], (shape[0], shape[1] * scheme.bits // 8)
        groups = own_groups(name, scheme, shape[1], own)
        codes = (128 + 127.5 * self._dummy.uniform(name, size)).byte()
        if scheme.kind == "int4":  # with no -8, so that they add up to nothing
            codes |= ((codes & 15) == 0).byte() << 3 | (codes < 16).byte() << 7
        values = bytes_of(self._dummy.tiled(codes, size, rows, ALL), scheme.bits, own)

        def grid(value: float, dtype: torch.dtype) -> Tensor:
            return torch.full((len(values), count_groups(scheme, shape[1])), value, dtype=dtype)[:, groups]

        scales = grid(self._dummy.spread(shape) / _PEAKS[scheme.kind], torch.bfloat16)
        zeros = None if scheme.symmetric else grid(2 ** (scheme.bits - 1), torch.uint8)
        row_scales = torch.ones(len(values)) if scheme.kind == "nvfp4" else None
        return quantized_weight(scheme, values, scales, zeros, row_scales)
