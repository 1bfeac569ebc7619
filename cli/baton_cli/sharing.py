"""How a local fleet's workers share the machine's cores and GPUs."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from baton.config.engine import EngineConfig
from baton.worker.config import SHARED_CORES, SHARED_WEIGHTS


@dataclass(frozen=True)
class Share:
    engine: EngineConfig
    environment: dict[str, str]


def share_machine(
    engine: EngineConfig,
    workers: int,
    cores: int,
    gpus: list[str],
    folder: Path,
    *,
    autoscale: bool = False,
    others: Sequence[tuple[EngineConfig, float]] = (),
) -> list[Share]:
    """On a CPU, workers share their weights through `folder`, and take turns at all the cores.

    Cores are divided instead where a worker must bring its own: for the autoscaler, and for ranks, which wait for each
    other. Workers on one GPU split its memory. `others` are the workers of further models, whose shares come last, each
    with the memory that it needs in proportion to one of the first.
    """
    everyone = [(engine, 1.0)] * workers + [*others]
    count = len(everyone)
    has_neighbours = not gpus and count > 1
    if has_neighbours and not (autoscale or any(each.threads or each.split.ranks > 1 for each, _ in everyone)):
        turns = dict.fromkeys((SHARED_WEIGHTS, SHARED_CORES), str(folder))
        return [Share(replace(each, threads=cores), turns) for each, _ in everyone]
    needs = dict.fromkeys(gpus, 0.0)
    groups = [_emptiest(needs, each.ranks_per_host, need) for each, need in everyone]
    shares = []
    for index, ((own, need), group) in enumerate(zip(everyone, groups, strict=True)):
        own = replace(own, threads=own.threads or max(1, cores // count + (index < cores % count)))
        environment = {SHARED_WEIGHTS: str(folder)} if has_neighbours and own.split.ranks == 1 else {}
        if group:
            parts = max(needs[gpu] for gpu in group) / need
            own = replace(own, gpu_memory_utilization=own.gpu_memory_utilization / parts)
            environment = {"CUDA_VISIBLE_DEVICES": ",".join(group)}
        shares.append(Share(own, environment))
    return shares


def _emptiest(needs: dict[str, float], size: int, need: float) -> list[str]:
    """The group of GPUs that has least on it so far. `need` is added to each of them."""
    gpus = [*needs]
    groups = [gpus[start : start + size] for start in range(0, len(gpus) - size + 1, size)]
    group = min(groups, key=lambda group: max(needs[gpu] for gpu in group), default=[])
    for gpu in group:
        needs[gpu] += need
    return group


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
