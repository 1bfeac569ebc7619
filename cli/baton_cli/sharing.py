"""How a local fleet's workers share the machine's cores and GPUs."""

import ctypes
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from baton.config.engine import EngineConfig
from baton.worker.config import SHARED_CORES, SHARED_WEIGHTS


@dataclass(frozen=True)
class Share:
    engine: EngineConfig
    environment: dict[str, str]


def share_machine(
    engine: EngineConfig, workers: int, cores: int, gpus: list[str], folder: Path, *, autoscale: bool = False
) -> list[Share]:
    """On a CPU, workers share their weights through `folder`, and take turns at all the cores.

    Cores are divided instead where a worker must bring its own: for the autoscaler, and for ranks, which wait for each
    other. Workers on one GPU split its memory.
    """
    has_neighbours = not gpus and workers > 1 and engine.split.ranks == 1
    common = {SHARED_WEIGHTS: str(folder)} if has_neighbours else {}
    if has_neighbours and not (engine.threads or autoscale):
        return [Share(replace(engine, threads=cores), common | {SHARED_CORES: str(folder)})] * workers
    size = engine.ranks_per_host
    shares, groups = [], [gpus[start : start + size] for start in range(0, len(gpus) - size + 1, size)]
    for index in range(workers):
        own = replace(engine, threads=engine.threads or max(1, cores // workers + (index < cores % workers)))
        if groups:
            group = index % len(groups)
            neighbours = len(range(group, workers, len(groups)))
            own = replace(own, gpu_memory_utilization=engine.gpu_memory_utilization / neighbours)
        shares.append(Share(own, {"CUDA_VISIBLE_DEVICES": ",".join(groups[group])} if groups else common))
    return shares


def usable_gpus(device: str) -> list[str]:
    """The GPUs that torch can use, as CUDA_VISIBLE_DEVICES names them."""
    if device == "cpu" or not _has_driver():
        return []
    # Asked in another process, so that the supervisor need not hold torch.
    code = "import torch; print(torch.cuda.device_count() * torch.cuda.is_available())"
    answer = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=False)
    count = 0 if answer.returncode else int(answer.stdout.split()[-1])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in visible.split(",")][:count] if visible else [*map(str, range(count))]


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
