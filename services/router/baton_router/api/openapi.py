"""/openapi.json. The routes read their own bodies, so the framework has to be told what those are."""

from collections.abc import Mapping
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from baton_router.api.parsing.bodies import Body, Json


def describe_api(app: FastAPI, bodies: Mapping[str, type[Body]], root_path: str) -> Json:
    document = get_openapi(title=app.title, version=version("baton-serve"), routes=app.routes)
    if root := root_path.strip("/"):
        document["servers"] = [{"url": f"/{root}"}]
    wanted = [(body, "validation") for body in bodies.values()]
    references, schemas = models_json_schema(wanted, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    for path, body in bodies.items():
        content = {"application/json": {"schema": references[body, "validation"]}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    return document
