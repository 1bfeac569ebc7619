"""A step's inputs, in one buffer that stays where it is on the device and is filled by one copy."""

import functools
import math
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.checkpoint.model_config import ModelConfig
from baton.core.cache_spec import BLOCK_SIZE, CacheSpec, RecurrentSpec
from baton.core.hashing import derive_seed
from baton.core.request import Request
from baton.core.sampling_params import SamplingParams
from baton.engine.images import rope_rows
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.sequence import MAX_EXTRA_ROWS, SAMPLING_RECORD, BlockTable, Chunk, Sequence
from baton.kernels.device import Device, Gpu
from baton.kernels.interface import MOST_GRAPHED_TOKENS, Batch, BlockTables, Sampling

Arrays = Mapping[str, np.ndarray[Any, Any]]
TokenField = Callable[[Chunk, Any], Any]
"""From a chunk and its positions to a number for each of its tokens, or to one for all."""
# Triton compiles a kernel again for a pointer that is not on a 16-byte border.
_ALIGNMENT = 16


@dataclass(frozen=True)
class StepLimits:
    tokens: int
    sequences: int
    max_len: int
    in_flight: int = 1
    """How many may have been launched and not read when another is built."""


class Padding(NamedTuple):
    """A graph's size. Its spare tokens belong to no sequence, and its spare sequences have no tokens."""

    tokens: int
    sequences: int
    spare_blocks: tuple[int, ...]
    """Where the KV of those tokens goes, in each table."""


class Inputs:
    """The buffer begins with the last step's samples and a proposer's drafts, which the host has not read.

    The uploaded token ids follow them, and `sources` picks each of the step's tokens from the three.
    """

    def __init__(
        self, device: Device, limits: StepLimits, specs: list[CacheSpec], more: Mapping[str, TokenField] | None = None
    ) -> None:
        """`specs` are those of the tables that a batch has. `more` are the fields that only some models need."""
        self._more = more or {}
        tokens, rows, self._tables = limits.tokens, limits.sequences, range(len(specs))
        self._paged = [table for table, spec in enumerate(specs) if not isinstance(spec, RecurrentSpec)]
        logit_rows = rows + min(tokens, MAX_EXTRA_ROWS)
        paged, states = rows * math.ceil(limits.max_len / BLOCK_SIZE), rows + logit_rows
        self._first_draft, self._first_uploaded = rows, 2 * math.ceil((rows + MAX_EXTRA_ROWS) / 2)
        fields = {
            "tokens": (torch.int64, self._first_uploaded + tokens),
            **dict.fromkeys(["sources", "positions", *self._more], (torch.int64, tokens)),
            "starts": (torch.int64, rows + 1),
            **dict.fromkeys(["logit_rows", "seed", "top_k"], (torch.int64, logit_rows)),
            **dict.fromkeys(["temperature", "top_p", "min_p"], (torch.float32, logit_rows)),
            **{f"slots {table}": (torch.int64, tokens) for table in self._tables},
            **{f"table_starts {table}": (torch.int64, rows + 1) for table in self._tables},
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
        self._fields = split(self._buffer)
        # Used in turn: the copy for a step in flight may not have happened when the next step is built.
        hosts = [self._buffer]  # a CPU needs no copy
        if isinstance(device, Gpu):
            hosts = [device.pinned((size,), torch.uint8).zero_() for _ in range(limits.in_flight + 1)]
        self._stages = [(host, {name: view.numpy() for name, view in split(host).items()}) for host in hosts]
        self._unread: dict[Sequence, int] = {}
        # A view takes as long to make as a small kernel takes to run.
        self.sampling = functools.cache(self._make_sampling)
        self.logit_rows = functools.cache(lambda count: self._fields["logit_rows"][:count])
        self._samples = functools.cache(lambda count: self._fields["tokens"][:count])
        self._views = functools.lru_cache(maxsize=256)(self._make_views)

    def upload(self, chunks: list[Chunk], padding: Padding | None = None) -> tuple[int, int]:
        """Returns how many rows of logits are for samples, and how many for scored tokens."""
        self._stages.insert(0, self._stages.pop())
        host, arrays = self._stages[0]
        self._fill_tokens(arrays, chunks)
        is_decode = all(chunk.samples and chunk.size == 1 and not chunk.scored for chunk in chunks)
        counts, samples, scored = (_fill_streams if is_decode else _fill_positions)(arrays, chunks)
        table_bytes = self._fill_tables(arrays, chunks, counts)
        for name, field in self._more.items():
            for chunk, start, end in zip(chunks, arrays["starts"], arrays["starts"][1:], strict=False):
                arrays[name][start:end] = field(chunk, arrays["positions"][start:end])
        if padding:
            self._pad(arrays, len(chunks), padding)
        self._used = slice(self._first_uploaded * torch.int64.itemsize, self._tables_offset + table_bytes)
        if host is not self._buffer:
            self._buffer[self._used].copy_(host[self._used], non_blocking=True)
        return samples, scored

    def copy(self) -> Tensor:
        """The bytes of the last upload, for another rank's `upload_copy`."""
        return self._stages[0][0][self._used].clone()

    def upload_copy(self, content: Tensor) -> None:
        used = slice(start := self._first_uploaded * torch.int64.itemsize, start + len(content))
        self._stages[0][0][used], self._buffer[used] = content, self._device.upload(content.numpy())

    def batch(self, tokens: int, sequences: int, logit_rows: int) -> Batch:
        sources, positions, starts, tables = self._views(tokens, sequences)
        token_ids = self._fields["tokens"].index_select(0, sources)
        spans = self._spans(sequences) if tokens > MOST_GRAPHED_TOKENS else None
        return Batch(token_ids, positions, starts, tables, self.logit_rows(logit_rows), spans=spans)

    def more(self, tokens: int) -> dict[str, Tensor]:
        return {name: self._fields[name][:tokens] for name in self._more}

    def num_tokens(self, sequences: int) -> Tensor:
        """Without padding."""
        return self._fields["starts"][sequences]

    def keep_samples(self, tokens: Tensor, sequences: list[Sequence]) -> None:
        """So that the next step can start from them before the host has read them."""
        self._samples(len(sequences)).copy_(tokens)
        self._unread = dict(zip(sequences, range(len(sequences)), strict=True))

    def keep_drafts(self, tokens: Tensor) -> None:
        """A chunk's negative draft `d` stands for `tokens[~d]`."""
        self._fields["tokens"][self._first_draft :][: len(tokens)] = tokens

    def _spans(self, sequences: int) -> list[range]:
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
        return fields["sources"][:tokens], fields["positions"][:tokens], fields["starts"][: sequences + 1], tables

    def _make_sampling(self, rows: int) -> Sampling:
        return Sampling(**{name: self._fields[name][:rows] for name in SAMPLING_RECORD.names or ()})

    def _fill_tokens(self, arrays: Arrays, chunks: list[Chunk]) -> None:
        uploaded: list[int] = []
        sources: list[int] = []
        base = free = self._first_uploaded
        for chunk in chunks:
            known = chunk.sequence.token_ids
            if chunk.start < len(known):
                uploaded += known[chunk.start : chunk.end]
                sources += range(free, free := base + len(uploaded))
            if chunk.end > len(known):
                sources.append(self._unread[chunk.sequence])
            if chunk.drafts:
                uploaded += chunk.drafts
                sources += [free + i if d >= 0 else self._first_draft + ~d for i, d in enumerate(chunk.drafts)]
                free = base + len(uploaded)
        arrays["tokens"][base:free] = uploaded
        arrays["sources"][: len(sources)] = sources

    def _pad(self, arrays: Arrays, rows: int, padding: Padding) -> None:
        spare = slice(end := arrays["starts"][rows], padding.tokens)
        arrays["starts"][rows : padding.sequences + 1] = end
        arrays["sources"][spare], arrays["positions"][spare] = arrays["sources"][0], 0
        for name in self._more:
            arrays[name][spare] = 0
        for table in self._paged:
            arrays[f"slots {table}"][spare] = padding.spare_blocks[table] * BLOCK_SIZE

    def _fill_tables(self, arrays: Arrays, chunks: list[Chunk], counts: Any) -> int:
        """Returns the block tables' size in bytes."""
        rows, end = len(chunks), 0
        indices, places = np.divmod(arrays["positions"][: arrays["starts"][rows]], BLOCK_SIZE)
        for table in self._tables:
            each = [chunk.sequence.tables[table].ids for chunk in chunks]
            if table not in self._paged:  # it may have had room for more drafts than there are
                each = [ids[: 2 + len(chunk.drafts)] for ids, chunk in zip(each, chunks, strict=True)]
            joined, starts = np.frombuffer(b"".join(each), np.int32), arrays[f"table_starts {table}"]
            starts[: rows + 1] = list(accumulate(map(len, each), initial=end))
            arrays["block_tables"][end : (end := end + len(joined))] = joined
            if table in self._paged:
                blocks = arrays["block_tables"][starts[:rows].repeat(counts) + indices]
                arrays[f"slots {table}"][: len(places)] = blocks * np.int64(BLOCK_SIZE) + places
        return end * torch.int32.itemsize


def token_fields(model: ModelConfig) -> dict[str, TokenField]:
    """Those of `Batch` that this model needs beyond the usual ones."""
    fields: dict[str, TokenField] = {}
    if model.family.is_encoder:
        fields["token_types"] = lambda chunk, positions: positions >= (chunk.sequence.request.second_text or math.inf)
    if model.family.is_encoder or (model.vision and model.vision.both_ways):
        fields["last_seen"] = _last_seen
    if model.vision and model.vision.mrope:
        fields["rope_rows"] = lambda chunk, positions: rope_rows(chunk.sequence.request.images, positions)
    return fields


def _last_seen(chunk: Chunk, positions: Any) -> Any:
    for start, end in chunk.sequence.both_ways:
        positions = np.where((start <= positions) & (positions < end), end - 1, positions)
    return positions


def _fill_streams(arrays: Arrays, chunks: list[Chunk]) -> tuple[Any, int, int]:
    """`_fill_positions` for the usual step, in which each chunk is one token that samples."""
    rows = len(chunks)
    arrays["starts"][: rows + 1] = arrays["logit_rows"][: rows + 1] = np.arange(rows + 1)
    arrays["positions"][:rows] = [chunk.start for chunk in chunks]
    records = np.frombuffer(b"".join([chunk.sequence.sampling_record for chunk in chunks]), SAMPLING_RECORD)
    for name, values in _sampling_columns(records, arrays["positions"][:rows] + 1).items():
        arrays[name][:rows] = values
    return 1, rows, 0


def _fill_positions(arrays: Arrays, chunks: list[Chunk]) -> tuple[Any, int, int]:
    """Also all that sampling needs. Returns each chunk's count of tokens, and the counts that `upload` does."""
    rows, drafts = len(chunks), np.array([len(chunk.drafts) for chunk in chunks])
    ends = np.array([chunk.end for chunk in chunks]) + drafts
    counts = ends - np.array([chunk.start for chunk in chunks])
    arrays["starts"][1 : rows + 1] = row_ends = counts.cumsum()
    arrays["positions"][: row_ends[-1]] = positions = np.arange(row_ends[-1]) + (ends - row_ends).repeat(counts)

    samples = np.array([chunk.samples for chunk in chunks]) + drafts  # a chunk's last rows
    records = np.frombuffer(b"".join([c.sequence.sampling_record for c in chunks]), SAMPLING_RECORD).repeat(samples)
    sampled = np.arange(len(records)) + (row_ends - samples.cumsum()).repeat(samples)
    scored = [row_ends[row] - counts[row] + np.arange(chunk.scored) for row, chunk in enumerate(chunks) if chunk.scored]
    logit_rows = np.concatenate([sampled, *scored])
    arrays["logit_rows"][0] = 0  # a rank reads one even if none is wanted
    arrays["logit_rows"][: len(logit_rows)] = logit_rows
    for name, values in _sampling_columns(records, positions[sampled] + 1).items():
        arrays[name][: len(records)] = values
    return counts, len(sampled), len(logit_rows) - len(sampled)


def _sampling_columns(records: Any, positions: Any) -> Arrays:
    """For the tokens at these positions."""
    seeds = derive_seed(records["seed"], positions.view(np.uint64)) if records["temperature"].any() else records["seed"]
    return {name: records[name] for name in ("temperature", "top_k", "top_p", "min_p")} | {"seed": seeds.view(np.int64)}


def sampling_after(chunks: list[Chunk], ahead: int, device: Device) -> Sampling:
    """How the token `ahead` places past each chunk's next will be sampled."""
    records = np.frombuffer(b"".join([chunk.sequence.sampling_record for chunk in chunks]), SAMPLING_RECORD)
    columns = _sampling_columns(records, np.array([chunk.end + ahead for chunk in chunks]))
    return Sampling(**{name: device.upload(values) for name, values in columns.items()})


def filler(length: int, cache: KVCache, params: SamplingParams | None = None, drafts: int = 0) -> Chunk:
    """A chunk of no request, for warming up. It writes only to spare blocks. With `params` it samples."""
    request = Request(id=0, token_ids=[0] * length, prompt_len=length, params=params or SamplingParams(temperature=0))
    sequence, blocks = Sequence(request, [0] * length), math.ceil((length + drafts) / BLOCK_SIZE)
    for spec, spare in zip(cache.table_specs, cache.spare_blocks, strict=True):
        count = 2 + drafts if isinstance(spec, RecurrentSpec) else blocks
        sequence.tables.append(BlockTable(array("i", [spare] * count)))
    return Chunk(sequence, 0, length, samples=params is not None, drafts=[0] * drafts)
