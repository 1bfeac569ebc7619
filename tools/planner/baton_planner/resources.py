"""What a planned worker's pods ask Kubernetes for."""

import math

from baton.checkpoint.model_config import ModelConfig
from baton.config.engine import ModelChoice
from baton.core.cache_spec import DTYPE_BYTES
from baton_planner.setup import GIB, Setup

# For each GPU, as in the chart. They are allowances, not measurements.
_CORES, _MEMORY_GIB, _SHARED_GIB = 2, 8, 2
# A process with torch and its kernels, on a CPU.
_PROCESS_GIB = 2
# For compiled kernels, temporary files and logs.
_SCRATCH_GIB = 4


def count_pods(setup: Setup, gpus: int) -> int:
    """The fewest hosts that can have equal shares of a worker's GPUs."""
    return next(pods for pods in range(1, gpus + 1) if gpus % pods == 0 and gpus // pods <= setup.gpus_per_host)


def shared_memory(setup: Setup, gpus: int) -> str:
    return f"{_SHARED_GIB * gpus // count_pods(setup, gpus)}Gi"


def pod_resources(choice: ModelChoice, model: ModelConfig, setup: Setup, gpus: int) -> dict[str, dict[str, str]]:
    pods = count_pods(setup, gpus)
    ranks = gpus // pods
    # What --quantization shrinks is downloaded whole, and so is the model by every pod.
    files = model.num_parameters * DTYPE_BYTES[model.dtype] if choice.quantization else model.weight_bytes(model.dtype)
    files_gib = math.ceil(files / GIB)
    disk = {"ephemeral-storage": f"{files_gib + files_gib // 10 + _SCRATCH_GIB}Gi"}
    if setup.device == "cuda":
        return {"requests": {"cpu": str(_CORES * ranks), "memory": f"{_MEMORY_GIB * ranks}Gi"} | disk}
    pools = zip(setup.kinds[gpus].pools, setup.block_bytes(), strict=True)
    held = model.weight_bytes("float32" if setup.kv_dtype == "float32" else "bfloat16")
    held += sum(pool.num_blocks * size for pool, size in pools)
    cores = {"cpu": str(setup.threads)}  # a worker runs as many threads as its limit
    memory = {"memory": f"{math.ceil(held / pods / GIB) + _PROCESS_GIB * ranks}Gi"}
    return {"requests": cores | memory | disk, "limits": cores}
