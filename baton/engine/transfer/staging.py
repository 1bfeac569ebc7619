"""Host memory through which blocks pass. It is allocated once, and whoever finds it all in use waits."""

import ctypes
import mmap
import os
import queue
import secrets
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from baton.engine.kv_cache.tensors import Bytes

_PREFIX, _MFD_CLOEXEC = "baton-kv-", 1

_mapped: "weakref.WeakValueDictionary[str, Bytes]" = weakref.WeakValueDictionary()


def _memfd_create(name: str) -> int:
    """Through libc, since conda-forge's Pythons are built without `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


class Staging:
    def __init__(self, slot_bytes: int, slots: int) -> None:
        self.name, self.slot_bytes, descriptor = _PREFIX + secrets.token_hex(16), slot_bytes, -1
        if sys.platform == "linux":
            descriptor = _memfd_create(self.name)
            weakref.finalize(self, os.close, descriptor)
            os.ftruncate(descriptor, slots * slot_bytes)
        self.location = os.getpid(), descriptor
        self.memory: Bytes = np.frombuffer(mmap.mmap(descriptor, slots * slot_bytes), np.uint8)
        # Last in, first out: the latest is still in the cache, and the pages of those never needed cost nothing.
        self._free: queue.LifoQueue[int] = queue.LifoQueue()
        for slot in reversed(range(slots)):
            self._free.put(slot * slot_bytes)

    @contextmanager
    def slot(self) -> Iterator[tuple[int, Bytes]]:
        """Its offset in `memory`, and its bytes."""
        offset = self._free.get()
        try:
            yield offset, self.memory[offset : offset + self.slot_bytes]
        finally:
            self._free.put(offset)


def map_staging(name: str, process: int, descriptor: int) -> Bytes | None:
    """Another process's, if it is on this host and this one may open its files."""
    path = Path(f"/proc/{process:d}/fd/{descriptor:d}")
    with suppress(OSError):
        if (memory := _mapped.get(name)) is not None:
            return memory
        # On another host the same numbers name some other file, which must not even be opened.
        if name.startswith(_PREFIX) and str(path.readlink()) == f"/memfd:{name} (deleted)":
            with path.open("r+b") as file:
                return _mapped.setdefault(name, np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8))
    return None
