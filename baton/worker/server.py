"""A worker process: it listens, loads the model, and serves until it is told to stop."""

import asyncio
import logging
import os
import signal
import socket
from pathlib import Path
from typing import Any

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import EngineConfig, ModelChoice
from baton.core.host.network import join_address, listen
from baton.core.request import Output
from baton.engine.engine import Engine, EngineEvents
from baton.engine.kv_cache.namespace import weights_identity
from baton.engine.start import start_engine
from baton.engine.transfer.connection import fleet_key
from baton.engine.transfer.messages import PeerConfig
from baton.rpc import PROTOCOL_VERSION, SERVER_OPTIONS, convert, served, worker_pb2_grpc
from baton.rpc import worker_pb2 as pb
from baton.rpc.tls import server_credentials
from baton.stores import open_store
from baton.stores.interface import NO_STORE
from baton.worker.config import SHARED_CORES, SHARED_WEIGHTS, WorkerConfig
from baton.worker.metrics import WorkerMetrics
from baton.worker.service import STATUS_SECONDS, WorkerService
from baton.worker.step_loop import StepLoop
from baton.worker.turns import Turns

log = logging.getLogger(__name__)

# For the last messages to reach the routers.
_FAREWELL_SECONDS = 1
_DEGRADED = "its GPU kernels failed their check ({}); pass --allow-kernel-fallback to serve with slow ones"


def run_worker(role: str, model: ModelChoice, engine: EngineConfig, worker: WorkerConfig) -> None:
    # Until there is a step loop to stop, Ctrl-C ends the process at once, as SIGTERM does.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    uvloop.run(_serve(role, model, engine, worker))


async def _serve(role: str, model: ModelChoice, config: EngineConfig, worker: WorkerConfig) -> None:
    address = join_address(worker.host, worker.port)
    if worker.otlp_traces_endpoint:
        log.warning("--otlp-traces-endpoint has no effect here: the router sends the traces, so give it to that")
    listen(worker.host, worker.port).close()  # gRPC would say only that it failed, not why
    if worker.kv_transfer != "store":  # so that a port that is taken does not show only after the model has loaded
        listen(worker.host, worker.kv_port, "--kv-port").close()
    credentials = server_credentials(worker.tls_cert, worker.tls_key) if worker.tls_cert and worker.tls_key else None
    service, health_service = WorkerService(worker), health.aio.HealthServicer()
    await health_service.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
    server = grpc.aio.server(options=SERVER_OPTIONS)
    worker_pb2_grpc.add_WorkerServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    if credentials:
        server.add_secure_port(address, credentials)
    else:
        server.add_insecure_port(address)
    await server.start()
    try:
        metrics = WorkerMetrics(worker.host, worker.http_port, model.name)
        engine, hello = await asyncio.to_thread(_load, role, model, config, worker)
        turns = Turns(folder) if (folder := _folder_in(SHARED_CORES)) else None
        step_loop, events = StepLoop(engine, turns), asyncio.get_running_loop()
        hello.http_port, hello.shares_cores = metrics.port, bool(turns)
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            events.add_signal_handler(stop_signal, service.drain)
        service.open(step_loop, hello)
        metrics.watch(step_loop)

        def publish(outputs: list[Output], engine_events: EngineEvents) -> None:
            for start in engine_events.starts:
                metrics.queue_time.observe(start.queue_seconds)
            events.call_soon_threadsafe(service.publish, outputs, engine_events.cache_changes, engine_events.starts)

        # A step that raises ends the process. Routers then move its requests, which is all that recovery takes.
        steps = asyncio.ensure_future(asyncio.to_thread(step_loop.run, publish))
        if hello.problem:
            log.error("Staying unready: %s", hello.problem)
        else:
            blocks = step_loop.stats.kv_blocks_total
            ready = f"Ready on {address}, with {blocks} KV blocks; metrics are on port {metrics.port}"
            await _report_health(service, health_service, steps, ready)
        await steps
        service.close()
        await server.stop(grace=_FAREWELL_SECONDS)
    finally:
        await server.stop(grace=None)


async def _report_health(service: WorkerService, health_service: Any, steps: asyncio.Future[None], ready: str) -> None:
    said = {pb.SERVING: ready, pb.DRAINING: "Draining", pb.STUCK: "A step has passed --step-timeout"}
    answers, state = health_pb2.HealthCheckResponse, None
    while not steps.done():
        if service.state != state:
            state = service.state
            await health_service.set("", answers.SERVING if state == pb.SERVING else answers.NOT_SERVING)
            log.log(logging.ERROR if state == pb.STUCK else logging.INFO, "%s", said[state])
        await asyncio.wait([steps], timeout=STATUS_SECONDS)


def _exit_at_once(problem: str) -> None:
    """The step's thread may be stuck in a collective. Routers take this for any other crash."""
    log.error("Exiting: %s", problem)
    os._exit(1)


def _folder_in(variable: str) -> Path | None:
    return Path(os.environ[variable]) if variable in os.environ else None


def _load(role: str, model: ModelChoice, config: EngineConfig, worker: WorkerConfig) -> tuple[Engine, pb.Hello]:
    store = open_store(worker.kv) if worker.kv else NO_STORE
    checkpoint = open_checkpoint(model, weights=not config.dummy_weights)
    key = fleet_key(worker.worker_secret)
    peers = PeerConfig(worker.host, worker.kv_port, key, worker.kv_transfer, worker.tls_cert, worker.tls_key)
    engine = start_engine(
        checkpoint,
        config,
        store,
        on_lost_rank=_exit_at_once,
        shared_weights=_folder_in(SHARED_WEIGHTS),
        peers=None if worker.kv_transfer == "store" else peers,
        store_url=worker.kv,
    )
    if engine.limits.generates:
        engine.grammars.warm_up()
    degraded = engine.failed_kernels and not config.allow_kernel_fallback
    hello = pb.Hello(
        protocol=PROTOCOL_VERSION,
        id=worker.worker_id or f"{role}-{socket.gethostname()}-{worker.port}",
        role=role,
        pid=os.getpid(),
        namespace=engine.namespace if worker.kv else "",
        weights=weights_identity(checkpoint, config),
        kv_namespace=engine.namespace,
        source=convert.source_to_wire(engine.source),
        first_role=role,
        tensor_parallel_size=config.tensor_parallel_size,
        pipeline_parallel_size=config.pipeline_parallel_size,
        max_len=engine.limits.max_len,
        max_num_seqs=engine.max_num_seqs,
        can_profile=bool(engine.profiler),
        problem=_DEGRADED.format(", ".join(engine.failed_kernels)) if degraded else None,
    )
    hello.MergeFrom(served.describe(checkpoint))
    return engine, hello
