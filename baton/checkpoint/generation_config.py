"""The sampling defaults that a model's authors chose."""

from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from baton.checkpoint.files import Checkpoint, read_json
from baton.core.errors import BatonError, InvalidRequest
from baton.core.sampling_params import SamplingParams, check_number

_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def sampling_defaults(
    checkpoint: Checkpoint, source: str = "auto", overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Arguments of `SamplingParams`, by --generation-config and --override-generation-config."""
    path = (checkpoint.folder if source in ("auto", "vllm") else Path(source)) / "generation_config.json"
    is_unused = source == "vllm" or (source == "auto" and not path.exists())
    return _checked({} if is_unused else read_json(path), _FIELDS, str(path)) | _overridden(overrides or {})


def _overridden(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Less `max_new_tokens`, which is a limit and no default."""
    source, names = "--override-generation-config", (*_FIELDS, "presence_penalty", "frequency_penalty")
    if unknown := overrides.keys() - {*names, "max_new_tokens"}:
        raise BatonError(f"{source} cannot set {min(unknown)!r}; it takes {', '.join(names)} and max_new_tokens.")
    if (most := overrides.get("max_new_tokens")) is not None:
        check_number(f"in {source}, max_new_tokens", most, Integral, 1, 2**63 - 1)
    return _checked(overrides, names, source)


def _checked(given: Mapping[str, Any], names: tuple[str, ...], source: str) -> dict[str, Any]:
    defaults = {name: given[name] for name in names if given.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except InvalidRequest as error:
        raise BatonError(f"in {source}, {error}") from error
    return defaults
