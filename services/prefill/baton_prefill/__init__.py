"""A worker that starts in the prefill role: it computes prompts, and yields each request's first token."""

from baton.config.engine import EngineConfig, ModelChoice
from baton.core.errors import BatonError
from baton.worker.config import WorkerConfig


def run(model: ModelChoice, engine: EngineConfig, worker: WorkerConfig) -> None:
    if worker.kv_transfer == "store" and not worker.kv:
        raise BatonError("with --kv-transfer store, a prefill worker needs --kv, such as file:///var/tmp/kv.")
    from baton.worker.server import run_worker

    run_worker("prefill", model, engine, worker)
