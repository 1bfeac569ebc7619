"""What request bodies share, and how one is parsed. Types are checked here, and ranges by `SamplingParams`."""

import codecs
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from baton.core.errors import InvalidRequest
from baton_router.api.parsing.json_limits import check_containers, parser_limit

MAX_BODY_BYTES = 16 * 2**20

Json = dict[str, Any]
Item = TypeVar("Item")
# Without it, a long list of wrong items would take seconds to describe.
Items = Annotated[list[Item], Field(fail_fast=True)]


class Object(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Body(Object, extra="allow"):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Unknown keys are ignored, but ignoring one of these would make the answer wrong. Each has its harmless values."""

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes | Json) -> Self:
        if isinstance(data, bytes):
            check_containers(data := data.removeprefix(codecs.BOM_UTF8))
        try:
            body = cls.model_validate(data) if isinstance(data, dict) else cls.model_validate_json(data)
        except ValidationError as error:
            raise _describe(error, data) from error
        for name, value in (body.model_extra or {}).items():
            if name in cls.unsupported and value not in cls.unsupported[name]:
                raise unsupported(name)
        return body


def unsupported(field: str, what: str = "") -> InvalidRequest:
    message = f"{field}: {what:.80} is not supported." if what else f"{field} is not supported; leave it out."
    return InvalidRequest(message, field, "unsupported_parameter")


def _describe(error: ValidationError, data: bytes | Json) -> InvalidRequest:
    problems = error.errors(include_url=False, include_input=False)
    if not problems[0]["loc"]:
        if isinstance(data, bytes) and (limit := parser_limit(data, problems[0].get("ctx", {}).get("error", ""))):
            return limit
        return InvalidRequest(f"The body must be a JSON object. {problems[0]['msg']}.")
    field = str(problems[0]["loc"][0])
    reasons = dict.fromkeys(problem["msg"] for problem in problems if problem["loc"][0] == field)
    place = ".".join(map(str, problems[0]["loc"])) if len(reasons) == 1 else field
    return InvalidRequest(f"{place:.200}: {', or '.join(reasons)}.", field)
