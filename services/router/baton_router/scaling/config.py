"""Settings of the autoscaler."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from baton.config.engine import flag, require_range
from baton.core.errors import BatonError

ROLES = ("prefill", "decode")


@dataclass(frozen=True, kw_only=True)
class ScalingConfig:
    autoscale: bool = False
    """Work out how many prefill and decode workers the load needs. `baton serve` then starts and stops them."""
    target_ttft: float = 2.5
    """The seconds to the first token that nine requests in ten should meet. Placement heeds it too."""
    target_tpot: float = 0.1
    """The seconds between a stream's tokens, on average, that the fleet should meet. Workers cut their steps to it."""
    gpu_budget: int | None = None
    """The most GPUs for both pools together; a CPU worker counts as one. For `baton serve`, by default the machine's
    GPUs, or else its cores."""
    min_prefill: int = 1
    """The fewest prefill workers that the autoscaler leaves. With 0, it does without them wherever that takes no more
    GPUs."""
    max_prefill: int | None = None
    """The most prefill workers that it asks for. By default, what the budget allows."""
    min_decode: int = 1
    """The fewest decode workers that the autoscaler leaves."""
    max_decode: int | None = None
    """The most decode workers that it asks for. By default, what the budget allows."""
    autoscale_period: int = 15
    """The seconds between the autoscaler's decisions."""
    scale_down_delay: int = 300
    """For how many seconds a pool must have been too large before it shrinks."""

    def __post_init__(self) -> None:
        require_range(self, "gpu_budget min_decode autoscale_period", 1)
        require_range(self, "min_prefill scale_down_delay", 0)
        require_range(self, "max_prefill", self.min_prefill)
        require_range(self, "max_decode", self.min_decode)
        for name in ("target_ttft", "target_tpot"):
            if not 0 < (seconds := getattr(self, name)) < math.inf:
                raise BatonError(f"{flag(name)} must be a number of seconds above 0, not {seconds!r}.")

    def fewest(self, role: str) -> int:
        return self.min_prefill if role == "prefill" else self.min_decode

    def most(self, role: str) -> float:
        most = self.max_prefill if role == "prefill" else self.max_decode
        return math.inf if most is None else most

    def check_budget(self, gpus_per_worker: Mapping[str, int]) -> None:
        if self.gpu_budget is None:
            raise BatonError("--autoscale needs --gpu-budget, the most GPUs that both pools may use together.")
        if (least := sum(self.fewest(role) * gpus_per_worker[role] for role in ROLES)) > self.gpu_budget:
            raise BatonError(f"--gpu-budget is {self.gpu_budget}, but --min-prefill and --min-decode take {least}.")


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    scale_deployments: str | None = None
    """With --autoscale, a NAME whose Kubernetes Deployments NAME-prefill and NAME-decode the router scales. Without
    it, the wanted counts only show in /fleet."""
    prefill_gpus: int = 1
    """How much of --gpu-budget each prefill worker takes."""
    decode_gpus: int = 1
    """How much of --gpu-budget each decode worker takes."""
    prefill_nnodes: int = 1
    """How many pods each prefill worker spans. With more than one, its pool is a StatefulSet."""
    decode_nnodes: int = 1
    """How many pods each decode worker spans."""
    manual_hold: int = 600
    """For how many seconds the autoscaler changes nothing after someone else has scaled a Deployment."""

    def __post_init__(self) -> None:
        require_range(self, "prefill_gpus decode_gpus prefill_nnodes decode_nnodes", 1)
        require_range(self, "manual_hold", 0)

    @property
    def gpus_per_worker(self) -> dict[str, int]:
        return {"prefill": self.prefill_gpus, "decode": self.decode_gpus}
