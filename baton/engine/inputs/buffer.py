"""A step's inputs, in one buffer that stays where it is on the device and is filled by one copy."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.core.cache_spec import BLOCK_SIZE, CacheSpec, RecurrentSpec
from baton.engine.inputs import alternatives
from baton.engine.inputs.fields import Arrays, TokenField, fill_positions, fill_streams, slots
from baton.engine.inputs.unread import Unread
from baton.engine.sequence import MAX_EXTRA_ROWS, SAMPLING_RECORD, Chunk
from baton.kernels.device import Device, Gpu
from baton.kernels.interface import MOST_GRAPHED_TOKENS, Batch, BlockTables, Sampling

# Triton compiles a kernel again for a pointer that is not on a 16-byte border.
_ALIGNMENT = 16


@dataclass(frozen=True)
class StepLimits:
    tokens: int
    sequences: int
    max_len: int
    in_flight: int = 1
    """How many may have been launched and not read when another is built."""

    @property
    def most_tokens(self) -> int:
        return min(self.tokens, self.sequences * self.max_len)


class Padding(NamedTuple):
    """A graph's size. Its spare tokens belong to no sequence, and its spare sequences have no tokens."""

    tokens: int
    sequences: int
    spare_blocks: tuple[int, ...]
    """Where the KV of those tokens goes, in each table."""


class Inputs:
    def __init__(
        self,
        device: Device,
        limits: StepLimits,
        specs: list[CacheSpec],
        more: Mapping[str, TokenField] | None = None,
        unread: Unread | None = None,
    ) -> None:
        """`specs` are those of the tables that a batch has. `more` are the fields that only some models need.

        Without `unread`, the host must know all of a step's tokens.
        """
        self._more, self._unread = more or {}, unread
        tokens, rows, self._tables = limits.tokens, limits.sequences, range(len(specs))
        self._paged = [table for table, spec in enumerate(specs) if not isinstance(spec, RecurrentSpec)]
        logit_rows = rows + min(tokens, MAX_EXTRA_ROWS)
        paged, states = rows * math.ceil(limits.max_len / BLOCK_SIZE), rows + logit_rows
        of_tokens = ["token_ids", "positions", *self._more, *(f"slots {table}" for table in self._tables)]
        of_sequences = ["starts", *(f"table_starts {table}" for table in self._tables)]
        fields = {
            "alternatives": (torch.int32, alternatives.table_size(unread, tokens, rows, len(of_tokens))),
            "spare": (torch.int32, 1),
            **dict.fromkeys(of_tokens, (torch.int64, tokens)),
            **dict.fromkeys(of_sequences, (torch.int64, rows + 1)),
            **dict.fromkeys(["logit_rows", "seed", "top_k"], (torch.int64, logit_rows)),
            **dict.fromkeys(["temperature", "top_p", "min_p"], (torch.float32, logit_rows)),
            # Every group's, one after another. It is last, since most of it is unused.
            "block_tables": (torch.int32, sum(paged if table in self._paged else states for table in self._tables)),
        }
        sizes = [math.ceil(count * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT for dtype, count in fields.values()]
        *offsets, size = accumulate(sizes, initial=0)

        def split(buffer: Tensor) -> dict[str, Tensor]:
            placed = zip(fields.items(), offsets, strict=True)
            return {name: buffer[offset:].view(dtype)[:count] for (name, (dtype, count)), offset in placed}

        self._device, self._tables_offset, self._used = device, offsets[-1], slice(0)
        self._buffer = torch.zeros(size, dtype=torch.uint8, device=device.torch_device)
        self._fields, self._words = split(self._buffer), self._buffer[offsets[1] :].view(torch.int32)
        self._first_words = {name: (at - offsets[1]) // 4 for name, at in zip(fields, offsets, strict=True)}
        # Used in turn: the copy for a step in flight may not have happened when the next step is built.
        hosts = [self._buffer]  # a CPU needs no copy
        if isinstance(device, Gpu):
            hosts = [device.pinned((size,), torch.uint8).zero_() for _ in range(limits.in_flight + 1)]
        self._stages = [(host, {name: view.numpy() for name, view in split(host).items()}) for host in hosts]
        # A view takes as long to make as a small kernel takes to run.
        self.sampling = functools.cache(self._make_sampling)
        self.logit_rows = functools.cache(lambda count: self._fields["logit_rows"][:count])
        self._views = functools.lru_cache(maxsize=256)(self._make_views)

    def upload(self, chunks: list[Chunk], padding: Padding | None = None) -> tuple[int, int]:
        """Returns how many rows of logits are for samples, and how many for scored tokens."""
        self._stages.insert(0, self._stages.pop())
        host, arrays = self._stages[0]
        self._fill_tokens(arrays, chunks)
        is_decode = all(chunk.size == 1 and (chunk.samples or chunk.drafts) and not chunk.scored for chunk in chunks)
        counts, samples, scored = (fill_streams if is_decode else fill_positions)(arrays, chunks)
        table_bytes = self._fill_tables(arrays, chunks, counts)
        for name, field in self._more.items():
            for chunk, start, end in zip(chunks, arrays["starts"], arrays["starts"][1:], strict=False):
                arrays[name][start:end] = field(chunk, arrays["positions"][start:end])
        if (unread := self._unread) and unread.most_unjudged:
            found = alternatives.find(arrays, chunks, samples, unread, self._tables, self._paged, self._more)
            alternatives.pack(found, arrays, unread, self._first_words)
        if padding:
            self._pad(arrays, len(chunks), samples + scored, padding)
        self._used = slice(self._tables_offset + table_bytes)
        if host is not self._buffer:
            self._buffer[self._used].copy_(host[self._used], non_blocking=True)
        return samples, scored

    def copy(self) -> Tensor:
        """The bytes of the last upload, for another rank's `upload_copy`."""
        return self._stages[0][0][self._used].clone()

    def upload_copy(self, content: Tensor) -> None:
        used = slice(len(content))
        self._stages[0][0][used], self._buffer[used] = content, self._device.upload(content.numpy())

    def batch(self, tokens: int, sequences: int, logit_rows: int) -> Batch:
        """Call it before any other field is read: it settles those that follow from what the host has not read."""
        token_ids, positions, starts, tables = self._views(tokens, sequences)
        if unread := self._unread:
            if unread.most_unjudged:
                alternatives.choose(self._fields["alternatives"], unread, self._words)
            token_ids = unread.resolve(token_ids)
        spans = self._spans(sequences) if tokens > MOST_GRAPHED_TOKENS else None
        return Batch(token_ids, positions, starts, tables, self.logit_rows(logit_rows), spans=spans)

    def more(self, tokens: int) -> dict[str, Tensor]:
        return {name: self._fields[name][:tokens] for name in self._more}

    def num_tokens(self, sequences: int) -> Tensor:
        """Without padding."""
        return self._fields["starts"][sequences]

    def _spans(self, sequences: int) -> list[range]:
        """Of a chunk with unjudged drafts only the length is sure, since the device may move it on."""
        arrays = self._stages[0][1]
        starts = arrays["starts"][: sequences + 1]
        firsts = arrays["positions"][starts[:-1]]
        return list(map(range, firsts.tolist(), (firsts + np.diff(starts)).tolist()))

    def _make_views(self, tokens: int, sequences: int) -> tuple[Tensor, Tensor, Tensor, list[BlockTables]]:
        fields = self._fields
        tables = [
            BlockTables(
                fields["block_tables"],
                fields[f"table_starts {table}"][: sequences + 1],
                fields[f"slots {table}"][:tokens],
            )
            for table in self._tables
        ]
        return fields["token_ids"][:tokens], fields["positions"][:tokens], fields["starts"][: sequences + 1], tables

    def _make_sampling(self, rows: int) -> Sampling:
        return Sampling(**{name: self._fields[name][:rows] for name in SAMPLING_RECORD.names or ()})

    def _fill_tokens(self, arrays: Arrays, chunks: list[Chunk]) -> None:
        token_ids, unread = list[int](), self._unread
        for chunk in chunks:
            known = chunk.sequence.token_ids
            token_ids += known[chunk.start : chunk.end]
            if unread and chunk.start <= len(known) < chunk.end:
                token_ids.append(unread.first_samples[unread.chunk_of[chunk.sequence]])
            token_ids += chunk.drafts
        arrays["token_ids"][: len(token_ids)] = token_ids

    def _pad(self, arrays: Arrays, rows: int, logit_rows: int, padding: Padding) -> None:
        spare = slice(end := arrays["starts"][rows], padding.tokens)
        arrays["starts"][rows : padding.sequences + 1] = end
        arrays["logit_rows"][logit_rows : padding.sequences] = 0
        for name in ("token_ids", "positions", *self._more):
            arrays[name][spare] = 0
        for table in self._paged:
            arrays[f"slots {table}"][spare] = padding.spare_blocks[table] * BLOCK_SIZE

    def _fill_tables(self, arrays: Arrays, chunks: list[Chunk], counts: Any) -> int:
        """Returns the block tables' size in bytes."""
        rows, end = len(chunks), 0
        positions = arrays["positions"][: arrays["starts"][rows]]
        for table in self._tables:
            each = [chunk.sequence.tables[table].ids for chunk in chunks]
            if table not in self._paged:  # the step before may have had more drafts
                each = [ids[: 2 + len(chunk.drafts)] for ids, chunk in zip(each, chunks, strict=True)]
            joined, starts = np.frombuffer(b"".join(each), np.int32), arrays[f"table_starts {table}"]
            starts[: rows + 1] = list(accumulate(map(len, each), initial=end))
            arrays["block_tables"][end : (end := end + len(joined))] = joined
            if table in self._paged:
                arrays[f"slots {table}"][: len(positions)] = slots(arrays, starts[:rows].repeat(counts), positions)
        return end * torch.int32.itemsize
