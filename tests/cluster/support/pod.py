"""One pod's life, on a thread that lives in the pod's network."""

import signal
import subprocess
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime

from baton_router.kube import KubeError
from tests.cluster.support.container import Container, send_signal
from tests.cluster.support.probes import prober


class Pod(threading.Thread):
    def __init__(self, pod, kubelet):
        super().__init__(daemon=True)
        self.pod, self.name, self._kubelet, self._kube = pod, pod["metadata"]["name"], kubelet, kubelet.space.kube
        self.deleted, self.gone = threading.Event(), threading.Event()
        """Asked to stop, and to be killed."""
        self.container, self.process, self.address, self.restarts = None, None, None, 0
        self._reported = None

    @property
    def log(self):
        return self.container.log.read_text() if self.container else ""

    def run(self):
        with self._kubelet.network.pod() as self.address, prober(self.address) as passes:
            self.container = Container(self.pod | {"status": {"podIP": self.address}}, self._kubelet)
            try:
                while self._run_once(passes):
                    self.restarts += 1
            finally:
                send_signal(self.process, signal.SIGKILL)
                self.process.kill()
                self.process.wait()
        self._report("Succeeded" if self.process.returncode == 0 else "Failed", ready=False)
        self.deleted.wait()
        with suppress(KubeError):
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.pod["metadata"]["uid"]}}
            self._kube.call("DELETE", self._kube.path("v1", "pods", self.name), options)

    def _run_once(self, passes):
        """Whether to run it again."""
        self.process = self.container.start()
        probes = {
            kind: probe
            for kind in ("startup", "readiness", "liveness")
            if (probe := self.container.spec.get(f"{kind}Probe"))
        }
        due, failures, ready = dict.fromkeys(probes, 0), dict.fromkeys(probes, 0), not probes
        while self.process.poll() is None:
            self._report("Running", ready)
            if self.deleted.wait(0.1):
                self._terminate()
                return False
            for kind in ["startup"] if "startup" in probes else list(probes):
                if time.monotonic() < due[kind]:
                    continue
                due[kind] = time.monotonic() + probes[kind]["periodSeconds"]
                failures[kind] = 0 if passes(probes[kind]) else failures[kind] + 1
                has_failed = failures[kind] >= probes[kind]["failureThreshold"]
                if kind == "readiness":
                    ready = not failures[kind] or (ready and not has_failed)
                elif has_failed:
                    self._terminate()
                elif kind == "startup" and not failures[kind]:
                    del probes[kind]
        self._report("Running", ready=False)
        return self.pod["spec"]["restartPolicy"] == "Always" and not self.deleted.wait(1)

    def _terminate(self):
        deadline = time.monotonic() + self.pod["spec"]["terminationGracePeriodSeconds"]
        hook = self.container.spec.get("lifecycle", {}).get("preStop", {})
        if "sleep" in hook:
            self.gone.wait(hook["sleep"]["seconds"])
        if "exec" in hook and not self.gone.is_set():
            self._wait(self.container.exec(hook["exec"]["command"]), deadline)
        send_signal(self.process, signal.SIGKILL if self.gone.is_set() else signal.SIGTERM)
        self._wait(self.process, deadline)

    def _wait(self, process, deadline):
        while process.poll() is None and time.monotonic() < deadline and not self.gone.is_set():
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
        process.kill()
        process.wait()

    def _report(self, phase, ready):
        if self._reported == (phase, ready):
            return
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        status = {
            "phase": phase,
            "podIP": self.address,
            "podIPs": [{"ip": self.address}],
            "conditions": [{"type": "Ready", "status": str(ready), "lastTransitionTime": now}],
        }
        with suppress(KubeError):  # the API server is down, or the pod has gone
            patch = {"metadata": {"uid": self.pod["metadata"]["uid"]}, "status": status}
            self._kube.call("PATCH", self._kube.path("v1", "pods", self.name, "status"), patch)
            self._reported = phase, ready
