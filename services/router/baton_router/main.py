"""The router's process."""

import asyncio
import gc
import logging
import os
import signal
import socket
import ssl
import sys
from contextlib import closing
from dataclasses import dataclass

import uvicorn
import uvloop

from baton.checkpoint.auto_config import block_torch
from baton.checkpoint.files import open_checkpoint
from baton.config.engine import ModelChoice
from baton.core.errors import BatonError
from baton.core.host.machine import usable_cores
from baton.core.host.network import join_address, listen
from baton.rpc.tls import channel_credentials
from baton_router import metrics
from baton_router.api.app import create_app
from baton_router.config import SUPERVISOR_SOCKET, RouterConfig
from baton_router.discovery import Source, follow
from baton_router.http.protocol import HttpProtocol
from baton_router.http.server import create_server, tls_context
from baton_router.kube import Kube
from baton_router.model import ServedModel
from baton_router.placement.snapshot import Policy
from baton_router.preprocessing.child import ForkServer
from baton_router.preprocessing.pool import ProcessPool
from baton_router.scaling.autoscaler import Autoscaler
from baton_router.scaling.config import ClusterConfig, ScalingConfig
from baton_router.scaling.deployments import Deployments
from baton_router.scaling.targets import Advice
from baton_router.serving.dispatcher import Dispatcher
from baton_router.workers.connection import Access
from baton_router.workers.fleet import Fleet

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Control:
    """How the router finds its workers, and how it sets their numbers."""

    sources: list[Source]
    scaling: ScalingConfig
    cluster: ClusterConfig

    def __post_init__(self) -> None:
        if self.scaling.autoscale:
            self.scaling.check_budget(self.cluster.gpus_per_worker)
        elif self.cluster.scale_deployments:
            raise BatonError("--scale-deployments does nothing without --autoscale; give both or neither.")

    @property
    def needs_kubernetes(self) -> bool:
        return bool(self.cluster.scale_deployments) or any(source.kind == "k8s" for source in self.sources)

    def autoscaler(self, fleet: Fleet, kube: Kube | None) -> Autoscaler:
        name, period, hold = self.cluster.scale_deployments, self.scaling.autoscale_period, self.cluster.manual_hold
        target = Deployments(kube, name, socket.gethostname(), period, hold) if kube and name else Advice()
        return Autoscaler(fleet, target, self.scaling, self.cluster.gpus_per_worker)


def run(choice: ModelChoice, config: RouterConfig, control: Control, tls_ca: str | None = None) -> None:
    block_torch()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # each call has one text, so its pool would only spin
    sys.setswitchinterval(0.001)  # the event loop waits this long each time that a hashing thread has the GIL

    access = Access(config.worker_secret, channel_credentials(tls_ca) if tls_ca else None)
    kube, tls = Kube.in_this_pod() if control.needs_kubernetes else None, tls_context(config)
    metrics.TARGETS.labels("ttft").set(control.scaling.target_ttft)
    metrics.TARGETS.labels("tpot").set(control.scaling.target_tpot)
    with listen(config.host, config.port) as listener:
        checkpoint = open_checkpoint(choice, weights=False)
        model = ServedModel(choice.name, checkpoint, config, aliases=choice.names[1:])
        model.warm_up()
        with closing(ForkServer([model, model.tokenizer], listener)) as forks:
            uvloop.run(_serve(model, config, control, kube, access, listener, tls, forks))


async def _serve(
    model: ServedModel,
    config: RouterConfig,
    control: Control,
    kube: Kube | None,
    access: Access,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    forks: ForkServer,
) -> None:
    policy = Policy(
        name=config.routing_policy,
        min_handoff_tokens=config.min_handoff_tokens,
        target_ttft=control.scaling.target_ttft,
        target_tpot=control.scaling.target_tpot,
    )
    fleet = Fleet(model, access, policy.target_tpot)
    dispatcher = Dispatcher(fleet, policy)
    processes = ProcessPool(forks, at_once=min(max(usable_cores(), 2), 16))
    server = create_server(create_app(model, dispatcher, processes, config), config, tls)
    # Uvicorn raises a signal again once it has drained, and by then there is nothing left for it to stop.
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lambda *_: setattr(server, "should_exit", True))
    # A collection of all that was imported would pause every stream, and frequent small ones tax every token.
    gc.freeze()
    gc.set_threshold(3000, 10, 100)
    if path := os.environ.get(SUPERVISOR_SOCKET):
        await _also_listen(server, path)
    log.info("Listening on %s://%s", "https" if tls else "http", join_address(config.host, config.port))

    async with asyncio.TaskGroup() as group:
        discovery = group.create_task(follow(control.sources, fleet, kube))
        dispatch, rebalancing = group.create_task(dispatcher.run()), group.create_task(dispatcher.rebalance())
        if autoscaler := control.autoscaler(fleet, kube) if control.scaling.autoscale else None:
            group.create_task(autoscaler.run())
        serving = group.create_task(server.serve([listener]))
        while not (server.should_exit or serving.done()):
            await asyncio.sleep(0.1)
            server.should_exit |= forks.has_ended
        log.info("Draining")
        if autoscaler:
            autoscaler.stop()
        await asyncio.wait([serving], timeout=config.drain_seconds)
        discovery.cancel()
        rebalancing.cancel()
        processes.close()
        await fleet.close()
        dispatcher.close()
        dispatch.cancel()
    if forks.has_ended:  # another cannot safely be forked from a running router
        raise BatonError("the router's fork server was killed, so the router must restart.")


async def _also_listen(server: uvicorn.Server, path: str) -> None:
    """The supervisor has no client certificate, and the router's own need not name a loopback address."""
    try:
        await asyncio.get_running_loop().create_unix_server(
            lambda: HttpProtocol(config=server.config, server_state=server.server_state, app_state={}), path
        )
    except OSError as error:
        raise BatonError(f"cannot listen on {path} ({error}); set TMPDIR to a short path.") from error
