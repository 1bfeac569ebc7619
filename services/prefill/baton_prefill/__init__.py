"""The prefill role: it computes prompts in large steps, saves their KV, and yields each request's first token."""

from baton.config.engine import PREFILL_BUDGET, EngineConfig, ModelChoice
from baton.core.errors import BatonError
from baton.worker.config import Role, WorkerConfig

ROLE = Role("prefill", PREFILL_BUDGET)


def run(model: ModelChoice, engine: EngineConfig, worker: WorkerConfig) -> None:
    if not worker.kv:
        raise BatonError("a prefill worker hands its KV on through a store; give it --kv, such as file:///var/tmp/kv.")
    from baton.worker.server import run_worker

    run_worker(ROLE, model, engine, worker)
