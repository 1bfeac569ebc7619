"""How a model's rotary positions are stretched past the context that it was trained on."""

import math
from dataclasses import dataclass, replace

from baton.checkpoint.fields import Fields, get, get_optional, require_supported
from baton.core.errors import BatonError

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
# Transformers wants these keys spelled out.
_DEFAULTS: dict[str, Fields] = {"yarn": {"factor": None}, "llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}


@dataclass(frozen=True)
class RopeConfig:
    rope_type: str
    theta: float
    factor: float
    beta_slow: float
    """With llama3 and YaRN, a wave that turns less often than this within the original context is stretched."""
    beta_fast: float
    """One that turns more often than this is kept, and those in between are blended."""
    original_max_len: int
    attention_factor: float = 1.0
    """YaRN scales queries and keys by it."""
    truncate: bool = True
    """Whether YaRN's blend starts and ends on whole dimensions."""
    partial_rotary_factor: float = 1.0
    """The share of a head that turns."""

    def width(self, head_dim: int) -> int:
        """Of the rotary table. Proportional rope pairs elements across the whole head, and stops its slowest waves."""
        return head_dim if self.rope_type == "proportional" else int(head_dim * self.partial_rotary_factor)


def tidy_rope(raw: Fields) -> Fields:
    """Rope settings as people edit them, in the form that Transformers takes. A null is as if it were left out."""
    given = {key: get(raw, key, dict, {}) for key in ("rope_scaling", "rope_parameters")}
    scaling, parameters = ({key: value for key, value in each.items() if value is not None} for each in given.values())
    rope, key = (scaling, "rope_scaling") if scaling else (parameters, "rope_parameters")
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    require_supported("rope type", rope_type, ROPE_TYPES)
    # A model card's `rope_scaling` may have been pasted beside the `rope_parameters` that hold the base.
    defaults = {name: parameters[name] for name in ("rope_theta", "partial_rotary_factor") if name in parameters}
    defaults |= _DEFAULTS.get(rope_type, {})
    if text := get(raw, "text_config", dict, {}):
        raw = raw | {"text_config": tidy_rope(text)}
    return raw | {name: None for name in given if name in raw} | ({key: defaults | rope} if rope else {})


def parse_rope(settings: Fields, layer_type: str, *, partial: bool) -> RopeConfig:
    """`partial` says whether the family can turn only a part of a head."""
    rope, max_len = get(settings, "rope_parameters", dict), get(settings, "max_position_embeddings", int)
    if "hidden_activation" in settings:  # Gemma has a rope for each kind of layer
        if layer_type not in rope:
            raise BatonError(
                f"config.json: this model needs rope_parameters for {layer_type}, and takes no rope_scaling."
            )
        rope = get(rope, layer_type, dict)
    if any(isinstance(value, dict) for value in rope.values()):
        raise BatonError("rope settings for each kind of layer are not supported; choose a model with one set.")
    rope_type, theta = get(rope, "rope_type", str, "default"), get(rope, "rope_theta", float, 10000.0)
    require_supported("rope type", rope_type, ROPE_TYPES)
    share = get(rope, "partial_rotary_factor", float, 1)
    if share > 1 or not (partial or rope_type == "proportional"):
        require_supported("partial_rotary_factor", share, [1.0])

    original = get(rope, "original_max_position_embeddings", int, max_len)
    if rope_type == "yarn":
        factor = get(rope, "factor", float, max_len / original)
        turns = get(rope, "beta_slow", float, 1.0), get(rope, "beta_fast", float, 32.0)
        attention_factor = get(rope, "attention_factor", float, _yarn_attention_factor(rope, factor))
        config = RopeConfig(
            rope_type, theta, factor, *turns, original, attention_factor, get(rope, "truncate", bool, True)
        )
    else:
        factor = (
            1.0 if rope_type == "default" else get(rope, "factor", float, 1 if rope_type == "proportional" else None)
        )
        turns = get(rope, "low_freq_factor", float, 1.0), get(rope, "high_freq_factor", float, 4.0)
        config = RopeConfig(rope_type, theta, factor, *turns, original)
    if theta <= 1 or config.beta_slow > config.beta_fast:
        raise BatonError("config.json: rope_theta must be above 1, and the rope's low bound not above its high one.")
    return replace(config, partial_rotary_factor=share)


def _yarn_attention_factor(rope: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = get_optional(rope, "mscale", float), get_optional(rope, "mscale_all_dim", float)
    return (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
