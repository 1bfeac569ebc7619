"""The step: schedule, run, apply."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from baton.checkpoint.grammar import GrammarCompiler
from baton.core.errors import InvalidRequest
from baton.core.request import EngineStats, Finish, Limits, Output, Request, Start
from baton.engine.adapters.library import AdapterLibrary, AdapterWeights
from baton.engine.compute_rate import ComputeRate
from baton.engine.connector.handoffs import Handoffs, progress
from baton.engine.connector.meta import ConnectorMeta
from baton.engine.connector.scheduler_side import SchedulerConnector
from baton.engine.connector.worker_side import WorkerConnector
from baton.engine.executor.interface import Executor
from baton.engine.profiler import Profiler
from baton.engine.runner import Step
from baton.engine.sampling.guide import Guide
from baton.engine.sampling.masks import MaskBuilder, Unmasked
from baton.engine.sampling.structured_output import StructuredOutputManager
from baton.engine.scheduler import Scheduler, SchedulerConfig
from baton.engine.sequence import Chunk, Samples
from baton.engine.speculation.speculator import Speculator
from baton.engine.transfer.setup import Transfers
from baton.stores.interface import Store

_DEADLINE_POLL_SECONDS = 0.05
# Even an idle engine steps now and then, so that what it reports of the store stays fresh.
_IDLE_SECONDS = 0.5


@dataclass(frozen=True)
class _InFlight:
    """A step that has been sampled, and whose tokens have not been read."""

    step: Step
    unmasked: Unmasked
    read: Callable[[], Samples]


@dataclass(frozen=True)
class EngineEvents:
    """What has happened, besides tokens, since it was last asked for."""

    cache_changes: dict[bytes, bool]
    starts: list[Start]


@dataclass(slots=True)
class _Wait:
    """Of a request that has not had a step yet."""

    since: float
    load_began: float = 0
    load_seconds: float = 0


class Engine:
    """One thread drives it. Others may read its plain attributes, and set `wakeup`."""

    def __init__(
        self,
        executor: Executor,
        config: SchedulerConfig,
        *,
        limits: Limits,
        adapters: AdapterLibrary | None,
        grammars: GrammarCompiler,
        store: Store,
        transfers: Transfers | None,
        namespace: str,
        speculator: Speculator | None,
        profiler: Profiler | None,
        overlaps: bool,
        failed_kernels: Sequence[str],
    ) -> None:
        """`start.start_engine` makes all these. If it `overlaps`, a step is launched before the last one is read."""
        self.limits, self.adapters, self.max_num_seqs = limits, adapters, config.max_num_seqs
        offered = {"adapter": adapters, "images": executor.runner.images, "pooling": limits.pools}
        self.lacks = frozenset(name for name, has in offered.items() if not has)
        """The fields of a request that it cannot heed."""
        self._refused: list[Output] = []
        self.grammars, self.namespace, self.failed_kernels = grammars, namespace, failed_kernels
        self.wakeup, self.profiler = threading.Event(), profiler
        self._executor, self._speculator, self._overlaps = executor, speculator, overlaps
        self._guides, self._masks = StructuredOutputManager(grammars, self.wakeup), MaskBuilder(self.wakeup)
        self._rate = ComputeRate()
        self.source = transfers.source if transfers else None
        self._mover = transfers.mover if transfers else None
        for server in transfers.servers if transfers else ():
            weakref.finalize(self, server.close)
        self._transfers = WorkerConnector(self._mover, store, self._rate, self.wakeup)
        self._start_scheduling(config)
        self._launched: deque[Step] = deque()
        self._in_flight: _InFlight | None = None
        self._busy_since = self._streamed_at = 0.0
        self._ticks_in_flight: deque[int] = deque()
        self._idle = True
        self._waits: dict[int, _Wait] = {}
        self._starts: deque[Start] = deque(maxlen=4096)

    @property
    def has_requests(self) -> bool:
        scheduler = self._scheduler
        outside = self._handoffs.held or self._guides.waiting or self._refused
        return bool(scheduler.running or scheduler.waiting or scheduler.ended or outside)

    @property
    def is_moving_kv(self) -> bool:
        return bool(self._transfers.busy or self._handoffs.leases)

    def set_target_tpot(self, seconds: float) -> None:
        self._scheduler.pace.target = seconds

    def add(self, request: Request, arrived: float | None = None) -> None:
        """The request must have passed `limits.check`, and have an id that is not in use."""
        if not request.load_only:
            self._waits[request.id] = _Wait(arrived or time.monotonic())
        (self._guides.submit if request.grammar else self._schedule)(request)

    def abort(self, request_id: int) -> None:
        """It also ends the lease of a leg that has finished."""
        self._scheduler.abort(request_id)
        self._guides.cancel(request_id)
        self._handoffs.forget(request_id)
        self._waits.pop(request_id, None)

    def hand_back(self, request_id: int) -> None:
        """Stop it, so that it can go on elsewhere. A later step says when its KV can be had."""
        if request := self._guides.cancel(request_id):
            self._scheduler.ended.append((request, Finish.HANDED_BACK))
        self._scheduler.hand_back(request_id)
        self._waits.pop(request_id, None)

    def reset(self) -> None:
        """Forget every request and cached block. After a step is cut short, blocks may be cached but not computed."""
        self._executor.discard(self._launched)
        self._launched.clear()
        self._ticks_in_flight.clear()
        self._transfers.start_load_kv(ConnectorMeta([each.request.id for each in self._scheduler.running]), 0)
        self._waits.clear()
        self._refused.clear()
        for request_id in list(self._guides.waiting):
            self._guides.cancel(request_id)
        self._masks.reset()
        self._in_flight = None
        self._start_scheduling(self._scheduler.config)

    def step(self) -> list[Output]:
        ticks = self._scheduler.kv_cache.ticks
        ticks.now += 1
        for request_id, num_tokens in self._transfers.get_finished():
            self._scheduler.finish_load(request_id, num_tokens)
            if wait := self._waits.get(request_id):
                wait.load_seconds += time.monotonic() - wait.load_began
        for request, guide in self._guides.collect() if self._guides.waiting else ():
            self._schedule(request, guide)
        refused, self._refused = self._refused, []
        for sequence, failure in self._masks.plan(self._scheduler.running).items():
            self.abort(sequence.request.id)
            refused.append(Output(sequence.request.id, finish=failure))
        chunks = self._scheduler.schedule()
        meta = self._connector.build_connector_meta(chunks)
        self._move_kv(meta, launches=bool(chunks))
        self._idle = not (chunks or self._in_flight or self._launched)
        self._streamed_at *= not self._idle
        if not (self._in_flight or self._launched):
            self._busy_since = time.monotonic()
        for chunk in chunks if self._waits else ():
            if wait := self._waits.pop(request_id := chunk.sequence.request.id, None):
                self._starts.append(Start(request_id, time.monotonic() - wait.since, wait.load_seconds))

        # The device gets this step's forward pass before the host waits for the last step's tokens. They are needed
        # for the sample, though: penalties count them.
        if chunks:
            self._launch(chunks)
        outputs = self._land()
        if self._launched and (len(self._launched) == self._scheduler.config.stages or not chunks):
            self._sample(self._launched.popleft())
        if not self._overlaps:
            outputs += self._land()
        self._move_kv(self._connector.build_connector_meta([]), launches=False)
        self._handoffs.hold(self._transfers.saves_begun)
        ended = self._handoffs.take_ended(self._transfers.saves_ended, time.monotonic())
        self._idle &= not ended
        return refused + outputs + ended

    def wait_for_work(self) -> None:
        """After a step that had nothing to do, sleep until `wakeup` is set or a transfer's deadline may have passed."""
        if self._idle:
            self.wakeup.wait(_DEADLINE_POLL_SECONDS if self.has_requests or self.is_moving_kv else _IDLE_SECONDS)
        self.wakeup.clear()

    def stats(self) -> EngineStats:
        stats, others = self._scheduler.stats(), self._transfers.stats()
        others.update(self._speculator.totals if self._speculator else {})
        return replace(
            stats,
            waiting=stats.waiting + len(self._guides.waiting),
            adapters=tuple(self._executor.runner.adapters.slots),
            kernel_fallbacks=len(self.failed_kernels),
            **others,
        )

    def take_events(self) -> EngineEvents:
        events = EngineEvents(self._scheduler.kv_cache.take_changes(), list(self._starts))
        self._starts.clear()
        return events

    def _start_scheduling(self, config: SchedulerConfig) -> None:
        kv_cache = config.make_cache_manager()
        self._connector = SchedulerConnector(self._transfers, self.namespace, kv_cache, self._transfers.block_bytes)
        self._scheduler = Scheduler(config, kv_cache, self._connector)
        self._handoffs = Handoffs(self._scheduler)
        if self._mover:
            self._mover.blocks.kv_cache = kv_cache

    def _move_kv(self, meta: ConnectorMeta, *, launches: bool) -> None:
        ticks, in_flight = self._scheduler.kv_cache.ticks, self._ticks_in_flight
        in_flight.extend([ticks.now] * launches)
        ticks.landed = in_flight[0] - 1 if in_flight else ticks.now
        if meta.loads or meta.saves or self._transfers.busy:
            for load in meta.loads:
                if wait := self._waits.get(load.request_id):
                    wait.load_began = time.monotonic()
            self._transfers.start_load_kv(meta, ticks.now)
            self._transfers.wait_for_save(meta, ticks.now)
            self._transfers.advance(ticks.landed)

    def _launch(self, chunks: list[Chunk]) -> None:
        if self._speculator:
            self._speculator.add_drafts(chunks, self._scheduler)
        self._launched.append(step := self._executor.forward(chunks))
        if self._speculator:
            self._speculator.proposer.observe(step)

    def _sample(self, step: Step) -> None:
        if self._speculator:
            self._speculator.proposer.read_drafts(step.chunks)
        self._in_flight = _InFlight(step, self._masks.build(step.chunks), self._executor.sample(step))
        if self._speculator:
            self._speculator.proposer.learn(step)

    def _schedule(self, request: Request, guide: Guide | Finish | None = None) -> None:
        if isinstance(guide, Finish):
            self._refuse(Output(request.id, finish=guide))
            return
        try:
            adapter = None if request.load_only else self._prepare(request)
        except InvalidRequest as error:
            self._refuse(Output(request.id, finish=Finish.REFUSED, refusal=str(error)))
        else:
            self._scheduler.add(request, guide).adapter = adapter

    def _prepare(self, request: Request) -> AdapterWeights | None:
        """Check its images, and find its adapter."""
        if lacking := next((name for name in sorted(self.lacks) if getattr(request, name)), None):
            raise InvalidRequest(f"This engine was started without support for the request's {lacking}.")
        if images := self._executor.runner.images:
            for image in request.images:
                images.tower.check(image)
        return self.adapters.weights(request.adapter) if self.adapters and request.adapter else None

    def _refuse(self, output: Output) -> None:
        self._waits.pop(output.request_id, None)
        self._refused.append(output)

    def _land(self) -> list[Output]:
        """Wait for the step in flight, if there is one, and apply its tokens."""
        flight, self._in_flight = self._in_flight, None
        if flight is None:
            return []
        step, samples, now = flight.step, flight.read(), time.monotonic()
        if self._speculator:
            self._speculator.record(step, samples)
        self._ticks_in_flight.popleft()
        if step.is_typical:
            self._rate.record(step.tokens, now - self._busy_since)
        sizes = {each.end - each.start for each in step.chunks}
        streams = 1 in sizes
        if max(sizes) > 1 and step.is_typical:
            self._scheduler.pace.record([(c.start, c.start + c.size) for c in step.chunks], now - self._busy_since)
        if self._streamed_at and streams and step.is_typical:
            self._scheduler.pace.record_gaps(now - self._streamed_at)
        self._busy_since, self._streamed_at = now, now * streams
        if self.profiler:
            self.profiler.count_step()
        if (unmasked := flight.unmasked).failed or unmasked.late:
            samples = replace(samples, failed={**samples.failed, **unmasked.failed}, late=unmasked.late)
        return self._scheduler.apply(samples) + progress(step.chunks)
