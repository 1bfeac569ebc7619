"""The many ways to ask for an answer of a given shape: OpenAI's, and vLLM's new and old."""

from typing import Any

from pydantic import ConfigDict

from baton.core.errors import InvalidRequest
from baton.core.structured import LooseSchema, StructuredOutputsParams
from baton_router.api.parsing.bodies import Items, Json, Object, unsupported

_KINDS = ("json", "regex", "choice", "grammar")


class JsonSchema(Object):
    schema_: Json | None = None
    strict: bool = False

    model_config = ConfigDict(alias_generator=lambda name: name.rstrip("_"))  # `schema` and `json` are pydantic's


class ResponseFormat(Object):
    type: str
    json_schema: JsonSchema | None = None


class StructuredOutputs(Object):
    json_: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    structural_tag: Any = None

    model_config = JsonSchema.model_config


class ShapeFields(Object):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    def shape(self) -> tuple[StructuredOutputsParams | None, str]:
        """With the name of the field that asks for it."""
        asked = {f"guided_{kind}": {kind: v} for kind in _KINDS if (v := getattr(self, f"guided_{kind}")) is not None}
        if self.structured_outputs:
            if self.structured_outputs.structural_tag is not None:
                raise unsupported("structured_outputs", "structural_tag")
            given = self.structured_outputs.model_dump(by_alias=True, exclude_none=True)
            asked["structured_outputs"] = {kind: value for kind, value in given.items() if value is not False}
        if self.response_format:
            asked["response_format"] = _from_format(self.response_format)
        fields = [field for field, arguments in asked.items() if arguments]
        if fields[1:] == ["response_format"] and "json_object" in asked["response_format"]:
            del fields[1]  # clients send it beside a schema for vLLM
        if len(fields) > 1:
            raise InvalidRequest(f"{' and '.join(fields)} cannot be used together.", fields[0])
        if not fields:
            return None, ""
        described = self.response_format.json_schema if self.response_format else None
        is_loose = fields == ["response_format"] and described and not described.strict
        try:
            return (LooseSchema if is_loose else StructuredOutputsParams)(**asked[fields[0]]), fields[0]
        except InvalidRequest as error:
            raise InvalidRequest(str(error).replace("structured_outputs", fields[0]), fields[0]) from error


def _from_format(format: ResponseFormat) -> Json:
    if format.type == "json_schema":
        if format.json_schema is None or format.json_schema.schema_ is None:
            raise InvalidRequest("response_format has the type json_schema, but no schema.", "response_format")
        return {"json": format.json_schema.schema_}
    if format.type not in ("text", "json_object"):
        raise unsupported("response_format", f"the type {format.type!r}")
    return {"json_object": True} if format.type == "json_object" else {}
