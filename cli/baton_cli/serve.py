"""`baton serve`: a whole fleet on this machine."""

import json
import logging
import os
import re
import secrets
import shlex
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from baton.checkpoint.auto_config import block_torch
from baton.checkpoint.files import Checkpoint, open_checkpoint
from baton.checkpoint.generation_config import sampling_defaults
from baton.checkpoint.model_config import ModelConfig
from baton.checkpoint.speculative import open_speculation
from baton.config.engine import EngineConfig, ModelChoice
from baton.config.logs import LogConfig
from baton.core.errors import BatonError
from baton.core.host.machine import free_memory, usable_cores
from baton.core.host.network import LOOPBACK, join_address, reserve_port
from baton.engine.kv_cache.capacity import (
    GPU_RUNTIME_BYTES,
    RUNTIME_BYTES,
    fit_to_model,
    plan_capacity,
    rank_weight_bytes,
)
from baton.text.chat import load_template
from baton.worker.config import WorkerConfig, WorkerLimits
from baton_cli.client import Client, OverUnixSocket
from baton_cli.config import DEFAULT_URL, MAX_WORKERS, FleetConfig
from baton_cli.fleet_folder import fleet_folder, remove_dead_fleets
from baton_cli.local_pools import LocalPools
from baton_cli.sharing import Share, share_machine, usable_gpus
from baton_cli.supervisor import Supervisor
from baton_router.config import EACH_MODELS, MODELS_OWN, SUPERVISOR_SOCKET, RouterConfig
from baton_router.scaling.config import ROLES, ScalingConfig

log = logging.getLogger(__name__)

_REACHED_AT = {"": LOOPBACK, "0.0.0.0": LOOPBACK, "::": "::1"}
_SOCKET = "router.sock"
_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "generate": (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "Tell me a joke."}], "max_tokens": 64},
    ),
    "embed": ("/v1/embeddings", {"input": "A relay has four runners."}),
    "score": ("/v1/rerank", {"query": "Who runs last?", "documents": ["The anchor does.", "A lap is 400 m."]}),
}


@dataclass(frozen=True)
class Launch:
    """Of one model."""

    model: ModelChoice
    fleet: FleetConfig
    router: RouterConfig
    engine: EngineConfig
    limits: WorkerLimits
    scaling: ScalingConfig

    @property
    def most_workers(self) -> int:
        return self.scaling.gpu_budget or self.fleet.prefill + self.fleet.decode


def serve_fleet(launches: Sequence[Launch], logs: LogConfig) -> None:
    started, router = time.monotonic(), launches[0].router
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for stop_signal in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
        signal.signal(stop_signal, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        if len({launch.engine.device for launch in launches}) > 1:
            raise BatonError("`baton serve` runs all its models on one --device; start the others' workers by hand.")
        gpus = usable_gpus(launches[0].engine.device)
        launches, checkpoints = _check_and_fetch(launches, gpus)
        remove_dead_fleets()
        folder = cleanup.enter_context(fleet_folder())
        # The workers' ports are open to every user of this machine. And they stop with the router, so it cannot drain.
        router = replace(router, worker_secret=router.worker_secret or secrets.token_urlsafe(), drain_seconds=0)
        supervisor = Supervisor()
        cleanup.callback(supervisor.stop)
        shares = _share(launches, checkpoints, gpus, folder)
        pools = _start_workers(supervisor, launches, shares, router.worker_secret, logs, folder)
        _start_router(supervisor, launches, router, logs, ",".join(each.source for each in pools), folder)

        address = join_address(_REACHED_AT.get(router.host, router.host), router.port)
        handler = OverUnixSocket(str(folder / _SOCKET)) if router.ssl_certfile else None
        client = Client(address, next(iter(router.api_key), None), use_proxy=False, handler=handler)
        supervisor.wait_until(lambda: _all_ready(client))
        url = f"{'https' if router.ssl_certfile else 'http'}://{address}"
        print(_welcome(url, checkpoints, time.monotonic() - started, has_key=bool(router.api_key)), flush=True)
        supervisor.keep_running([partial(each.follow, client) for each in pools])


def _check_and_fetch(launches: Sequence[Launch], gpus: list[str]) -> tuple[list[Launch], list[Checkpoint]]:
    """Find what would stop the fleet before any download of weights, and download once for all its services."""
    block_torch()
    reserve_port(launches[0].router.host, launches[0].router.port)
    checkpoints = [_open(launch, gpus) for launch in launches]
    launches = [
        launch if checkpoint.config.generates else replace(launch, fleet=replace(launch.fleet, prefill=0))
        for launch, checkpoint in zip(launches, checkpoints, strict=True)
    ]
    launches = _settle_budgets(launches, len(gpus) or usable_cores())
    spans_hosts = any(launch.engine.nnodes > 1 for launch in launches)
    if spans_hosts and (len(launches) > 1 or launches[0].most_workers > 1 or launches[0].scaling.autoscale):
        raise BatonError("--nnodes spreads one worker over hosts; add --prefill 0, or start each service by itself.")
    free = free_memory()
    for launch, checkpoint in zip(launches, checkpoints, strict=True):
        speculation = open_speculation(launch.engine, checkpoint)
        if not gpus and launch.engine.device != "cuda":
            draft = speculation.checkpoint.config if speculation and speculation.checkpoint else None
            try:
                free -= _planned_bytes(launch, checkpoint.config, draft, free)
            except BatonError as error:
                raise BatonError(f"{launch.model.name}: {error}" if len(launches) > 1 else str(error)) from error
    return [*map(_fetch, launches)], checkpoints


def _open(launch: Launch, gpus: list[str]) -> Checkpoint:
    router, engine = launch.router, launch.engine
    if gpus:
        engine.require_gpus(len(gpus))
    if router.chat_template is not None:
        load_template(router.chat_template)
    checkpoint = open_checkpoint(launch.model, weights=False)
    checkpoint.config.check_split(engine.split)
    sampling_defaults(checkpoint, router.generation_config, router.override_generation_config)
    return checkpoint


def _planned_bytes(launch: Launch, model: ModelConfig, draft: ModelConfig | None, free: int) -> int:
    """About what its workers will take of the host's memory. It raises if that is more than is free."""
    engine, workers = fit_to_model(launch.engine, model), launch.most_workers
    sizes = plan_capacity(engine, model, free, workers, draft).pool_sizes
    kv = sum(size * group.block_bytes(engine.kv_dtype) for size, group in zip(sizes, model.cache_groups, strict=True))
    weights = sum(each.weight_bytes(each.dtype) for each in (model, draft) if each)
    return weights * (workers if engine.split.ranks > 1 else 1) + workers * (kv + RUNTIME_BYTES * engine.ranks_per_host)


def _fetch(launch: Launch) -> Launch:
    model, fleet = launch.model, launch.fleet
    found = open_checkpoint(model, weights=not launch.engine.dummy_weights).choice
    log.info("Starting %s with %d prefill and %d decode workers", model.model, fleet.prefill, fleet.decode)
    return replace(launch, model=replace(found, served_model_name=model.names))


def _settle_budgets(launches: Sequence[Launch], devices: int) -> list[Launch]:
    """Models that scale, and have no budget of their own, share what the others leave of the machine."""
    are_open = [launch.scaling.autoscale and not launch.scaling.gpu_budget for launch in launches]
    fixed = [_with_budget(launch, 0) for launch, is_open in zip(launches, are_open, strict=True) if not is_open]
    left = devices - sum(launch.most_workers * launch.engine.split.ranks for launch in fixed)
    return [_with_budget(launch, left // max(1, sum(are_open))) for launch in launches]


def _with_budget(launch: Launch, devices: int) -> Launch:
    fleet, scaling = launch.fleet, launch.scaling
    if not scaling.autoscale:
        return replace(launch, scaling=replace(scaling, gpu_budget=fleet.prefill + fleet.decode))
    if not fleet.prefill:
        scaling = replace(scaling, min_prefill=0, max_prefill=0)
    machine = min(devices // launch.engine.split.ranks, MAX_WORKERS)
    budget = scaling.gpu_budget or max(machine, fleet.prefill + fleet.decode)
    if not fleet.prefill + fleet.decode <= budget <= MAX_WORKERS:
        raise BatonError(f"--gpu-budget must be from --prefill plus --decode to {MAX_WORKERS}, not {budget}.")
    scaling = replace(scaling, gpu_budget=budget)
    scaling.check_budget(dict.fromkeys(ROLES, 1))
    return replace(launch, scaling=scaling)


def _share(launches: Sequence[Launch], checkpoints: list[Checkpoint], gpus: list[str], folder: Path) -> list[Share]:
    """A model needs its weights and room to work, and one that generates also some KV."""
    needs = [
        rank_weight_bytes(launch.engine, each.config, each.config.dtype)
        + GPU_RUNTIME_BYTES * (3 if each.config.generates else 2)
        for launch, each in zip(launches, checkpoints, strict=True)
    ]
    workers = [(each.engine, need / needs[0]) for each, need in zip(launches, needs, strict=True)]
    others = [worker for each, worker in zip(launches[1:], workers[1:], strict=True) for _ in range(each.most_workers)]
    first, autoscale = launches[0], any(launch.scaling.autoscale for launch in launches)
    return share_machine(
        first.engine, first.most_workers, usable_cores(), gpus, folder, autoscale=autoscale, others=others
    )


def _start_workers(
    supervisor: Supervisor,
    launches: Sequence[Launch],
    shares: list[Share],
    secret: str | None,
    logs: LogConfig,
    folder: Path,
) -> list[LocalPools]:
    all_pools, prefixes = [], list[str]()
    for index, launch in enumerate(launches):
        fleet, name = launch.fleet, launch.model.name
        own, shares = shares[: launch.most_workers], shares[launch.most_workers :]
        needs_store = fleet.prefill and not fleet.kv and fleet.kv_transfer == "store"
        kv = (folder / "kv").as_uri() if needs_store else fleet.kv
        worker = WorkerConfig(kv=kv, kv_transfer=fleet.kv_transfer, worker_secret=secret, **asdict(launch.limits))
        listing = folder / f"workers-{index}" if launch.scaling.autoscale else None
        prefix = re.sub(r"[^\w.-]", "-", Path(name).name)[:40] + "-" if index else ""
        prefixes.append(f"{prefix}{index}-" if prefix in prefixes else prefix)
        pools = LocalPools(supervisor, asdict(launch.model) | asdict(logs), worker, own, listing, name, prefixes[-1])
        pools.grow({"prefill": fleet.prefill, "decode": fleet.decode})
        all_pools.append(pools)
    return all_pools


def _start_router(
    supervisor: Supervisor,
    launches: Sequence[Launch],
    router: RouterConfig,
    logs: LogConfig,
    workers: str,
    folder: Path,
) -> None:
    first, *further = (
        asdict(each.model) | asdict(each.scaling) | {key: getattr(each.router, key) for key in MODELS_OWN + EACH_MODELS}
        for each in launches
    )
    settings = asdict(router) | asdict(logs) | first | {"workers": workers, "models": further}
    environment = {SUPERVISOR_SOCKET: str(folder / _SOCKET)} if router.ssl_certfile else {}
    supervisor.start("router", "router", settings, environment)


def _all_ready(client: Client) -> bool:
    try:
        workers = client.get("/fleet")["workers"]
    except BatonError:
        return False
    for worker in workers:
        if worker["problem"]:
            raise BatonError(f"{worker['id']} cannot serve: {worker['problem']}.")
    return bool(workers) and all(worker["ready"] for worker in workers)


def _welcome(url: str, checkpoints: list[Checkpoint], seconds: float, *, has_key: bool) -> str:
    variable = "VLLM_API_KEY" if "VLLM_API_KEY" in os.environ else "BATON_API_KEY"
    key = f' -H "Authorization: Bearer ${variable}"' if has_key else ""
    shown = next((each for each in checkpoints if each.config.generates), checkpoints[0])
    task = shown.config.pooling.task if shown.config.pooling and not shown.config.generates else "generate"
    path, fields = _EXAMPLES[task]
    chat = "baton chat" if url == DEFAULT_URL else f"baton chat --url {shlex.quote(url)}"
    advice = f"Try `{chat}`, or" if task == "generate" else "Try"
    return (
        f"\nBaton is ready at {url} after {seconds:.1f} s. Ctrl-C stops it.\n"
        f"Open {url}/ in a browser to watch the fleet. {advice}:\n\n"
        f"  curl {shlex.quote(url + path)} -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps({'model': shown.given.name, **fields}))}\n"
    )
