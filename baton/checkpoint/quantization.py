"""The weight formats that Baton reads, as a config.json describes them."""

from dataclasses import dataclass

from baton.checkpoint.fields import Fields, get, get_list, require_supported
from baton.core.errors import BatonError


@dataclass(frozen=True)
class Fp8Config:
    """Which matrices are 8-bit, and whether each has one scale, one a row or one a block, shows in the tensors.

    KV is never quantized, and activations take their scales from their own values, so stored ones are not read.
    """

    block: tuple[int, int] | None
    """The rows and columns that share a scale."""
    w8a8: bool = True
    """Whether the checkpoint was made for FP8 activations too."""


def is_mxfp4(raw: Fields) -> bool:
    return bool(get(raw, "quantization_config", dict, {}).get("quant_method") == "mxfp4")


def parse_quantization(raw: Fields) -> Fp8Config | None:
    settings = get(raw, "quantization_config", dict, {}) or get(raw, "compression_config", dict, {})
    if not settings:
        return None
    method = settings.get("quant_method")
    require_supported("quantization", method, ("fp8", "compressed-tensors"))
    if method == "fp8":
        require_supported("FP8 format", get(settings, "fmt", str, "e4m3"), ["e4m3", "float8_e4m3fn"])
        return Fp8Config(_block(settings, "weight_block_size"))
    return _parse_compressed_tensors(settings)


def _parse_compressed_tensors(settings: Fields) -> Fp8Config:
    blocks, groups = set(), get(settings, "config_groups", dict, {})
    if not groups:
        raise BatonError(
            "compressed-tensors with no quantized weights is not supported; choose a plain or FP8 checkpoint."
        )
    for name in groups:
        weights = get(get(groups, name, dict), "weights", dict)
        kind = f"{get(weights, 'type', str, 'int')}{get(weights, 'num_bits', int, 8)}"
        require_supported("compressed-tensors weight type", kind, ["float8"])
        require_supported("FP8 strategy", get(weights, "strategy", str, "tensor"), ("tensor", "channel", "block"))
        require_supported("FP8 symmetry", get(weights, "symmetric", bool, True), [True])
        blocks.add(_block(weights, "block_structure"))
    formats = ("float-quantized", "naive-quantized", "mixed-precision")
    require_supported("compressed-tensors format", settings.get("format"), formats)
    require_supported("sparsity format", get(settings, "sparsity_config", dict, {}).get("format", "dense"), ["dense"])
    blocks.discard(None)
    if settings.get("transform_config") or len(blocks) > 1:
        raise BatonError("FP8 with transforms or several block sizes is not supported; choose a plain FP8 checkpoint.")
    inputs = [get(get(groups, name, dict), "input_activations", dict, {}) for name in groups]
    return Fp8Config(blocks.pop() if blocks else None, all(each.get("type") == "float" for each in inputs))


def _block(settings: Fields, key: str) -> tuple[int, int] | None:
    sizes = get_list(settings, key, int)
    if sizes and (len(sizes) != 2 or min(sizes) < 1):
        raise BatonError(f"config.json: {key} must be two positive numbers, not {sizes!r:.60}.")
    return (sizes[0], sizes[1]) if sizes else None
