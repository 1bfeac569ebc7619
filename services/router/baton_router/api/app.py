"""The routes."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from baton_router import metrics
from baton_router.api import jobs
from baton_router.api.errors import EXPECTED, error_response, record_failure
from baton_router.api.openapi import describe_api
from baton_router.api.parsing.bodies import Json
from baton_router.api.receiving import Bodies, unless_hung_up
from baton_router.api.reply import make_reply
from baton_router.api.routes.models import ADAPTER_BODIES, add_model_routes
from baton_router.api.routes.pooling import EmbeddingsBody, PoolingBody
from baton_router.api.routes.table import GENERATING, TOKENIZING
from baton_router.api.routes.tokens import tokenizer_info
from baton_router.catalog.entry import Entry
from baton_router.catalog.models import Catalog, Task
from baton_router.config import RouterConfig
from baton_router.errors import Overloaded
from baton_router.model import ServedModel
from baton_router.page import add_page
from baton_router.preprocessing.pool import SMALL_BYTES, ProcessPool, Result
from baton_router.serving.admission import MOST_URGENT


def create_app(catalog: Catalog, processes: ProcessPool, config: RouterConfig) -> ASGIApp:
    app, bodies, fleet = FastAPI(title="Baton", openapi_url=None), Bodies(), catalog.fleet

    async def on_error(request: Request, error: Exception) -> Response:
        if request.method == "POST":
            record_failure(request.state.record, error)
        return error_response(error, request.scope["path"])

    for kind in (*EXPECTED, ClientDisconnect, Exception):
        app.add_exception_handler(kind, on_error)

    async def find(request: Request, data: bytes) -> tuple[Entry, str | None]:
        """The model that a body is for, and the name that it gives. With only one, its job checks the name."""
        if catalog.is_one_model:
            name = None
        elif len(data) <= SMALL_BYTES:
            name = jobs.model_named(data)
        else:
            name = await unless_hung_up(request, processes.run(partial(jobs.model_named, data), len(data), 0))
        entry = catalog.find(name, _task(request.scope["route"].path))
        request.state.record.model = entry.name
        return entry, name

    async def preprocess(
        request: Request, data: bytes, job: Callable[..., Result], model: ServedModel, max_len: int, *more: object
    ) -> Result:
        work = partial(job, request.scope["route"].path, data, model, max_len, *more)
        return await unless_hung_up(request, processes.run(work, len(data), max_len))

    async def generate(request: Request) -> Response:
        record = request.state.record
        record.model = catalog.listed[0].name if len(catalog.listed) == 1 else ""
        catalog.require_ready()
        if all(entry.admission.is_full(entry.pools.max_num_seqs, MOST_URGENT) for entry in catalog.listed):
            raise Overloaded  # with no room at any priority, not even the body is read
        async with bodies.hold(request) as data:
            while True:  # in a rollout, a version's last worker may go while the prompt is made
                entry, name = await find(request, data)
                (model, max_len), admission, seqs = entry.choose(name), entry.admission, entry.pools.max_num_seqs
                if admission.is_full(seqs, 0) and b"priority" not in data:  # it need not be parsed
                    raise Overloaded
                planned = await preprocess(request, data, jobs.plan, model, max_len, admission, seqs)
                if entry.can_still_serve(model):
                    break
        requests = [*map(entry.seeds.give, planned.plan.requests)]  # forks would repeat seeds
        ticket = admission.admit(planned.choices, entry.pools.max_num_seqs, planned.priority)
        try:
            # Hashing and setting up a thousand choices would hold up every stream.
            plan = replace(planned.plan, requests=requests)
            return await asyncio.to_thread(make_reply, plan, entry.dispatcher, model, max_len, ticket, record)
        except BaseException:
            ticket.hold(0)
            raise

    async def tokenize(request: Request) -> Response:
        async with bodies.hold(request) as data:
            entry, name = await find(request, data)
            answer = await preprocess(request, data, jobs.answer, *entry.choose(name))
        return Response(answer, media_type="application/json")

    for path in (*GENERATING, *TOKENIZING):
        app.post(path)(generate if path in GENERATING else tokenize)
    add_model_routes(app, catalog, bodies)
    add_page(app, config.root_path)

    @app.get("/openapi.json")
    def openapi() -> Json:
        return describe_api(app, {**GENERATING, **TOKENIZING, **ADAPTER_BODIES}, config.root_path)

    @app.get("/tokenizer_info")
    async def describe_tokenizer(model: str | None = None) -> Response:
        info = await asyncio.to_thread(tokenizer_info, catalog.find(model).model)
        return JSONResponse(info)

    @app.get("/version")
    def installed_version() -> Json:
        return {"version": version("baton-serve")}

    @app.get("/health")
    async def health() -> Json:
        return {"status": "alive"}

    @app.get("/ready")
    async def ready() -> Json:
        catalog.require_ready()
        return {"status": "ready"}

    @app.get("/fleet")
    async def workers() -> Json:
        models = [{"name": entry.name, "wanted": entry.pools.wanted} for entry in catalog.listed]
        return {
            "workers": fleet.describe(),
            "wanted": models[0]["wanted"],
            "models": models,
            "problems": fleet.problems,
        }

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


def _task(path: str) -> Task:
    body = GENERATING.get(path, object)
    return "embed" if issubclass(body, EmbeddingsBody) else "score" if issubclass(body, PoolingBody) else "generate"
