"""What this process may really use of the machine, with cgroup limits counted."""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_ROOT = Path("/")

# The limit, the usage, and the key in memory.stat of the page cache that can be dropped: cgroup v2, then v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@dataclass(frozen=True)
class GpuMemory:
    total: int
    available: int
    """What other processes have left."""


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can still be allocated. Where there is no /proc, as on macOS, all the physical memory."""
    try:
        free = _read_table(root / "proc/meminfo")["MemAvailable:"] * 1024
    except (OSError, KeyError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for group in _cgroups(root, "memory"):
        for limit, usage, droppable in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # no such file, or "max"
                room = int((group / limit).read_text()) - int((group / usage).read_text())
                free = min(free, room + _read_table(group / "memory.stat").get(droppable, 0))
    return max(free, 0)


def usable_cores(root: Path = _ROOT) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def cache_folder(name: str) -> Path:
    """A writable folder for things that are slow to make again, such as compiled kernels."""
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton" / name
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return private_folder(private_folder(Path(tempfile.gettempdir()) / f"baton-cache-{os.getuid()}") / name)


def private_folder(path: Path) -> Path:
    """Make a folder that only this user can enter, or check that the one there is this user's own."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.lstat().st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user")
    path.chmod(0o700)
    return path


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, since a limit on any of them binds."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount, group = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
                yield from (mount / part for part in (group, *group.parents))


def _read_table(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value, *_ in map(str.split, path.read_text().splitlines())}
