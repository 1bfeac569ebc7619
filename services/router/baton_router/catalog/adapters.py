"""The adapters of one model: those that its workers were started with, and those that clients have loaded."""

import asyncio
import time
from contextlib import suppress

from baton.core.errors import InvalidRequest
from baton.core.request import Adapter
from baton.rpc import convert
from baton.rpc import worker_pb2 as pb
from baton.rpc.adapter_changes import MAX_LOADED, Change, merged
from baton_router.workers.link import WorkerLink
from baton_router.workers.pools import Pools

_ECHO_SECONDS, _POLL_SECONDS = 5, 0.005


class Adapters:
    def __init__(self, pools: Pools) -> None:
        self.by_name: dict[str, list[Adapter]] = {}
        """During a rollout, workers may have different ones under a name."""
        self._pools, self._changes = pools, pb.AdapterChanges()

    @property
    def can_change(self) -> bool:
        return any(link.hello.loads_adapters for link in self._pools.links.values())

    def hear(self, link: WorkerLink) -> None:
        """A worker's greeting may have news for the router, and show that the worker lacks some."""
        if link.hello.loads_adapters and not self._take(link.hello.adapter_changes) and self._lags(link):
            link.tell_adapter_changes(self._changes)

    def refresh(self) -> None:
        changes = self._changes.changes if self.can_change else []
        unloaded = {convert.adapter_from_wire(change.adapter) for change in changes if change.is_unloaded}
        self.by_name = {}
        for adapter in self._lora_modules():
            if adapter not in unloaded:
                self.by_name.setdefault(adapter.name, []).append(adapter)
        for change in changes:
            if not change.is_unloaded:
                self.by_name[change.adapter.name] = [convert.adapter_from_wire(change.adapter)]

    async def load(self, name: str, path: str) -> None:
        """Every worker reads it first, so nothing is listed that one of them refuses."""
        links = self._loaders()
        if name not in self.by_name and len(self.by_name) >= MAX_LOADED:
            raise InvalidRequest(f"{MAX_LOADED} adapters are loaded, which is the limit; unload one.", "lora_name")
        adapter, *others = set(await asyncio.gather(*(link.read_adapter(name, path) for link in links)))
        if others:
            raise InvalidRequest(
                "The workers have different files at lora_path; give them one --lora-dir.", "lora_path"
            )
        await self._publish(adapter, is_unloaded=False)

    async def unload(self, name: str) -> None:
        """One of --lora-modules is named by its content, so that a later rollout can give the name to another."""
        self._loaders()
        hidden = next((each for each in self._lora_modules() if each.name == name), Adapter(name, ""))
        await self._publish(hidden, is_unloaded=True)

    def _lora_modules(self) -> list[Adapter]:
        listed = (adapter for link in self._pools.links.values() for adapter in link.hello.adapters)
        return [*dict.fromkeys(map(convert.adapter_from_wire, listed))]

    def _loaders(self) -> list[WorkerLink]:
        self._pools.require_ready()
        if not (links := [link for link in self._pools.links.values() if link.ready and link.hello.loads_adapters]):
            raise InvalidRequest("Adapters can be loaded and unloaded at run time only where workers have --lora-dir.")
        return links

    async def _publish(self, adapter: Adapter, *, is_unloaded: bool) -> None:
        """A worker tells all its routers at once, so the others have been told when this one has."""
        now = max([time.time_ns(), *(change.time + 1 for change in self._changes.changes)])
        change = Change(adapter=convert.adapter_to_wire(adapter), time=now, is_unloaded=is_unloaded)
        self._take(pb.AdapterChanges(changes=[change]))
        self.refresh()
        with suppress(TimeoutError):
            async with asyncio.timeout(_ECHO_SECONDS):
                while any(link.ready and self._lags(link) for link in self._pools.links.values()):
                    await asyncio.sleep(_POLL_SECONDS)

    def _take(self, changes: pb.AdapterChanges) -> bool:
        """Whether any was news."""
        before, self._changes = self._changes, merged(self._changes, changes)
        for link in self._pools.links.values() if before != self._changes else ():
            if self._lags(link):
                link.tell_adapter_changes(self._changes)
        return before != self._changes

    def _lags(self, link: WorkerLink) -> bool:
        return link.hello.loads_adapters and link.hello.adapter_changes != self._changes
