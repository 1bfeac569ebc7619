"""Chooses the linear method for a checkpoint's weight format."""

from baton.checkpoint.model_config import ModelConfig
from baton.layers.weights.formats.at_load import AtLoadLinearMethod
from baton.layers.weights.formats.awq import AwqLinearMethod
from baton.layers.weights.formats.compressed_tensors import CompressedTensorsLinearMethod
from baton.layers.weights.formats.dummy import DummyLinearMethod
from baton.layers.weights.formats.fp8 import Fp8LinearMethod
from baton.layers.weights.formats.gptq import GptqLinearMethod
from baton.layers.weights.formats.modelopt import ModelOptLinearMethod
from baton.layers.weights.formats.mxfp4 import Mxfp4LinearMethod
from baton.layers.weights.formats.packed import PackedLinearMethod
from baton.layers.weights.formats.plain import LinearMethod
from baton.layers.weights.sources import DummyWeights, Weights

__all__ = ["LinearMethod", "linear_method"]

_BY_PACKING: dict[str, type[PackedLinearMethod]] = {
    "compressed-tensors": CompressedTensorsLinearMethod,
    "modelopt": ModelOptLinearMethod,
    "awq": AwqLinearMethod,
    "gptq": GptqLinearMethod,
    "gptq_v2": GptqLinearMethod,
}


def linear_method(weights: Weights, config: ModelConfig) -> LinearMethod:
    if config.mxfp4:
        return Mxfp4LinearMethod(weights)
    if config.formats and config.formats.packing == "at load":
        return AtLoadLinearMethod(weights, config.formats)
    unpacked = Fp8LinearMethod(weights, config.fp8) if config.fp8 else LinearMethod(weights)
    if not config.formats:
        return unpacked
    if isinstance(weights, DummyWeights):
        return DummyLinearMethod(weights, config.formats, unpacked)
    return _BY_PACKING[config.formats.packing](weights, config.formats, unpacked)
