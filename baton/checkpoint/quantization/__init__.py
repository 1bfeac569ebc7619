"""The weight formats that Baton reads, as a config.json describes them."""

from baton.checkpoint.fields import Fields, get, require_supported
from baton.checkpoint.quantization.compressed_tensors import parse_block, parse_compressed_tensors
from baton.checkpoint.quantization.gptq import parse_auto_round, parse_awq, parse_gptq
from baton.checkpoint.quantization.modelopt import is_modelopt, parse_modelopt
from baton.checkpoint.quantization.schemes import Fp8Config, Scheme, WeightFormats
from baton.core.errors import BatonError

__all__ = ["Fp8Config", "Scheme", "WeightFormats", "is_mxfp4", "parse_formats", "parse_quantization"]

_INTEGER_METHODS = {"awq": parse_awq, "gptq": parse_gptq, "auto-round": parse_auto_round}


def is_mxfp4(raw: Fields) -> bool:
    return bool(get(raw, "quantization_config", dict, {}).get("quant_method") == "mxfp4")


def parse_formats(raw: Fields) -> tuple[Fp8Config | None, WeightFormats | None]:
    """The first is for any FP8 matrices. The second is None where that says it all."""
    holders = raw, get(raw, "text_config", dict, {})
    found = (get(holder, key, dict, {}) for holder in holders for key in ("quantization_config", "compression_config"))
    if not (settings := next(filter(None, found), None)):
        return None, None
    method = "modelopt" if is_modelopt(settings) else settings.get("quant_method", "")
    require_supported("quantization", method, ("fp8", "compressed-tensors", "modelopt", *_INTEGER_METHODS))
    if method == "fp8":
        require_supported("FP8 format", get(settings, "fmt", str, "e4m3"), ["e4m3", "float8_e4m3fn"])
        return Fp8Config(parse_block(settings, "weight_block_size")), None
    if method in _INTEGER_METHODS:
        return None, _INTEGER_METHODS[method](settings)
    return parse_modelopt(settings) if method == "modelopt" else parse_compressed_tensors(settings)


def parse_quantization(raw: Fields) -> Fp8Config | None:
    """For a model that can be FP8 and no other format."""
    fp8, formats = parse_formats(raw)
    if formats and (kind := next((each.kind for each in formats.schemes if each.kind != "fp8"), None)):
        raise BatonError(
            f"{formats.packing} with {kind} weights is not supported for this architecture; choose a model with FP8 or "
            "16-bit weights."
        )
    return fp8
