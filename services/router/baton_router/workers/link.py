"""All that the router knows of one worker: its state, its cache, and the legs that it is running."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Protocol

from baton.core.errors import InvalidRequest
from baton.core.host.network import split_address
from baton.core.parallel import Split
from baton.core.request import EngineStats, Output, Request
from baton.rpc import PROTOCOL_VERSION, convert
from baton.rpc import worker_pb2 as pb
from baton.rpc.features import features_offered
from baton_router.errors import Cause
from baton_router.model import ServedModel
from baton_router.placement.index import BlockIndex
from baton_router.placement.snapshot import Model, Worker
from baton_router.workers.connection import Access, Connection, WrongSecret

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_STATE_PROBLEMS = {pb.DRAINING: "it is draining", pb.STUCK: "a step of its has passed --step-timeout"}


class Leg(Protocol):
    """Hears what becomes of one submit."""

    def on_verdict(self, refusal: InvalidRequest | None, *, busy: bool) -> None: ...

    def on_output(self, output: Output) -> None: ...

    def on_lost(self, cause: Cause) -> None: ...


class WorkerLink:
    def __init__(
        self,
        address: str,
        host_name: str,
        model: ServedModel,
        access: Access,
        target_tpot: float,
        on_change: Callable[[], None],
    ) -> None:
        self.view = Worker(address=address)
        self.hello = pb.Hello()
        """Its latest greeting, which outlives the connection so that /fleet can name a worker that is down."""
        self.stats = EngineStats()
        self.connected = False
        self.leaving = False
        """Its pod is being deleted, though it may serve on until another can take over."""
        self.problem: str | None = None
        self._model, self._target_tpot, self._on_change = model, target_tpot, on_change
        self._connect = partial(Connection, address, host_name, access)
        self._connection = self._connect()
        self._problems: dict[str, str | None] = {}
        self._state: int = pb.SERVING
        # No id is used twice, so nothing that a worker says of a leg that has moved is ever taken for a newer one.
        self._leg_ids = itertools.count()
        self._legs: dict[int, Leg] = {}
        self._pending: dict[int, tuple[int, int]] = {}
        """The tokens to compute and to load of each leg that has no output yet."""
        self._leases: set[int] = set()
        self._next_cache_number: int | None = None

    @property
    def ready(self) -> bool:
        return self.connected and not self.problem

    @property
    def legs(self) -> Mapping[int, Leg]:
        return self._legs

    @property
    def is_in_use(self) -> bool:
        return bool(self._legs or self._leases)

    def submit(self, request: Request, leg: Leg, cached: int = 0, loaded: int = 0, *, may_refuse: bool = False) -> int:
        """Of its tokens, `cached` are thought to be in the worker's pool and `loaded` to come from elsewhere."""
        leg_id, uncached = next(self._leg_ids), len(request.token_ids) - cached - loaded
        submit = convert.request_to_wire(replace(request, id=leg_id), may_refuse=may_refuse)
        self._connection.send(pb.ToWorker(submit=submit))
        self._legs[leg_id], self._pending[leg_id] = leg, (uncached, loaded)
        self.view.count_leg(uncached, loaded)
        return leg_id

    def abort(self, leg_id: int) -> None:
        if self._end(leg_id):
            self._connection.send(pb.ToWorker(abort=leg_id))

    def keep_lease(self, leg_id: int) -> None:
        """Closing the connection would end it."""
        self._leases.add(leg_id)

    def end_lease(self, leg_id: int) -> None:
        self._leases.discard(leg_id)
        if self.connected:
            self._connection.send(pb.ToWorker(abort=leg_id))

    def hand_back(self, leg_id: int) -> None:
        self._connection.send(pb.ToWorker(hand_back=leg_id))

    def set_role(self, role: str) -> None:
        self._connection.send(pb.ToWorker(set_role=role))

    def profile(self, on: bool) -> None:
        self._connection.send(pb.ToWorker(profile=on))

    def evict(self, cause: Cause) -> None:
        for leg_id in list(self._legs):
            if leg := self._legs.get(leg_id):  # one leg's loss may have ended its siblings
                self.abort(leg_id)
                leg.on_lost(cause)

    def set_problem(self, source: str, problem: str | None) -> None:
        """A worker with a problem from any source is given nothing new."""
        self._problems[source] = problem
        before, self.problem = self.problem, next(filter(None, self._problems.values()), None)
        if self.problem != before:
            if self.problem:
                log.warning("The worker at %s is left out: %s", self.view.address, self.problem)
            self._on_change()

    async def run(self) -> None:
        while True:
            cause = Cause.DRAIN  # if it is the router that leaves
            try:
                cause = await self._connection.run(self._handle)
            except WrongSecret:
                self.set_problem("hello", "it wants another --worker-secret")
            finally:
                self._disconnect(Cause.DRAIN if self._state == pb.DRAINING else cause)
            await asyncio.sleep(_RETRY_SECONDS)

    def _handle(self, message: pb.ToRouter) -> None:
        if message.HasField("hello"):
            self._greet(message.hello, message.status)
        elif message.HasField("status"):
            self._take_status(message.status)
        if message.HasField("verdict"):
            verdict = message.verdict
            refusal = convert.refusal_from_wire(verdict.refusal) if verdict.HasField("refusal") else None
            if leg := self._end(verdict.id) if refusal or verdict.busy else self._legs.get(verdict.id):
                leg.on_verdict(refusal, busy=verdict.busy)
        if message.HasField("cache"):
            self._take_cache_update(message.cache)
        for output in map(convert.output_from_wire, message.outputs):
            if self._pending:  # from its first output on, the worker's own count covers it
                self._pending.pop(output.request_id, None)
            if leg := self._end(output.request_id) if output.finish else self._legs.get(output.request_id):
                leg.on_output(output)
        if message.HasField("status"):
            self._recount()

    def _end(self, leg_id: int) -> Leg | None:
        self._pending.pop(leg_id, None)
        return self._legs.pop(leg_id, None)

    def _greet(self, hello: pb.Hello, status: pb.Status) -> None:
        view, self.hello, was_connected, self.connected = self.view, hello, self.connected, True
        host, _ = split_address(view.address) or ("", 0)
        view.model = Model(hello.weights, hello.kv_namespace or hello.namespace)
        view.source = convert.source_from_wire(hello.source, host)
        view.split = Split(hello.tensor_parallel_size, hello.pipeline_parallel_size) if hello.first_role else None
        self._connection.send(pb.ToWorker(target_tpot=self._target_tpot))
        view.role, view.namespace, view.max_len, view.max_num_seqs = (
            hello.role,
            hello.namespace,
            hello.max_len,
            hello.max_num_seqs,
        )
        view.shares_cores, view.features = hello.shares_cores, features_offered(hello)
        self._take_status(status)
        self._recount()
        self.set_problem("hello", _find_problem(hello, self._model))
        if was_connected:
            log.info("The worker %r is now in the %s pool", hello.id, hello.role)
        elif self.ready:
            log.info("The worker %r joined", hello.id)
        self._on_change()

    def _take_status(self, status: pb.Status) -> None:
        self.stats = convert.stats_from_wire(status)
        if status.state != self._state:
            self._state = status.state
            self.set_problem("state", _STATE_PROBLEMS.get(status.state))
            if status.state == pb.STUCK:
                self.evict(Cause.FREEZE)

    def _recount(self) -> None:
        self.view.recount(self.stats, len(self._legs), self._pending.values())

    def _take_cache_update(self, update: pb.CacheUpdate) -> None:
        if update.number == 0:
            self.view.blocks, self._next_cache_number = BlockIndex(), 0
        if update.number == self._next_cache_number:
            self.view.blocks.update(update.stored, update.evicted)
            self._next_cache_number = update.number + 1
        elif self._next_cache_number is not None:  # one was lost, so wait for a new snapshot
            self._next_cache_number = None
            self._connection.send(pb.ToWorker(resend_cache=True))

    def _disconnect(self, cause: Cause) -> None:
        if self.connected:
            log.warning("The worker %r is gone (%s), with %d requests", self.hello.id, cause, len(self._legs))
        self.connected, self.stats, self._state, self.view.blocks = False, EngineStats(), pb.SERVING, BlockIndex()
        self.view.source = None
        self.set_problem("state", None)
        self._on_change()
        self.evict(cause)
        self._connection = self._connect()


def _find_problem(hello: pb.Hello, model: ServedModel) -> str | None:
    if hello.protocol != PROTOCOL_VERSION:
        return f"it speaks protocol {hello.protocol}, and this router {PROTOCOL_VERSION}"
    if hello.model != model.name:
        return f"it serves {hello.model!r}, not {model.name!r}; give both the same --served-model-name"
    if hello.tokenizer_digest != model.tokenizer_digest:
        return "its tokenizer.json differs from the router's"
    return hello.problem or None
