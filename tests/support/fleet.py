"""Real `baton` processes on loopback."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from contextlib import contextmanager, suppress
from functools import cached_property
from http.client import HTTPConnection
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from baton.core.host.network import reserve_port

BATON = [str(Path(sys.executable).with_name("baton"))]
PATIENCE_SECONDS = 180
ALWAYS_HAND_OFF = {"BATON_MIN_HANDOFF_TOKENS": "0"}
WORKER_SECRET = "between-routers-and-workers"


def eventually(check):
    """The check's first true result. The wait is long, since no test here is about speed."""
    started = time.monotonic()
    while not (result := check()):
        waited = time.monotonic() - started
        assert waited < PATIENCE_SECONDS, "gave up waiting"
        time.sleep(min(0.02 + waited / 20, 0.2))  # a long wait leaves the cores to what it waits for
    return result


class Process:
    def __init__(self, *args, env=None, command=BATON, cwd=None, port=None):
        self.port = port or reserve_port()
        self.address = f"127.0.0.1:{self.port}"
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 - closed on exit
        self.popen = subprocess.Popen(
            [*command, *map(str, args), "--port", str(self.port)],
            stdout=self._log,
            stderr=self._log,
            env=os.environ | (env or {}),
            cwd=cwd,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(30)
        self.popen.kill()
        if "PYTEST_CURRENT_TEST" in os.environ:  # and not in a benchmark
            print(self.log)
        self._log.close()

    @property
    def log(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode()

    def wait_for_log(self, text):
        eventually(lambda: text in self.log or self.popen.poll() is not None)
        assert text in self.log


class Router(Process):
    """`baton serve` or `baton router`."""

    @property
    def url(self):
        return f"http://{self.address}"

    @cached_property
    def client(self):
        """It keeps no connection, which the router might close as idle just when a request is sent."""
        headers = {"Connection": "close"}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, default_headers=headers)

    def send(self, path, body=None, headers=None):
        """Start a request, and return its open connection."""
        connection = HTTPConnection("127.0.0.1", self.port)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def call(self, path, body=None, headers=None):
        connection = self.send(path, body, headers)
        try:
            response = connection.getresponse()
            return response.status, json.loads(response.read(), parse_constant=_not_json)
        finally:
            connection.close()

    def complete(self, prompt, **options):
        """Through the real client. Options that it does not know go in the body as they are."""
        stream = options.pop("stream", False)
        return self.client.completions.create(model="", prompt=prompt, stream=stream, extra_body=options)

    def workers(self):
        return {worker["id"]: worker for worker in self.call("/fleet")[1]["workers"]}

    def metrics(self, model=None):
        return scrape(f"{self.url}/metrics", model)

    def worker_metrics(self, name):
        return scrape(self.workers()[name]["metrics_url"])

    def total(self, field, role=""):
        return sum(worker[field] for name, worker in self.workers().items() if (name or "").startswith(role))

    def wait_until_idle(self):
        busy = ("running", "waiting", "kv_blocks_used")
        eventually(lambda: not any(worker[field] for worker in self.workers().values() for field in busy))

    @contextmanager
    def counting(self):
        """Yields a dict that afterwards holds how much each worker's totals grew."""
        before, growth = self.workers(), {}
        yield growth
        self.wait_until_idle()
        for name, worker in self.workers().items():
            growth[name] = {key: value - before[name][key] for key, value in worker.items() if type(value) is int}

    def kill_worker(self, name):
        os.kill(self.workers()[name]["pid"], signal.SIGKILL)

    def children(self):
        """Less the router's forks, which come and go."""
        return [child for child in self.descendants() if not _is_fork(child)]

    def forks(self):
        """The router's fork server, and then its preprocessing processes."""
        return [child for child in self.descendants() if _is_fork(child)]

    def descendants(self):
        return psutil.Process(self.popen.pid).children(recursive=True)


def _is_fork(process):
    try:
        return process.cmdline() in ([], process.parent().cmdline())  # one that is exiting has none
    except (psutil.Error, AttributeError):
        return True


@contextmanager
def serve(*args, **options):
    """Every prompt is handed off, unless a flag says otherwise."""
    options["env"] = ALWAYS_HAND_OFF | {"BATON_WORKER_SECRET": WORKER_SECRET} | options.get("env", {})
    with Router("serve", *args, **options) as fleet:
        fleet.wait_for_log("Baton is ready")
        yield fleet


def start_router(model, *addresses, flags=(), env=None, command=BATON):
    env = ALWAYS_HAND_OFF | {"BATON_WORKER_SECRET": WORKER_SECRET} | (env or {})
    router = Router("router", model, "--workers", ",".join(addresses), *flags, env=env, command=command)
    router.wait_for_log("Listening")
    return router


def scrape(url, model=None):
    """Each sample by its name, with its labels' values after it. They are of one model, or else the sums over all."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        families = text_string_to_metric_families(response.read().decode())
    totals = Counter()
    for sample in (sample for family in families for sample in family.samples):
        if model in (sample.labels.pop("model_name", None), None):
            totals[" ".join([sample.name, *sample.labels.values()])] += sample.value
    return totals


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")
