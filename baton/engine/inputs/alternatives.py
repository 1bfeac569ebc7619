"""The inputs that depend on a verdict that the host has not read.

A chunk with unjudged drafts moves on by as many places as were accepted. The host uploads each of its inputs for every
such count, and the device picks among them. So no kernel knows of it.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from baton.engine.inputs.fields import Arrays, TokenField, sampling_columns, sampling_records, slots
from baton.engine.inputs.unread import FIRST_VERDICT, Unread
from baton.engine.sequence import MAX_EXTRA_ROWS, Chunk

# The columns of the uploaded table, which has a row for each 32-bit word that may change.
_TARGET, _VERDICT, _OPTIONS = range(3)


class Alternatives(NamedTuple):
    """For some entries of one field."""

    field: str
    entries: Any
    verdicts: Any
    """Where each entry's is in `Unread.values`."""
    options: Any
    """[entries, each count of accepted drafts]"""


def table_size(unread: Unread | None, tokens: int, sequences: int, fields: int) -> int:
    """In words, for steps of that size whose tokens have that many 64-bit fields besides a seed."""
    # Besides its drafts a chunk has one token, or in a draft model two.
    movable = min(tokens, 2 * min(sequences, MAX_EXTRA_ROWS) + MAX_EXTRA_ROWS)
    return 2 * (fields + 1) * movable * _width(unread) if unread and unread.most_unjudged else 0


def find(
    arrays: Arrays,
    chunks: list[Chunk],
    samples: int,
    unread: Unread,
    tables: range,
    paged: Collection[int],
    more: Mapping[str, TokenField],
) -> Iterator[Alternatives]:
    """`arrays` are filled as if no draft was accepted, and have that many `samples`."""
    if not (rows := [row for row, chunk in enumerate(chunks) if chunk.unjudged]):
        return
    chunks = [chunks[row] for row in rows]
    moves = np.minimum(np.arange(1 + unread.most_unjudged), [[len(chunk.unjudged)] for chunk in chunks])
    before = np.array([unread.chunk_of[chunk.sequence] for chunk in chunks])
    verdicts, first_samples = FIRST_VERDICT + before, np.take(unread.first_samples, before)
    sizes = np.array([chunk.size for chunk in chunks])
    owners = np.arange(len(chunks)).repeat(sizes)
    tokens = np.arange(len(owners)) + (arrays["starts"][1:][rows] - sizes.cumsum())[owners]
    positions = arrays["positions"][tokens, None] + moves[owners]

    def of_tokens(field: str, options: Any) -> Alternatives:
        return Alternatives(field, tokens, verdicts[owners], options)

    yield of_tokens("positions", positions)
    # Past the tokens that the host knows come the last step's samples. A new draft stays itself wherever it goes.
    known, ends = np.array([(len(chunk.sequence.token_ids), chunk.end) for chunk in chunks])[owners].T[..., None]
    is_sample = (positions >= known) & (positions[:, :1] < ends)
    samples_there = first_samples[owners, None] + positions - known
    yield of_tokens("token_ids", np.where(is_sample, samples_there, arrays["token_ids"][tokens, None]))
    for name, field in more.items():
        each = zip(chunks, np.split(positions, sizes.cumsum()[:-1]), strict=True)
        yield of_tokens(name, np.concatenate([np.broadcast_to(field(chunk, own), own.shape) for chunk, own in each]))
    for table in tables:
        starts = arrays[f"table_starts {table}"][rows]
        if table in paged:
            yield of_tokens(f"slots {table}", slots(arrays, starts[owners, None], positions))
        else:  # the state to read is one of those that the last step wrote
            states = [np.take(c.sequence.tables[table].ids, 1 + own) for c, own in zip(chunks, moves, strict=True)]
            yield Alternatives("block_tables", starts, verdicts, np.array(states))
    _, logit_rows, sampled = np.intersect1d(arrays["logit_rows"][:samples], tokens, True, return_indices=True)
    seeds = sampling_columns(sampling_records(chunks)[owners[sampled], None], positions[sampled] + 1)["seed"]
    yield Alternatives("seed", logit_rows, verdicts[owners[sampled]], seeds)


def pack(found: Iterable[Alternatives], arrays: Arrays, unread: Unread, first_words: Mapping[str, int]) -> None:
    """`first_words` says where each field is in the buffer. Spare rows go to its word 0, which no field has."""
    table, end = arrays["alternatives"].reshape(-1, _width(unread)), 0
    for field, entries, verdicts, options in found:
        words = options.astype(arrays[field].dtype)[..., None].view(np.int32)
        for word in range(count := words.shape[-1]):
            rows = table[end : (end := end + len(entries))]
            rows[:, _TARGET], rows[:, _VERDICT] = first_words[field] + count * entries + word, verdicts
            rows[:, _OPTIONS:] = words[..., word]
    table[end:, :_OPTIONS] = 0


def choose(table: Tensor, unread: Unread, words: Tensor) -> None:
    """On the device, with shapes that never change."""
    table = table.view(-1, _width(unread))
    accepted = unread.values[table[:, _VERDICT]]
    words[table[:, _TARGET]] = table[:, _OPTIONS:].gather(1, accepted[:, None])[:, 0]


def _width(unread: Unread) -> int:
    return _OPTIONS + 1 + unread.most_unjudged
