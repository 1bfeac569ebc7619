"""What placement is told, and what it answers."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from baton.core.cache_spec import BLOCK_SIZE
from baton.core.request import EngineStats
from baton_router.placement.index import BlockIndex


@dataclass(eq=False, slots=True, kw_only=True)
class Worker:
    address: str
    role: str = "decode"
    namespace: str = ""
    """Empty if it has no store."""
    max_len: int = 0
    max_num_seqs: int = 1
    shares_cores: bool = False
    features: frozenset[str] = frozenset()
    load: int = 0
    """Requests. This and the next two count what has been placed since the worker's last report."""
    queued_tokens: int = 0
    free_blocks: int = 0
    seconds_per_token: float = 0
    """To compute a prompt. Like the next, it is 0 while it is not known."""
    seconds_per_loaded_token: float = 0
    store_failing: bool = False
    given: int = 0
    """How many legs this router has placed here."""
    blocks: BlockIndex = field(default_factory=BlockIndex)

    def count_leg(self, uncached: int, loaded: int, block_size: int = BLOCK_SIZE) -> None:
        """A leg has been placed here, with this many tokens to compute and to load."""
        self.load, self.given, self.queued_tokens = self.load + 1, self.given + 1, self.queued_tokens + uncached
        self.free_blocks -= math.ceil((uncached + loaded) / block_size)

    def recount(self, stats: EngineStats, legs: int, queued_tokens: int, block_size: int = BLOCK_SIZE) -> None:
        """From scratch, so that nothing can drift. The report covers other routers, but may lack the newest legs."""
        self.load = max(legs, stats.running + stats.waiting)
        self.queued_tokens = max(queued_tokens, stats.queued_tokens)
        self.free_blocks = stats.kv_blocks_total - stats.kv_blocks_used
        self.free_blocks -= self.queued_tokens // block_size if self.load > stats.running else 0
        self.seconds_per_token, self.seconds_per_loaded_token = stats.seconds_per_token, stats.seconds_per_loaded_token
        self.store_failing = stats.store_failing


@dataclass(frozen=True, kw_only=True)
class Demand:
    keys: Sequence[int]
    """Of the blocks that a hit could cover."""
    length: int
    """Its tokens so far."""
    total_len: int
    """What a worker must have room for: the prompt and the answer."""
    is_first_leg: bool
    common_blocks: int = 0
    visited: Collection[str] = ()
    """The workers that have been given this prompt, for this choice or another. They may not have reported it yet."""
    features: frozenset[str] = frozenset()
    """What a worker must be able to do."""


@dataclass(frozen=True, kw_only=True)
class Policy:
    name: str = "prefix-aware"
    min_handoff_tokens: int = 256
    store_hit_rate: float = 1.0
    """How often the store has lately had blocks that some other worker holds."""
    block_size: int = BLOCK_SIZE
    """Only a simulation has another."""


@dataclass(frozen=True)
class Route:
    worker: Worker
    hand_off: bool
    cached_tokens: int
    """What the worker is thought to hold."""
    stored_tokens: int
    """What it may load from the store besides."""
