"""Names for KV blocks, and the seeds behind sampling. Both are the same in every process."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Any

from baton.core.cache_spec import BLOCK_SIZE

UINT64 = 2**64 - 1


def extend_block_hashes(
    hashes: list[bytes],
    token_ids: Sequence[int],
    cache_salt: str,
    block_size: int = BLOCK_SIZE,
    extras: Sequence[tuple[int, bytes]] = (),
) -> None:
    """Append the hash of each whole block of `token_ids` that `hashes` lacks. Each covers all that came before it.

    `extras` are `Request.hash_extras`.
    """
    for start in range(len(hashes) * block_size, len(token_ids) - block_size + 1, block_size):
        parent = hashes[-1] if hashes else _root(cache_salt)
        content = struct.pack(f"<{block_size}I", *token_ids[start : start + block_size])
        for position, extra in extras:
            content += hashlib.sha256(extra).digest() if start <= position < start + block_size else b""
        hashes.append(hashlib.sha256(parent + content).digest())


def short_key(block_hash: bytes) -> int:
    """How routers know a block. At 60 bits it is a small Python int, and a clash only misplaces a request."""
    return int.from_bytes(block_hash[:8], "little") >> 4


def derive_seed(seed: Any, index: Any) -> Any:
    """An independent 64-bit seed for each index of a choice or a position. It takes ints, or arrays of uint64."""
    return _splitmix64(_splitmix64(seed & UINT64) ^ index)


def _root(cache_salt: str) -> bytes:
    # Hashed twice, so that a crafted salt cannot pose as a block of another chain.
    return hashlib.sha256(hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()).digest()


def _splitmix64(value: Any) -> Any:
    value = (value + 0x9E3779B97F4A7C15) & UINT64
    value = ((value ^ value >> 30) * 0xBF58476D1CE4E5B9) & UINT64
    value = ((value ^ value >> 27) * 0x94D049BB133111EB) & UINT64
    return value ^ value >> 31
