"""The adapters of one model: those that its workers were started with, and those that clients have loaded."""

import asyncio
import logging
import time
from contextlib import suppress

from baton.core.errors import InvalidRequest
from baton.core.request import Adapter
from baton.rpc import convert
from baton.rpc import worker_pb2 as pb
from baton.rpc.adapter_changes import MAX_LOADED, Change, merged
from baton_router.catalog.versions import Spawn
from baton_router.errors import Unavailable
from baton_router.workers.link import WorkerLink
from baton_router.workers.pools import Pools

log = logging.getLogger(__name__)

_ECHO_SECONDS, _POLL_SECONDS = 5, 0.005


class Adapters:
    def __init__(self, pools: Pools, spawn: Spawn) -> None:
        self.by_name: dict[str, list[Adapter]] = {}
        """During a rollout, workers may have different ones under a name."""
        self._pools, self._spawn, self._changes = pools, spawn, pb.AdapterChanges()
        self._asked: dict[WorkerLink, set[Adapter]] = {}
        """What each connected worker has been asked to try."""

    @property
    def can_change(self) -> bool:
        return any(link.hello.loads_adapters for link in self._pools.links.values())

    def hear(self, link: WorkerLink) -> None:
        """A worker's greeting may have news for the router, and show that the worker lacks some."""
        if link.hello.loads_adapters and not self._take(link.hello.adapter_changes) and self._lags(link):
            link.tell_adapter_changes(self._changes)

    def refresh(self) -> None:
        changes = self._changes.changes if self.can_change else []
        unloaded = {
            (change.adapter.name, digest)
            for change in changes
            if change.is_unloaded
            for digest in change.adapter.digest.split()
        }
        loaded = [convert.adapter_from_wire(change.adapter) for change in changes if not change.is_unloaded]
        self.by_name = {}
        for adapter in self._lora_modules():
            if (adapter.name, adapter.digest) not in unloaded:
                self.by_name.setdefault(adapter.name, []).append(adapter)
        self.by_name |= {adapter.name: [adapter] for adapter in loaded}
        self._try_in_a_rollout(loaded)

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
        for link in links:
            link.view.refused_adapters -= {adapter}
        await self._publish(adapter, is_unloaded=False)

    async def unload(self, name: str) -> None:
        """Those of --lora-modules are named by their contents, so that a later rollout can give the name to another."""
        self._loaders()
        digests = " ".join(each.digest for each in self._lora_modules() if each.name == name)
        await self._publish(Adapter(name, digests), is_unloaded=True)

    def _try_in_a_rollout(self, loaded: list[Adapter]) -> None:
        """Adapters outlive a change of their base, which they may not fit. Only then is it worth reading them all."""
        for link in [link for link in self._asked if not link.connected]:
            del self._asked[link]
            link.view.refused_adapters = frozenset()
        links = [link for link in self._pools.links.values() if link.usable and link.hello.loads_adapters]
        for link in links if len({link.view.model for link in links}) > 1 else ():
            asked = self._asked.setdefault(link, set())
            if new := [adapter for adapter in loaded if adapter not in asked]:
                asked.update(new)
                self._spawn(self._try(link, new, asked))

    async def _try(self, link: WorkerLink, adapters: list[Adapter], asked: set[Adapter]) -> None:
        for adapter in adapters:
            if self._asked.get(link) is not asked:  # it has gone
                return
            try:
                is_same = await link.read_adapter(adapter.name, adapter.path) == adapter
                problem = None if is_same else "It has other files there."
            except InvalidRequest as refusal:
                problem = str(refusal)
            except Unavailable:
                return
            if problem:
                log.warning("The worker %r gets no requests for %r. %s", link.hello.id, adapter.name, problem)
                link.view.refused_adapters |= {adapter}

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
