"""--hf-overrides: fields that replace those of config.json."""

from typing import Any

from baton.checkpoint.fields import Fields

_ROPE_SPELLINGS = ("rope_scaling", "rope_parameters")


def apply_overrides(raw: Fields, overrides: Fields) -> dict[str, Any]:
    """As in vLLM, a multimodal model's `text_config` is merged, and any other field is replaced whole."""
    result = _settle_rope(raw, overrides) | dict(overrides)
    if all(isinstance(each.get("text_config"), dict) for each in (raw, overrides)):
        result["text_config"] = apply_overrides(raw["text_config"], overrides["text_config"])
    return result


def _settle_rope(raw: Fields, overrides: Fields) -> dict[str, Any]:
    """Transformers 4 and 5 spell rope differently, and an override in one spelling must not lose to the other."""
    fields = dict(raw)
    for key in _ROPE_SPELLINGS:
        rope = raw.get(key)
        if isinstance(rope, dict) and "rope_theta" in rope and overrides.keys() & {"rope_theta", *_ROPE_SPELLINGS}:
            fields[key] = dict(rope)
            fields["rope_theta"] = fields[key].pop("rope_theta")
        if overrides.keys() & _ROPE_SPELLINGS:
            fields.pop(key, None)
    return fields
