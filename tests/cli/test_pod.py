import os
import runpy
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest

from baton.core.host.network import reserve_port
from baton_cli.pod.container import adapt_to_container
from baton_cli.pod.stand_in import must_stay
from baton_router.discovery.endpoints import read_slices
from baton_router.discovery.hosts import Host, host_of
from tests.support.fleet import PATIENCE_SECONDS, eventually

ROOT = Path(__file__).parents[2]


def test_the_variables_that_kubernetes_sets_for_a_service_are_no_settings(monkeypatch):
    links = {
        "BATON_PORT": "tcp://10.96.0.9:80",
        "BATON_HTTP_PORT": "udp://[fd00::9]:53",
        "BATON_PORT_80_TCP": "tcp://10.96.0.9:80",
        "BATON_PORT_80_TCP_PORT": "80",
        "BATON_KV_SERVICE_HOST": "10.96.0.9",
        "BATON_DECODE_SERVICE_PORT_GRPC": "50051",
    }
    settings = {"BATON_KVSTORE_PORT": "80", "BATON_API_KEY": "a_PORT=tcp://", "KUBERNETES_SERVICE_HOST": "10.96.0.1"}
    monkeypatch.setattr(os, "environ", links | settings)
    adapt_to_container()
    assert os.environ == settings


@pytest.mark.parametrize(
    ("fleet", "staying"),
    [
        ("prefill-0 leaving, decode-0 leaving", {"decode-0"}),
        ("prefill-0 leaving, decode-0 leaving, decode-1 leaving", {"decode-1"}),
        ("prefill-0 leaving, decode-0 loading", {"prefill-0"}),
        ("prefill-0 ready, decode-0 leaving", {"prefill-0"}),
        ("prefill-0 ready, decode-0 ready", set()),
        ("decode-0 loading", set()),
        ("decode-0 leaving, embed-decode-0 ready", {"decode-0", "embed-decode-0"}),
    ],
)
def test_a_worker_stays_only_while_nobody_else_could_serve(fleet, staying):
    workers = [
        {"id": name, "role": name.split("-")[-2], "ready": state != "loading", "leaving": state == "leaving"}
        for name, state in map(str.split, fleet.split(","))
    ]
    assert {worker["id"] for worker in workers if must_stay(worker["id"], workers)} == staying


@pytest.fixture
def start_pod(tmp_path):
    """Its `baton` notes its flags, and at SIGTERM drains until it is let go."""
    worker = (
        "import pathlib, signal, sys, time; folder = pathlib.Path(sys.argv[1]); stop = []\n"
        "signal.signal(signal.SIGTERM, lambda *_: stop.append((folder / 'draining').touch()))\n"
        "(folder / 'flags').write_text(' '.join(sys.argv[2:]))\n"
        "while not (stop and ('--headless' in sys.argv or (folder / 'drained').exists())): time.sleep(0.02)"
    )
    port, pods = reserve_port(), []

    def start(name, function, *args):
        (folder := tmp_path / name).mkdir()
        call = f"host.{function}({[sys.executable, '-c', worker, str(folder)]}, '127.0.0.1', *{args}, {port})"
        with (folder / "log").open("w") as log:
            command = [sys.executable, "-c", f"from baton_cli.pod import host; {call}"]
            pods.append(subprocess.Popen(command, stderr=log, process_group=0))
        return pods[-1]

    yield start
    for pod in pods:
        with suppress(ProcessLookupError):
            os.killpg(pod.pid, signal.SIGKILL)
        pod.wait()


def test_a_workers_pods_stop_together_once_it_has_drained_and_another_revision_is_kept_out(start_pod, tmp_path):
    first = start_pod("first", "run_first", b"new")
    second, third = (start_pod(name, "run_further", rank, b"new") for rank, name in enumerate(["second", "third"], 1))
    start_pod("stale", "run_further", 1, b"old")
    eventually(lambda: all((tmp_path / name / "flags").exists() for name in ("first", "second", "third")))
    eventually(lambda: "another revision" in (tmp_path / "stale/log").read_text())
    assert (tmp_path / "third/flags").read_text() == "--master-addr=127.0.0.1 --node-rank=2 --headless"
    assert not [*tmp_path.glob("*/draining"), *tmp_path.glob("stale/flags")]
    second.terminate()
    eventually((tmp_path / "first/draining").exists)
    assert [path.parent.name for path in tmp_path.glob("*/draining")] == ["first"]
    (tmp_path / "first/drained").touch()
    assert [pod.wait(PATIENCE_SECONDS) for pod in (first, second, third)] == [0, 0, 0]


def test_a_worker_over_pods_is_its_first_pod_and_leaves_with_any_of_them():
    names = [*(f"a-decode-x2-{ordinal}" for ordinal in range(4)), "a-prefill-x3-4"]
    points = [
        {"addresses": [name], "hostname": name, "conditions": {"terminating": name.endswith("3")}} for name in names
    ]
    found = read_slices([{"addressType": "IPv4", "endpoints": points}], 1)
    assert found == {("a-decode-x2-0", 1): False, ("a-decode-x2-2", 1): True}
    assert host_of("a-prefill-x3-4") == Host(1, "a-prefill-x3-3")
    assert host_of(pod := "a-decode-x245678924-24567") == Host(0, pod)


def test_the_slim_image_lacks_only_what_the_router_may_not_import():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    requirements = runpy.run_path(ROOT / "docker/requirements.py")["requirements"]
    slim, worker = (set(requirements(config["project"], image, "lmcache")) for image in ("slim", "worker"))
    lacking = {each.split(">=")[0] for each in set(config["project"]["dependencies"]) - slim}
    (contract,) = [each for each in config["tool"]["importlinter"]["contracts"] if "no torch" in each["name"]]
    assert "torch" in lacking <= set(contract["forbidden_modules"])
    assert any(each.startswith("lmcache") for each in worker - slim)
