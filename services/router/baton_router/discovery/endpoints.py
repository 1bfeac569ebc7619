"""The pods behind a Kubernetes Service, from its EndpointSlices."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import compress

from baton.core.host.network import Address
from baton_router.discovery.hosts import host_of
from baton_router.kube import Kube, KubeError, Object

RETRY_SECONDS = 1.0


def read_slices(slices: Iterable[Object], port: int) -> dict[Address, bool]:
    """Each worker's address, and whether any of its pods is being deleted.

    Pods that are not ready are listed too. A worker greets its routers only when it can serve, and they see its faults
    sooner than a kubelet does.
    """
    slices = list(slices)
    # One family only, or a pod with two addresses would count twice.
    family = min((each["addressType"] for each in slices if each.get("endpoints")), default=None)
    endpoints = [point for each in slices if each["addressType"] == family for point in each.get("endpoints") or ()]
    hosts = [host_of(point.get("hostname", "")) for point in endpoints]
    is_deleted = [bool(point.get("conditions", {}).get("terminating")) for point in endpoints]
    broken_up = {host.first for host in compress(hosts, is_deleted) if host.node_rank}
    found: dict[Address, bool] = {}
    for point, host, deleted in zip(endpoints, hosts, is_deleted, strict=True):
        if not host.node_rank:
            address = point["addresses"][0], port
            # A new pod may have been given the address of one that is still listed.
            found[address] = found.get(address, True) and (deleted or host.first in broken_up)
    return found


async def watch_service(
    kube: Kube, service: str, port: int, take: Callable[[Mapping[Address, bool] | Exception], None]
) -> None:
    loop, stopped = asyncio.get_running_loop(), threading.Event()
    path, selector = kube.path("discovery.k8s.io/v1", "endpointslices"), f"kubernetes.io/service-name={service}"

    def watch() -> None:
        with suppress(RuntimeError):  # the loop has closed
            while not stopped.is_set():
                try:
                    for slices in kube.watch(path, labelSelector=selector):
                        # Even a Service with no pods has a slice.
                        listed = read_slices(slices.values(), port) if slices else KubeError("there is no such Service")
                        loop.call_soon_threadsafe(take, listed)
                except KubeError as error:
                    loop.call_soon_threadsafe(take, error)
                stopped.wait(RETRY_SECONDS)

    # Not the loop's own pool, which would wait for the watch before the process could exit.
    threading.Thread(target=watch, name=f"watch-{service}", daemon=True).start()
    try:
        await loop.create_future()
    finally:
        stopped.set()
