"""What placement is told, and what it answers."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from baton.core.cache_spec import BLOCK_SIZE
from baton.core.parallel import Split
from baton.core.request import Adapter, EngineStats, Source
from baton_router.placement.index import BlockIndex


@dataclass(frozen=True)
class Model:
    """What a worker is, besides a name. Release 0.1 tells only its KV's namespace, and that only if it has a store."""

    weights: str = ""
    kv_namespace: str = ""
    tokenizer: str = ""

    def may_be(self, other: "Model") -> bool:
        if self.tokenizer and other.tokenizer and self.tokenizer != other.tokenizer:
            return False
        if self.weights and other.weights:
            return self.weights == other.weights
        return self.kv_namespace == other.kv_namespace or not (self.kv_namespace and other.kv_namespace)


@dataclass(eq=False, slots=True, kw_only=True)
class Worker:
    address: str
    role: str = "decode"
    namespace: str = ""
    """Of its KV in the store. Empty if it has none."""
    model: Model = field(default_factory=Model)
    text: str = ""
    """Which of the router's tokenizers and templates its prompts are made with."""
    source: Source | None = None
    """Where others pull its blocks. With none, it pulls none either."""
    split: Split | None = None
    """None for release 0.1, which neither says nor can change its role."""
    max_len: int = 0
    max_num_seqs: int = 1
    shares_cores: bool = False
    features: frozenset[str] = frozenset()
    lora_modules: frozenset[str] = frozenset()
    """The digests of the adapters that it was started with."""
    loads_adapters: bool = False
    refused_adapters: frozenset[Adapter] = frozenset()
    """Those loaded at run time that it cannot serve."""
    adapters: Collection[str] = ()
    """The digests of those on its device."""
    load: int = 0
    """Requests. This and the next three count what has been placed since the worker's last report."""
    queued_tokens: int = 0
    loading_tokens: int = 0
    free_blocks: int = 0
    used_blocks: int = 0
    expected: int = 0
    """Handoffs whose first chunks it has been told to pull."""
    streams: int = 0
    seconds_per_token: float = 0
    """To compute a prompt. Like the next three, it is 0 while it is not known."""
    seconds_per_loaded_token: float = 0
    seconds_per_pulled_token: float = 0
    stream_seconds: float = 0
    store_failing: bool = False
    unreachable: Collection[str] = ()
    is_newcomer: bool = False
    """It has lately joined the decode pool, and takes over streams until it has its share."""
    given: int = 0
    """How many legs this router has placed here."""
    blocks: BlockIndex = field(default_factory=BlockIndex)

    def can_have(self, adapter: Adapter | None) -> bool:
        if not adapter or adapter.digest in self.lora_modules:
            return True
        return self.loads_adapters and bool(adapter.path) and adapter not in self.refused_adapters

    def can_pull(self, holder: "Worker") -> bool:
        if not (self.source and holder.source and self.model.kv_namespace == holder.model.kv_namespace):
            return False
        return holder is not self and holder.source.addresses[0] not in self.unreachable

    def shares_store(self, other: "Worker") -> bool:
        return bool(self.namespace) and self.namespace == other.namespace

    def count_leg(self, uncached: int, loaded: int, block_size: int = BLOCK_SIZE) -> None:
        """A leg has been placed here, with this many tokens to compute and to load."""
        self.load, self.given, self.queued_tokens = self.load + 1, self.given + 1, self.queued_tokens + uncached
        self.loading_tokens += loaded
        self.free_blocks -= math.ceil((uncached + loaded) / block_size)

    def recount(
        self, stats: EngineStats, legs: int, pending: Collection[tuple[int, int]], block_size: int = BLOCK_SIZE
    ) -> None:
        """From scratch, so that nothing can drift. The report covers other routers, but may lack the newest legs.

        `pending` has the tokens to compute and to load of each leg that has no token yet.
        """
        self.load = max(legs, stats.running + stats.waiting)
        self.queued_tokens = max(sum(uncached for uncached, _ in pending), stats.queued_tokens)
        self.loading_tokens = max(sum(loaded for _, loaded in pending), stats.loading_tokens)
        self.used_blocks, self.free_blocks = stats.kv_blocks_used, stats.kv_blocks_total - stats.kv_blocks_used
        if self.load > stats.running:
            self.free_blocks -= (self.queued_tokens + self.loading_tokens) // block_size
        self.seconds_per_token, self.seconds_per_loaded_token = stats.seconds_per_token, stats.seconds_per_loaded_token
        self.seconds_per_pulled_token, self.stream_seconds = stats.seconds_per_pulled_token, stats.stream_seconds
        self.streams, self.store_failing, self.unreachable = stats.streams, stats.store_failing, stats.unreachable
        self.adapters = stats.adapters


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
    model: Model = field(default_factory=Model)
    """The one that the request began on."""
    is_pinned: bool = False
    """Another choice of its request is on that model, or has an answer from it."""
    holder: Worker | None = None
    """Who keeps its blocks under a lease. It may be draining."""
    text: str = ""
    """What its prompt was made with."""
    adapter: Adapter | None = None
    images: Sequence[tuple[int, int]] = ()
    """Where each one's tokens start and end."""

    def suits(self, worker: Worker) -> bool:
        """Until its request has a token, other weights may answer in place of those that have gone.

        From then on it is only its tokens, but for images, which each worker prepares again by its own settings.
        """
        if (self.is_first_leg or self.images) and self.text != worker.text:
            return False
        if (self.is_pinned or not self.is_first_leg) and not self.model.may_be(worker.model):
            return False
        return self.features <= worker.features and worker.can_have(self.adapter)


@dataclass(frozen=True, kw_only=True)
class Policy:
    name: str = "prefix-aware"
    min_handoff_tokens: int = 256
    target_ttft: float = 2.5
    target_tpot: float = 0.1
    store_hit_rate: float = 1.0
    """How often the store has lately had blocks that some other worker holds."""
    block_size: int = BLOCK_SIZE
    """Only a simulation has another."""


class Kept(StrEnum):
    NO_PREFILL_POOL = "no_prefill_pool"
    NO_PATH = "no_path"
    """No prefill worker fits it, and has a working way to pass KV to a decode worker."""
    FEW_TOKENS = "few_tokens"
    SHARED_CORES = "shared_cores"
    DECODE_FULL = "decode_full"
    SLOW_LINK = "slow_link"
    PREFILL_BUSY = "prefill_busy"
    DECODE_QUICKER = "decode_quicker"
    """It has more of the prompt, or more GPUs."""


@dataclass(frozen=True)
class Route:
    worker: Worker
    hand_off: bool
    cached_tokens: int
    """What the worker is thought to hold."""
    stored_tokens: int
    """What it may load besides, from the holder or else from the store."""
    holder: Worker | None = None
    lease: bool = False
    """Whoever goes on from this leg will pull its blocks."""
    kept: Kept | None = None
    """Why a first leg is no handoff."""
