"""A fleet that a plan considers."""

from dataclasses import dataclass, replace

from baton_router.scaling.config import ScalingConfig

# What a host can usually spare of its memory.
STORE_GIB_PER_GPU = 64
# The default store of `baton serve`.
LOCAL_STORE_GIB = 1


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

    def resized(self, role: str, count: int) -> "Fleet":
        return replace(self, prefill=count) if role == "prefill" else replace(self, decode=count)

    def tuned_as(self, role: str) -> str:
        return role if self.prefill else "colocated"

    def __str__(self) -> str:
        pools = [(self.prefill, self.prefill_gpus, "prefill"), (self.decode, self.decode_gpus, self.tuned_as("decode"))]
        return " + ".join(f"{count} {role}" + f" (TP {size})" * (size > 1) for count, size, role in pools if count)
