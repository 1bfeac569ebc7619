"""One worker: an engine's step loop, and what a router knows of it."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

from baton.core.cache_spec import BLOCK_SIZE
from baton.core.hashing import short_key
from baton.core.request import EngineStats, Finish, Output, Request
from baton.core.step_cost import Shape
from baton.engine.compute_rate import ComputeRate
from baton.engine.connector.scheduler_side import SchedulerConnector
from baton.engine.scheduler import Scheduler, SchedulerConfig
from baton.engine.sequence import Chunk, Samples
from baton.stores.interface import NO_STORE
from baton_planner.sim.stepping import Run, steady_steps, token_of
from baton_planner.sim.store_link import ImmediateIo, StoreLink
from baton_planner.sim.world import World
from baton_router.placement.snapshot import Worker

# What a worker says of its store changes with time alone.
_HEARTBEAT_SECONDS = 5


class Listener(Protocol):
    def on_first_token(self, output: Output) -> None: ...

    def on_leg_end(self, request_id: int, generated: int) -> None:
        """`generated` counts the whole answer so far."""


class SimWorker:
    def __init__(self, name: str, role: str, gpus: int, budget: int, world: World, listener: Listener) -> None:
        setup, kind, pools = world.setup, world.setup.kinds[gpus], world.pools(gpus)
        self._world, self._clock, self._machine, self._listener = world, world.clock, world.machine, listener
        self._size, self._cost, self._windows = world.block_size, world.machine.when_serving(kind.cost), kind.windows
        max_len = min(setup.max_len, pools[0].num_blocks * self._size)
        max_num_seqs = min(setup.tuning.max_num_seqs, budget)
        store, namespace = (world.store, "store") if world.store.size_bytes else (NO_STORE, "")
        self.view = Worker(address=name, role=role, namespace=namespace, max_len=max_len, max_num_seqs=max_num_seqs)
        self.view.shares_cores = world.machine.is_shared
        self.connected, self.gpus, self.busy_seconds = True, gpus, 0.0
        self._awake, self._rate, self._prompt_rate = False, ComputeRate(), ComputeRate()
        config = SchedulerConfig(
            pools=pools, max_len=max_len, token_budget=budget, max_num_seqs=max_num_seqs, block_size=self._size
        )
        kv_cache = config.make_cache_manager()
        self._connector = SchedulerConnector(store, "", kv_cache, world.block_bytes, ImmediateIo())
        self._scheduler = Scheduler(config, kv_cache, self._connector)
        self._link = StoreLink(world, self._rate, self._on_load_end)
        # A GPU's next step is scheduled while this one runs, so news must wait for the one after.
        self._overlaps = setup.device == "cuda"
        self._inbox: deque[tuple[float, Callable[[], None]]] = deque()
        self._run: Run | None = None
        self._legs: set[int] = set()
        self._queued: dict[int, int] = {}
        """The uncached tokens of each leg that has no output yet."""
        self._report: EngineStats | None = None
        self._reported_at = 0.0

    @property
    def stats(self) -> EngineStats:
        """With the tokens so far of a jump that is under way."""
        report, run = self.refresh(), self._run
        if not run or run.steps == 1:
            return report
        unseen = (run.steps_until(self._clock.now) - 1) * len(run.chunks)
        return replace(report, generated_tokens=report.generated_tokens + unseen)

    def refresh(self) -> EngineStats:
        """Bring the view up to date. It is done on demand, since most steps have no placement after them."""
        if self._report is None or self._clock.now > self._reported_at + _HEARTBEAT_SECONDS:
            self._reported_at = self._clock.now
            self._report = replace(
                self._scheduler.stats(),
                seconds_per_token=self._prompt_rate.seconds_for(1),
                seconds_per_loaded_token=self._link.seconds_per_loaded_token,
                store_failing=self._link.is_failing,
            )
            self.view.recount(self._report, len(self._legs), sum(self._queued.values()), self._size)
            if changes := self._scheduler.kv_cache.take_changes().items():
                stored = [short_key(each) for each, cached in changes if cached]
                self.view.blocks.update(stored, [short_key(each) for each, cached in changes if not cached])
        return self._report

    def submit(self, request: Request, hashes: list[bytes], cached: int, loaded: int) -> None:
        uncached = len(request.token_ids) - cached - loaded
        self._legs.add(request.id)
        self._queued[request.id] = uncached
        self.view.count_leg(uncached, loaded, self._size)
        self._post(partial(self._scheduler.add, request, block_hashes=hashes))

    def drain(self) -> None:
        """At the end of this step it hands back its requests, each when the store has its blocks."""
        self._post(self._hand_back)

    def _interrupt(self) -> None:
        """End a jump at the first step that could hear of something that happens now."""
        if (run := self._run) and (steps := run.steps_until(self._clock.now) + self._overlaps) < run.steps:
            run.steps = steps
            self._clock.at(run.end_of(steps), partial(self._end, run))

    def wake(self) -> None:
        self._awake = True
        self._clock.after(0, partial(self._begin, self._clock.now))

    def _post(self, command: Callable[[], None]) -> None:
        self._inbox.append((self._clock.now, command))
        self._interrupt()
        if not self._awake:
            self.wake()

    def _on_load_end(self) -> None:
        self._post(partial(self._finish_loads, self._clock.now))

    def _finish_loads(self, until: float) -> None:
        for request_id, tokens in self._link.take_finished(until):
            self._scheduler.finish_load(request_id, tokens)

    def _begin(self, scheduled_at: float) -> None:
        if not self._machine.take_turn(self):
            return None
        while self._inbox and self._inbox[0][0] <= scheduled_at:
            self._inbox.popleft()[1]()
        waiting = len(self._scheduler.waiting)
        chunks, self._report, now = self._scheduler.schedule(), None, self._clock.now
        meta = self._connector.build_connector_meta(chunks)
        self._link.start_loads(meta)
        if not chunks:
            self._awake = bool(self._inbox)
            return self._begin(now) if self._awake else self._machine.end_turn()
        # After a preemption, the next step may admit what this one did not.
        is_left_alone = not (self._inbox or self._machine.is_shared or len(self._scheduler.waiting) > waiting)
        steps = steady_steps(self._scheduler, chunks, self._windows) if self._world.jumps and is_left_alone else 1
        shape, start = self._shape(chunks), max(now, self._machine.copies_until)
        full = sum(window.bytes_share for window in self._windows for each in chunks if each.end >= window.size)
        growth = self._cost.per_context_token * (len(chunks) - full)
        run = self._run = Run(chunks, meta.saves, shape.tokens, start, self._cost(shape), growth, steps)
        return self._clock.at(run.end_of(steps), partial(self._end, run))

    def _shape(self, chunks: list[Chunk]) -> Shape:
        spans = []
        for chunk in chunks:
            start, end = chunk.start, chunk.end
            if end - start > 1 and end - start <= self._size and chunk.sequence.num_generated:
                start = max(start, (end - 1) // BLOCK_SIZE * BLOCK_SIZE)  # with real blocks, it would have loaded more
            spans.append((start, end))
        return Shape.of(spans, sum([chunk.samples for chunk in chunks]), self._windows)

    def _end(self, run: Run) -> None:
        if run is not self._run:  # it was cut short, and has ended already
            return
        self._run, self._report, now, chunks = None, None, self._clock.now, run.chunks
        self.busy_seconds += now - run.start
        self._rate.record(run.steps * run.tokens, now - run.start)
        if run.steps > 1:
            chunks = [
                self._scheduler.repeat(each, token_of(each.sequence.request.id), run.steps - 1) for each in chunks
            ]
            run.saves += self._connector.build_connector_meta(chunks).saves
        elif run.tokens >= BLOCK_SIZE * len(chunks):
            self._prompt_rate.record(run.tokens, now - run.start)
        if run.saves:
            self._link.start_saves(run.saves)
        sampled = [chunk.sequence for chunk in chunks if chunk.samples]
        outputs = self._scheduler.apply(Samples(sampled, [token_of(each.request.id) for each in sampled]))
        for sequence, output in zip(sampled, outputs, strict=True):
            if self._queued.pop(output.request_id, None) is not None and sequence.num_generated == 1:
                self._listener.on_first_token(output)
            if output.finish:
                self._end_leg(output.request_id, sequence.num_generated, waits=output.finish is Finish.HANDED_OFF)
        self._machine.end_turn()
        self._begin(run.end_of(run.steps - 1) if self._overlaps else now)

    def _hand_back(self) -> None:
        for sequence in [*self._scheduler.running, *self._scheduler.waiting]:
            self._scheduler.abort(sequence.request.id)
            self._end_leg(sequence.request.id, sequence.num_generated, waits=True)

    def _end_leg(self, request_id: int, generated: int, *, waits: bool) -> None:
        def tell() -> None:
            self._legs.remove(request_id)
            self._queued.pop(request_id, None)
            self._report = None
            self._listener.on_leg_end(request_id, generated)

        self._clock.at(max(self._clock.now, waits * self._link.saved_at), tell)
