"""A fleet that a plan considers."""

import math
from dataclasses import dataclass, replace

from baton_bench.summary import Targets
from baton_router.scaling.config import ScalingConfig

# What a host can usually spare of its memory.
STORE_GIB_PER_GPU = 64
# The default store of `baton serve`.
LOCAL_STORE_GIB = 1
# A --target-tpot that cuts no step short.
NO_STEP_TARGET = 3600.0
_LONGEST_STEP = 1.25
FIXED_CHUNKS = {"cpu": (32, 64, 128), "cuda": (256, 384, 512, 1024, 2048)}


@dataclass(frozen=True)
class Fleet:
    prefill: int
    decode: int
    prefill_gpus: int = 1
    decode_gpus: int = 1
    """Of each worker: its tensor parallel size."""
    store_gib: float = 0
    scaling: ScalingConfig | None = None
    """With it, the counts are only the first ones."""
    start_seconds: float = 0
    chunk: int | None = None
    """The decode workers' --max-num-batched-tokens, if it is tuned."""
    step_target: float | None = None
    """The workers' own --target-tpot, if it is tuned."""

    @property
    def counts(self) -> dict[str, int]:
        return {"prefill": self.prefill, "decode": self.decode}

    @property
    def sizes(self) -> dict[str, int]:
        return {"prefill": self.prefill_gpus, "decode": self.decode_gpus}

    @property
    def gpus(self) -> int:
        return self.prefill * self.prefill_gpus + self.decode * self.decode_gpus

    @property
    def splits(self) -> set[int]:
        """The tensor parallel sizes of the pools that have workers."""
        return {self.sizes[role] for role, count in self.counts.items() if count}

    def target_tpot(self, targets: Targets) -> float:
        """The workers' own. A step may pass it a little, so a target for the longest gap can lower it."""
        return self.step_target or min(targets.target_tpot, (targets.target_max_itl or math.inf) / _LONGEST_STEP)

    def resized(self, role: str, count: int) -> "Fleet":
        return replace(self, prefill=count) if role == "prefill" else replace(self, decode=count)

    def name_of(self, role: str) -> str:
        return role if self.prefill else "colocated"

    def __str__(self) -> str:
        pools = [(self.prefill, self.prefill_gpus, "prefill"), (self.decode, self.decode_gpus, self.name_of("decode"))]
        named = " + ".join(f"{count} {role}" + f" (TP {size})" * (size > 1) for count, size, role in pools if count)
        return named + f", chunks of {self.chunk}" * bool(self.chunk)
