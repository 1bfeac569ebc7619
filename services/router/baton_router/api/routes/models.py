"""The routes that list models, and vLLM's two that load and unload adapters."""

import asyncio
import time
from typing import Annotated

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from baton.config.lora import MAX_NAME_LENGTH
from baton.core.errors import InvalidRequest
from baton_router.api.parsing.bodies import Body, Json
from baton_router.api.receiving import Bodies
from baton_router.catalog.models import Catalog, tasks_of
from baton_router.placement.policy import context_limit

_MAX_BODY_BYTES = 2**14


class UnloadAdapterBody(Body):
    lora_name: Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]


class LoadAdapterBody(UnloadAdapterBody):
    """`model` is its base. By default, that is the first whose workers have --lora-dir."""

    lora_path: Annotated[str, Field(min_length=1)]
    load_inplace: bool = False


ADAPTER_BODIES: dict[str, type[Body]] = {
    "/v1/load_lora_adapter": LoadAdapterBody,
    "/v1/unload_lora_adapter": UnloadAdapterBody,
}


def add_model_routes(app: FastAPI, catalog: Catalog, bodies: Bodies) -> None:
    created, one_at_a_time = int(time.time()), asyncio.Lock()

    async def read(request: Request) -> bytes:
        async with bodies.hold(request) as data:
            if len(data) > _MAX_BODY_BYTES:
                raise InvalidRequest(
                    f"The body is over the limit of {_MAX_BODY_BYTES} bytes.", code="request_too_large"
                )
            return data

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await one_model(name) for name in catalog.names]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        entry = catalog.find(name)
        return {
            "id": name or entry.name,
            "object": "model",
            "created": created,
            "owned_by": "baton",
            "parent": entry.name if name and name not in entry.names else None,
            "max_model_len": context_limit(entry.pools.ready) if entry.pools.ready else None,
            "tasks": tasks_of(entry.model),
        }

    @app.post("/v1/load_lora_adapter")
    async def load_adapter(request: Request) -> Response:
        body = LoadAdapterBody.parse(await read(request))
        async with one_at_a_time:
            name = body.lora_name
            holder = catalog.find(name) if name in catalog.names else None
            able = next((entry for entry in catalog.listed if entry.adapters.can_change), catalog.listed[0])
            entry = catalog.find(body.model) if body.model else holder or able
            if holder and (holder is not entry or name in holder.names):
                raise InvalidRequest(
                    f"{name!r} is a model, or another model's adapter; give another name.", "lora_name"
                )
            if holder and not body.load_inplace:
                raise InvalidRequest(
                    f"The adapter {name!r} is loaded already; set load_inplace to replace it.", "lora_name"
                )
            await entry.adapters.load(name, body.lora_path)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload_adapter(request: Request) -> Response:
        name = UnloadAdapterBody.parse(await read(request)).lora_name
        async with one_at_a_time:
            if name in (entry := catalog.find(name)).names:
                raise InvalidRequest(f"{name!r} is a model, and no adapter.", "lora_name")
            await entry.adapters.unload(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")
