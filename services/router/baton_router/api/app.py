"""The routes."""

import asyncio
import time
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from baton.core.errors import InvalidRequest
from baton_router import metrics
from baton_router.api.bodies import Json
from baton_router.api.errors import EXPECTED, error_response, record_failure
from baton_router.api.gate import Gate
from baton_router.api.openapi import describe_api
from baton_router.api.plan import encode_json
from baton_router.api.reply import Reply, make_reply
from baton_router.api.routes.table import GENERATING, TOKENIZING
from baton_router.config import RouterConfig
from baton_router.model import ServedModel
from baton_router.serving.admission import MOST_URGENT, Admission
from baton_router.serving.dispatcher import Dispatcher


def create_app(model: ServedModel, dispatcher: Dispatcher, config: RouterConfig) -> ASGIApp:
    app = FastAPI(title="Baton", openapi_url=None)
    fleet, admission, created = dispatcher.fleet, Admission(config.max_queued_requests), int(time.time())
    metrics.CHOICES.set_function(lambda: admission.in_progress)

    async def on_error(request: Request, error: Exception) -> Response:
        if request.method == "POST":
            record_failure(request.state.request_id, error)
        return error_response(error, request.scope["path"])

    for kind in (*EXPECTED, ClientDisconnect, Exception):
        app.add_exception_handler(kind, on_error)

    def check_model(name: str | None) -> None:
        if name and name != model.name:
            message = f"The model {name!r:.200} does not exist; this server has {model.name!r}."
            raise InvalidRequest(message, "model", "model_not_found")

    async def generate(request: Request) -> Response:
        fleet.require_ready()
        admission.check(
            fleet.max_num_seqs, MOST_URGENT
        )  # if there is no room at any priority, not even the body is read
        body, request_id = await GENERATING[request.scope["route"].path].read(request), request.state.request_id
        check_model(body.model)
        max_len = fleet.max_len()

        def prepare() -> Reply:
            plan, arrived = body.plan(model, max_len), request.state.arrived
            return make_reply(plan, dispatcher, model, max_len, ticket, arrived, request_id, stream=body.stream)

        ticket = admission.admit(body.count_choices(), fleet.max_num_seqs, body.priority)
        try:
            # Tokenizing, compiling, hashing and setting up a thousand choices would hold up every stream.
            return await asyncio.to_thread(prepare)
        except BaseException:
            ticket.hold(0)
            raise

    async def tokenize(request: Request) -> Response:
        body = await TOKENIZING[request.scope["route"].path].read(request)
        check_model(body.model)
        answer = await asyncio.to_thread(body.answer, model, fleet.max_len())
        return Response(encode_json(answer), media_type="application/json")

    for path in (*GENERATING, *TOKENIZING):
        app.post(path)(generate if path in GENERATING else tokenize)

    @app.get("/openapi.json")
    def openapi() -> Json:
        return describe_api(app, GENERATING | TOKENIZING)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await one_model(model.name)]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        check_model(name)
        max_len = fleet.max_len() if fleet.ready else None
        return {"id": model.name, "object": "model", "created": created, "owned_by": "baton", "max_model_len": max_len}

    @app.get("/version")
    def installed_version() -> Json:
        return {"version": version("baton-serve")}

    @app.get("/health")
    async def health() -> Json:
        return {"status": "alive"}

    @app.get("/ready")
    async def ready() -> Json:
        fleet.require_ready()
        return {"status": "ready"}

    @app.get("/fleet")
    async def workers() -> Json:
        return {"workers": fleet.describe(), "wanted": fleet.wanted, "problems": fleet.problems}

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.REGISTRY), media_type=CONTENT_TYPE_LATEST)

    return Gate(app, config.api_key)
