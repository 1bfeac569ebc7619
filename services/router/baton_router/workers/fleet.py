"""The workers that this router knows, of all its models."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

from baton.core.errors import InvalidRequest
from baton.core.host.network import join_address, split_address
from baton_router import metrics
from baton_router.workers.connection import Access
from baton_router.workers.link import WorkerLink
from baton_router.workers.probe import probe_until_sound

log = logging.getLogger(__name__)

_SHOWN_STATS = (
    *("running", "waiting", "kv_blocks_used", "kv_blocks_total"),
    *("prompt_tokens_computed", "prompt_tokens_loaded", "generated_tokens"),
    *("preemptions", "kv_load_failures", "kv_save_failures", "kernel_fallbacks", "store_failing", "unreachable"),
)


class Fleet:
    def __init__(
        self,
        access: Access,
        on_hello: Callable[[WorkerLink], None],
        on_change: Callable[[], None],
        is_needed: Callable[[WorkerLink], bool] = lambda link: False,
    ) -> None:
        """A worker `is_needed` by a request that has no leg just now, and that no other could go on with."""
        self.links: dict[str, WorkerLink] = {}
        self._access, self._on_hello, self._on_change, self._is_needed = access, on_hello, on_change, is_needed
        self._problems: dict[tuple[str, str], str] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._probes: dict[str, asyncio.Task[None]] = {}

    @property
    def problems(self) -> list[str]:
        return list(self._problems.values())

    def report(self, part: str, subject: str, problem: str | None) -> None:
        """How discovery or the autoscaler fares. The log says when a problem begins and when it ends."""
        before = self._problems.pop((part, subject), None)
        if problem:
            self._problems[part, subject] = problem
        if problem and not before:
            log.warning("%s", problem)
        elif before and not problem:
            log.info("This has passed: %s", before)
        metrics.FAILING.labels(part).set(any(key[0] == part for key in self._problems))

    def set_workers(self, host_names: Mapping[str, str], leaving: Collection[str] = ()) -> None:
        """By address. One that is no longer named finishes what it has, and goes in a later call."""
        for address, host_name in host_names.items():
            if address not in self.links:
                self.links[address] = WorkerLink(address, host_name, self._access, self._on_hello, self._on_change)
                self._tasks[address] = asyncio.create_task(self.links[address].run())
        for address, link in list(self.links.items()):
            if address in host_names or link.is_in_use or self._is_needed(link):
                link.leaving = address in leaving
                link.set_problem("discovery", None if address in host_names else "its address is no longer listed")
            else:
                self._remove(address)
                self._on_change()  # its like may now be the last
        self._on_change()

    async def close(self) -> None:
        tasks = [*self._tasks.values()]
        for address in list(self.links):
            self._remove(address)
        self._on_change()
        await asyncio.gather(*tasks, return_exceptions=True)

    def probe(self, link: WorkerLink) -> None:
        address = link.view.address
        if address in self.links and (address not in self._probes or self._probes[address].done()):
            self._probes[address] = asyncio.create_task(probe_until_sound(link))

    def profile(self, on: bool) -> list[str]:
        """The ids of the workers that were told to start or stop."""
        if not (links := [link for link in self.links.values() if link.connected and link.hello.can_profile]):
            raise InvalidRequest("No worker takes profiles; start one with --profiler-config.")
        for link in links:
            link.profile(on)
        return [link.hello.id for link in links]

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "id": link.hello.id or None,
                "role": link.hello.role or None,
                "first_role": link.hello.first_role or link.hello.role or None,
                "address": address,
                "kv_addresses": list(link.view.source.addresses) if link.view.source else [],
                "pid": link.hello.pid or None,
                "ready": link.ready,
                "leaving": link.leaving,
                "problem": link.problem,
                "model": link.hello.model or None,
                "revision": link.hello.revision or None,
                "weights": link.view.model.weights or None,
                "namespace": link.view.model.kv_namespace or None,
                "metrics_url": _metrics_url(address, link.hello.http_port),
                "kv_blocks_cached": len(link.view.blocks),
                **{name: getattr(link.stats, name) for name in _SHOWN_STATS},
            }
            for address, link in self.links.items()
        ]

    def _remove(self, address: str) -> None:
        del self.links[address]
        self._tasks.pop(address).cancel()
        if probe := self._probes.pop(address, None):
            probe.cancel()


def _metrics_url(address: str, port: int) -> str | None:
    parts = split_address(address)
    return f"http://{join_address(parts[0], port)}/metrics" if parts and port else None
