"""Typed reads from a model's config.json, whose errors name the field."""

import math
from collections.abc import Collection
from typing import Any

from baton.core.errors import BatonError

Fields = dict[str, Any]


def get(raw: Fields, key: str, kind: type, default: Any = None) -> Any:
    """A field that is null or left out is `default`, and without one it is an error. Numbers must be positive."""
    value: Any = default if raw.get(key) is None else raw[key]
    if value is None:
        raise BatonError(f"config.json has no {key}; download the model again.")
    if type(value) is int and abs(value) >= 2**63:
        raise BatonError(f"config.json: {key} is too large.")
    if kind is float and type(value) is int:
        value = float(value)
    is_number, has_kind = kind in (int, float), type(value) is kind
    if not has_kind or (is_number and not 0 < value < math.inf):
        expected = f"a positive {kind.__name__}" if is_number else f"a {kind.__name__}"
        raise BatonError(f"config.json: {key} must be {expected}, not {value!r:.60}.")
    return value


def get_optional(raw: Fields, key: str, kind: type) -> Any:
    """None where the field is null, 0 or left out."""
    return None if raw.get(key) in (None, 0) else get(raw, key, kind)


def get_count(raw: Fields, key: str) -> int:
    return get_optional(raw, key, int) or 0


def first_key(raw: Fields, *keys: str) -> str:
    """Of those under which families keep one setting."""
    return next((key for key in keys if key in raw), keys[0])


def get_list(raw: Fields, key: str, kind: type) -> list[Any]:
    values: list[Any] = get(raw, key, list, [])
    if any(type(value) is not kind for value in values):
        raise BatonError(f"config.json: {key} must be a list of {kind.__name__}, not {values!r:.60}.")
    return values


def weight_dtype(raw: Fields, default: str) -> str:
    dtype: str = get(raw, "dtype", str, get(raw, "torch_dtype", str, default))
    require_supported("weight type", dtype, ("float32", "float16", "bfloat16"))
    return dtype


def require_supported(what: str, value: object, supported: Collection[object]) -> None:
    if value not in list(supported):
        choices = " or ".join(map(str, supported))
        raise BatonError(f"the {what} {value!r:.60} is not supported; choose a model with {choices}.")
