"""What every source of drafts does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor

from baton.engine.kv_cache.tensors import KVCache
from baton.engine.runner import Step
from baton.engine.sequence import Chunk, Sequence
from baton.kernels.device import Device


class UnreadDrafts:
    """On the device, from where a step can take them, and on their way to the host."""

    def __init__(self, tokens: Tensor, device: Device) -> None:
        self.tokens, self._on_host, self._copied = tokens, device.download(tokens), device.record()

    def read(self, drafts: list[list[int]]) -> list[list[int]]:
        """Waits for them, but not for any work that was launched since."""
        self._copied.synchronize()
        tokens = self._on_host.tolist()
        return [[tokens[~draft] if draft < 0 else draft for draft in each] for each in drafts]


class Proposer(ABC):
    """What it knows of a sequence is in `proposer_state`, which is None whenever the sequence has just got blocks."""

    most_drafts: int
    is_free = False
    """It is cheap enough to ask before knowing whether drafts will pay."""
    has_kv = False
    """It keeps KV of its own, under the block ids of the model's first cache group."""
    cache: KVCache | None = None
    """KV of its own that is part of every stored block."""
    unread: UnreadDrafts | None = None
    """Those of its last proposal, if a model made them."""

    @abstractmethod
    def propose(self, chunks: list[Chunk], lengths: list[int]) -> list[list[int]]:
        """Up to that many tokens to follow each chunk, whose one token is its sequence's last. They have blocks.

        It waits for nothing: a negative draft `d` stands for `unread.tokens[~d]`.
        """

    def is_behind(self, chunk: Chunk) -> bool:
        """It was asked for the chunk's drafts, and spent the time on catching up."""
        return False

    def observe(self, step: Step, earlier: tuple[Tensor, list[Sequence]]) -> None:  # noqa: B027 - optional
        """Called with every step once it is launched, and with the `earlier` samples, which may be unread."""

    def learn(self, step: Step, accepted: Mapping[Sequence, int]) -> None:  # noqa: B027 - optional
        """Called with every step, once it is known how many of each sequence's drafts were accepted.

        That is before the next step is launched.
        """
