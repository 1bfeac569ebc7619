"""What a layer keeps of the tokens that it has seen.

Capacity, stored parts, a rank's slices and the planner's costs all follow from these specs.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Self

from baton.core.parallel import Split

BLOCK_SIZE = 16
FP8_KV = "float8_e4m3fn"
DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}


@dataclass(frozen=True)
class PartSpec:
    """One tensor of a block. Several layers' lie together, as [planes, layers, heads, *per_head]."""

    name: str
    planes: int
    heads: int
    """Ranks hold them as `Split.kv_heads` says."""
    per_head: tuple[int, ...]
    dtype: str

    def shape(self, layers: int) -> tuple[int, ...]:
        return self.planes, layers, self.heads, *self.per_head


@dataclass(frozen=True)
class AttentionSpec:
    """A key and a value for each token. By itself it is full attention, which keeps them all."""

    kv_heads: int
    head_dim: int

    def parts(self, kv_dtype: str) -> tuple[PartSpec, ...]:
        return (PartSpec("kv", 2, self.kv_heads, (BLOCK_SIZE, self.head_dim), kv_dtype),)

    def for_rank(self, split: Split) -> Self:
        return replace(self, kv_heads=len(split.kv_heads(self.kv_heads)))

    def first_needed(self, position: int, block_size: int = BLOCK_SIZE) -> int:
        """The first block that the token at this position, or any later one, reads."""
        return 0


@dataclass(frozen=True)
class SlidingWindowSpec(AttentionSpec):
    window: int
    """How many positions a token sees, its own included."""

    def first_needed(self, position: int, block_size: int = BLOCK_SIZE) -> int:
        return max(0, position - self.window + 1) // block_size


@dataclass(frozen=True)
class LatentSpec:
    """MLA's one vector for each token, from which every head's key and value follow. Every rank holds it whole."""

    rank: int
    rope_dim: int
    """The part of the key that turns, which follows the latent."""
    index_dim: int = 0
    """Of a sparse indexer's key, if the layer has an indexer."""

    def parts(self, kv_dtype: str) -> tuple[PartSpec, ...]:
        widths = {"latent": self.rank + self.rope_dim, "index": self.index_dim}
        return tuple(PartSpec(name, 1, 1, (BLOCK_SIZE, width), kv_dtype) for name, width in widths.items() if width)

    def for_rank(self, split: Split) -> Self:
        return self

    def first_needed(self, position: int, block_size: int = BLOCK_SIZE) -> int:
        return 0


@dataclass(frozen=True)
class RecurrentSpec:
    """A short convolution's last inputs, and a matrix for each value head. A block holds them as after some prefix.

    In Mamba2 a key head is a group, and its C, B and x are the query, key and values. A convolution alone has no keys.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def conv_channels(self) -> int:
        """Of one key head: its query, its key, and the values of the heads that share it."""
        return 2 * self.key_dim + self.value_heads // self.key_heads * self.value_dim

    def parts(self, kv_dtype: str) -> tuple[PartSpec, ...]:
        # Rounding errors would add up from token to token, so these are float32 whatever the KV is.
        conv = PartSpec("conv", 1, self.key_heads, (self.conv_width - 1, self.conv_channels), "float32")
        state = PartSpec("state", 1, self.value_heads, (self.key_dim, self.value_dim), "float32")
        return (conv, state) if self.key_dim else (conv,)

    def for_rank(self, split: Split) -> Self:
        return replace(self, key_heads=self.key_heads // split.tensor, value_heads=self.value_heads // split.tensor)

    def first_needed(self, position: int, block_size: int = BLOCK_SIZE) -> int:
        return max(0, position // block_size - 1)


CacheSpec = AttentionSpec | LatentSpec | RecurrentSpec


def keeps_every_token(spec: CacheSpec) -> bool:
    return not isinstance(spec, SlidingWindowSpec | RecurrentSpec)


@dataclass(frozen=True)
class CacheGroup:
    """Layers with one spec. They share a pool, and each sequence has one block table for them all."""

    spec: CacheSpec
    layers: tuple[int, ...]

    def block_bytes(self, kv_dtype: str) -> int:
        parts = self.spec.parts(kv_dtype)
        return sum(math.prod(part.shape(len(self.layers))) * DTYPE_BYTES[part.dtype] for part in parts)

    def for_rank(self, split: Split, stage_layers: Container[int]) -> "CacheGroup":
        """It may have no layers."""
        return CacheGroup(self.spec.for_rank(split), tuple(layer for layer in self.layers if layer in stage_layers))


def group_layers(specs: Sequence[CacheSpec | None]) -> tuple[CacheGroup, ...]:
    """Full attention first, then windows, then states. A layer with no spec reads another layer's cache."""
    kinds = [AttentionSpec, LatentSpec, SlidingWindowSpec, RecurrentSpec]
    distinct = sorted(dict.fromkeys(filter(None, specs)), key=lambda spec: kinds.index(type(spec)))
    return tuple(CacheGroup(spec, tuple(i for i, each in enumerate(specs) if each == spec)) for spec in distinct)
