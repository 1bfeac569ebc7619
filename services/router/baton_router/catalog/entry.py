"""All that the router keeps for one served name."""

import random

from baton.core.request import Adapter
from baton.core.seeds import Seeds
from baton.rpc.served import announced_names
from baton_router import metrics
from baton_router.catalog.adapters import Adapters
from baton_router.catalog.settings import ModelSettings
from baton_router.catalog.versions import Spawn, Versions
from baton_router.errors import Unavailable
from baton_router.model import RequestedModel, ServedModel
from baton_router.placement.policy import context_limit, streaming_pool
from baton_router.preprocessing.child import ForkServer
from baton_router.serving.admission import Admission
from baton_router.serving.dispatcher import Dispatcher
from baton_router.workers.fleet import Fleet
from baton_router.workers.link import WorkerLink
from baton_router.workers.pools import Pools


class Entry:
    def __init__(
        self, settings: ModelSettings, given: ServedModel | None, fleet: Fleet, forks: ForkServer, spawn: Spawn
    ) -> None:
        self.name, self.settings = settings.choice.name, settings
        self.names: tuple[str, ...] = settings.choice.names if given else ()
        """With the aliases that its workers have. A model that only they named has none once they are gone."""
        self.pools = Pools(self.name, fleet)
        self.versions, self.adapters = Versions(given, settings, self.pools, forks, spawn), Adapters(self.pools, spawn)
        self.dispatcher, self.seeds = Dispatcher(self.pools, settings.policy), Seeds(settings.config.seed)
        self.admission = Admission(settings.config.max_queued_requests)
        spawn(self.dispatcher.run())
        spawn(self.dispatcher.rebalance())
        metrics.start_at_zero(self.name)
        metrics.CHOICES.labels(self.name).set_function(lambda: self.admission.in_progress)
        metrics.TARGETS.labels(self.name, "ttft").set(settings.scaling.target_ttft)
        metrics.TARGETS.labels(self.name, "tpot").set(settings.scaling.target_tpot)

    @property
    def model(self) -> ServedModel:
        """The version that stands for it, where no request is in question."""
        versions = self.versions.by_digest
        return versions[self.pools.ready[0].text] if self.pools.ready else next(iter(versions.values()))

    def greet(self, link: WorkerLink) -> None:
        link.set_target_tpot(self.settings.scaling.target_tpot)
        self.pools.refresh()
        self.versions.assign(link)
        self.adapters.hear(link)

    def refresh(self) -> None:
        self.pools.refresh()
        self.adapters.refresh()
        self.dispatcher.on_change()
        names = [name for link in self.pools.links.values() for name in announced_names(link.hello)]
        names = [*self.settings.choice.names, *names] if self.versions.given else names
        self.names = tuple(dict.fromkeys(names)) if self.versions.by_digest else ()
        for role in () if self.names else ("prefill", "decode"):  # or an alert would miss a model that was replaced
            metrics.WORKERS.remove(self.name, role)

    def choose(self, name: str | None) -> tuple[ServedModel, int]:
        """What a new request is made with, and its context limit. Versions share requests by their decode workers."""
        self.pools.require_ready()
        is_adapter = name not in self.names and name in self.adapters.by_name
        adapters: list[Adapter | None] = [*self.adapters.by_name[name or ""]] if is_adapter else [None]
        for workers in (self.pools.ready, self.pools.serving):
            if able := [worker for worker in workers if any(map(worker.can_have, adapters))]:
                break
        else:
            raise Unavailable(f"No worker that has the adapter {name!r} is ready.")
        worker = random.choice(streaming_pool(able))
        adapter = next(filter(worker.can_have, adapters))
        like = [each for each in able if each.text == worker.text and each.can_have(adapter)]
        # Release 0.1 lists no features. Where all are that old, an image gets the advice to upgrade them.
        offers = [features for each in like if (features := self.pools.links[each.address].hello.features)]
        has_tower = not offers or any("images" in features for features in offers)
        names = (adapter.name,) if adapter else self.names
        return RequestedModel(self.versions.by_digest[worker.text], names, adapter, has_tower), context_limit(like)

    def can_still_serve(self, model: ServedModel) -> bool:
        return any(each.text == model.text_digest and each.can_have(model.adapter) for each in self.pools.usable)
