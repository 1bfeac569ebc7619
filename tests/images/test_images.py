"""The slim and CPU images, outside a cluster."""

import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from baton.core.host.network import reserve_port
from tests.cluster.support.container import writable_folder
from tests.images.build import BUILDAH, NAMES, POD_CACHE, TAG, build, buildah
from tests.support.fleet import Process, Router, eventually
from tests.support.tiny import random_tokens

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]  # a first run builds them


@pytest.fixture(scope="module")
def run_in(tiny_model):
    """The start of a command in each image, as the image's own user."""
    build()
    with ExitStack() as stack:
        model = stack.enter_context(tempfile.TemporaryDirectory())
        shutil.copytree(tiny_model, model, dirs_exist_ok=True)
        subprocess.run(["chmod", "-R", "a+rX", model], check=True)
        commands = {}
        for image in NAMES:
            container = buildah("from", "--pull-never", f"localhost/baton-{image}:{TAG}")
            stack.callback(buildah, "rm", container)
            options = ["--isolation=chroot", "--network=host", f"--volume={model}:/model:ro"]
            options += [f"--volume={writable_folder(POD_CACHE)}:/cache"] * (image != "slim")
            commands[image] = [*BUILDAH, "run", *options, container, "--"]
        yield commands


@contextmanager
def service(kind, command, *args):
    """buildah passes no signal on."""
    with kind(*args, command=[*command, "baton"]) as process:
        try:
            yield process
        finally:
            for child in psutil.Process(process.popen.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.send_signal(signal.SIGTERM)


def test_neither_runs_as_root_and_each_has_what_it_should(run_in):
    code = (
        "import os, shutil, sysconfig; from importlib.util import find_spec as has; "
        "print(os.getuid(), bool(has('torch')), bool(has('lmcache')), bool(shutil.which('gcc')), "
        "os.path.exists(sysconfig.get_path('include') + '/Python.h'))"
    )
    slim, worker = (subprocess.check_output([*run, "python", "-c", code], text=True).split() for run in run_in.values())
    assert slim[:4] == ["10001", "False", "False", "False"]
    assert worker == ["10001", "True", "True", "True", "True"]


def test_the_hooks_programs_load_in_the_slim_image(run_in):
    code = "import kubernetes, baton_cli.pod.first_counts, baton_cli.pod.smoke; print('loaded')"
    assert "loaded" in subprocess.check_output([*run_in["slim"], "python", "-c", code], text=True)


def test_the_four_services_serve_a_request_together(run_in):
    with ExitStack() as stack:
        store = stack.enter_context(service(Process, run_in["slim"], "kvstore", "--http-port", reserve_port()))
        store.wait_for_log("Ready on")
        flags = ["/model", "--kv", f"baton://{store.address}", "--threads", 1, "--dtype", "float32"]
        workers = [
            stack.enter_context(service(Process, run_in["worker-cpu"], role, *flags)) for role in ("prefill", "decode")
        ]
        addresses = ",".join(worker.address for worker in workers)
        flags = ["/model", "--workers", addresses, "--min-handoff-tokens", 0]
        router = stack.enter_context(service(Router, run_in["slim"], "router", *flags))
        router.wait_for_log("Listening")
        eventually(lambda: sum(worker["ready"] for worker in router.workers().values()) == 2)
        answer = router.complete(random_tokens(100, seed=0), max_tokens=4, ignore_eos=True)
        assert (answer.usage.completion_tokens, router.total("prompt_tokens_loaded", "decode")) == (4, 96)
