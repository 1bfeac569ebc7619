"""What the autoscaler's decisions are applied to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from baton_router.scaling.snapshot import Counts, Decision


@dataclass(frozen=True, kw_only=True)
class Standing:
    counts: Counts
    """By first role."""
    is_leader: bool = True
    hold_seconds: float = 0
    """What is left of the pause after a change by hand."""


class Target(Protocol):
    """Its calls may block, and may raise BatonError."""

    @property
    def wanted(self) -> dict[str, Any] | None:
        """The latest decision, for /fleet."""

    def look(self, present: Counts | None) -> Standing | None:
        """`present` are the workers that the router knows, unless it has yet to learn the role of one."""

    def apply(self, decision: Decision, replicas: Counts, emptiest_first: Mapping[str, Sequence[str]]) -> None:
        """The last two are by first role."""

    def close(self) -> None: ...


def describe(decision: Decision, replicas: Counts) -> dict[str, Any]:
    return {**replicas, "roles": dict(decision.counts), "reason": decision.reason.value, "detail": decision.detail}


class Advice:
    """The decisions only show in /fleet, and whoever reads them there is trusted to apply them."""

    def __init__(self) -> None:
        self.wanted: dict[str, Any] | None = None
        self._counts: Counts | None = None

    def look(self, present: Counts | None) -> Standing | None:
        counts = self._counts or present
        return Standing(counts=counts) if counts else None

    def apply(self, decision: Decision, replicas: Counts, emptiest_first: Mapping[str, Sequence[str]]) -> None:
        self._counts, self.wanted = replicas, describe(decision, replicas) | {"leader": None}

    def close(self) -> None:
        """It holds nothing."""
