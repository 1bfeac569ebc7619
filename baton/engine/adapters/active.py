"""Which adapter is in each of the device's slots."""

from collections import OrderedDict
from collections.abc import Iterator

from baton.engine.adapters.library import AdapterWeights
from baton.engine.sequence import Chunk


class ActiveAdapters:
    def __init__(self, slots: int) -> None:
        self.slots: OrderedDict[str, int] = OrderedDict()
        """By digest, with the least recently used first."""
        self._count = slots

    def place(self, chunks: list[Chunk]) -> Iterator[tuple[int, AdapterWeights]]:
        """The slots to fill before this step. The scheduler gives it no more adapters than there are slots."""
        wanted = {adapter.digest: adapter for chunk in chunks if (adapter := chunk.sequence.adapter)}
        for digest in wanted.keys() & self.slots.keys():
            self.slots.move_to_end(digest)
        for digest in wanted.keys() - self.slots.keys():
            free = set(range(self._count)).difference(self.slots.values())
            slot = min(free) if free else self.slots.popitem(last=False)[1]
            yield slot, wanted[digest]
            self.slots[digest] = slot

    def slot_of(self, chunk: Chunk) -> int:
        return self.slots[adapter.digest] if (adapter := chunk.sequence.adapter) else -1
