"""The sampling defaults that a model's authors chose."""

from typing import Any

from baton.checkpoint.files import Checkpoint, read_json
from baton.core.errors import BatonError, InvalidRequest
from baton.core.sampling_params import SamplingParams

_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """Arguments of `SamplingParams`, from generation_config.json."""
    path = checkpoint.folder / "generation_config.json"
    given = read_json(path) if path.exists() else {}
    defaults = {name: given[name] for name in _FIELDS if given.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except InvalidRequest as error:
        raise BatonError(f"in {path}, {error}") from error
    return defaults
