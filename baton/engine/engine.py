"""The step: schedule, run, apply."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from baton.checkpoint.grammar import GrammarCompiler
from baton.core.cache_spec import BLOCK_SIZE
from baton.core.request import EngineStats, Finish, Limits, Output, Request
from baton.engine.compute_rate import ComputeRate
from baton.engine.connector.io_thread import IoThread
from baton.engine.connector.meta import ConnectorMeta
from baton.engine.connector.scheduler_side import SchedulerConnector
from baton.engine.connector.worker_side import WorkerConnector
from baton.engine.executor.interface import Executor
from baton.engine.profiler import Profiler
from baton.engine.runner import Step
from baton.engine.sampling.masks import MaskBuilder, Unmasked
from baton.engine.sampling.structured_output import StructuredOutputManager
from baton.engine.scheduler import Scheduler, SchedulerConfig
from baton.engine.sequence import Chunk, Samples
from baton.engine.speculation.speculator import Speculator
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
    queue_seconds: list[float]
    """How long each request that has just begun had waited."""


class Engine:
    """One thread drives it. Others may read its plain attributes, and set `wakeup`."""

    def __init__(
        self,
        executor: Executor,
        config: SchedulerConfig,
        *,
        vocab_size: int,
        grammars: GrammarCompiler,
        store: Store,
        namespace: str,
        speculator: Speculator | None,
        profiler: Profiler | None,
        overlaps: bool,
        failed_kernels: Sequence[str],
    ) -> None:
        """`start.start_engine` makes all these. If it `overlaps`, a step is launched before the last one is read."""
        self.limits, self.max_num_seqs = Limits(config.max_len, vocab_size), config.max_num_seqs
        self.grammars, self.namespace, self.failed_kernels = grammars, namespace, failed_kernels
        self.wakeup, self.profiler = threading.Event(), profiler
        self._executor, self._speculator, self._overlaps = executor, speculator, overlaps
        self._guides, self._masks = StructuredOutputManager(grammars, self.wakeup), MaskBuilder(self.wakeup)
        self._rate, self._prompt_rate = ComputeRate(), ComputeRate()
        self._store, self._lookups = store, IoThread("lookup", self.wakeup)
        self._transfers = WorkerConnector(store, executor.blocks, self._rate, self.wakeup)
        self._start_scheduling(config)
        self._launched: deque[Step] = deque()
        self._in_flight: _InFlight | None = None
        self._busy_since = 0.0
        self._handing_off: set[int] = set()
        self._idle = True
        self._queued_at: dict[int, float] = {}
        self._queue_seconds: deque[float] = deque(maxlen=4096)

    @property
    def has_requests(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting or self._handing_off or self._guides.waiting)

    @property
    def is_moving_kv(self) -> bool:
        return self._transfers.busy

    def add(self, request: Request) -> None:
        """The request must have passed `limits.check`, and have an id that is not in use."""
        (self._guides.submit if request.grammar else self._scheduler.add)(request)
        self._queued_at[request.id] = time.monotonic()

    def abort(self, request_id: int) -> None:
        self._scheduler.abort(request_id)
        self._guides.cancel(request_id)
        self._handing_off.discard(request_id)
        self._queued_at.pop(request_id, None)

    def reset(self) -> None:
        """Forget every request and cached block. After a step is cut short, blocks may be cached but not computed."""
        self._executor.discard(self._launched)
        self._launched.clear()
        self._transfers.start_load_kv(
            ConnectorMeta(cancelled_loads=[each.request.id for each in self._scheduler.running])
        )
        self._queued_at.clear()
        for request_id in list(self._guides.waiting):
            self._guides.cancel(request_id)
        self._masks.reset()
        self._in_flight = None
        self._start_scheduling(self._scheduler.config)

    def step(self) -> list[Output]:
        for request_id, num_tokens in self._transfers.get_finished():
            self._scheduler.finish_load(request_id, num_tokens)
        refused = self._admit_guided() if self._guides.waiting else []
        for sequence, failure in self._masks.plan(self._scheduler.running).items():
            self.abort(sequence.request.id)
            refused.append(Output(sequence.request.id, finish=failure))
        chunks = self._scheduler.schedule()
        meta = self._connector.build_connector_meta(chunks)
        self._transfers.start_load_kv(meta)
        self._idle = not (chunks or self._in_flight or self._launched)
        if not (self._in_flight or self._launched):
            self._busy_since = time.monotonic()
        for chunk in chunks if self._queued_at else ():
            if (queued_at := self._queued_at.pop(chunk.sequence.request.id, None)) is not None:
                self._queue_seconds.append(time.monotonic() - queued_at)

        # The device gets this step's forward pass before the host waits for the last step's tokens. They are needed
        # for the sample, though: penalties count them.
        if chunks:
            self._launch(chunks)
        self._transfers.wait_for_save(meta)
        outputs = self._land()
        if self._launched and (len(self._launched) == self._scheduler.config.stages or not chunks):
            step = self._launched.popleft()
            self._in_flight = _InFlight(step, self._masks.build(step.chunks), self._executor.sample(step))
        return refused + self._hold_handoffs(outputs if self._overlaps else self._land())

    def wait_for_work(self) -> None:
        """After a step that had nothing to do, sleep until `wakeup` is set or a transfer's deadline may have passed."""
        if self._idle:
            self.wakeup.wait(_DEADLINE_POLL_SECONDS if self.has_requests or self.is_moving_kv else _IDLE_SECONDS)
        self.wakeup.clear()

    def stats(self) -> EngineStats:
        stats = self._scheduler.stats()
        return replace(
            stats,
            waiting=stats.waiting + len(self._guides.waiting),
            kv_load_failures=self._transfers.load_failures,
            kv_save_failures=self._transfers.save_failures,
            kernel_fallbacks=len(self.failed_kernels),
            kv_bytes_loaded=self._transfers.bytes_loaded,
            kv_bytes_saved=self._transfers.bytes_saved,
            seconds_per_token=self._prompt_rate.seconds_for(1),
            seconds_per_loaded_token=self._transfers.seconds_per_loaded_token,
            store_failing=self._connector.is_failing or self._transfers.is_failing,
            **self._speculator.totals if self._speculator else {},
        )

    def take_events(self) -> EngineEvents:
        events = EngineEvents(self._scheduler.kv_cache.take_changes(), list(self._queue_seconds))
        self._queue_seconds.clear()
        return events

    def _start_scheduling(self, config: SchedulerConfig) -> None:
        kv_cache, block_bytes = config.make_cache_manager(), [blocks.block_bytes for blocks in self._executor.blocks]
        self._connector = SchedulerConnector(self._store, self.namespace, kv_cache, block_bytes, self._lookups)
        self._scheduler = Scheduler(config, kv_cache, self._connector)

    def _launch(self, chunks: list[Chunk]) -> None:
        if self._speculator:
            self._speculator.add_drafts(chunks, self._scheduler)
        self._launched.append(step := self._executor.forward(chunks))
        if self._speculator:
            self._speculator.proposer.observe(step)

    def _admit_guided(self) -> list[Output]:
        refused = []
        for request, guide in self._guides.collect():
            if isinstance(guide, Finish):
                del self._queued_at[request.id]
                refused.append(Output(request.id, finish=guide))
            else:
                self._scheduler.add(request, guide)
        return refused

    def _land(self) -> list[Output]:
        """Wait for the step in flight, if there is one, and apply its tokens."""
        flight, self._in_flight = self._in_flight, None
        if flight is None:
            return []
        step, samples, now = flight.step, flight.read(), time.monotonic()
        if self._speculator:
            self._speculator.learn(step, samples)
        self._rate.record(step.tokens, now - self._busy_since)
        if step.tokens >= BLOCK_SIZE * len(step.chunks) and not step.chunks[0].drafts:
            self._prompt_rate.record(step.tokens, now - self._busy_since)
        self._busy_since = now
        if self.profiler:
            self.profiler.count_step()
        if (unmasked := flight.unmasked).failed or unmasked.late:
            samples = replace(samples, failed={**samples.failed, **unmasked.failed}, late=unmasked.late)
        return self._scheduler.apply(samples)

    def _hold_handoffs(self, outputs: list[Output]) -> list[Output]:
        """A handoff's token goes out at once, but its leg ends only when the store has its KV."""
        for output in outputs:
            if output.finish is Finish.HANDED_OFF:
                self._handing_off.add(output.request_id)
                output.finish = None
        saved = self._handing_off - self._transfers.saving()
        self._handing_off -= saved
        return outputs + [Output(request_id, finish=Finish.HANDED_OFF) for request_id in sorted(saved)]
