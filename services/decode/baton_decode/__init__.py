"""The decode role: it loads a prompt's KV and streams the answer, in steps short enough that tokens come steadily."""

from baton.config.engine import EngineConfig, ModelChoice, TokenBudget
from baton.worker.config import Role, WorkerConfig

# A prompt that has to be recomputed here goes in small chunks, so the streams beside it pause only briefly.
ROLE = Role("decode", TokenBudget(cpu=128, cuda=2048))


def run(model: ModelChoice, engine: EngineConfig, worker: WorkerConfig) -> None:
    from baton.worker.server import run_worker

    run_worker(ROLE, model, engine, worker)
