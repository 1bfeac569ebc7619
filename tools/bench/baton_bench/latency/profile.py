"""The file in which `baton bench latency` saves a step cost for `baton plan`. Every later release reads format 1."""

from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from baton.checkpoint.files import read_json
from baton.checkpoint.model_config import ModelConfig
from baton.core.errors import BatonError
from baton.core.step_cost import StepCost
from baton_bench.latency.profile_format import FORMAT, later_shape, shape_of

_Count = Annotated[int, Field(ge=1, le=2**31)]
_Seconds = Annotated[float, Field(ge=0, le=3600)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Fit(_Record):
    tokens: tuple[_Count, ...]
    seconds: tuple[Annotated[_Seconds, Field(ge=1e-9)], ...]
    per_row: _Seconds
    per_context_token: _Seconds
    per_pair: _Seconds

    @model_validator(mode="after")
    def _check_curve(self) -> Self:
        if not 0 < len(self.tokens) == len(self.seconds) or any(a >= b for a, b in pairwise(self.tokens)):
            raise ValueError("tokens must rise, and have one of seconds for each")
        return self


class Profile(_Record):
    format: int
    model: str
    shape: dict[str, int]
    device: Literal["cpu", "cuda"]
    hardware: str
    kv_dtype: Literal["float32", "float16", "bfloat16", "float8_e4m3fn"]
    tensor_parallel_size: _Count
    kv_tokens: Annotated[_Count, Field(ge=16)]
    """Of the first cache group's pool, from which the others follow."""
    threads: _Count
    """1 on a GPU."""
    fit: Fit

    @property
    def cost(self) -> StepCost:
        return StepCost(**self.fit.model_dump())

    @property
    def heeds_windows(self) -> bool:
        """The first release fitted as if every layer saw the whole context."""
        return "window" in self.shape


def read_profile(path: Path, model: ModelConfig) -> Profile:
    advice = "make one with `baton bench latency --save-profile`"
    if not path.is_file():
        raise BatonError(f"the profile {path} is not a file; {advice}.")
    raw = read_json(path)
    if "format" not in raw:
        raise BatonError(f"{path} is not a profile, since it has no `format`; {advice}.")
    if raw["format"] not in (FORMAT, str(FORMAT)):
        raise BatonError(f"{path} has format {raw['format']!r:.20}, and this Baton reads {FORMAT}; upgrade Baton.")
    try:
        profile = Profile.model_validate(raw)
    except ValidationError as error:
        fault = error.errors()[0]
        raise BatonError(
            f"{path} is broken at {'.'.join(map(str, fault['loc']))}: {fault['msg']}; {advice}."
        ) from error
    known = later_shape(model) | {"cache_groups": 1} | profile.shape
    for name, own in shape_of(model).items():
        if (fitted := known.get(name)) != own:
            raise BatonError(
                f"{path} was fitted on {profile.model!r:.80}, whose {name} is {fitted} where this model's is {own}; "
                f"name that model, or {advice}."
            )
    return profile
