"""Attention for long prompts by a library, in steps that are too large for a CUDA graph.

A prompt's KV is first copied out of the pool, which takes little time beside its attention. So a library never meets
blocks, FP8 or the unused places that may hold NaN, and latents can be expanded on the way. The copy goes through one
buffer, a few heads at a time if need be.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.kernels.cuda.prompts.gather import gather
from baton.kernels.cuda.prompts.libraries import Library
from baton.kernels.device import Gpu
from baton.kernels.interface import AttentionOptions, BlockTables

_WIDEST_HEAD = 256
# Elements of the buffer, which begins each of its tensors on a border of _ALIGNMENT.
ROOM, LATENT_ROOM, _ALIGNMENT = 2**27, 2**28, 64
# With fewer queries than this for each key, copying and expanding it would outweigh the gain.
_LEAST_TOKENS = 512
# A library's tile. With fewer of those than processors our kernel should be faster, since it splits the keys.
_TILE_ROWS = 128


class Prompt(NamedTuple):
    sequence: int
    rows: slice
    keys: range
    """The positions that it sees."""
    at_once: int
    """How many KV heads fit the buffer."""


NO_PROMPTS: tuple[list[Prompt], int] = [], WHOLE_CONTEXT


class Sizes(NamedTuple):
    kv_heads: int
    group: int
    window: int
    per_head: int
    shared: int = 0
    """The buffer's elements for each key: for each of its KV heads, and for all of them."""


class Limits(NamedTuple):
    room: int
    least_tokens: int
    least_rows: int


def divide(spans: Sequence[range], sizes: Sizes, limits: Limits) -> tuple[list[Prompt], int]:
    """The library's sequences, and the most tokens of any other. Our kernel tells the two apart by that alone."""
    prompts, longest = [], 0
    for sequence, (span, end) in enumerate(zip(spans, accumulate(map(len, spans)), strict=True)):
        if len(span) >= limits.least_tokens:
            keys = range(max(0, span.start - sizes.window + 1), span.stop)
            most = min(sizes.kv_heads, (limits.room // len(keys) - sizes.shared) // sizes.per_head)
            at_once = max((count for count in range(1, most + 1) if not sizes.kv_heads % count), default=0)
            if at_once and len(span) * at_once * sizes.group >= limits.least_rows:
                prompts.append(Prompt(sequence, slice(end - len(span), end), keys, at_once))
                continue
        longest = max(longest, len(span))
    return [each for each in prompts if len(spans[each.sequence]) > longest], longest


@dataclass(frozen=True)
class LongPrompts:
    library: Library
    buffer: Tensor
    limits: Limits

    @classmethod
    def create(cls, library: Library, room: int, dtype: torch.dtype, gpu: Gpu) -> "LongPrompts":
        buffer = torch.empty(room + 3 * _ALIGNMENT, dtype=dtype, device=gpu.torch_device)
        return cls(library, buffer, Limits(room, _LEAST_TOKENS, _TILE_ROWS * gpu.info.processors))

    def divide_plain(self, spans: Sequence[range], keys: Tensor, options: AttentionOptions) -> tuple[list[Prompt], int]:
        _, kv_heads, _, dim = keys.shape
        if options.soft_cap or options.first or options.sinks is not None or dim > _WIDEST_HEAD:
            return NO_PROMPTS
        return divide(spans, Sizes(kv_heads, options.heads // kv_heads, options.window, 2 * dim), self.limits)

    def attend_plain(
        self,
        prompt: Prompt,
        qkv: Tensor,
        pools: tuple[Tensor, Tensor],
        tables: BlockTables,
        options: AttentionOptions,
        out: Tensor,
    ) -> None:
        """A row of `qkv` begins with its queries, and `out` is [tokens, heads, dim]."""
        (_, kv_heads, _, dim), group = pools[0].shape, options.heads // pools[0].shape[1]
        queries = torch.unflatten(qkv[prompt.rows], 1, (-1, dim))
        k, v = self._carve(len(prompt.keys), *[(prompt.at_once, dim)] * 2)
        for first in range(0, kv_heads, prompt.at_once):
            for pool, copy in zip(pools, (k, v), strict=True):
                gather(pool, tables, prompt.sequence, prompt.keys, first, copy)
            heads = slice(first * group, (first + prompt.at_once) * group)
            out[prompt.rows, heads] = self.library(queries[:, heads], k, v, options.scale, options.window)

    def divide_latent(
        self, spans: Sequence[range], pool: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[list[Prompt], int]:
        widths = self._latent_widths(pool, keys, values)
        return divide(spans, Sizes(len(keys), 1, WHOLE_CONTEXT, sum(widths), pool.shape[-1]), self.limits)

    def attend_latent(
        self,
        prompt: Prompt,
        queries: tuple[Tensor, Tensor],
        pool: Tensor,
        tables: BlockTables,
        matrices: tuple[Tensor, Tensor],
        scale: float,
        out: Tensor,
    ) -> None:
        """The `matrices` expand each latent into keys and values. The second part of the `queries` is turned."""
        (heads, nope_dim, rank), value_dim = matrices[0].shape, matrices[1].shape[1]
        shapes = [(prompt.at_once, width) for width in self._latent_widths(pool, *matrices)]
        latents, k, v = self._carve(len(prompt.keys), (1, pool.shape[-1]), *shapes)
        gather(pool[:, None], tables, prompt.sequence, prompt.keys, 0, latents)
        k[:, :, nope_dim:] = latents[:, :, rank:]
        for first in range(0, heads, prompt.at_once):
            own, shared = slice(first, first + prompt.at_once), latents[:, 0, :rank].expand(prompt.at_once, -1, -1)
            for matrix, target in zip(matrices, (k[:, :, :nope_dim], v[:, :, :value_dim]), strict=True):
                torch.bmm(shared, matrix[own].mT, out=target.transpose(0, 1))
            q = torch.cat([part[prompt.rows, own] for part in queries], dim=2)
            # Whatever pads the values reaches only the columns that are cut off.
            out[prompt.rows, own] = self.library(q, k, v, scale, WHOLE_CONTEXT)[:, :, :value_dim]

    def _latent_widths(self, pool: Tensor, keys: Tensor, values: Tensor) -> tuple[int, int]:
        key_dim = keys.shape[1] + pool.shape[-1] - keys.shape[2]
        return key_dim, values.shape[1] if self.library.has_narrow_values else key_dim

    def _carve(self, keys: int, *shapes: tuple[int, int]) -> Iterator[Tensor]:
        start = 0
        for shape in shapes:
            size = keys * math.prod(shape)
            yield self.buffer[start : start + size].view(keys, *shape)
            start += size + -size % _ALIGNMENT
