"""The configs of GPTQ and AWQ, and of auto-round, whose own format is a name for one of theirs."""

from dataclasses import replace
from typing import Literal

from baton.checkpoint.fields import Fields, get, get_list, require_supported
from baton.checkpoint.quantization.schemes import Rule, Scheme, WeightFormats, by_names, by_regex
from baton.core.errors import BatonError

_Packing = Literal["awq", "gptq", "gptq_v2"]
_AUTO_ROUND: dict[str, _Packing] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
}
# With any of these, the tensors are laid out otherwise, or the model needs more than its matrices.
_REFUSED = ("is_marlin_format", "adapter", "rotation", "rotation_config", "spinquant_config", "hadamard_config")


def parse_gptq(settings: Fields) -> WeightFormats:
    named = [settings[key] for key in ("checkpoint_format", "format") if settings.get(key) is not None]
    for layout in named:
        require_supported("GPTQ format", layout, ("gptq", "gptq_v2"))
    return _formats("gptq_v2" if "gptq_v2" in named else "gptq", settings)


def parse_awq(settings: Fields) -> WeightFormats:
    for key in ("version", "format", "checkpoint_format"):
        require_supported("AWQ packing", get(settings, key, str, "gemm").lower(), ["gemm"])
    if settings.get("backend") == "llm-awq":
        require_supported("AWQ backend", "llm-awq", ["autoawq"])
    return _formats("awq", settings | {"sym": not get(settings, "zero_point", bool, True)})


def parse_auto_round(settings: Fields) -> WeightFormats:
    packing = settings.get("packing_format") or settings.get("backend")
    require_supported("auto-round packing_format", packing, _AUTO_ROUND)
    require_supported("auto-round act_bits", get(settings, "act_bits", int, 16), (16, 32))
    return _formats(_AUTO_ROUND[str(packing)], settings)


def _formats(packing: _Packing, settings: Fields) -> WeightFormats:
    if key := next(filter(settings.get, _REFUSED), None):
        raise BatonError(f"{settings['quant_method']} with {key} is not supported; choose a checkpoint without it.")
    require_supported("pack_dtype", get(settings, "pack_dtype", str, "int32"), ["int32"])
    usual = _scheme(packing, settings)

    def overridden(overrides: Fields, key: str) -> Scheme | None:
        own = settings | get(overrides, key, dict, {})
        return None if key.startswith("-:") or get(own, "bits", int) >= 16 else _scheme(packing, own)

    dynamic, extra = (get(settings, key, dict, {}) for key in ("dynamic", "extra_config"))
    rules = [by_regex(key.removeprefix("-:").removeprefix("+:"), overridden(dynamic, key)) for key in dynamic]
    rules += [by_regex(key if key.endswith("*") else f"{key}$", overridden(extra, key)) for key in extra]
    rules.append(by_names(get_list(settings, "modules_to_not_convert", str), None, anywhere=True))
    rules.append(by_names(["lm_head"], usual if settings.get("lm_head") else None))
    return WeightFormats(packing, (*rules, _in_blocks(settings, usual)))


def _scheme(packing: _Packing, settings: Fields) -> Scheme:
    name, bits = "AWQ" if packing == "awq" else "GPTQ", get(settings, "bits", int)
    require_supported(f"{name} bit width", bits, [4] if packing == "awq" else [4, 8])
    require_supported(f"{name} data_type", get(settings, "data_type", str, "int"), ("int", "int_sym", "int_asym"))
    group = 0 if settings.get("group_size") == -1 else get(settings, "group_size", int)
    scheme = Scheme("int4" if bits == 4 else "int8", group, get(settings, "sym", bool, True))
    return replace(scheme, actorder=packing != "awq" and group > 0 and get(settings, "desc_act", bool, False))


def _in_blocks(settings: Fields, usual: Scheme) -> Rule:
    listed = [str(name) for names in get_list(settings, "modules_in_block_to_quantize", list) for name in names]
    return by_names(listed or ["*"], usual, anywhere=bool(listed))
