"""--quantization: which matrices of a 16-bit checkpoint are quantized as they are read, and to what."""

from dataclasses import replace

from baton.checkpoint.model_config import ModelConfig
from baton.checkpoint.quantization.schemes import Fp8Config, Scheme, WeightFormats, by_regex
from baton.config.engine import QUANTIZED_AT_LOAD
from baton.core.errors import BatonError

# For each flag, the scheme of the projections and that of the head. KV is named after these rules alone, so whoever
# changes how scales are chosen must change them too.
_SCHEMES = {
    "fp8": (Scheme("fp8", 128), None),
    "int8": (Scheme("int8", 32), Scheme("int8", 32)),
    "int4": (Scheme("int4", 32), Scheme("int4", 32)),
}
# Latent attention holds the first as it is, and an indexer's choice hangs on the second. Routers do not match.
_LEFT_ALONE, _PROJECTIONS = r".*\.(kv_b|weights)_proj$", r".*(_proj|_qkvz?|_z|_mqa|\.wq_b)$"


def with_quantization(config: ModelConfig, name: str | None) -> ModelConfig:
    if name in (None, "none"):
        return config
    is_quantized = config.fp8 or config.formats or config.mxfp4
    if is_quantized and (name not in QUANTIZED_AT_LOAD or (name == "fp8" and config.fp8)):
        return config
    if is_quantized:
        raise BatonError(f"--quantization {name} needs a 16-bit checkpoint, and this is quantized; leave it out.")
    if name not in QUANTIZED_AT_LOAD:
        raise BatonError(f"--quantization {name} names a format that this checkpoint lacks; give fp8, int8 or int4.")
    if not config.has_own_family or config.family.model_type in ("gpt2", "gpt_oss") or config.family.is_encoder:
        raise BatonError(f"--quantization is not supported for {config.architecture}; leave it out.")
    scheme, head = _SCHEMES[name]
    rules = by_regex(_LEFT_ALONE, None), by_regex(_PROJECTIONS, scheme), by_regex("lm_head", head)
    fp8 = Fp8Config((1, scheme.group)) if name == "fp8" else None
    return replace(config, fp8=fp8, formats=WeightFormats("at load", rules))
