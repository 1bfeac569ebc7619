"""The fields of --speculative-config."""

import json
from dataclasses import dataclass, fields, replace
from typing import Any

from baton.core.errors import BatonError

MAX_DRAFT_TOKENS = 32
METHODS = ("ngram", "draft_model", "eagle", "eagle3", "medusa", "mtp")


@dataclass(frozen=True)
class SpeculativeConfig:
    """The names are vLLM's, but for `adaptive`. docs/speculation.md describes each."""

    method: str = ""
    model: str = ""
    revision: str = ""
    num_speculative_tokens: int = 5
    prompt_lookup_max: int = 4
    prompt_lookup_min: int = 2
    draft_tensor_parallel_size: int = 1
    adaptive: bool = True


def parse_speculative_config(text: str) -> SpeculativeConfig:
    try:
        given: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BatonError(f"it is not JSON: {error}.") from error
    if not isinstance(given, dict):
        raise BatonError('it must be an object, like {"method": "ngram"}.')
    given = {key: value for key, value in given.items() if value is not None}
    kinds = {field.name: type(field.default) for field in fields(SpeculativeConfig)}
    for key, value in given.items():
        if key not in kinds:
            raise BatonError(f"it has no key {key!r:.40}; it takes {', '.join(kinds)}.")
        if type(value) is not kinds[key] or (type(value) is int and not 1 <= value <= MAX_DRAFT_TOKENS):
            expected = {int: f"a whole number from 1 to {MAX_DRAFT_TOKENS}", str: "text", bool: "true or false"}
            raise BatonError(f"{key} must be {expected[kinds[key]]}, not {value!r:.40}.")
    config = SpeculativeConfig(**given)
    if config.model in ("ngram", "[ngram]"):
        config = replace(config, method="ngram")
    if config.method.endswith("_mtp"):  # vLLM's older names, one for each family
        config = replace(config, method="mtp")
    if config.method not in ("", *METHODS):
        raise BatonError(f"method must be one of {', '.join(METHODS)}, not {config.method!r:.40}.")
    if config.method not in ("ngram", "mtp") and not config.model:
        raise BatonError("it needs a model, unless its method is ngram or mtp.")
    if config.method == "mtp" and config.model:
        raise BatonError("mtp takes no model: it uses the head in the served model's own checkpoint.")
    if config.draft_tensor_parallel_size != 1:
        raise BatonError("draft_tensor_parallel_size must be 1: drafts are made on the first device.")
    if config.prompt_lookup_min > config.prompt_lookup_max:
        if given.keys() >= {"prompt_lookup_min", "prompt_lookup_max"}:
            raise BatonError("prompt_lookup_min is above prompt_lookup_max.")
        only = given.get("prompt_lookup_min", config.prompt_lookup_max)
        config = replace(config, prompt_lookup_min=only, prompt_lookup_max=only)
    return config
