"""A request inside an engine, and what passes between the scheduler and the runner."""

import struct
from array import array
from collections.abc import Iterator, Mapping, Set
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from baton.core.hashing import UINT64
from baton.core.request import Finish, Request, Source, TokenLogprobs

if TYPE_CHECKING:
    from baton.engine.adapters.library import AdapterWeights
    from baton.engine.sampling.guide import Guide
    from baton.engine.sampling.token_filter import Mask, TokenFilter

SAMPLING_RECORD = np.dtype(
    [("seed", "<u8"), ("top_k", "<i8"), ("temperature", "<f4"), ("top_p", "<f4"), ("min_p", "<f4")]
)
# Dividing by a smaller temperature could overflow, and would choose the best token anyway.
_GREEDY_BELOW = 1e-5
# Drafts and prompt logprobs take a row of logits for each token. A step has this many beyond one for each sequence.
MAX_EXTRA_ROWS = 256
# What a row samples if its logits are not finite. It fails its request only in its turn, since a stop may come first.
NO_TOKEN = -1


@dataclass(slots=True)
class Acceptance:
    """A fading record of drafts. Those after a miss are never judged, so they do not count."""

    hits: float = 0
    misses: float = 0

    def record(self, hits: int, missed: bool, memory: float) -> None:
        self.hits, self.misses = memory * self.hits + hits, memory * self.misses + missed

    def rate(self, guess: float, weight: float) -> float:
        """The chance that a draft is accepted if those before it are. `guess` weighs as much as `weight` drafts."""
        return (self.hits + guess * weight) / (self.hits + self.misses + weight)


@dataclass(slots=True)
class BlockTable:
    """A sequence's blocks in one cache group. Only that group's manager changes it."""

    ids: "array[int]" = field(default_factory=lambda: array("i"))
    first: int = 0
    """The entries before it have left the window, and are no longer its own."""
    num_cached: int = 0
    """The entries before it are in the pool's cache, or have been."""
    position: int = 0
    """For recurrent state: where the sequence was when `ids` were set."""


class SortKey(NamedTuple):
    """Lower runs first, and is preempted last."""

    priority: int = 0
    is_new: bool = False
    """It has no token yet. A stream that has begun goes first, since its reader would see the pause."""
    arrival: int = 0


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """Its blocks and sampling numbers are kept as raw bytes, so a step's inputs are joined with no loop in Python."""

    request: Request
    token_ids: list[int]
    sort_key: SortKey = field(default_factory=SortKey)
    stop_ids: frozenset[int] = frozenset()
    final_length: int = 0
    final_reason: Finish = Finish.LENGTH
    guide: "Guide | None" = None
    adapter: "AdapterWeights | None" = None
    both_ways: Items[tuple[int, int]] = ()
    """The spans whose tokens attend to each other both ways, so that no chunk may end within one."""
    pooled: Any = None
    """A pooling request's vector so far."""
    awaits_mask: bool = False
    """It sits out, while its grammar's next mask is built in the background."""
    token_filter: "TokenFilter | None" = None
    """The sampler makes it when it is first needed."""
    num_tokens: int = field(init=False)
    """Its tokens, counting those that a scheduled step will sample and that are not in `token_ids` yet.

    Neither this nor the next counts a draft until its verdict is applied.
    """
    num_computed: int = 0
    """How many tokens are in its caches, counting those in the steps that are scheduled."""
    tables: list[BlockTable] = field(default_factory=list)
    """One for each cache group, while it runs."""
    room: int = 0
    """Its tables serve as they are for a step that ends no later than this."""
    checkpoints: list[int] = field(default_factory=list)
    """The positions, in order, from which a later request is likely to go on."""
    block_hashes: list[bytes] = field(default_factory=list)
    loading: bool = False
    """Its next blocks are on their way."""
    source: Source | None = field(init=False)
    """The request's, until it has been tried."""
    tokens_promised: int = 0
    load_failed: bool = False
    """It lost its blocks over that, and will compute what the pool lacks."""
    ended: bool = False
    cached_tokens: int | None = None
    """How many tokens it did not have to compute when it first ran."""
    starting: str | None = "recomputed_as_missing"
    """Until its first chunk after it gets blocks: which total of `EngineStats` any repeated work will go to."""
    prompt_logprobs: list[TokenLogprobs] | None = field(init=False)
    """Those that are known so far. None if they are not wanted, or have been sent."""
    proposer_state: Any = None
    acceptance: Acceptance = field(default_factory=Acceptance)
    sampling_record: bytes = field(init=False)
    is_penalized: bool = field(init=False)
    is_masked: bool = field(init=False)
    is_plain: bool = field(init=False)
    """Its logits need no adjustment and no report."""

    def __post_init__(self) -> None:
        p, self.num_tokens, self.source = self.request.params, len(self.token_ids), self.request.source
        temperature = p.temperature if p.temperature >= _GREEDY_BELOW else 0
        self.sampling_record = struct.pack("<Qqfff", (p.seed or 0) & UINT64, p.top_k, temperature, p.top_p, p.min_p)
        self.is_penalized = bool(p.presence_penalty or p.frequency_penalty or p.repetition_penalty != 1)
        self.is_masked = bool(self.guide or p.allowed_token_ids or p.bad_words_token_ids)
        is_adjusted = self.is_penalized or self.is_masked or p.logit_bias or p.min_tokens
        self.is_plain = not is_adjusted and p.logprobs is None
        self.prompt_logprobs = None if p.prompt_logprobs is None or self.num_generated else []

    def span_around(self, position: int) -> tuple[int, int]:
        """The tokens that must be computed together with this one."""
        return next((span for span in self.both_ways if span[0] <= position < span[1]), (position, position + 1))

    @property
    def will_be_pulled(self) -> bool:
        return self.request.lease and self.final_reason is Finish.HANDED_OFF

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.request.prompt_len


@dataclass(slots=True)
class Chunk:
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
    """It reaches the sequence's last token, so it yields the next one."""
    scored: int = 0
    """How many of its first tokens predict a token of the prompt whose logprob is wanted."""
    drafts: Items[int] = ()
    """Guesses at the tokens from `end` on, which the step computes too. They count only once accepted.

    One is negative while it is only on the device; see `Unread`. The sampler sets those that it rules out to -1.
    """
    unjudged: Items[int] = ()
    """The drafts of the step before, until their verdict is applied. Each accepted one moves this chunk on."""
    guess: int | None = None
    """A free proposer's first draft. The sample judges it even if it was left out of the step."""
    masks: "Mask | None" = None
    """From its grammar: a row for the token after it, and for those after as many drafts as fit."""

    @property
    def size(self) -> int:
        return self.end - self.start + len(self.drafts)

    @property
    def latest_end(self) -> int:
        return self.end + len(self.unjudged)


class Row(NamedTuple):
    """Of a step's logits. It follows its sequence's tokens and then these drafts."""

    place: int
    sequence: Sequence
    drafts: Items[int]

    @property
    def early_stops(self) -> frozenset[int]:
        """Those that `min_tokens` rules out."""
        is_early = self.sequence.num_generated + len(self.drafts) < self.sequence.request.params.min_tokens
        return self.sequence.stop_ids if is_early else frozenset()

    def answer_backwards(self) -> Iterator[int]:
        return chain(reversed(self.drafts), islice(reversed(self.sequence.token_ids), self.sequence.num_generated))


@dataclass(frozen=True)
class Samples:
    """A step's result: a token for each sequence whose chunk samples, and another for each accepted draft."""

    sequences: list[Sequence]
    token_ids: list[int]
    logprobs: Mapping[int, TokenLogprobs] = field(default_factory=dict)
    """By place in those lists."""
    failed: Mapping[Sequence, Finish] = field(default_factory=dict)
    scores: list[tuple[Chunk, list[TokenLogprobs]]] = field(default_factory=list)
    late: Set[Sequence] = frozenset()
    """Those that were sampled without their masks."""
    pooled: Mapping[Sequence, bytes] = field(default_factory=dict)
    accepted: Mapping[Sequence, int] = field(default_factory=dict)
    """The verdict on each sequence that had drafts."""
