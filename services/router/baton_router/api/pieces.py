"""Serializes a large reply a piece at a time. One call for all of it would hold the GIL, even on another thread."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from baton_router.api.plan import encode_json

PIECE_BYTES = 2**16
_ITEMS_AT_ONCE = 32


def json_pieces(value: Any) -> Iterator[bytes]:
    """They add up to `encode_json(value)`. An iterator is a list whose items are small, and is read as it is needed."""
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + encode_json(str(key)) + b":"
            yield from json_pieces(item)
        yield b"}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from json_pieces(item)
        yield b"]"
    elif isinstance(value, Iterator):
        separator = b""
        yield b"["
        while items := list(islice(value, _ITEMS_AT_ONCE)):
            yield separator + encode_json(items)[1:-1]
            separator = b","
        yield b"]"
    else:
        yield encode_json(value)


def next_piece(pieces: Iterable[bytes]) -> bytes:
    """As many as come to `PIECE_BYTES`, joined. It is shorter only at the end."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= PIECE_BYTES:
            break
    return b"".join(taken)
