import os

import pytest

from baton.core.host.machine import cache_folder, free_memory, usable_cores

GIB = 2**30


def machine(root, cgroup, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    meminfo = f"MemTotal: {64 * 2**20} kB\nMemAvailable: {16 * 2**20} kB\n"
    for name, text in (files | {"proc/meminfo": meminfo, "proc/self/cgroup": cgroup}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n".replace("\n\n", "\n"))
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "expected_gib"),
    [
        ("0::/", {"memory.max": "max", "memory.current": GIB, "memory.stat": "inactive_file 0"}, 16),
        ("0::/", {"memory.max": 4 * GIB, "memory.current": 3 * GIB, "memory.stat": f"inactive_file {GIB}"}, 2),
        ("0::/pod/app", {"pod/memory.max": 4 * GIB, "pod/memory.current": GIB, "pod/memory.stat": "anon 1"}, 3),
        (
            "5:cpu,cpuacct:/a\n4:memory:/not/mounted/here",
            {
                "memory/memory.limit_in_bytes": 6 * GIB,
                "memory/memory.usage_in_bytes": 2 * GIB,
                "memory/memory.stat": f"total_inactive_file {GIB}",
            },
            5,
        ),
    ],
    ids=["no limit", "v2, with page cache", "v2, on an ancestor", "v1, in a container"],
)
def test_free_memory_respects_cgroups(tmp_path, cgroup, files, expected_gib):
    assert free_memory(machine(tmp_path, cgroup, files)) == expected_gib * GIB


def test_free_memory_without_proc_is_the_physical_memory(tmp_path):
    assert free_memory(tmp_path) == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 1),
    ],
)
def test_cores_respect_a_quota(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert usable_cores(machine(tmp_path, cgroup, files)) == expected


def test_an_unwritable_cache_falls_back_to_a_private_folder(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder = cache_folder("kernels")
    assert folder.is_relative_to(tmp_path)
    assert folder.parent.stat().st_mode & 0o777 == 0o700
