"""The subcommands. Each imports its code only when it runs, so that the router never meets torch."""

import logging
import os
import re
import sys
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import cyclopts
from cyclopts import Parameter

from baton.config.engine import EngineConfig, ModelChoice
from baton.config.logs import LogConfig, set_up_logging
from baton.config.values import without_passwords
from baton.core.errors import BatonError
from baton.worker.config import WorkerConfig, WorkerLimits
from baton_cli.config import ENV_PREFIX, ERROR_PREFIX, SUPERVISED, ClientConfig, FleetConfig
from baton_cli.flags.parse import Call, UsageError, parse
from baton_cli.pod.container import adapt_to_container
from baton_kvstore.config import KVStoreConfig
from baton_router.config import RouterConfig
from baton_router.scaling.config import ClusterConfig, ScalingConfig

log = logging.getLogger(__name__)

_FLAT = Parameter(name="*", negative_iterable=())
Model = Annotated[ModelChoice, _FLAT]
Engine = Annotated[EngineConfig, _FLAT]
Worker = Annotated[WorkerConfig, _FLAT]
Limits = Annotated[WorkerLimits, _FLAT]
Router = Annotated[RouterConfig, _FLAT]
Fleet = Annotated[FleetConfig, _FLAT]
Scaling = Annotated[ScalingConfig, _FLAT]
Cluster = Annotated[ClusterConfig, _FLAT]
KVStore = Annotated[KVStoreConfig, _FLAT]
Logs = Annotated[LogConfig, _FLAT]
Remote = Annotated[ClientConfig, _FLAT]
# The parser makes each into the command's arguments for that model.
Further = Annotated[
    tuple[Any, ...],
    Parameter(
        negative=(),
        help="Further models, which may also follow MODEL. Each is a hub name, a folder, or its own flags as JSON: "
        """`{"model": "org/name", "served-model-name": "embed"}`. docs/several-models.md says what they inherit.""",
    ),
]
Headless = Annotated[bool, Parameter(help="Only lend this host's devices to the worker whose --node-rank is 0.")]

app = cyclopts.App(
    name="baton",
    help="Serve a language model from a fleet of prefill and decode workers.",
    help_epilogue="`--config FILE` reads flags from a YAML file. docs/vllm-flags.md covers vLLM's other flags.",
    version=lambda: version("baton-serve"),
    config=cyclopts.config.Env(ENV_PREFIX, command=False),
    result_action="return_value",
)


@app.command(sort_key=1)
def serve(
    model: Model = ModelChoice(),
    *,
    models: Further = (),
    fleet: Fleet = FleetConfig(),
    http: Router = RouterConfig(),
    engine: Engine = EngineConfig(),
    limits: Limits = WorkerLimits(),
    headless: Headless = False,
    scaling: Scaling = ScalingConfig(),
    logs: Logs = LogConfig(),
) -> None:
    """Run a router and its workers on this machine."""
    _join_if_headless(model, engine, headless=headless)
    from baton_cli.serve import Launch, serve_fleet

    further = [Launch(*itemgetter("model", "fleet", "http", "engine", "limits", "scaling")(each)) for each in models]
    serve_fleet([Launch(model, fleet, http, engine, limits, scaling), *further], logs)


@app.command(sort_key=2)
def chat(
    *,
    remote: Remote = ClientConfig(),
    model_name: str | None = None,
    system_prompt: str | None = None,
    quick: str | None = None,
) -> None:
    """Talk to a running fleet.

    Parameters
    ----------
    model_name
        The model or adapter to talk to. By default, the first model that generates text.
    system_prompt
        The conversation's system message.
    quick
        Send this one message, print the answer and exit.
    """
    from baton_cli.chat import run_chat
    from baton_cli.client import connect

    run_chat(connect(remote), model_name, system_prompt, quick)


@app.command(sort_key=3)
def status(*, remote: Remote = ClientConfig(), watch: bool = False) -> None:
    """Show the workers of a running fleet.

    Parameters
    ----------
    watch
        Keep the table up to date, until Ctrl-C.
    """
    from baton_cli.client import connect
    from baton_cli.status import print_status, watch_status

    (watch_status if watch else print_status)(connect(remote))


@app.command(sort_key=4)
def prefill(
    model: Model = ModelChoice(),
    *,
    worker: Worker = WorkerConfig(),
    engine: Engine = EngineConfig(),
    headless: Headless = False,
    logs: Logs = LogConfig(),
) -> None:
    """Run one prefill worker."""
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
) -> None:
    """Run one decode worker."""
    _join_if_headless(model, engine, headless=headless)
    import baton_decode

    baton_decode.run(model, engine, worker)


@app.command(sort_key=6)
def router(
    model: Model = ModelChoice(),
    *,
    models: Further = (),
    workers: str,
    worker_tls_ca: str | None = None,
    http: Router = RouterConfig(),
    scaling: Scaling = ScalingConfig(),
    cluster: Cluster = ClusterConfig(),
    logs: Logs = LogConfig(),
) -> None:
    """Run one router.

    Parameters
    ----------
    workers
        The workers of all models, comma-separated: `host:port`, `dns:name:port` for every address of a name,
        `k8s:service:port` for the pods of a Service in the router's namespace, or `file:/path` for a list in a file.
    worker_tls_ca
        A PEM file of the authority that signed the workers' certificates. With it, the router speaks TLS to them.
    """
    from baton_router.catalog.settings import ModelSettings
    from baton_router.discovery import parse_workers
    from baton_router.main import run

    further = [ModelSettings(*itemgetter("model", "http", "scaling", "cluster")(each)) for each in models]
    run([ModelSettings(model, http, scaling, cluster), *further], parse_workers(workers), worker_tls_ca)


@app.command(sort_key=7)
def kvstore(*, config: KVStore = KVStoreConfig(), logs: Logs = LogConfig()) -> None:
    """Run one replica of the KV cache service."""
    from baton_kvstore.main import run

    run(config)


app.command(
    "baton_cli.tools.bench:bench", name="bench", help="Measure a server or an engine, or tune a fleet.", sort_key=8
)
app.command("baton_cli.tools.plan:plan", name="plan", help="Find the fleet for a workload, by simulation.", sort_key=9)


@app.command(sort_key=10)
def gpu_check(
    *, sections: Annotated[tuple[str, ...], Parameter(negative=())] = (), result_dir: Path = Path("gpu-check")
) -> None:
    """Check that Baton is right on this GPU, and measure it. It needs no weights and no network.

    Parameters
    ----------
    sections
        Run only these. docs/gpu.md lists them.
    result_dir
        Where the report goes, and a profile for `baton plan`.
    """
    from baton_bench.gpu_check.run import gpu_check

    gpu_check(sections, result_dir)


def _join_if_headless(model: ModelChoice, engine: EngineConfig, *, headless: bool) -> None:
    if headless != bool(engine.node_rank):
        raise BatonError("--headless is for every host but the one with --node-rank 0, and each of those needs it.")
    if headless:
        from baton.engine.follower import run_headless

        run_headless(model, engine)


def _start_logging(call: Call) -> None:
    if logs := call.arguments.get("logs"):
        service = getattr(call.arguments.get("worker"), "worker_id", None) or call.function.__name__
        set_up_logging(logs, service, with_time=SUPERVISED not in os.environ)  # a supervisor adds the time itself
    for note in call.notes:
        log.warning("%s", note)


def main() -> None:
    adapt_to_container()
    words, doubtful = sys.argv[1:], ""
    try:
        others = [word for word in words if word.partition("=")[0] not in app.help_flags]  # vLLM has --help=all
        if others != words or words in ([], ["bench"]):
            app.help_print([word for word in app.parse_commands(others)[0] if not word.startswith("-")])
        elif "--version" in words:
            app.version_print()
        else:
            call = parse(app, words, os.environ)
            doubtful = call.doubtful
            _start_logging(call)
            call.function(**call.arguments)
    except UsageError as error:
        _exit(error.lines, 2)
    except BatonError as error:
        _exit([re.sub(rf"(?<![\w-]){re.escape(doubtful)}(?![\w-])", "***", str(error)) if doubtful else str(error)], 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # whoever read the output has gone, so there is nothing to flush it to
        os._exit(141)


def _exit(problems: list[str], code: int) -> None:
    """A log gets one line, and a person one for each problem."""
    separator = "\n  " if sys.stderr.isatty() and len(problems) > 2 else " "
    message = separator.join(" ".join(problem.splitlines()) for problem in problems)
    print(ERROR_PREFIX + without_passwords(message), file=sys.stderr)
    sys.exit(code)
