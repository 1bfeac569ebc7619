"""One worker: an engine's step loop, and what a router knows of it."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from baton.core.cache_spec import BLOCK_SIZE
from baton.core.hashing import short_key
from baton.core.parallel import Split
from baton.core.request import EngineStats, Output, Request, Source
from baton.core.step_cost import Shape
from baton.engine.compute_rate import ComputeRate
from baton.engine.connector.handoffs import LEASE_SECONDS, Handoffs, progress
from baton.engine.connector.scheduler_side import SchedulerConnector
from baton.engine.scheduler import Scheduler, SchedulerConfig
from baton.engine.sequence import Chunk, Samples
from baton_planner.sim.stepping import Run, steady_steps, token_of
from baton_planner.sim.transfers import SimTransfers
from baton_planner.sim.world import World
from baton_router.placement.snapshot import Model, Worker

# What a worker says of its links changes with time alone.
_HEARTBEAT_SECONDS = 5


@dataclass(slots=True)
class Tally:
    """An answer so far, across its legs."""

    tokens: int = 0
    last_token_at: float = math.inf
    longest_gap: float = 0.0


class Listener(Protocol):
    def on_progress(self, output: Output) -> None: ...

    def on_first_output(self, output: Output) -> None:
        """A leg's first token."""

    def on_leg_end(self, request_id: int) -> None: ...


class SimWorker:
    def __init__(self, name: str, role: str, gpus: int, chunk: int | None, world: World, listener: Listener) -> None:
        setup, kind, pools = world.setup, world.setup.kinds[gpus], world.pools(gpus)
        self._world, self._clock, self._machine, self._listener = world, world.clock, world.machine, listener
        self._size, self._cost, self._windows = world.block_size, world.machine.when_serving(kind.cost), kind.windows
        max_len, budget = min(setup.max_len, pools[0].num_blocks * self._size), chunk or setup.token_budget
        max_num_seqs, split = min(setup.tuning.max_num_seqs, budget), Split(gpus)
        self.view = Worker(
            address=name,
            role=role,
            namespace="store" if world.store.size_bytes else "",
            model=Model("weights", "store"),
            source=None if setup.tuning.kv_transfer == "store" else Source((name,), split),
            split=split,
            max_len=max_len,
            max_num_seqs=max_num_seqs,
            shares_cores=world.machine.is_shared,
        )
        self.connected, self.gpus, self.busy_seconds = True, gpus, dict.fromkeys(("prefill", "decode"), 0.0)
        self.first_role = role
        self.legs: dict[int, Tally] = {}
        self._awake, self._rate = False, ComputeRate()
        config = SchedulerConfig(
            pools=pools,
            max_len=max_len,
            token_budget=budget,
            max_num_seqs=max_num_seqs,
            block_size=self._size,
        )
        kv_cache = config.make_cache_manager()
        self._transfers = world.peers[name] = SimTransfers(world, gpus, kv_cache, self._rate, self._on_transfer_end)
        self._connector = SchedulerConnector(self._transfers, "", kv_cache, world.block_bytes)
        self._scheduler = Scheduler(config, kv_cache, self._connector)
        self._handoffs, self._ticks = Handoffs(self._scheduler), kv_cache.ticks
        self._scheduler.pace.target = world.target_tpot
        # A GPU's next step is scheduled while this one runs, so news must wait for the one after.
        self._overlaps = setup.device == "cuda"
        self._inbox: deque[tuple[float, Callable[[], object]]] = deque()
        self._run: Run | None = None
        self._pending: dict[int, tuple[int, int]] = {}
        """The tokens to compute and to load of each leg that has no output yet."""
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
            now = self._reported_at = self._clock.now
            self._report = replace(
                self._scheduler.stats(),
                seconds_per_loaded_token=self._transfers.load_rate.seconds_per_token(now),
                seconds_per_pulled_token=self._transfers.pull_rate.seconds_per_token(now),
                store_failing=self._transfers.is_failing,
            )
            self.view.recount(self._report, len(self.legs), self._pending.values(), self._size)
            if changes := self._scheduler.kv_cache.take_changes().items():
                stored = [short_key(each) for each, cached in changes if cached]
                self.view.blocks.update(stored, [short_key(each) for each, cached in changes if not cached])
        return self._report

    def submit(self, request: Request, hashes: list[bytes], cached: int, loaded: int, tally: Tally) -> None:
        uncached = len(request.token_ids) - cached - loaded
        self.legs[request.id], self._pending[request.id] = tally, (uncached, loaded)
        self.view.count_leg(uncached, loaded, self._size)
        self._post(partial(self._scheduler.add, request, block_hashes=hashes))

    def hand_back(self, request_id: int) -> None:
        self._post(partial(self._scheduler.hand_back, request_id))

    def end_lease(self, request_id: int) -> None:
        self._post(partial(self._end_lease, request_id))

    def wake(self) -> None:
        self._awake = True
        self._clock.after(0, partial(self._begin, self._clock.now))

    def _end_lease(self, request_id: int) -> None:
        self._handoffs.forget(request_id)
        self._scheduler.abort(request_id)

    def _post(self, command: Callable[[], object]) -> None:
        self._inbox.append((self._clock.now, command))
        # End a jump at the first step that could hear of it.
        if (run := self._run) and (steps := run.steps_until(self._clock.now) + self._overlaps) < run.steps:
            run.steps = steps
            self._clock.at(run.end_of(steps), partial(self._end, run))
        if not self._awake:
            self.wake()

    def _on_transfer_end(self) -> None:
        self._post(partial(self._finish_loads, self._clock.now))

    def _finish_loads(self, until: float) -> None:
        for request_id, tokens in self._transfers.take_finished(until):
            self._scheduler.finish_load(request_id, tokens)

    def _begin(self, scheduled_at: float) -> None:
        now = self._clock.now
        if not self._machine.take_turn(self):
            return None
        while self._inbox and self._inbox[0][0] <= scheduled_at:
            self._inbox.popleft()[1]()
        self._end_legs()
        waiting, self._ticks.now = len(self._scheduler.waiting), self._ticks.now + 1
        chunks, self._report = self._scheduler.schedule(), None
        meta = self._connector.build_connector_meta(chunks)
        self._transfers.start_loads(meta)
        if not chunks:
            self._ticks.landed = self._ticks.now
            if meta.saves:
                self._transfers.start_saves(meta.saves)
            if self._scheduler.ended or self._inbox:
                return self._begin(now)
            if self._scheduler.waiting and self._handoffs.leases:
                self._clock.after(LEASE_SECONDS, self._on_transfer_end)
            self._awake = False
            return self._machine.end_turn()
        # After a preemption, the next step may admit what this one did not.
        has_news = self._inbox or self._scheduler.ended or len(self._scheduler.waiting) > waiting
        jumps = self._world.jumps and not (has_news or self._machine.is_shared)
        steps = steady_steps(self._scheduler, chunks, self._windows) if jumps else 1
        spans, start = self._spans(chunks), max(now, self._machine.copies_until)
        shape = Shape.of(spans, sum([chunk.samples for chunk in chunks]), self._windows)
        full = sum(window.bytes_share for window in self._windows for each in chunks if each.end >= window.size)
        growth = self._cost.per_context_token * (len(chunks) - full)
        run = self._run = Run(chunks, spans, meta.saves, shape.tokens, start, self._cost(shape), growth, steps)
        return self._clock.at(run.end_of(steps), partial(self._end, run))

    def _spans(self, chunks: list[Chunk]) -> list[tuple[int, int]]:
        spans = []
        for chunk in chunks:
            start, end = chunk.start, chunk.end
            if end - start > 1 and end - start <= self._size and chunk.sequence.num_generated:
                start = max(start, (end - 1) // BLOCK_SIZE * BLOCK_SIZE)  # with real blocks, it would have loaded more
            spans.append((start, end))
        return spans

    def _end(self, run: Run) -> None:
        if run is not self._run:  # it was cut short, and has ended already
            return
        self._run, self._report, now, chunks = None, None, self._clock.now, run.chunks
        self.busy_seconds[self.view.role] += now - run.start
        self._rate.record(run.steps * run.tokens, now - run.start)
        if any(each.end - each.start == 1 for each in chunks):
            self._scheduler.pace.record_gaps(now - run.start, run.steps)
        if run.steps > 1:
            repeat = self._scheduler.repeat
            chunks = [repeat(each, token_of(each.sequence.request.id), run.steps - 1) for each in chunks]
            run.saves += self._connector.build_connector_meta(chunks).saves
        elif run.tokens > len(chunks):
            self._scheduler.pace.record(run.spans, now - run.start)
        sampled = [chunk.sequence for chunk in chunks if chunk.samples]
        outputs = self._scheduler.apply(Samples(sampled, [token_of(each.request.id) for each in sampled]))
        self._ticks.landed = self._ticks.now
        if saves := run.saves + self._connector.build_connector_meta([]).saves:
            self._transfers.start_saves(saves)
        self._tell(run, outputs)
        for output in progress(chunks) if len(sampled) < len(chunks) else ():
            self._pending.pop(output.request_id, None)
            self._listener.on_progress(output)
        self._end_legs()
        self._machine.end_turn()
        self._begin(run.end_of(run.steps - 1) if self._overlaps else now)

    def _tell(self, run: Run, outputs: list[Output]) -> None:
        now, first_end, steps = self._clock.now, run.end_of(1), run.steps
        last_step = now - run.end_of(steps - 1) if steps > 1 else 0
        for output in outputs:
            tally = self.legs[output.request_id]
            tally.longest_gap = max(tally.longest_gap, first_end - tally.last_token_at, last_step)
            tally.tokens, tally.last_token_at = tally.tokens + steps, now
            if self._pending.pop(output.request_id, None) or tally.tokens == 1:
                self._listener.on_first_output(output)
            if output.finish:
                self._end_leg(output.request_id)

    def _end_legs(self) -> None:
        handoffs, transfers = self._handoffs, self._transfers
        if self._scheduler.ended or handoffs.held or handoffs.leases:
            handoffs.hold(transfers.saves_begun)
            for output in handoffs.take_ended(transfers.saves_ended, self._clock.now):
                self._end_leg(output.request_id)
            transfers.awaited_saves = max((each.saves for each in handoffs.held.values()), default=0)

    def _end_leg(self, request_id: int) -> None:
        def tell() -> None:
            del self.legs[request_id]
            self._pending.pop(request_id, None)
            self._report = None
            self._listener.on_leg_end(request_id)

        self._clock.after(0, tell)
