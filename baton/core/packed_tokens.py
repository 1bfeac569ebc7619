"""Long lists of token ids, checked once and kept as bytes, so that the many choices of a request share them cheaply."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np

from baton.core.errors import InvalidRequest

MAX_VOCABULARY = 2**20
MAX_SEQUENCE_TOKENS = 16384
_END = 2**32 - 1


@dataclass(frozen=True, repr=False)
class PackedTokens(ABC):
    packed: bytes
    """As on the wire."""

    @classmethod
    @abstractmethod
    def pack(cls, field: str, items: Any) -> Self:
        """From what a user gave as that field."""

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    @property
    @abstractmethod
    def largest(self) -> int: ...

    def __repr__(self) -> str:
        return repr(list(self))


class TokenSet(PackedTokens):
    """A bit for each id up to the largest, lowest bit first."""

    @classmethod
    def pack(cls, field: str, items: Any) -> Self:
        token_ids = _checked(field, items, MAX_VOCABULARY)
        return cls(np.packbits(np.bincount(token_ids) > 0, bitorder="little").tobytes())

    def __iter__(self) -> Iterator[int]:
        yield from np.unpackbits(np.frombuffer(self.packed, np.uint8), bitorder="little").nonzero()[0].tolist()

    @property
    def largest(self) -> int:
        return 8 * len(self.packed) - 9 + self.packed[-1].bit_length()


class TokenSequences(PackedTokens):
    """32-bit ids, with a mark after each sequence."""

    @classmethod
    def pack(cls, field: str, items: Any) -> Self:
        if not (_is_list(items) and all(_is_list(each) and len(each) for each in items)):
            raise InvalidRequest(f"Each of {field} must come to a list of one or more token ids.", field)
        if (total := sum(map(len, items))) > MAX_SEQUENCE_TOKENS:
            raise InvalidRequest(f"{field} comes to {total} tokens, and the limit is {MAX_SEQUENCE_TOKENS}.", field)
        marked = [token for each in items for token in (*_checked(field, each, total), _END)]
        return cls(np.array(marked, "<u4").tobytes())

    def __iter__(self) -> Iterator[list[int]]:
        sequence: list[int] = []
        for token in self._marked.tolist():
            if token != _END:
                sequence.append(token)
            elif sequence:
                yield sequence
                sequence = []

    @property
    def largest(self) -> int:
        return int(self._marked.max(initial=0, where=self._marked != _END))

    @property
    def _marked(self) -> np.ndarray[Any, Any]:
        return np.frombuffer(self.packed, "<u4", len(self.packed) // 4)


def _is_list(items: Any) -> bool:
    return isinstance(items, Collection) and not isinstance(items, str | bytes | Mapping)


def _checked(field: str, items: Any, most: int) -> list[int]:
    if not (_is_list(items) and len(items) <= most):
        raise InvalidRequest(f"{field} must be a list of up to {most} token ids.", field)
    for token in items:
        is_whole = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
        if not (is_whole and 0 <= token < MAX_VOCABULARY):
            raise InvalidRequest(f"{field} holds {token!r:.40}, which is not a token id.", field)
    return list(items)
