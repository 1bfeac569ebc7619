"""`file://`: one file for each block, in a folder of its user's own."""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from baton.stores.interface import Chain
from baton.stores.owner import OwnFolder

# Eviction lists the whole folder, so it frees this share of the limit at once.
_EVICTED_SHARE = 0.1
_STAMP_STEP_NS = 1000


class FileStore:
    """Least recently used files go first. A file's modification time is its last use.

    A block is stamped a little older than the one before it, since a tail is of no use without its head.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        # A folder of its own, so that eviction can never take a file of the user's.
        self._folder = folder / "baton-blocks"
        # Claimed at each use, since the volume may come late, and a cleaner of temporary files may remove the folder.
        self._claim_folder = OwnFolder(self._folder).claim
        self._ledger = self._folder / ".bytes"
        self._max_bytes = max_bytes

    def lookup(self, chain: Chain) -> list[bool]:
        self._claim_folder()
        now = time.time_ns()
        # The head goes last, so that it is the newest even where the volume chooses the times.
        tail_first = reversed(range(len(chain.hashes)))
        return [_stamp(self._path(chain, index), now - index * _STAMP_STEP_NS) for index in tail_first][::-1]

    def load(self, chain: Chain, indices: Sequence[int]) -> Iterator[bytearray]:
        with suppress(FileNotFoundError):
            for index in indices:
                with self._path(chain, index).open("rb") as file:
                    value = bytearray(min(os.fstat(file.fileno()).st_size, chain.max_value_bytes))
                    file.readinto(value)
                yield value

    def save(self, chain: Chain, indices: Sequence[int], values: Sequence[bytes | bytearray]) -> None:
        self._claim_folder()
        for index, value in zip(indices, values, strict=True):
            if not (path := self._path(chain, index)).exists():
                self._write(path, value)
                _stamp(path, self._parents_stamp(chain, index) - _STAMP_STEP_NS)

    def delete(self, chain: Chain, indices: Sequence[int]) -> None:
        for index in indices:
            self._path(chain, index).unlink(missing_ok=True)

    def _path(self, chain: Chain, index: int) -> Path:
        return self._folder / chain.key(index)

    def _parents_stamp(self, chain: Chain, index: int) -> int:
        with suppress(FileNotFoundError):
            if index:
                return self._path(chain, index - 1).stat().st_mtime_ns
        return time.time_ns()

    def _write(self, path: Path, value: bytes | bytearray) -> None:
        if len(value) > self._max_bytes:
            raise OSError(f"one block is {len(value)} bytes, which is more than max_size")
        partial = path.with_name(f"partial-{secrets.token_hex(8)}")
        try:
            with self._locked() as ledger:
                self._reserve(ledger, len(value))
                partial.touch(mode=0o600)
                os.truncate(partial, len(value))  # so that another writer's count sees the space as taken
            with suppress(FileNotFoundError):  # another writer evicted it meanwhile
                with partial.open("r+b") as file:
                    file.write(value)
                with self._locked():  # a count that ran across the rename could miss the file
                    partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        ledger = os.open(self._ledger, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            os.close(ledger)

    def _reserve(self, ledger: int, size: int) -> None:
        """Writers share a ledger of bytes used. It errs only on the high side, and each eviction corrects it."""
        recorded = os.pread(ledger, 8, 0)
        used = int.from_bytes(recorded, "little")
        if len(recorded) < 8 or used + size > self._max_bytes:
            used = self._evict_down_to(int(self._max_bytes * (1 - _EVICTED_SHARE)) - size)
        os.pwrite(ledger, (used + size).to_bytes(8, "little"), 0)

    def _evict_down_to(self, target: int) -> int:
        files = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                if not path.name.startswith("."):  # the ledger, or NFS's name for a deleted file that is still open
                    files.append((status.st_mtime_ns, status.st_size, path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used <= target:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used


def _stamp(path: Path, time_ns: int) -> bool:
    """Whether the file is there."""
    try:
        os.utime(path, ns=(time_ns, time_ns))
    except FileNotFoundError:
        return False
    except OSError:
        # Only a file's owner may choose its time, but any writer may set it to now. A read-only volume allows neither.
        with suppress(OSError):
            os.utime(path)
        return path.exists()
    return True
