"""The values of a step's fields, worked out on the host."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from baton.checkpoint.model_config import ModelConfig
from baton.core.cache_spec import BLOCK_SIZE
from baton.core.hashing import derive_seed
from baton.engine.images import rope_rows
from baton.engine.sequence import SAMPLING_RECORD, Chunk

Arrays = Mapping[str, np.ndarray[Any, Any]]
TokenField = Callable[[Chunk, Any], Any]
"""From a chunk and its positions to a number for each of its tokens, or to one for all."""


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


def fill_streams(arrays: Arrays, chunks: list[Chunk]) -> tuple[Any, int, int]:
    """`fill_positions` for the usual step, in which each chunk is one token that samples."""
    rows = len(chunks)
    arrays["starts"][: rows + 1] = arrays["logit_rows"][: rows + 1] = np.arange(rows + 1)
    arrays["positions"][:rows] = [chunk.start for chunk in chunks]
    for name, values in sampling_columns(sampling_records(chunks), arrays["positions"][:rows] + 1).items():
        arrays[name][:rows] = values
    return 1, rows, 0


def fill_positions(arrays: Arrays, chunks: list[Chunk]) -> tuple[Any, int, int]:
    """Also all that sampling needs. Returns each chunk's count of tokens, and the counts of sampled and scored rows."""
    rows, drafts = len(chunks), np.array([len(chunk.drafts) for chunk in chunks])
    ends = np.array([chunk.end for chunk in chunks]) + drafts
    counts = ends - np.array([chunk.start for chunk in chunks])
    arrays["starts"][1 : rows + 1] = row_ends = counts.cumsum()
    arrays["positions"][: row_ends[-1]] = positions = np.arange(row_ends[-1]) + (ends - row_ends).repeat(counts)

    samples = np.array([chunk.samples for chunk in chunks]) + drafts  # a chunk's last rows
    records = sampling_records(chunks).repeat(samples)
    sampled = np.arange(len(records)) + (row_ends - samples.cumsum()).repeat(samples)
    scored = [row_ends[row] - counts[row] + np.arange(chunk.scored) for row, chunk in enumerate(chunks) if chunk.scored]
    logit_rows = np.concatenate([sampled, *scored])
    arrays["logit_rows"][0] = 0  # a rank reads one even if none is wanted
    arrays["logit_rows"][: len(logit_rows)] = logit_rows
    for name, values in sampling_columns(records, positions[sampled] + 1).items():
        arrays[name][: len(records)] = values
    return counts, len(sampled), len(logit_rows) - len(sampled)


def slots(arrays: Arrays, table_starts: Any, positions: Any) -> Any:
    """Where the KV of each position goes, given where its sequence's table starts."""
    indices, places = np.divmod(positions, BLOCK_SIZE)
    return arrays["block_tables"][table_starts + indices] * np.int64(BLOCK_SIZE) + places


def sampling_records(chunks: list[Chunk]) -> Any:
    return np.frombuffer(b"".join([chunk.sequence.sampling_record for chunk in chunks]), SAMPLING_RECORD)


def sampling_columns(records: Any, positions: Any) -> Arrays:
    """For the tokens at these positions."""
    seeds = derive_seed(records["seed"], positions.view(np.uint64)) if records["temperature"].any() else records["seed"]
    return {name: records[name] for name in ("temperature", "top_k", "top_p", "min_p")} | {"seed": seeds.view(np.int64)}
