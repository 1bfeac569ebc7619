"""The config of NVIDIA's ModelOpt, which config.json and hf_quant_config.json spell almost alike."""

from baton.checkpoint.fields import Fields, get, get_list, require_supported
from baton.checkpoint.quantization.schemes import Fp8Config, Scheme, WeightFormats, by_names
from baton.core.errors import BatonError

_FP8, _NVFP4 = Scheme("fp8"), Scheme("nvfp4", 16)
_ALGORITHMS = {"FP8": _FP8, "FP8_PER_CHANNEL_PER_TOKEN": _FP8, "NVFP4": _NVFP4, "W4A16_NVFP4": _NVFP4}


def is_modelopt(settings: Fields) -> bool:
    """Some exports name no `quant_method`, and others add the format to it."""
    method = settings.get("quant_method")
    return "quant_algo" in settings if method is None else str(method).startswith("modelopt")


def parse_modelopt(settings: Fields) -> tuple[Fp8Config | None, WeightFormats | None]:
    settings = settings | get(settings, "quantization", dict, {})
    algorithm = settings.get("quant_algo")
    if algorithm is None and (settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")):
        return None, None
    require_supported("modelopt quant_algo", algorithm, [*_ALGORITHMS, "MIXED_PRECISION"])
    layers = get(settings, "quantized_layers", dict) if algorithm == "MIXED_PRECISION" else {"*": settings}
    names: dict[Scheme, list[str]] = {}
    for name in layers:
        names.setdefault(_scheme(get(layers, name, dict)), []).append(name)
    # The oldest exports list nothing, and never quantize the head.
    key = next((key for key in ("exclude_modules", "ignore") if settings.get(key) is not None), None)
    ignored = get_list(settings, key, str) if key else ["lm_head"] * (algorithm != "MIXED_PRECISION")
    rules = by_names(ignored, None), *(by_names(own, scheme) for scheme, own in names.items())
    return Fp8Config(None) if _FP8 in names else None, WeightFormats("modelopt", rules)


def _scheme(layer: Fields) -> Scheme:
    require_supported("modelopt quant_algo", layer.get("quant_algo"), _ALGORITHMS)
    if key := next(filter(layer.get, ("pre_quant_scale", "has_zero_point")), None):
        raise BatonError(f"modelopt with {key} is not supported; choose a checkpoint without it.")
    if (scheme := _ALGORITHMS[layer["quant_algo"]]).group:
        require_supported("NVFP4 group size", get(layer, "group_size", int, scheme.group), [scheme.group])
    return scheme
