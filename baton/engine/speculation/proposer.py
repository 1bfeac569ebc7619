"""What every source of drafts does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from baton.engine.kv_cache.tensors import KVCache
from baton.engine.runner import Step
from baton.engine.sequence import Chunk, Sequence


class Proposer(ABC):
    """What it knows of a sequence is in `proposer_state`, which is None whenever the sequence has just got blocks."""

    most_drafts: int
    is_free = False
    """It is cheap enough to ask before knowing whether drafts will pay."""
    has_kv = False
    """It keeps KV of its own, under the block ids of the model's first cache group."""
    cache: KVCache | None = None
    """KV of its own that is part of every stored block."""

    @abstractmethod
    def propose(self, chunks: list[Chunk], lengths: list[int]) -> list[list[int]]:
        """Up to that many tokens to follow each chunk, whose one token is its sequence's last. They have blocks."""

    def is_behind(self, chunk: Chunk) -> bool:
        """It was asked for the chunk's drafts, and spent the time on catching up."""
        return False

    def observe(self, step: Step) -> None:  # noqa: B027 - optional
        """Called with every step, as soon as it is launched."""

    def learn(self, step: Step, accepted: Mapping[Sequence, int]) -> None:  # noqa: B027 - optional
        """Called with every step, once it is known how many of each sequence's drafts were accepted."""
