"""The gRPC service: each router's submits and aborts go to the step loop, and each step's tokens go back."""

import asyncio
import hmac
import itertools
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import grpc

from baton.config.logs import log_request
from baton.core.errors import InvalidRequest
from baton.core.hashing import short_key
from baton.core.request import Finish, Output, Start
from baton.rpc import ROLE_SECONDS, SECRET_HEADER, convert
from baton.rpc import worker_pb2 as pb
from baton.rpc.adapter_changes import merged
from baton.rpc.features import FEATURES
from baton.worker.config import ROLES, WorkerConfig
from baton.worker.step_loop import StepLoop
from baton.worker.stream import RouterStream

log = logging.getLogger(__name__)

STATUS_SECONDS = 0.25
_GOES_ON = (Finish.HANDED_OFF, Finish.HANDED_BACK)


@dataclass(frozen=True)
class _Owner:
    stream: RouterStream
    router_id: int
    log_id: str
    lease: bool


class WorkerService:
    """Lives on the event loop. Routers may connect while the model loads, and are greeted when `open` is called."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._opened = asyncio.Event()
        self._engine_ids = itertools.count()
        self._owners: dict[int, _Owner] = {}
        self._streams: set[RouterStream] = set()
        # The engine's cache as routers have been told it, so that a snapshot never has to stop a step.
        self._cached: set[int] = set()
        self._draining = self._stopping = False
        self._readings: set[asyncio.Task[None]] = set()
        self._role_lapse: asyncio.TimerHandle | None = None

    @property
    def state(self) -> pb.State:
        if self._loop.step_seconds > self._config.step_timeout:
            return pb.STUCK
        return pb.DRAINING if self._draining else pb.SERVING

    def open(self, loop: StepLoop, hello: pb.Hello) -> None:
        hello.features.extend(sorted(FEATURES - loop.lacks))
        if loop.adapters:
            hello.adapters.extend(map(convert.adapter_to_wire, loop.adapters.listed.values()))
            hello.loads_adapters = loop.adapters.loads_at_run_time
        self._loop, self._hello = loop, hello
        if self._config.target_tpot:
            loop.set_target_tpot(self._config.target_tpot)
        self._opened.set()

    def drain(self) -> None:
        """Requests go back to their routers, but for those that a router holds here. A second call ends that too."""
        insists, self._draining = self._draining, True
        self._stop_unless_held(insists=insists)
        for stream in self._streams:
            stream.send(pb.ToRouter(status=self._status()))
        for engine_id, owner in list(self._owners.items()):
            if self._hands_back(owner.stream):
                self._loop.hand_back(engine_id)

    def close(self) -> None:
        self.publish([Output(engine_id, finish=Finish.HANDED_BACK) for engine_id in self._owners], {})
        for stream in self._streams:
            stream.outbox.put_nowait(None)

    async def Connect(self, commands: AsyncIterator[pb.ToWorker], context: Any) -> None:
        secret, given = self._config.worker_secret, dict(context.invocation_metadata()).get(SECRET_HEADER, b"")
        if secret and not hmac.compare_digest(given, secret.encode(errors="surrogateescape")):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong secret")
        await self._opened.wait()
        stream = RouterStream()
        stream.send(pb.ToRouter(hello=self._hello, status=self._status()))
        stream.send_snapshot(self._cached)
        self._streams.add(stream)
        helpers = [asyncio.create_task(self._read(commands, stream)), asyncio.create_task(self._report(stream))]
        try:
            with suppress(grpc.aio.InternalError):  # a write to a router that has gone
                while message := await stream.outbox.get():
                    await context.write(message)
        finally:
            self._streams.discard(stream)
            for task in helpers:
                task.cancel()
            for router_id in list(stream.engine_ids):
                self._abort(stream, router_id)
            self._stop_unless_held()

    def publish(self, outputs: list[Output], cache_changes: dict[bytes, bool], starts: Sequence[Start] = ()) -> None:
        """Send each router its share of a step, as one message."""
        shares: dict[RouterStream, list[pb.Output]] = defaultdict(list)
        started: dict[RouterStream, list[pb.Start]] = defaultdict(list)
        for start in starts:
            if owner := self._owners.get(start.request_id):
                started[owner.stream].append(convert.start_to_wire(start, owner.router_id))
        for output in outputs:
            if owner := self._owners.get(output.request_id):
                shares[owner.stream].append(convert.output_to_wire(output, owner.router_id))
                if output.finish:
                    self._forget(output.request_id, output.finish)
                    if not (owner.lease and output.finish in _GOES_ON):  # or else the abort that ends it is to come
                        del owner.stream.engine_ids[owner.router_id]
        stored = [short_key(block_hash) for block_hash, cached in cache_changes.items() if cached]
        evicted = [short_key(block_hash) for block_hash, cached in cache_changes.items() if not cached]
        self._cached.difference_update(evicted)
        self._cached.update(stored)
        # So that /fleet already shows a request's work when its client has the answer.
        status = self._status() if any(output.finish for output in outputs) else None
        for stream in self._streams if cache_changes else shares.keys() | started.keys():
            cache = stream.cache_update(stored, evicted) if cache_changes else None
            stream.send(pb.ToRouter(status=status, cache=cache, starts=started.get(stream), outputs=shares[stream]))

    async def _read(self, commands: AsyncIterator[pb.ToWorker], stream: RouterStream) -> None:
        try:
            async for command in commands:
                if command.HasField("submit"):
                    stream.send(pb.ToRouter(verdict=self._submit(stream, command.submit)))
                elif command.HasField("abort"):
                    self._abort(stream, command.abort)
                elif command.HasField("hand_back"):
                    if command.hand_back in stream.engine_ids:
                        self._loop.hand_back(stream.engine_ids[command.hand_back])
                elif command.set_role in ROLES:
                    self._set_role(command.set_role)
                elif command.target_tpot > 0:
                    self._loop.set_target_tpot(self._config.target_tpot or command.target_tpot)
                elif command.HasField("profile"):
                    self._loop.profile(command.profile)
                elif command.HasField("hold"):
                    stream.holds = command.hold
                    self._stop_unless_held()
                elif command.HasField("read_adapter"):
                    self._readings.add(task := asyncio.create_task(self._read_adapter(stream, command.read_adapter)))
                    task.add_done_callback(self._readings.discard)
                elif command.HasField("adapter_changes"):
                    self._take_adapter_changes(command.adapter_changes)
                elif command.resend_cache:
                    stream.send_snapshot(self._cached)
        finally:
            stream.outbox.put_nowait(None)

    async def _report(self, stream: RouterStream) -> None:
        """The heartbeat. It comes from here and not from the step loop, so a slow step does not look like a freeze."""
        while True:
            await asyncio.sleep(STATUS_SECONDS)
            if stream.outbox.qsize() < 100:  # reports must not pile up for a router that has stopped reading
                stream.send(pb.ToRouter(status=self._status()))

    def _submit(self, stream: RouterStream, submit: pb.Submit) -> pb.Verdict:
        if submit.may_refuse and len(self._owners) >= self._hello.max_num_seqs + self._config.max_waiting:
            return pb.Verdict(id=submit.id, busy=True)
        try:
            if submit.id in stream.engine_ids:
                raise InvalidRequest(f"The id {submit.id} is in use on this stream.", "id")
            request = convert.request_from_wire(submit)
            request = request if self._hello.HasField("source") else replace(request, source=None)
            self._loop.limits.check(request)
        except InvalidRequest as error:
            return pb.Verdict(id=submit.id, refusal=convert.refusal_to_wire(error))
        engine_id = stream.engine_ids[submit.id] = next(self._engine_ids)
        self._owners[engine_id] = _Owner(stream, submit.id, submit.log_id, submit.lease)
        log_request(submit.log_id, "leg accepted", tokens=len(request.token_ids), hand_off=request.hand_off)
        self._loop.add(replace(request, id=engine_id))
        if self._hands_back(stream):
            self._loop.hand_back(engine_id)
        return pb.Verdict(id=submit.id)

    def _hands_back(self, stream: RouterStream) -> bool:
        return self._stopping or (self._draining and not stream.holds)

    def _stop_unless_held(self, *, insists: bool = False) -> None:
        if self._draining and not self._stopping and (insists or not any(each.holds for each in self._streams)):
            self._stopping = True
            self._loop.stop()

    async def _read_adapter(self, stream: RouterStream, asked: pb.AdapterReading) -> None:
        answer = pb.AdapterReading(id=asked.id)
        try:
            if not self._loop.adapters:
                raise InvalidRequest("This worker was started without --enable-lora.")
            adapter = await asyncio.to_thread(self._loop.adapters.load, asked.adapter.name, asked.adapter.path)
            answer.adapter.CopyFrom(convert.adapter_to_wire(adapter))
        except InvalidRequest as error:
            answer.refusal.CopyFrom(convert.refusal_to_wire(error))
        except Exception:  # its router waits for an answer
            log.exception("Cannot read an adapter")
            answer.refusal.message = "The adapter could not be read; the worker's log has the cause."
        stream.send(pb.ToRouter(adapter_read=answer))

    def _take_adapter_changes(self, changes: pb.AdapterChanges) -> None:
        """It only passes them on. A request's adapter has a path, from which the engine reads it."""
        if (changes := merged(self._hello.adapter_changes, changes)) != self._hello.adapter_changes:
            self._hello.adapter_changes.CopyFrom(changes)
            self._greet_again()

    def _set_role(self, role: str) -> None:
        if self._role_lapse:
            self._role_lapse.cancel()
        if role != (first := self._hello.first_role):
            self._role_lapse = asyncio.get_running_loop().call_later(ROLE_SECONDS, self._set_role, first)
        if role != self._hello.role:
            log.info("It is now a %s worker", role)
            self._hello.role = role
            self._greet_again()

    def _greet_again(self) -> None:
        for stream in self._streams:
            stream.send(pb.ToRouter(hello=self._hello, status=self._status()))

    def _abort(self, stream: RouterStream, router_id: int) -> None:
        if (engine_id := stream.engine_ids.pop(router_id, None)) is not None:
            self._forget(engine_id, "aborted")
            self._loop.abort(engine_id)

    def _forget(self, engine_id: int, reason: str) -> None:
        if owner := self._owners.pop(engine_id, None):
            log_request(owner.log_id, "leg ended", reason=reason)

    def _status(self) -> pb.Status:
        status = convert.stats_to_wire(self._loop.stats)
        status.step_seconds, status.state = self._loop.step_seconds, self.state
        status.finishes = self._draining and not self._stopping
        return status
