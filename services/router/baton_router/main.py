"""The router's process."""

import asyncio
import gc
import logging
import os
import signal
import socket
import ssl
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import uvicorn
import uvloop

from baton.checkpoint.auto_config import block_torch
from baton.core.errors import BatonError
from baton.core.host.machine import usable_cores
from baton.core.host.network import join_address, listen
from baton.rpc.tls import channel_credentials
from baton_router import metrics
from baton_router.api.app import create_app
from baton_router.catalog.entry import Entry
from baton_router.catalog.models import Catalog
from baton_router.catalog.settings import ModelSettings
from baton_router.catalog.versions import open_for_forks
from baton_router.config import SUPERVISOR_SOCKET
from baton_router.discovery import Source, follow
from baton_router.http.gate import Trace
from baton_router.http.protocol import HttpProtocol
from baton_router.http.server import create_server, tls_context
from baton_router.kube import Kube
from baton_router.model import ServedModel
from baton_router.preprocessing.child import ForkServer
from baton_router.preprocessing.pool import ProcessPool
from baton_router.scaling.autoscaler import Autoscaler
from baton_router.scaling.deployments import Deployments
from baton_router.scaling.targets import Advice, Target
from baton_router.workers.connection import Access

log = logging.getLogger(__name__)


def run(models: Sequence[ModelSettings], sources: list[Source], tls_ca: str | None = None) -> None:
    """The first model's settings hold the server's own."""
    block_torch()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # each call has one text, so its pool would only spin
    sys.setswitchinterval(0.001)  # the event loop waits this long each time that a hashing thread has the GIL

    config = models[0].config
    access = Access(config.worker_secret, channel_credentials(tls_ca) if tls_ca else None)
    in_cluster = any(each.cluster.scale_deployments for each in models) or any(each.kind == "k8s" for each in sources)
    kube, tls = Kube.in_this_pod() if in_cluster else None, tls_context(config)
    metrics.set_targets([each.scaling.target_ttft for each in models], [each.scaling.target_tpot for each in models])
    with listen(config.host, config.port) as listener:
        opened = [open_for_forks(each.choice, each.config) for each in models]
        given = [(settings, objects[0]) for settings, objects in zip(models, opened, strict=True)]
        inherited = [each for objects in opened for each in objects]
        with closing(ForkServer(inherited, listener)) as forks, _tracing(config.otlp_traces_endpoint) as trace:
            uvloop.run(_serve(given, sources, kube, access, listener, tls, forks, trace))


@contextmanager
def _tracing(endpoint: str | None) -> Iterator[Trace | None]:
    if not endpoint:
        yield None
        return
    from baton_router.telemetry.traces import Traces  # the SDK is slow to import

    with closing(Traces(endpoint)) as traces:
        yield traces.add


async def _serve(
    given: Sequence[tuple[ModelSettings, ServedModel]],
    sources: list[Source],
    kube: Kube | None,
    access: Access,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    forks: ForkServer,
    trace: Trace | None,
) -> None:
    config, processes = given[0][0].config, ProcessPool(forks, at_once=min(max(usable_cores(), 2), 16))
    unix_listener = _listen_at(path) if (path := os.environ.get(SUPERVISOR_SOCKET)) else None
    async with asyncio.TaskGroup() as group:
        catalog = Catalog(given, access, forks, group)
        server = create_server(create_app(catalog, processes, config), config, tls, trace)
        if unix_listener:
            await _also_listen(server, unix_listener)
        _prepare_to_serve(server)
        log.info("Listening on %s://%s", "https" if tls else "http", join_address(config.host, config.port))

        discovery = group.create_task(follow(sources, catalog.fleet, kube))
        autoscalers = [_autoscaler(entry, kube) for entry in catalog.listed if entry.settings.scaling.autoscale]
        for autoscaler in autoscalers:
            group.create_task(autoscaler.run())
        serving = group.create_task(server.serve([listener]))
        while not (server.should_exit or serving.done()):
            await asyncio.sleep(0.1)
            server.should_exit |= forks.has_ended
        log.info("Draining")
        for autoscaler in autoscalers:
            autoscaler.stop()
        await asyncio.wait([serving], timeout=config.drain_seconds)
        discovery.cancel()
        processes.close()
        await catalog.close()
    if forks.has_ended:  # another cannot safely be forked from a running router
        raise BatonError("the router's fork server was killed, so the router must restart.")


def _autoscaler(entry: Entry, kube: Kube | None) -> Autoscaler:
    scaling, cluster = entry.settings.scaling, entry.settings.cluster
    target: Target = Advice()
    if kube and (name := cluster.scale_deployments):
        nnodes = {"prefill": cluster.prefill_nnodes, "decode": cluster.decode_nnodes}
        nnodes = {role: pods for role, pods in nnodes.items() if scaling.most(role)}
        target = Deployments(kube, name, socket.gethostname(), scaling.autoscale_period, cluster.manual_hold, nnodes)
    return Autoscaler(entry.pools, target, scaling, cluster.gpus_per_worker)


def _prepare_to_serve(server: uvicorn.Server) -> None:
    # Uvicorn raises a signal again once it has drained, and by then there is nothing left for it to stop.
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lambda *_: setattr(server, "should_exit", True))
    # A collection of all that was imported would pause every stream, and frequent small ones tax every token.
    gc.freeze()
    gc.set_threshold(3000, 10, 100)


def _listen_at(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        Path(path).unlink(missing_ok=True)  # after a restart
        listener.bind(path)
    except OSError as error:
        listener.close()
        raise BatonError(f"cannot listen on {path} ({error}); set TMPDIR to a short path.") from error
    return listener


async def _also_listen(server: uvicorn.Server, listener: socket.socket) -> None:
    """The supervisor has no client certificate, and the router's own need not name a loopback address."""
    await asyncio.get_running_loop().create_unix_server(
        lambda: HttpProtocol(config=server.config, server_state=server.server_state, app_state={}), sock=listener
    )
