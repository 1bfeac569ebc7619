"""Stands in for the scheduler, the kubelet and the cluster's DNS, for one namespace."""

import math
import threading
from contextlib import suppress

from baton_router.kube import KubeError
from tests.cluster.support.container import writable_folder
from tests.cluster.support.image import CHECKOUT
from tests.cluster.support.pod import Pod

_HOSTS_BYTES = 16384


class Kubelet:
    def __init__(self, space, network, folder, pull=lambda _: CHECKOUT):
        self.pull = pull
        """Gives the image of a name."""
        self.space, self.network, self.folder, self.hosts = space, network, folder, folder / "hosts"
        self.pods = {}
        """All that it has ever run, by uid."""
        self.worker_slots = math.inf
        """As if each worker needed one of this many GPUs."""
        self.services = {}
        """The addresses of each one's ready pods."""
        self._stopped, self._lock = threading.Event(), threading.Lock()
        self.hosts.touch()
        space.kube.call("POST", "/api/v1/nodes", {"metadata": {"name": space.name}})
        for version, kind, handle in [
            ("v1", "pods", self._sync_pods),
            ("discovery.k8s.io/v1", "endpointslices", self._sync_names),
        ]:
            threading.Thread(target=self._follow, args=[space.kube.path(version, kind), handle], daemon=True).start()

    def claim(self, name):
        return writable_folder(self.folder / "claims" / name)

    def running(self, component):
        pods = [pod for pod in list(self.pods.values()) if pod.process and not pod.deleted.is_set()]
        return [pod for pod in pods if pod.container.spec["name"] == component]

    def stop(self):
        with self._lock:
            self._stopped.set()
        for pod in self.pods.values():
            pod.gone.set()
            pod.deleted.set()
        for pod in self.pods.values():
            pod.join()

    def _follow(self, path, handle):
        while not self._stopped.wait(0.2):
            with suppress(KubeError):
                for objects in self.space.kube.watch(path):
                    with self._lock:
                        if self._stopped.is_set():
                            return
                        handle(list(objects.values()))

    def _sync_pods(self, pods):
        listed = {pod["metadata"]["uid"]: pod for pod in pods}
        for uid, pod in self.pods.items():
            if uid not in listed:
                pod.gone.set()
            if uid not in listed or "deletionTimestamp" in listed[uid]["metadata"]:
                pod.deleted.set()
        for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
            workers = sum(_is_worker(each) for uid, each in listed.items() if uid in self.pods)
            if pod["metadata"]["uid"] not in self.pods and (not _is_worker(pod) or workers < self.worker_slots):
                with suppress(KubeError):  # it has been deleted since
                    self._start(pod)

    def _start(self, pod):
        kube, name = self.space.kube, pod["metadata"]["name"]
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": self.space.name}}
        kube.call("POST", kube.path("v1", "pods", name, "binding"), binding)
        runner = self.pods[pod["metadata"]["uid"]] = Pod(pod, self)
        runner.start()

    def _sync_names(self, slices):
        services, lines = {}, []
        for each in slices:
            name = each["metadata"]["labels"]["kubernetes.io/service-name"]
            ready = [point for point in each["endpoints"] or () if point["conditions"]["ready"]]
            services.setdefault(name, []).extend(point["addresses"][0] for point in ready)
            lines += [f"{point['addresses'][0]} {name}\n" for point in ready]
            lines += [f"{point['addresses'][0]} {point['hostname']}.{name}\n" for point in ready if "hostname" in point]
        self.services = services
        # In place and at one length, since pods have this very file mounted.
        with self.hosts.open("r+") as hosts:
            hosts.write("".join(["127.0.0.1 localhost\n", *lines]).ljust(_HOSTS_BYTES))


def _is_worker(pod):
    return "baton/worker" in pod["metadata"].get("labels", {})
