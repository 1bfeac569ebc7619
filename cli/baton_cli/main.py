"""The subcommands. Each imports its code only when it runs, so that the router never meets torch."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import cyclopts
from cyclopts import Parameter

from baton.config.engine import EngineConfig, ModelChoice
from baton.config.logs import LogConfig, set_up_logging
from baton.core.errors import BatonError
from baton.worker.config import WorkerConfig
from baton_cli.config import DEFAULT_URL, ENV_PREFIX, ERROR_PREFIX, SUPERVISED, FleetConfig
from baton_cli.pod.container import adapt_to_container
from baton_cli.vllm_flags import VllmFlags
from baton_kvstore.config import KVStoreConfig
from baton_router.config import RouterConfig
from baton_router.scaling.config import ClusterConfig, ScalingConfig

_FLAT = Parameter(name="*")
Model = Annotated[ModelChoice, _FLAT]
Engine = Annotated[EngineConfig, _FLAT]
Worker = Annotated[WorkerConfig, _FLAT]
Router = Annotated[RouterConfig, _FLAT]
Fleet = Annotated[FleetConfig, _FLAT]
Scaling = Annotated[ScalingConfig, _FLAT]
Cluster = Annotated[ClusterConfig, _FLAT]
KVStore = Annotated[KVStoreConfig, _FLAT]
Logs = Annotated[LogConfig, _FLAT]
Vllm = Annotated[VllmFlags, _FLAT]
ApiKey = Annotated[str | None, Parameter(help="The router's API key, if it has one.")]
Headless = Annotated[bool, Parameter(help="Only lend this host's devices to the worker whose --node-rank is 0.")]
Url = Annotated[str, Parameter(help="The router's URL.")]

app = cyclopts.App(
    name="baton",
    help="Serve a language model from a fleet of prefill and decode workers.",
    version=lambda: version("baton-serve"),
    config=cyclopts.config.Env(ENV_PREFIX, command=False),
    result_action="return_value",
)


@app.command(sort_key=1)
def serve(
    model: Model = ModelChoice(),
    *,
    fleet: Fleet = FleetConfig(),
    http: Router = RouterConfig(),
    engine: Engine = EngineConfig(),
    headless: Headless = False,
    scaling: Scaling = ScalingConfig(),
    logs: Logs = LogConfig(),
    vllm: Vllm = VllmFlags(),
) -> None:
    """Run a router and its workers on this machine."""
    _start_logging(logs, "serve")
    vllm.log_those_given()
    _join_if_headless(model, engine, headless=headless)
    from baton_cli.serve import Launch, serve_fleet

    serve_fleet(Launch(model, fleet, http, engine, scaling, logs))


@app.command(sort_key=2)
def chat(
    *, url: Url = DEFAULT_URL, api_key: ApiKey = None, system_prompt: str | None = None, quick: str | None = None
) -> None:
    """Talk to a running fleet.

    Parameters
    ----------
    system_prompt
        The conversation's system message.
    quick
        Send this one message, print the answer and exit.
    """
    from baton_cli.chat import run_chat
    from baton_cli.client import Client

    run_chat(Client(url, api_key), system_prompt, quick)


@app.command(sort_key=3)
def status(*, url: Url = DEFAULT_URL, api_key: ApiKey = None, watch: bool = False) -> None:
    """Show the workers of a running fleet.

    Parameters
    ----------
    watch
        Keep the table up to date, until Ctrl-C.
    """
    from baton_cli.client import Client
    from baton_cli.status import print_status, watch_status

    (watch_status if watch else print_status)(Client(url, api_key))


@app.command(sort_key=4)
def prefill(
    model: Model = ModelChoice(),
    *,
    worker: Worker = WorkerConfig(),
    engine: Engine = EngineConfig(),
    headless: Headless = False,
    logs: Logs = LogConfig(),
    vllm: Vllm = VllmFlags(),
) -> None:
    """Run one prefill worker."""
    _start_logging(logs, worker.worker_id or "prefill")
    vllm.log_those_given()
    _join_if_headless(model, engine, headless=headless)
    import baton_prefill

    baton_prefill.run(model, engine, worker)


@app.command(sort_key=5)
def decode(
    model: Model = ModelChoice(),
    *,
    worker: Worker = WorkerConfig(),
    engine: Engine = EngineConfig(),
    headless: Headless = False,
    logs: Logs = LogConfig(),
    vllm: Vllm = VllmFlags(),
) -> None:
    """Run one decode worker."""
    _start_logging(logs, worker.worker_id or "decode")
    vllm.log_those_given()
    _join_if_headless(model, engine, headless=headless)
    import baton_decode

    baton_decode.run(model, engine, worker)


@app.command(sort_key=6)
def router(
    model: Model = ModelChoice(),
    *,
    workers: str,
    worker_tls_ca: str | None = None,
    http: Router = RouterConfig(),
    scaling: Scaling = ScalingConfig(),
    cluster: Cluster = ClusterConfig(),
    logs: Logs = LogConfig(),
    vllm: Vllm = VllmFlags(),
) -> None:
    """Run one router.

    Parameters
    ----------
    workers
        The workers of both roles, comma-separated: `host:port`, `dns:name:port` for every address of a name,
        `k8s:service:port` for the pods of a Service in the router's namespace, or `file:/path` for a list in a file.
    worker_tls_ca
        A PEM file of the authority that signed the workers' certificates. With it, the router speaks TLS to them.
    """
    _start_logging(logs, "router")
    vllm.log_those_given()
    from baton_router.discovery import parse_workers
    from baton_router.main import Control, run

    run(model, http, Control(parse_workers(workers), scaling, cluster), worker_tls_ca)


@app.command(sort_key=7)
def kvstore(*, config: KVStore = KVStoreConfig(), logs: Logs = LogConfig()) -> None:
    """Run one replica of the KV cache service."""
    _start_logging(logs, "kvstore")
    from baton_kvstore.main import run

    run(config)


app.command(
    "baton_cli.tools.bench:bench", name="bench", help="Measure a server or an engine, or tune a fleet.", sort_key=8
)
app.command("baton_cli.tools.plan:plan", name="plan", help="Find the fleet for a workload, by simulation.", sort_key=9)


def _join_if_headless(model: ModelChoice, engine: EngineConfig, *, headless: bool) -> None:
    if headless != bool(engine.node_rank):
        raise BatonError("--headless is for every host but the one with --node-rank 0, and each of those needs it.")
    if headless:
        from baton.engine.follower import run_headless

        run_headless(model, engine)


def _start_logging(config: LogConfig, service: str) -> None:
    set_up_logging(config, service, with_time=SUPERVISED not in os.environ)  # a supervisor adds the time itself


def main() -> None:
    adapt_to_container()
    try:
        app(exit_on_error=False, print_error=False)
    except cyclopts.CycloptsError as error:
        command = " ".join(["baton", *(error.command_chain or ())])
        _exit(f"{error} See `{command} --help`.", 2)
    except BatonError as error:
        _exit(str(error), 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # whoever read the output has gone, so there is nothing to flush it to
        os._exit(141)


def _exit(message: str, code: int) -> None:
    print(ERROR_PREFIX + " ".join(message.splitlines()), file=sys.stderr)
    sys.exit(code)
