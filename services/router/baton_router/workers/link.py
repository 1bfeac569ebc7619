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
from baton.core.request import Adapter, EngineStats, Output, Request
from baton.rpc import PROTOCOL_VERSION, convert
from baton.rpc import worker_pb2 as pb
from baton.rpc.features import features_offered
from baton_router.errors import Cause, Unavailable
from baton_router.placement.index import BlockIndex
from baton_router.placement.snapshot import Model, Worker
from baton_router.workers.connection import Access, Connection, WrongSecret

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_STATE_PROBLEMS = {pb.DRAINING: "it is draining", pb.STUCK: "a step of its has passed --step-timeout"}
_WAYS_OUT = ("state", "discovery")


class Leg(Protocol):
    """Hears what becomes of one submit."""

    def on_verdict(self, refusal: InvalidRequest | None, *, busy: bool) -> None: ...

    def on_start(self, queue_seconds: float, load_seconds: float) -> None: ...

    def on_output(self, output: Output) -> None: ...

    def on_lost(self, cause: Cause) -> None: ...


class WorkerLink:
    def __init__(
        self,
        address: str,
        host_name: str,
        access: Access,
        on_hello: Callable[["WorkerLink"], None],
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
        self._on_hello, self._on_change = on_hello, on_change
        self._connect = partial(Connection, address, host_name, access)
        self._connection = self._connect()
        self._problems: dict[str, str | None] = {}
        self._state: int = pb.SERVING
        self._is_held = self._finishes = False
        self._readings: dict[int, asyncio.Future[pb.AdapterReading | None]] = {}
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
    def finishes(self) -> bool:
        """It is draining, and waits for `release`."""
        return self._is_held and self._finishes

    @property
    def usable(self) -> bool:
        """It is ready, or only on its way out."""
        is_sound = not any(problem for source, problem in self._problems.items() if source not in _WAYS_OUT)
        return (
            self.connected and is_sound and (self.finishes if self._state == pb.DRAINING else self._state == pb.SERVING)
        )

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
        if request.adapter:
            self.view.adapters = {*self.view.adapters, request.adapter.digest}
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

    def release(self) -> None:
        self._is_held = False
        self._connection.send(pb.ToWorker(hold=False))
        self._on_change()

    async def read_adapter(self, name: str, path: str) -> Adapter:
        """It raises the worker's refusal."""
        number, answered = next(self._leg_ids), asyncio.get_running_loop().create_future()
        self._readings[number] = answered
        asked = pb.AdapterReading(id=number, adapter=pb.Adapter(name=name, path=path))
        self._connection.send(pb.ToWorker(read_adapter=asked))
        if (answer := await answered) is None:
            raise Unavailable("A worker was lost while it read the adapter; try again.")
        if answer.HasField("refusal"):
            raise convert.refusal_from_wire(answer.refusal)
        return convert.adapter_from_wire(answer.adapter)

    def tell_adapter_changes(self, changes: pb.AdapterChanges) -> None:
        self._connection.send(pb.ToWorker(adapter_changes=changes))

    def set_target_tpot(self, seconds: float) -> None:
        self._connection.send(pb.ToWorker(target_tpot=seconds))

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
        for start in message.starts:
            if leg := self._legs.get(start.id):
                leg.on_start(start.queue_seconds, start.load_seconds)
        for output in map(convert.output_from_wire, message.outputs):
            if self._pending:  # from its first output on, the worker's own count covers it
                self._pending.pop(output.request_id, None)
            if leg := self._end(output.request_id) if output.finish else self._legs.get(output.request_id):
                leg.on_output(output)
        if message.HasField("status"):
            self._recount()
        elif message.HasField("adapter_read"):
            self._end_reading(message.adapter_read.id, message.adapter_read)

    def _end_reading(self, number: int, answer: pb.AdapterReading | None) -> None:
        if (answered := self._readings.pop(number, None)) and not answered.done():
            answered.set_result(answer)

    def _end(self, leg_id: int) -> Leg | None:
        self._pending.pop(leg_id, None)
        return self._legs.pop(leg_id, None)

    def _greet(self, hello: pb.Hello, status: pb.Status) -> None:
        view, self.hello, was_connected, old_role = self.view, hello, self.connected, self.view.role
        host, _ = split_address(view.address) or ("", 0)
        view.model = Model(hello.weights, hello.kv_namespace or hello.namespace, hello.tokenizer_digest)
        view.source = convert.source_from_wire(hello.source, host)
        view.split = Split(hello.tensor_parallel_size, hello.pipeline_parallel_size) if hello.first_role else None
        if not was_connected:
            self._is_held = True
            self._connection.send(pb.ToWorker(hold=True))
        view.role, view.namespace, view.max_len, view.max_num_seqs = (
            hello.role,
            hello.namespace,
            hello.max_len,
            hello.max_num_seqs,
        )
        view.shares_cores, view.features = hello.shares_cores, features_offered(hello)
        view.lora_modules = frozenset(adapter.digest for adapter in hello.adapters)
        view.loads_adapters = hello.loads_adapters
        self._on_hello(self)
        self.set_problem("hello", _find_problem(hello))
        self._take_status(status)
        self._recount()
        self.connected = True
        if was_connected and hello.role != old_role:
            log.info("The worker %r is now in the %s pool", hello.id, hello.role)
        elif self.ready and not was_connected:
            log.info("The worker %r joined", hello.id)
        self._on_change()

    def _take_status(self, status: pb.Status) -> None:
        self.stats = convert.stats_from_wire(status)
        if (status.state, status.finishes) != (self._state, self._finishes):
            self._state, self._finishes = status.state, status.finishes
            self.set_problem("state", _STATE_PROBLEMS.get(status.state))
            self._on_change()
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
        self.view.source, self._is_held, self._finishes = None, False, False
        for number in list(self._readings):
            self._end_reading(number, None)
        self.set_problem("state", None)
        self._on_change()
        self.evict(cause)
        self._connection = self._connect()


def _find_problem(hello: pb.Hello) -> str | None:
    if hello.protocol != PROTOCOL_VERSION:
        return f"it speaks protocol {hello.protocol}, and this router {PROTOCOL_VERSION}"
    return hello.problem or None
