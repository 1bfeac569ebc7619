"""Which layers and heads of a block each rank holds, and so who must send what to whom."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.checkpoint.model_config import ModelConfig
from baton.core.cache_spec import DTYPE_BYTES
from baton.core.parallel import Split
from baton.engine.kv_cache.tensors import Bytes


@dataclass(frozen=True)
class Part:
    """One tensor of a whole block, as [planes, layers, heads, ...]."""

    name: str
    dtype: str
    shape: Sequence[int]


@dataclass(frozen=True)
class Shard:
    """Some of a part's layers and heads. The default is none."""

    first_layer: int = 0
    end_layer: int = 0
    first_head: int = 0
    end_head: int = 0

    @property
    def extent(self) -> tuple[int, int]:
        return self.end_layer - self.first_layer, self.end_head - self.first_head

    def __and__(self, other: "Shard") -> "Shard":
        both = Shard(
            max(self.first_layer, other.first_layer),
            min(self.end_layer, other.end_layer),
            max(self.first_head, other.first_head),
            min(self.end_head, other.end_head),
        )
        return both if min(both.extent) > 0 else Shard()

    def within(self, outer: "Shard") -> tuple[slice, ...]:
        """Its index in an array of [blocks, planes, layers, heads, ...] that holds `outer`."""
        (layers, heads), layer, head = self.extent, self.first_layer, self.first_head
        layer, head = layer - outer.first_layer, head - outer.first_head
        return slice(None), slice(None), slice(layer, layer + layers), slice(head, head + heads)


Shards = list[Shard]
"""One for each part."""


class Sharding:
    """Of one cache group."""

    def __init__(self, model: ModelConfig, group: int, kv_dtype: str, extra: Sequence[Part] = ()) -> None:
        """The `extra` parts are a draft head's, and rank 0 has them whole."""
        self._model, self._group, layers = model, group, model.cache_groups[group].layers
        own = model.cache_groups[group].spec.parts(kv_dtype)
        self.parts = [*(Part(f"{part.name}.{layers[0]}", part.dtype, part.shape(len(layers))) for part in own), *extra]
        self.whole = [Shard(0, part.shape[1], 0, part.shape[2]) for part in self.parts]
        self._own = len(own)
        self._head_bytes = [math.prod(part.shape[3:]) * DTYPE_BYTES[part.dtype] for part in self.parts]
        self._held: dict[Split, Shards] = {}
        self._plans: dict[tuple[object, ...], dict[int, Shards]] = {}
        self.block_bytes = self.bytes_of(self.whole)

    def held(self, split: Split) -> Shards:
        if split not in self._held:
            every, layers = self._model.cache_groups[self._group].layers, self._model.stage_layers(split)
            first, end = (sum(layer < bound for layer in every) for bound in (layers.start, layers.stop))
            heads = [split.kv_heads(part.shape[2]) for part in self.parts[: self._own]]
            shards = [Shard(first, end, each.start, each.stop) if first < end else Shard() for each in heads]
            self._held[split] = shards + [Shard() if split.rank else each for each in self.whole[self._own :]]
        return self._held[split]

    def replicas(self, split: Split) -> list[Split]:
        """The ranks that hold what this one does, a draft head's parts aside. The first holds the most."""
        own, ranks = self.held(split)[: self._own], [replace(split, rank=rank) for rank in range(split.ranks)]
        return [each for each in ranks if self.held(each)[: self._own] == own]

    def holders(self, wanted: Shards, split: Split, turn: int = 0) -> dict[int, Shards]:
        """What to read from each rank of a worker. Of replicas only one is asked: the first from rank `turn` on."""
        if (key := (split, turn, *wanted)) in self._plans:
            return self._plans[key]
        plan: dict[int, Shards] = {}
        for rank in sorted(range(split.ranks), key=lambda rank: (rank - turn) % split.tensor):
            shards = [want & held for want, held in zip(wanted, self.held(replace(split, rank=rank)), strict=True)]
            for other in plan.values():
                shards = [Shard() if own == taken else own for own, taken in zip(shards, other, strict=True)]
            if self.bytes_of(shards):
                plan[rank] = shards
        return self._plans.setdefault(key, plan)

    def bytes_of(self, shards: Shards) -> int:
        return sum(map(math.prod, self._shapes(shards, 1)))

    def views(self, buffer: Bytes, shards: Shards, blocks: int) -> list[Bytes]:
        """The parts lie one after another, each as [blocks, planes, layers, heads, bytes]."""
        views, end = [], 0
        for shape in self._shapes(shards, blocks):
            views.append(buffer[end : (end := end + math.prod(shape))].reshape(shape))
        return views

    def _shapes(self, shards: Shards, blocks: int) -> list[tuple[int, ...]]:
        parts = zip(self.parts, shards, self._head_bytes, strict=True)
        return [(blocks, part.shape[0], *shard.extent, size) for part, shard, size in parts]
