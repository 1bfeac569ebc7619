"""An installed chart, as its clients see it."""

import base64
import json
import random
import secrets
import threading
import time
from contextlib import contextmanager, suppress
from functools import cached_property

from baton.core.errors import BatonError
from baton_cli.client import Client
from tests.cluster.support.programs import CHART
from tests.support.fleet import PATIENCE_SECONDS

NAME, ROLES = "baton", ("prefill", "decode")


def patiently(check):
    """As `eventually`, but seldom enough that asking the API server leaves the cores to pods that may be compiling."""
    deadline = time.monotonic() + 4 * PATIENCE_SECONDS
    while not (result := check()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.3)
    return result


class Release:
    def __init__(self, kubelet):
        self.kubelet, self.space, self.notes = kubelet, kubelet.space, ""

    def install(self, values, chart=CHART):
        files = ["--values", chart / "values-cpu.yaml", "--values", "-"]
        self.notes = self.space.helm("install", NAME, chart, *files, stdin=json.dumps(values))

    @cached_property
    def api_key(self):
        return base64.b64decode(self.secrets()["api-key"]).decode()

    def secrets(self):
        return self.space.get("v1", "secrets", f"{NAME}-keys")["data"]

    def upgrade(self, values, *flags):
        self.space.helm("upgrade", NAME, CHART, "--reuse-values", *flags, "--values", "-", stdin=json.dumps(values))

    def scale(self, **counts):
        for role, count in counts.items():
            self.space.kubectl("scale", f"deployment/{NAME}-{role}", f"--replicas={count}")

    def counts(self):
        return tuple(self.space.replicas(f"{NAME}-{role}") for role in ROLES)

    def client(self, address=None):
        """By default, of a ready router at random, as the Service would choose."""
        if not (addresses := [address] if address else self.kubelet.services.get(f"{NAME}-router")):
            raise BatonError("the Service has no ready router")
        return Client(f"{random.choice(addresses)}:8000", self.api_key, use_proxy=False)

    def fleets(self):
        return [self.client(pod.address).get("/fleet") for pod in self.kubelet.running("router")]

    def wait_for(self, prefill, decode):
        self.settle(prefill, decode)
        assert self.counts() == (prefill, decode)

    def settle(self, prefill, decode):
        """Until every rollout has ended, and every router lists just these workers, all ready."""

        def has_settled():
            self.check_that_none_restarted()
            for pool in self.space.list("apps/v1", "deployments") + self.space.list("apps/v1", "statefulsets"):
                status, wanted = pool["status"], pool["spec"]["replicas"]
                counts = {status.get(key, 0) for key in ("replicas", "updatedReplicas", "readyReplicas")}
                if counts != {wanted} or status.get("observedGeneration") != pool["metadata"]["generation"]:
                    return False
            with suppress(BatonError):
                seen = {tuple(sorted(str(w["ready"] and w["role"]) for w in f["workers"])) for f in self.fleets()}
                return seen == {("decode",) * decode + ("prefill",) * prefill}

        patiently(has_settled)

    def check_that_none_restarted(self):
        """But for the pods of one worker, which restart whenever one of them goes."""
        for pod in list(self.kubelet.pods.values()):
            if "baton_cli.pod.host" not in pod.pod["spec"]["containers"][0]["command"]:
                assert not pod.restarts, f"{pod.name} has restarted:\n{pod.log[-3000:]}"

    def check_that_all_is_well(self):
        """No container may restart or raise, and every worker must end with no requests and no blocks."""
        self.check_that_none_restarted()
        assert "Traceback" not in self.logs()
        busy = ("running", "waiting", "kv_blocks_used")
        patiently(lambda: not any(each[key] for each in self.client().get("/fleet")["workers"] for key in busy))

    def print_logs(self):
        for pod in list(self.kubelet.pods.values()):
            print(f"--- {pod.name}", *(line for line in pod.log.splitlines() if "request_id" not in line), sep="\n")

    def events(self):
        events = sorted(self.space.list("v1", "events"), key=lambda event: int(event["metadata"]["resourceVersion"]))
        return [event for event in events if event["reason"].startswith("Autoscaler")]

    def logs(self):
        return "".join(pod.log for pod in list(self.kubelet.pods.values()))

    @contextmanager
    def load(self, clients, body, *, finish=True):
        """Each client streams one request after another, and none may fail. Yields the list of whole answers."""
        answers, errors, stop = [], [], threading.Event()

        def ask():
            while not stop.is_set():
                fresh = body | {"temperature": 0, "ignore_eos": True, "cache_salt": secrets.token_hex(8)}
                text = ""
                try:
                    for event in self.client().stream("/v1/completions", fresh):
                        text += event["choices"][0]["text"]
                        if stop.is_set() and not finish:
                            return
                    answers.append(text)
                except BatonError as error:
                    errors.append(error)
                    stop.set()

        threads = [threading.Thread(target=ask, daemon=True) for _ in range(clients)]
        for thread in threads:
            thread.start()
        try:
            yield answers
        finally:
            stop.set()
            for thread in threads:
                thread.join(PATIENCE_SECONDS)
            assert not errors
            assert not any(thread.is_alive() for thread in threads)
