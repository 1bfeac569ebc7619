"""What the autoscaler is told, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

Counts = Mapping[str, int]
"""Workers, by role."""


@dataclass(kw_only=True)
class Work:
    """What one worker did in one period, for all routers together."""

    seconds: float = 0
    prompt_tokens: float = 0
    generated_tokens: float = 0
    prompts: float = 0
    prompt_seconds: float = 0
    """The time of the steps that computed prompts, with any streams beside them."""
    stream_step_seconds: float = 0
    """Summed over time, like `running_seconds`: how long a step would have taken with no prompt."""
    queue_growth: int = 0
    """In prompt tokens, like the next, which is of the period's end."""
    queued_tokens: int = 0
    busy_seconds: float = 0
    """The time in which a request was running."""
    running_seconds: float = 0
    """Summed over requests, like the next."""
    waiting_seconds: float = 0
    block_seconds: float = 0
    seconds_per_token: float = 0
    """To compute a prompt; 0 if it is not known."""
    max_num_seqs: int = 1
    blocks: int = 0


@dataclass(frozen=True, kw_only=True)
class Pool:
    replicas: int
    """How many workers have been asked for. Those that are not ready are taken to be starting."""
    ready: int
    gpus_per_worker: int = 1
    can_swap: bool = False
    """Whether its workers are like the other pool's, and can change their role."""
    work: Sequence[Work] = ()


Pools = Mapping[str, Pool]


class Reason(StrEnum):
    STEADY = "steady"
    GROWN = "grown"
    SHRUNK = "shrunk"
    MOVED = "moved"
    LIMITS = "limits"
    CAPPED = "capped"
    """A pool needs more than the limits or the budget allow."""
    WAITING = "waiting"
    """For workers to start, or for measurements."""
    MANUAL = "manual"


@dataclass(frozen=True)
class Decision:
    counts: Counts
    reason: Reason
    detail: str
