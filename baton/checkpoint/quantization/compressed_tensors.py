"""The config of compressed-tensors, which llmcompressor writes. Each of its groups has a scheme and its targets."""

from baton.checkpoint.fields import Fields, get, get_list, require_supported
from baton.checkpoint.quantization.schemes import Fp8Config, Rule, Scheme, WeightFormats, by_names, by_regex
from baton.core.errors import BatonError

_FORMATS = ["float-quantized", "int-quantized", "naive-quantized", "pack-quantized"]
_FORMATS += ["nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"]
# With `weight` or `static`, the columns were put back in their order before they were saved.
_REORDERED, _IN_ORDER = ["group", "dynamic", True], ["weight", "static", False, None]


def parse_compressed_tensors(settings: Fields) -> tuple[Fp8Config | None, WeightFormats | None]:
    named = get(settings, "config_groups", dict, {})
    groups = [group for name in named if (group := get(named, name, dict)).get("weights") is not None]
    if not groups:
        raise BatonError("compressed-tensors with no quantized weights is not supported; choose a plain checkpoint.")
    require_supported("compressed-tensors format", settings.get("format"), _FORMATS)
    require_supported("sparsity format", get(settings, "sparsity_config", dict, {}).get("format", "dense"), ["dense"])
    if settings.get("transform_config"):
        raise BatonError("compressed-tensors with transforms is not supported; choose a checkpoint without them.")
    schemes = [_scheme(get(group, "weights", dict), group.get("format") or settings["format"]) for group in groups]
    fp8 = _fp8([group for group, scheme in zip(groups, schemes, strict=True) if scheme.kind == "fp8"])
    if all(scheme.kind == "fp8" for scheme in schemes):
        return fp8, None
    targets = [(get_list(group, "targets", str), scheme) for group, scheme in zip(groups, schemes, strict=True)]
    rules = _rules([(get_list(settings, "ignore", str), None)]) + _rules([*targets])
    return fp8, WeightFormats("compressed-tensors", tuple(rules))


def parse_block(settings: Fields, key: str) -> tuple[int, int] | None:
    sizes = get_list(settings, key, int)
    if sizes and (len(sizes) != 2 or min(sizes) < 1):
        raise BatonError(f"config.json: {key} must be two positive numbers, not {sizes!r:.60}.")
    return (sizes[0], sizes[1]) if sizes else None


def _scheme(weights: Fields, layout: object) -> Scheme:
    require_supported("compressed-tensors format", layout, _FORMATS)
    kind = f"{get(weights, 'type', str, 'int')}{get(weights, 'num_bits', int, 8)}"
    require_supported("compressed-tensors weight type", kind, ["float8", "float4", "int8", "int4"])
    group = 0 if weights.get("group_size") in (None, -1) else get(weights, "group_size", int)
    strategy = get(weights, "strategy", str, "group" if group else "tensor")
    symmetric = get(weights, "symmetric", bool, True)
    if kind == "float8":
        require_supported("FP8 strategy", strategy, ("tensor", "channel", "block"))
        require_supported("FP8 symmetry", symmetric, [True])
        return Scheme("fp8", (parse_block(weights, "block_structure") or (0, 0))[1])
    require_supported("actorder", weights.get("actorder"), _IN_ORDER + _REORDERED)
    actorder = weights.get("actorder") in _REORDERED
    if kind == "float4":
        require_supported("FP4 group size", group, (16, 32))
        require_supported("FP4 symmetry", symmetric, [True])
        return Scheme("nvfp4" if group == 16 else "mxfp4", group, actorder=actorder)
    require_supported("integer strategy", strategy, ("tensor", "channel", "group"))
    is_packed = kind == "int4" and layout in ("pack-quantized", "mixed-precision")  # the others spend a byte on each
    return Scheme("int4" if is_packed else "int8", group if strategy == "group" else 0, symmetric, actorder)


def _fp8(groups: list[Fields]) -> Fp8Config | None:
    blocks = {parse_block(group["weights"], "block_structure") for group in groups} - {None}
    if len(blocks) > 1:
        raise BatonError("FP8 with several block sizes is not supported; choose a checkpoint with one.")
    w8a8 = all(get(group, "input_activations", dict, {}).get("type") == "float" for group in groups)
    return Fp8Config(next(iter(blocks), None), w8a8) if groups else None


def _rules(targets: list[tuple[list[str], Scheme | None]]) -> list[Rule]:
    """A module's name goes before a regular expression, and that before its class."""
    rules = [by_names([name for name in names if not name.startswith("re:")], scheme) for names, scheme in targets]
    rules += [by_regex(name[3:], scheme) for names, scheme in targets for name in names if name.startswith("re:")]
    return rules + [by_regex("", scheme) for names, scheme in targets if "Linear" in names]
