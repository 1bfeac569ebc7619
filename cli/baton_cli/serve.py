"""`baton serve`: a whole fleet on this machine."""

import json
import logging
import os
import secrets
import shlex
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from baton.checkpoint.auto_config import block_torch
from baton.checkpoint.files import open_checkpoint
from baton.checkpoint.generation_config import sampling_defaults
from baton.checkpoint.speculative import open_speculation
from baton.config.engine import EngineConfig, ModelChoice
from baton.config.logs import LogConfig
from baton.core.errors import BatonError
from baton.core.host.machine import free_memory, usable_cores
from baton.core.host.network import LOOPBACK, join_address, reserve_port
from baton.engine.kv_cache.capacity import plan_capacity
from baton.text.chat import load_template
from baton.worker.config import WorkerConfig
from baton_cli.client import Client, OverUnixSocket
from baton_cli.config import DEFAULT_URL, MAX_WORKERS, FleetConfig
from baton_cli.fleet_folder import fleet_folder, remove_dead_fleets
from baton_cli.local_pools import LocalPools
from baton_cli.sharing import share_machine, usable_gpus
from baton_cli.supervisor import Supervisor
from baton_router.config import SUPERVISOR_SOCKET, RouterConfig
from baton_router.scaling.config import ROLES, ScalingConfig

log = logging.getLogger(__name__)

_REACHED_AT = {"": LOOPBACK, "0.0.0.0": LOOPBACK, "::": "::1"}
_SOCKET = "router.sock"


@dataclass(frozen=True)
class Launch:
    model: ModelChoice
    fleet: FleetConfig
    router: RouterConfig
    engine: EngineConfig
    scaling: ScalingConfig
    logs: LogConfig

    @property
    def most_workers(self) -> int:
        return self.scaling.gpu_budget or self.fleet.prefill + self.fleet.decode


def serve_fleet(launch: Launch) -> None:
    started, fleet, router = time.monotonic(), launch.fleet, launch.router
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for stop_signal in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
        signal.signal(stop_signal, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        gpus = usable_gpus(launch.engine.device)
        if gpus:
            launch.engine.require_gpus(len(gpus))
        launch = replace(launch, scaling=_settle_budget(launch, gpus))
        model = _check_and_fetch(launch, on_cpu=not gpus and launch.engine.device != "cuda")
        log.info("Starting %s with %d prefill and %d decode workers", launch.model.model, fleet.prefill, fleet.decode)
        remove_dead_fleets()
        folder = cleanup.enter_context(fleet_folder())
        if fleet.prefill and not fleet.kv and fleet.kv_transfer == "store":
            fleet = replace(fleet, kv=(folder / "kv").as_uri())
        # The workers' ports are open to every user of this machine. And they stop with the router, so it cannot drain.
        router = replace(router, worker_secret=router.worker_secret or secrets.token_urlsafe(), drain_seconds=0)
        supervisor = Supervisor()
        cleanup.callback(supervisor.stop)
        pools = _start_services(supervisor, replace(launch, model=model, fleet=fleet, router=router), gpus, folder)

        address = join_address(_REACHED_AT.get(router.host, router.host), router.port)
        handler = OverUnixSocket(str(folder / _SOCKET)) if router.ssl_certfile else None
        client = Client(address, next(iter(router.api_key), None), use_proxy=False, handler=handler)
        supervisor.wait_until(lambda: _all_ready(client))
        url = f"{'https' if router.ssl_certfile else 'http'}://{address}"
        print(_welcome(url, model.name, time.monotonic() - started, has_key=bool(router.api_key)), flush=True)
        supervisor.keep_running(lambda: pools.follow(client))


def _check_and_fetch(launch: Launch, *, on_cpu: bool) -> ModelChoice:
    """Find what would stop the fleet before the download, and download once for all its services."""
    model, router, engine = launch.model, launch.router, launch.engine
    block_torch()
    reserve_port(router.host, router.port)
    if router.chat_template is not None:
        load_template(router.chat_template)
    checkpoint = open_checkpoint(model, weights=False)
    checkpoint.config.check_split(engine.split)
    sampling_defaults(checkpoint, router.generation_config, router.override_generation_config)
    if engine.nnodes > 1 and (launch.most_workers > 1 or launch.scaling.autoscale):
        raise BatonError("--nnodes spreads one worker over hosts; add --prefill 0, or start each service by itself.")
    speculation = open_speculation(engine, checkpoint)
    if on_cpu:
        draft = speculation.checkpoint.config if speculation and speculation.checkpoint else None
        plan_capacity(engine, checkpoint.config, free_memory(), launch.most_workers, draft)
    return replace(open_checkpoint(model, weights=not engine.dummy_weights).choice, served_model_name=model.names)


def _settle_budget(launch: Launch, gpus: list[str]) -> ScalingConfig:
    fleet, scaling = launch.fleet, launch.scaling
    if not scaling.autoscale:
        return replace(scaling, gpu_budget=fleet.prefill + fleet.decode)
    if not fleet.prefill:
        scaling = replace(scaling, min_prefill=0, max_prefill=0)
    machine = min((len(gpus) or usable_cores()) // launch.engine.split.ranks, MAX_WORKERS)
    budget = scaling.gpu_budget or max(machine, fleet.prefill + fleet.decode)
    if not fleet.prefill + fleet.decode <= budget <= MAX_WORKERS:
        raise BatonError(f"--gpu-budget must be from --prefill plus --decode to {MAX_WORKERS}, not {budget}.")
    scaling = replace(scaling, gpu_budget=budget)
    scaling.check_budget(dict.fromkeys(ROLES, 1))
    return scaling


def _start_services(supervisor: Supervisor, launch: Launch, gpus: list[str], folder: Path) -> LocalPools:
    fleet, engine, common = launch.fleet, launch.engine, asdict(launch.model) | asdict(launch.logs)
    shares = share_machine(
        engine, launch.most_workers, usable_cores(), gpus, folder, autoscale=launch.scaling.autoscale
    )
    worker = WorkerConfig(kv=fleet.kv, kv_transfer=fleet.kv_transfer, worker_secret=launch.router.worker_secret)
    pools = LocalPools(supervisor, common, worker, shares, folder / "workers" if launch.scaling.autoscale else None)
    pools.grow({"prefill": fleet.prefill, "decode": fleet.decode})
    router = common | asdict(launch.router) | asdict(launch.scaling) | {"workers": pools.source}
    environment = {SUPERVISOR_SOCKET: str(folder / _SOCKET)} if launch.router.ssl_certfile else {}
    supervisor.start("router", "router", router, environment)
    return pools


def _all_ready(client: Client) -> bool:
    try:
        workers = client.get("/fleet")["workers"]
    except BatonError:
        return False
    for worker in workers:
        if worker["problem"]:
            raise BatonError(f"{worker['id']} cannot serve: {worker['problem']}.")
    return bool(workers) and all(worker["ready"] for worker in workers)


def _welcome(url: str, model_name: str, seconds: float, *, has_key: bool) -> str:
    variable = "VLLM_API_KEY" if "VLLM_API_KEY" in os.environ else "BATON_API_KEY"
    key = f' -H "Authorization: Bearer ${variable}"' if has_key else ""
    body = {"model": model_name, "messages": [{"role": "user", "content": "Tell me a joke."}], "max_tokens": 64}
    chat = "baton chat" if url == DEFAULT_URL else f"baton chat --url {shlex.quote(url)}"
    return (
        f"\nBaton is ready at {url} after {seconds:.1f} s. Ctrl-C stops it. Try `{chat}`, or:\n\n"
        f"  curl {shlex.quote(f'{url}/v1/chat/completions')} -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n"
    )
