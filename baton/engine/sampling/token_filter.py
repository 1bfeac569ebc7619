"""What `allowed_token_ids` and `bad_words` rule out, as masks with a bit for each token."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from baton.core.packed_tokens import TokenSequences, TokenSet

Mask = NDArray[np.uint8]


@dataclass(slots=True)
class _Node:
    """Of a trie of the bad words' beginnings, read backwards."""

    endings: list[int] = field(default_factory=list)
    earlier: dict[int, "_Node"] = field(default_factory=dict)


class TokenFilter:
    """A bad word's last token is ruled out when the answer ends with its others. The prompt does not count."""

    def __init__(self, allowed: TokenSet | None, bad_words: TokenSequences | None, vocab_size: int) -> None:
        self._root = _Node()
        for *beginning, last in bad_words or ():
            node = self._root
            for token in reversed(beginning):
                node = node.earlier.setdefault(token, _Node())
            node.endings.append(last)
        bits = np.frombuffer(allowed.packed, np.uint8) if allowed else _every_token(vocab_size)
        self._always = np.pad(bits, (0, mask_bytes(vocab_size) - len(bits)))
        clear(self._always, self._root.endings)

    def narrow(self, mask: Mask, answer_backwards: Iterable[int]) -> None:
        mask &= self._always
        node = self._root
        for token in answer_backwards:
            if token not in node.earlier:
                break
            node = node.earlier[token]
            clear(mask, node.endings)


# A request's choices share one.
make_filter = functools.lru_cache(16)(TokenFilter)


def mask_bytes(vocab_size: int) -> int:
    """llguidance writes whole 32-bit words."""
    return 4 * -(-vocab_size // 32)


def clear(mask: Mask, token_ids: Collection[int]) -> None:
    if token_ids:
        places, bits = np.divmod(np.fromiter(token_ids, np.int64), 8)
        np.bitwise_and.at(mask, places, ~(1 << bits).astype(np.uint8))


def _every_token(vocab_size: int) -> Mask:
    return np.packbits(np.ones(vocab_size, bool), bitorder="little")
