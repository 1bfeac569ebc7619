"""How `baton serve` starts, recovers and ends."""

import fcntl
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.fleet import eventually, serve
from tests.support.tiny import random_tokens


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    "how", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.full)], ids=lambda how: how.name
)
def test_a_stop_leaves_no_process_and_no_folder(tiny_model, tmp_path, how):
    with serve(tiny_model, env={"TMPDIR": str(tmp_path)}) as fleet:
        children, [folder] = fleet.descendants(), tmp_path.glob("baton-fleet-*")
        assert (len(fleet.children()), folder.stat().st_mode & 0o777) == (3, 0o700)
        connection = fleet.send("/v1/completions", {"prompt": [5], "max_tokens": 30000, "ignore_eos": True})
        eventually(lambda: fleet.total("running"))
        fleet.popen.send_signal(how)
        assert fleet.popen.wait(60) == 0
        assert all(map(is_gone, children))
        assert not folder.exists()
        assert "Traceback" not in fleet.log
        connection.close()


def test_sigkill_leaves_no_process_and_the_next_start_removes_the_folder(tiny_model, tmp_path):
    with serve(tiny_model, env={"TMPDIR": str(tmp_path)}) as fleet:
        children, [folder] = fleet.descendants(), tmp_path.glob("baton-fleet-*")
        fleet.popen.kill()
        eventually(lambda: all(map(is_gone, children)))
    assert folder.exists()
    with serve(tiny_model, "--prefill", 0, env={"TMPDIR": str(tmp_path)}) as colocated:
        assert not folder.exists()
        assert list(colocated.workers()) == ["decode-0"]


@pytest.mark.full
def test_a_stream_outlives_its_worker_which_is_then_restarted(tiny_model, colocated):
    prompt, params = random_tokens(40, seed=0), {"seed": 2, "max_tokens": 4000, "ignore_eos": True}
    with serve(tiny_model, "--dtype", "float32") as fleet:
        victim, stream = fleet.workers()["decode-0"]["pid"], fleet.complete(prompt, stream=True, **params)
        chunks = [next(stream) for _ in range(10)]
        fleet.kill_worker("decode-0")
        assert "".join(chunk.choices[0].text for chunk in [*chunks, *stream]) == colocated(prompt, **params)[0].text
        assert fleet.total("generated_tokens", "prefill") > 1

        eventually(lambda: (worker := fleet.workers()["decode-0"])["ready"] and worker["pid"] != victim)
        with fleet.counting() as work:
            # Another prompt, since the stream may have moved back to the new worker and left its own there.
            fleet.complete(random_tokens(40, seed=1), max_tokens=2, ignore_eos=True)
        assert work["decode-0"]["prompt_tokens_loaded"] == 32


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")
def test_only_the_workers_load_torch(fleet):
    processes = [fleet.popen.pid, *(child.pid for child in fleet.children())]
    with_torch = {pid for pid in processes if "libtorch" in Path(f"/proc/{pid}/maps").read_text()}
    assert with_torch == {worker["pid"] for worker in fleet.workers().values()}


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")
def test_workers_map_the_same_weights_and_wait_for_the_same_turn(fleet):
    [folder] = Path(psutil.Process(fleet.popen.pid).environ()["TMPDIR"]).glob("baton-fleet-*")
    workers = [psutil.Process(worker["pid"]) for worker in fleet.workers().values()]
    first, second = ({m.path for m in each.memory_maps() if Path(m.path).parent == folder} for each in workers)
    assert first == second != set()
    with (folder / "turn").open() as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # as a frozen worker would hold it
        assert (
            fleet.complete(random_tokens(40, seed="turn"), max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
        )
        waiters = [line.split() for line in Path("/proc/locks").read_text().splitlines() if "->" in line]
        assert {each.pid for each in workers} <= {int(fields[5]) for fields in waiters}
