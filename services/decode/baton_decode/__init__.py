"""A worker that starts in the decode role: it takes over a prompt's KV, and streams the answer."""

from baton.config.engine import EngineConfig, ModelChoice
from baton.worker.config import WorkerConfig


def run(model: ModelChoice, engine: EngineConfig, worker: WorkerConfig) -> None:
    from baton.worker.server import run_worker

    run_worker("decode", model, engine, worker)
