"""The models that the router was given, and then those that its workers have named."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Literal

from baton.rpc import PROTOCOL_VERSION
from baton_router.catalog.entry import Entry
from baton_router.catalog.settings import ModelSettings
from baton_router.errors import Unavailable
from baton_router.model import ServedModel, model_not_found
from baton_router.preprocessing.child import ForkServer
from baton_router.workers.connection import Access
from baton_router.workers.fleet import Fleet
from baton_router.workers.link import WorkerLink

Task = Literal["generate", "embed", "score"]


class Catalog:
    def __init__(
        self,
        given: Sequence[tuple[ModelSettings, ServedModel]],
        access: Access,
        forks: ForkServer,
        group: asyncio.TaskGroup,
    ) -> None:
        self.fleet = Fleet(access, self._greet, self._refresh, self._is_needed)
        self.listed: list[Entry] = []
        self._first, self._forks, self._group = given[0][0], forks, group
        self._tasks: set[asyncio.Task[None]] = set()
        self._entries = {
            settings.choice.name: Entry(settings, model, self.fleet, forks, self._spawn) for settings, model in given
        }
        self._refresh()

    @property
    def names(self) -> list[str]:
        return [*dict.fromkeys(name for entry in self.listed for name in (*entry.names, *entry.adapters.by_name))]

    @property
    def is_one_model(self) -> bool:
        return len(self.listed) == 1 and not self.listed[0].adapters.by_name

    def require_ready(self) -> None:
        if not any(entry.pools.ready for entry in self.listed):
            raise Unavailable("No worker is ready.")

    def find(self, name: str | None, task: Task = "generate") -> Entry:
        """By a model's name or an adapter's. With none, the first that can do the task."""
        if not name:
            able = [entry for entry in self.listed if task in tasks_of(entry.model)]
            able = able or [entry for entry in self.listed if entry.model.pooling and task != "generate"] or self.listed
            # It stands in only if it may be what a rollout has put in the first one's place.
            found = [able[0], *(entry for entry in able if not entry.versions.given)]
        elif not (found := self._named(name)):
            raise model_not_found(name, self.names)
        return max(found, key=_fitness) if len(found) > 1 else found[0]

    async def close(self) -> None:
        await self.fleet.close()
        for entry in self._entries.values():
            entry.dispatcher.close()
        for task in self._tasks:
            task.cancel()

    def _named(self, name: str) -> list[Entry]:
        models = [entry for entry in self.listed if name in entry.names]
        return models or [entry for entry in self.listed if name in entry.adapters.by_name]

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := self._group.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _greet(self, link: WorkerLink) -> None:
        hello = link.hello
        if hello.protocol != PROTOCOL_VERSION:
            return
        if hello.choice and hello.model not in self._entries:
            settings = self._first.for_another(hello.model)
            self._entries[hello.model] = Entry(settings, None, self.fleet, self._forks, self._spawn)
        if (entry := self._entries.get(hello.model)) and (hello.choice or entry.versions.given):
            entry.greet(link)
        else:
            known = " or ".join(repr(each.name) for each in self._entries.values() if each.versions.given)
            link.set_problem("model", f"it serves {hello.model!r}, not {known}; give both the same --served-model-name")

    def _is_needed(self, link: WorkerLink) -> bool:
        entry = self._entries.get(link.hello.model)
        return bool(entry and link.usable and entry.dispatcher.needs(link))

    def _refresh(self) -> None:
        for entry in self._entries.values():
            entry.refresh()
        self.listed = [entry for entry in self._entries.values() if entry.names]


def tasks_of(model: ServedModel) -> list[Task]:
    pooling: list[Task] = [model.pooling.config.task] if model.pooling else []
    return ["generate", *pooling] if model.generates else pooling


def _fitness(entry: Entry) -> tuple[bool, bool]:
    return any(link.ready and not link.leaving for link in entry.pools.links.values()), bool(entry.pools.ready)
