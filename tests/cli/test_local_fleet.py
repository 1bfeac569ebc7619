import subprocess
import sys
from pathlib import Path

import pytest

from baton.config.engine import EngineConfig
from baton.core.host.terminal import printable
from baton.worker.config import SHARED_CORES, SHARED_WEIGHTS
from baton_cli import sharing
from baton_cli.fleet_folder import fleet_folder, remove_dead_fleets
from baton_cli.sharing import share_machine

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("engine", "cores", "workers", "autoscale", "threads", "shared"),
    [
        (EngineConfig(), 2, 1, False, [2], []),
        (EngineConfig(), 7, 3, False, [7, 7, 7], [SHARED_WEIGHTS, SHARED_CORES]),
        (EngineConfig(), 7, 3, True, [3, 2, 2], [SHARED_WEIGHTS]),
        (EngineConfig(), 2, 3, True, [1, 1, 1], [SHARED_WEIGHTS]),
        (EngineConfig(threads=3), 7, 2, False, [3, 3], [SHARED_WEIGHTS]),
        (EngineConfig(tensor_parallel_size=2), 8, 2, False, [4, 4], []),
    ],
)
def test_workers_take_turns_at_the_cores_unless_each_needs_its_own(engine, cores, workers, autoscale, threads, shared):
    shares = share_machine(engine, workers, cores, [], Path("fleet"), autoscale=autoscale)
    assert [share.engine.threads for share in shares] == threads
    assert [share.environment for share in shares] == [dict.fromkeys(shared, "fleet")] * workers


def test_gpus_are_shared_out_and_workers_on_one_split_its_memory():
    shares = share_machine(EngineConfig(gpu_memory_utilization=0.8), 3, 8, ["4", "GPU-ab"], Path())
    placed = [(share.environment["CUDA_VISIBLE_DEVICES"], share.engine.gpu_memory_utilization) for share in shares]
    assert placed == [("4", 0.4), ("GPU-ab", 0.8), ("4", 0.4)]


@pytest.mark.parametrize(("visible", "expected"), [("", ["0", "1"]), ("3, 5,99", ["3", "5"])])
def test_gpus_keep_the_names_that_the_user_gave_them(monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(sharing, "_has_driver", lambda: True)
    monkeypatch.setattr(subprocess, "run", lambda *args, **_: subprocess.CompletedProcess(args, 0, "2\n"))
    assert (sharing.usable_gpus("auto"), sharing.usable_gpus("cpu")) == (expected, [])


def test_only_dead_fleets_folders_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    dead, link, other = (tmp_path / name for name in ("baton-fleet-12345678", "baton-fleet-symlinks", "documents"))
    for folder in (dead, other):
        (folder / "inner").mkdir(parents=True)
    link.symlink_to(other)
    with fleet_folder() as live:
        remove_dead_fleets()
        assert set(tmp_path.iterdir()) == {live, link, other}
    assert set(tmp_path.iterdir()) == {link, other}
    assert (other / "inner").exists()


def test_a_models_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\r\x9bé\n\tb") == "a[2Jé\n\tb"


def test_the_settings_page_is_current():
    page = subprocess.check_output([sys.executable, ROOT / "scripts/settings_doc.py"], text=True)
    assert page == (ROOT / "docs/settings.md").read_text(), "run `make docs`"
