"""How a model's rotary positions are stretched past the context that it was trained on."""

import math
from dataclasses import dataclass

from baton.checkpoint.fields import Fields, get, get_optional, require_supported
from baton.core.errors import BatonError

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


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


def parse_rope(raw: Fields, max_len: int) -> RopeConfig:
    """From `rope_scaling`, as Transformers 4 spells it, or `rope_parameters`, as 5 does."""
    rope = get(raw, "rope_scaling", dict, {}) or get(raw, "rope_parameters", dict, {})
    rope_type = get(rope, "rope_type", str, get(rope, "type", str, "default"))
    require_supported("rope type", rope_type, ROPE_TYPES)
    if any(isinstance(value, dict) for value in rope.values()):
        raise BatonError("rope settings for each kind of layer are not supported; choose a model with one set.")
    for fields in (raw, rope):
        require_supported("partial_rotary_factor", get(fields, "partial_rotary_factor", float, 1), [1.0])

    # A model card's `rope_scaling` may have been pasted beside the `rope_parameters` that hold the base.
    sources = (rope, get(raw, "rope_parameters", dict, {}), raw)
    theta = get(
        next((each for each in sources if each.get("rope_theta") is not None), {}), "rope_theta", float, 10000.0
    )
    original = get(rope, "original_max_position_embeddings", int, max_len)
    if rope_type == "yarn":
        factor = get(rope, "factor", float, max_len / original)
        turns = get(rope, "beta_slow", float, 1.0), get(rope, "beta_fast", float, 32.0)
        attention_factor = get(rope, "attention_factor", float, _yarn_attention_factor(rope, factor))
        config = RopeConfig(
            rope_type, theta, factor, *turns, original, attention_factor, get(rope, "truncate", bool, True)
        )
    else:
        factor = 1.0 if rope_type == "default" else get(rope, "factor", float)
        turns = get(rope, "low_freq_factor", float, 1.0), get(rope, "high_freq_factor", float, 4.0)
        config = RopeConfig(rope_type, theta, factor, *turns, original)
    if theta <= 1 or config.beta_slow > config.beta_fast:
        raise BatonError("config.json: rope_theta must be above 1, and the rope's low bound not above its high one.")
    return config


def _yarn_attention_factor(rope: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = get_optional(rope, "mscale", float), get_optional(rope, "mscale_all_dim", float)
    return (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
