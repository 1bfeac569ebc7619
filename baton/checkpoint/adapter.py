"""The config of a LoRA adapter that PEFT saved. An option that changes the logits is honoured or refused."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.checkpoint.files import ADAPTER_CONFIG, read_json
from baton.core.errors import BatonError

_READ = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "base_model_name_or_path"}
# These count only in training, or choose the layers, which the saved tensors' names tell as well.
_NO_BEARING = {"task_type", "revision", "inference_mode", "auto_mapping", "peft_version", "runtime_config"}
_NO_BEARING |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"}
_NO_BEARING |= {"lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config"}
# The other ways to initialize, such as PiSSA, change the base model's weights too.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "nora", "orthogonal"),
}

Patterns = tuple[tuple[re.Pattern[str], float], ...]


@dataclass(frozen=True)
class AdapterConfig:
    base: str
    """The model that it says it was trained on."""
    ranks: Patterns
    alphas: Patterns
    rank_stabilized: bool

    def rank(self, module: str) -> int:
        return int(_first_match(self.ranks, module))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _first_match(self.alphas, module) / (math.sqrt(rank) if self.rank_stabilized else rank)


def read_adapter_config(folder: Path, max_rank: int) -> AdapterConfig:
    if not (path := folder / ADAPTER_CONFIG).is_file():
        raise BatonError(f"its folder has no {ADAPTER_CONFIG}.")
    raw = read_json(path)
    if (kind := raw.get("peft_type")) != "LORA":
        raise BatonError(f"{ADAPTER_CONFIG}: the peft_type {kind!r:.40} is not supported, only LORA.")
    for key, value in raw.items():
        if value and key not in _READ | _NO_BEARING and value not in _HARMLESS.get(key, ()):
            raise BatonError(
                f"{ADAPTER_CONFIG}: {key:.40} of {value!r:.60} is not supported; merge the adapter instead."
            )
    if not isinstance(stabilized := raw.get("use_rslora") or False, bool):
        raise BatonError(f"{ADAPTER_CONFIG}: use_rslora must be true or false, not {stabilized!r:.40}.")
    ranks, alphas = _patterns(raw, "rank_pattern", "r", int), _patterns(raw, "alpha_pattern", "lora_alpha", int | float)
    if (rank := max(rank for _, rank in ranks)) > max_rank:
        raise BatonError(f"its rank is {rank}, and --max-lora-rank is {max_rank}; raise that.")
    return AdapterConfig(str(raw.get("base_model_name_or_path") or ""), ranks, alphas, stabilized)


def _patterns(raw: dict[str, Any], key: str, usual_key: str, kind: Any) -> Patterns:
    """As in PEFT, a pattern matches the end of a module's name, from a dot on. The usual value comes last."""
    if not isinstance(given := raw.get(key) or {}, dict):
        raise BatonError(f"{ADAPTER_CONFIG}: {key} must be a JSON object.")
    found = []
    for name, pattern, value in [*((key, *each) for each in given.items()), (usual_key, ".*", raw.get(usual_key))]:
        if isinstance(value, bool) or not (isinstance(value, kind) and 0 < value < 2**31):
            noun = "whole number" if kind is int else "number"
            raise BatonError(f"{ADAPTER_CONFIG}: {name} must be a positive {noun}, not {value!r:.40}.")
        try:
            found.append((re.compile(rf"(.*\.)?({pattern})"), value))
        except re.error as error:
            raise BatonError(f"{ADAPTER_CONFIG}: {name} holds {pattern!r:.60}, which is no pattern.") from error
    return tuple(found)


def _first_match(patterns: Patterns, module: str) -> float:
    return next((value for pattern, value in patterns if pattern.fullmatch(module)), patterns[-1][1])
