"""The routes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from baton.core.seeds import Seeds
from baton_router import metrics
from baton_router.api import jobs
from baton_router.api.bodies import Json
from baton_router.api.errors import EXPECTED, error_response, record_failure
from baton_router.api.openapi import describe_api
from baton_router.api.receiving import Bodies, unless_hung_up
from baton_router.api.reply import make_reply
from baton_router.api.routes.table import GENERATING, TOKENIZING
from baton_router.api.routes.tokens import tokenizer_info
from baton_router.config import RouterConfig
from baton_router.errors import Overloaded
from baton_router.model import ServedModel
from baton_router.preprocessing.pool import ProcessPool, Result
from baton_router.serving.admission import MOST_URGENT, Admission
from baton_router.serving.dispatcher import Dispatcher


def create_app(model: ServedModel, dispatcher: Dispatcher, processes: ProcessPool, config: RouterConfig) -> ASGIApp:
    app, bodies, seeds = FastAPI(title="Baton", openapi_url=None), Bodies(), Seeds(config.seed)
    fleet, admission, created = dispatcher.fleet, Admission(config.max_queued_requests), int(time.time())
    metrics.CHOICES.set_function(lambda: admission.in_progress)

    async def on_error(request: Request, error: Exception) -> Response:
        if request.method == "POST":
            record_failure(request.state.request_id, error)
        return error_response(error, request.scope["path"])

    for kind in (*EXPECTED, ClientDisconnect, Exception):
        app.add_exception_handler(kind, on_error)

    async def preprocess(
        request: Request, data: bytes, job: Callable[..., Result], max_len: int, *more: object
    ) -> Result:
        work = partial(job, request.scope["route"].path, data, model, max_len, *more)
        return await unless_hung_up(request, processes.run(work, len(data), max_len))

    async def generate(request: Request) -> Response:
        fleet.require_ready()
        admission.check(fleet.max_num_seqs, MOST_URGENT)  # with no room at any priority, not even the body is read
        max_len, state = fleet.max_len(), request.state
        async with bodies.hold(request) as data:
            if admission.is_full(fleet.max_num_seqs, 0) and b"priority" not in data:  # it need not be parsed
                raise Overloaded
            planned = await preprocess(request, data, jobs.plan, max_len, admission, fleet.max_num_seqs)
        plan = replace(planned.plan, requests=[*map(seeds.give, planned.plan.requests)])  # forks would repeat seeds
        ticket = admission.admit(planned.choices, fleet.max_num_seqs, planned.priority)
        try:
            # Hashing and setting up a thousand choices would hold up every stream.
            reply = partial(make_reply, plan, dispatcher, model, max_len, ticket)
            return await asyncio.to_thread(reply, state.arrived, state.request_id, stream=planned.stream)
        except BaseException:
            ticket.hold(0)
            raise

    async def tokenize(request: Request) -> Response:
        async with bodies.hold(request) as data:
            answer = await preprocess(request, data, jobs.answer, fleet.max_len())
        return Response(answer, media_type="application/json")

    for path in (*GENERATING, *TOKENIZING):
        app.post(path)(generate if path in GENERATING else tokenize)

    @app.get("/openapi.json")
    def openapi() -> Json:
        return describe_api(app, GENERATING | TOKENIZING, config.root_path)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await one_model(name) for name in model.names]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        model.check_name(name)
        max_len = fleet.max_len() if fleet.ready else None
        return {
            "id": name or model.name,
            "object": "model",
            "created": created,
            "owned_by": "baton",
            "max_model_len": max_len,
        }

    @app.get("/tokenizer_info")
    def describe_tokenizer() -> Json:
        return tokenizer_info(model)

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

    @app.post("/start_profile")
    async def start_profile() -> Json:
        return {"workers": fleet.profile(True)}

    @app.post("/stop_profile")
    async def stop_profile() -> Json:
        return {"workers": fleet.profile(False)}

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.REGISTRY), media_type=CONTENT_TYPE_LATEST)

    return app
