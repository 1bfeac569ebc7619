"""The tokenizers and templates of one served name. There are several while a rollout changes them."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import partial

from baton.checkpoint.files import Checkpoint, open_checkpoint
from baton.config.engine import ModelChoice
from baton.core.errors import BatonError, first_line
from baton.rpc import worker_pb2 as pb
from baton.rpc.served import announced_choice, text_digest
from baton_router.catalog.settings import ModelSettings
from baton_router.config import RouterConfig
from baton_router.model import ServedModel
from baton_router.preprocessing.child import ForkServer
from baton_router.workers.link import WorkerLink
from baton_router.workers.pools import Pools

log = logging.getLogger(__name__)

Spawn = Callable[[Coroutine[None, None, None]], object]

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1, 30
_OTHER_TOKENIZER = "its tokenizer.json differs from the router's"


def open_for_forks(choice: ModelChoice, config: RouterConfig) -> tuple[ServedModel, object]:
    """The model, and the other objects that pass between the router and its forks by reference."""
    model = ServedModel(choice.name, open_checkpoint(choice, weights=False), config, aliases=choice.names[1:])
    model.warm_up()
    return model, model.tokenizer


class Versions:
    def __init__(
        self, given: ServedModel | None, settings: ModelSettings, pools: Pools, forks: ForkServer, spawn: Spawn
    ) -> None:
        self.given = given
        """The one that the router's own flags name."""
        self.by_digest = {given.text_digest: given} if given else {}
        self._settings, self._pools, self._forks, self._spawn = settings, pools, forks, spawn
        self._opening: dict[str, str] = {}
        """With what is said of each one's workers meanwhile."""
        self._has_failed: set[str] = set()
        """Those of them that have been tried."""

    def assign(self, link: WorkerLink) -> None:
        """The worker is left out until the router has the files that go with it."""
        hello, digest = link.hello, link.hello.text_digest
        model = self.by_digest.get(digest) if hello.choice else None
        if not model and (not hello.choice or digest in self._has_failed):
            model = self._stand_in(hello)
        if hello.choice and digest not in self.by_digest and digest not in self._opening:
            self._opening[digest] = "the router is opening its model"
            self._spawn(self._open_until_done(digest))
        if model:
            link.view.text = model.text_digest
        link.set_problem("model", None if model else self._opening.get(digest, _OTHER_TOKENIZER))

    def _stand_in(self, hello: pb.Hello) -> ServedModel | None:
        """For a worker that does not say where its files are, or has them where the router cannot see them."""
        return self.given if self.given and self.given.tokenizer_digest == hello.tokenizer_digest else None

    def _links(self, digest: str) -> list[WorkerLink]:
        return [link for link in self._pools.links.values() if link.hello.text_digest == digest]

    async def _open_until_done(self, digest: str) -> None:
        """Also while a stand-in serves, since the hub may only have been down."""
        pause = _FIRST_RETRY_SECONDS
        while links := self._links(digest):
            hello = links[-1].hello
            try:
                model = await asyncio.to_thread(self._open, hello)
                self.by_digest[digest] = self.by_digest.setdefault(model.text_digest, model)
                log.info("Opened the files of %r, as the worker %r has them", hello.model, hello.id)
            except Exception as error:  # noqa: BLE001 - whatever a worker names, the router serves on
                problem = f"the router cannot open its model ({first_line(error)})"
                if self._stand_in(hello) and digest not in self._has_failed:
                    log.warning("The worker %r gets the router's own template, since %s", hello.id, problem)
                self._has_failed.add(digest)
                self._opening[digest] = f"{_OTHER_TOKENIZER}, and {problem}" if self.given else problem
            for link in self._links(digest):
                self.assign(link)
            if digest in self.by_digest:
                break
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
        del self._opening[digest]
        self._has_failed.discard(digest)

    def _open(self, hello: pb.Hello) -> ServedModel:
        checkpoint, own, config = self._find_files(hello), self._settings.choice, self._settings.config
        # Only the router counts a request's images, so its own limit holds for every revision.
        if checkpoint.config.vision and (own.language_model_only or "image" in (own.limit_mm_per_prompt or {})):
            limited = replace(checkpoint.choice, limit_mm_per_prompt={"image": own.max_images})
            checkpoint = open_checkpoint(limited, weights=False)
        if known := self.by_digest.get(text_digest(checkpoint)):
            return known
        model = ServedModel(hello.model, checkpoint, config)
        self._forks.add([model, model.tokenizer], partial(open_for_forks, checkpoint.choice, config))
        return model

    def _find_files(self, hello: pb.Hello) -> Checkpoint:
        """With the worker's flags. If only those differ, the router's own copy of the model will do."""
        choice = replace(announced_choice(hello), download_dir=self._settings.choice.download_dir)
        if self.given and hello.text_digest not in self._has_failed:
            with suppress(BatonError):
                own = open_checkpoint(replace(choice, model=self.given.choice.model, revision=None), weights=False)
                if text_digest(own) == hello.text_digest:
                    return own
        checkpoint = open_checkpoint(choice, weights=False)
        if text_digest(checkpoint) != hello.text_digest:
            raise BatonError(f"the files in {checkpoint.folder} are not the worker's")
        return checkpoint
