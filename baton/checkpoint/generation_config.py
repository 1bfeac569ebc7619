"""The sampling defaults that a model's authors chose."""

import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from baton.checkpoint.files import Checkpoint, read_json
from baton.config.values import quoted
from baton.core.errors import BatonError, InvalidRequest
from baton.core.sampling_params import SamplingParams, check_number

_NAME, _NO_FOLDER = "generation_config.json", ("auto", "vllm")
_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def sampling_defaults(
    checkpoint: Checkpoint, source: str = "auto", overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Arguments of `SamplingParams`, by --generation-config and --override-generation-config."""
    path = checkpoint.folder / _NAME if source in _NO_FOLDER else _file_in(source)
    is_unused = source == "vllm" or not path.exists()
    return _checked({} if is_unused else read_json(path), _FIELDS, str(path)) | _overridden(overrides or {})


def max_new_tokens(source: str = "auto", overrides: Mapping[str, Any] | None = None) -> int | None:
    """The cap on every answer. The model's own file sets none, since authors write theirs as a default."""
    most, where = (overrides or {}).get("max_new_tokens"), "--override-generation-config"
    if most is None and source not in _NO_FOLDER:
        most, where = read_json(path := _file_in(source)).get("max_new_tokens"), str(path)
    if most is not None:
        check_number(f"in {where}, max_new_tokens", most, Integral, 1, 2**63 - 1)
    return most


def _file_in(folder: str) -> Path:
    path = os.path.expanduser(Path(folder, _NAME))  # noqa: PTH111 - Path's own methods raise for an odd name
    if not os.path.isfile(path):  # noqa: PTH113
        raise BatonError(f"--generation-config must be auto, vllm or a folder with a {_NAME}, not {quoted(folder)}.")
    return Path(path)


def _overridden(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Less `max_new_tokens`, which is a limit and no default."""
    source, names = "--override-generation-config", (*_FIELDS, "presence_penalty", "frequency_penalty")
    if unknown := overrides.keys() - {*names, "max_new_tokens"}:
        raise BatonError(f"{source} cannot set {min(unknown)!r}; it takes {', '.join(names)} and max_new_tokens.")
    return _checked(overrides, names, source)


def _checked(given: Mapping[str, Any], names: tuple[str, ...], source: str) -> dict[str, Any]:
    defaults = {name: given[name] for name in names if given.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except InvalidRequest as error:
        raise BatonError(f"in {source}, {error}") from error
    return defaults
