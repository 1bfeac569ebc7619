"""What every source of drafts does."""

from abc import ABC, abstractmethod

from baton.engine.kv_cache.tensors import KVCache
from baton.engine.runner import Step
from baton.engine.sequence import Chunk


class Proposer(ABC):
    """What it knows of a sequence is in `proposer_state`, which is None whenever the sequence has just got blocks.

    A step's calls come in the order below. The next step may be proposed and observed before this one is judged.
    """

    most_drafts: int
    is_free = False
    """It is cheap enough to ask before knowing whether drafts will pay."""
    has_kv = False
    """It keeps KV of its own, under the block ids of the model's first cache group."""
    cache: KVCache | None = None
    """KV of its own that is part of every stored block."""

    @abstractmethod
    def propose(self, chunks: list[Chunk], lengths: list[int]) -> list[list[int]]:
        """Up to that many tokens to follow each chunk, whose one token is its sequence's last. They have blocks.

        It waits for nothing, so the drafts may be negative; see `Unread`.
        """

    def backlog(self, chunk: Chunk) -> int:
        """How many tokens before the chunk it must compute first. A proposal may only shorten that, with no drafts."""
        return 0

    def observe(self, step: Step) -> None:  # noqa: B027 - optional
        """The step has been launched."""

    def read_drafts(self, chunks: list[Chunk]) -> None:  # noqa: B027 - optional
        """Give the chunks their drafts' ids. It waits for the last proposal, but not for any work launched since."""

    def learn(self, step: Step) -> None:  # noqa: B027 - optional
        """The step's sample has been launched, so its verdicts are on the device."""

    def judge(self, chunk: Chunk, accepted: int) -> None:  # noqa: B027 - optional
        """The host has read the verdict on a chunk's drafts."""
