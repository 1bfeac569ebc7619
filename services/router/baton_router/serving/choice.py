"""One choice of a request: a run of legs, each of which starts from the tokens so far."""

import math
import secrets
import time
from dataclasses import InitVar, dataclass, field, replace
from typing import Protocol

from baton.config.logs import log_request
from baton.core.cache_spec import BLOCK_SIZE
from baton.core.errors import InvalidRequest
from baton.core.hashing import extend_block_hashes, short_key
from baton.core.request import GRAMMAR_MESSAGES, NOT_FINITE_MESSAGE, RULED_OUT_MESSAGE, Finish, Output, Request
from baton.rpc.features import LARGE_GRAMMARS, features_used
from baton.text.answer import Answer, Delta
from baton_router import metrics
from baton_router.errors import Cause, GenerationFailed, Overloaded
from baton_router.placement.pin import Pin
from baton_router.placement.snapshot import Demand, Route, Worker
from baton_router.serving.dispatcher import Dispatcher
from baton_router.serving.prefetch import Prefetch
from baton_router.telemetry.timeline import Phase, Timeline
from baton_router.workers.link import WorkerLink

# Both count since the choice's last token. A request that may be what kills workers gets one more, all to itself.
CRASHES_BEFORE_ISOLATION = 2
MAX_FAILURES = 3


@dataclass
class Prompt:
    """What a prompt's choices share. They follow each other, so that it is computed and loaded once."""

    request: Request
    is_open_ended: bool = field(init=False)
    max_len: InitVar[int]
    text: str
    pin: Pin
    """Its whole request's."""
    hashes: list[bytes] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    common_blocks: int = 0
    visited: set[str] = field(default_factory=set)
    prefetch: Prefetch = field(default_factory=Prefetch)

    def __post_init__(self, max_len: int) -> None:
        request, self.is_open_ended = self.request, self.request.params.max_tokens is None
        if self.is_open_ended:
            self.request = replace(request, params=replace(request.params, max_tokens=max_len - request.prompt_len))
        extend_block_hashes(self.hashes, request.token_ids, request.cache_salt, extras=request.hash_extras)
        self.keys = list(map(short_key, self.hashes))


class Listener(Protocol):
    def on_accepted(self) -> None: ...

    def on_delta(self, index: int, delta: Delta) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Choice:
    def __init__(
        self,
        index: int,
        prompt: Prompt,
        request: Request,
        answer: Answer,
        dispatcher: Dispatcher,
        listener: Listener,
        arrived: float,
    ) -> None:
        self.request, self.answer, self.accepted, self.arrived = request, answer, False, arrived
        self.timeline = Timeline(arrived)
        self._index, self._prompt, self._dispatcher, self._listener = index, prompt, dispatcher, listener
        self._leg: tuple[WorkerLink, int, Route] | None = None
        self._lease: tuple[WorkerLink, int] | None = None
        """The last leg's, whose blocks wait for the next."""
        self._crashes = self._failures = 0
        self.excluded: set[Worker] = set()
        self._last_token_at = 0.0
        self._handed_off = self._is_new_leg = False
        self._features = features_used(request)
        self._model_name = dispatcher.pools.name
        self._inter_token_latency = metrics.INTER_TOKEN_LATENCY.labels(self._model_name)

    @property
    def must_run_alone(self) -> bool:
        return self._crashes >= CRASHES_BEFORE_ISOLATION

    @property
    def tokens_left(self) -> int:
        is_streaming = self._leg and self.answer.token_ids and not (self._leg[2].hand_off or self._lease)
        return (self.request.params.max_tokens or 0) - len(self.answer.token_ids) if is_streaming else 0

    def demand(self) -> Demand:
        prompt, request, generated = self._prompt, self.request, self.answer.token_ids
        length, keys = request.prompt_len + len(generated), prompt.keys
        if length // BLOCK_SIZE > len(keys):
            hashes = prompt.hashes[:]
            token_ids = [*request.token_ids, *generated]
            extend_block_hashes(hashes, token_ids, prompt.request.cache_salt, extras=request.hash_extras)
            keys = keys + list(map(short_key, hashes[len(keys) :]))
        room = 0 if request.pooling else request.prompt_len + (request.params.max_tokens or 1) - length
        return Demand(
            keys=keys[: (length - 1) // BLOCK_SIZE],
            length=length,
            # With no limit of its own, it does not insist on the one worker whose pool is largest.
            total_len=length + (math.ceil(room / 2) if prompt.is_open_ended else room),
            is_first_leg=not generated,
            common_blocks=min(prompt.common_blocks, (length - 1) // BLOCK_SIZE),
            visited=prompt.visited,
            features=self._features,
            model=prompt.pin.model,
            is_pinned=prompt.pin.binds(self._index),
            holder=self._lease[0].view if self._lease else None,
            text=prompt.text,
            adapter=request.adapter,
            images=[(image.spans[0][0], image.spans[-1][1]) for image in request.images],
        )

    def start_leg(self, link: WorkerLink, route: Route) -> None:
        request = replace(
            self.request,
            token_ids=[*self.request.token_ids, *self.answer.token_ids],
            hand_off=route.hand_off,
            lease=route.lease,
            source=route.holder.source if route.holder else None,
        )
        if self.answer.token_ids:
            self._prompt.prefetch.end()
        else:
            self._prompt.pin.hold(self._index, route.worker.model)
        if self._lease and self._lease[0] is link:  # or the leg might wait for the room that its own lease holds
            self.end_lease()
        loaded = route.stored_tokens if self.answer.token_ids or route.holder else 0  # or they may be gone
        self._leg = link, link.submit(request, self, route.cached_tokens, loaded, may_refuse=not self.accepted), route
        self._prompt.visited.add(route.worker.address)
        self._is_new_leg = True
        self.timeline.placed(time.monotonic(), link.hello.id)
        kind = "prefill" if route.hand_off else "decode" if self.answer.token_ids else "both"
        if route.kept:
            metrics.KEPT.labels(self._model_name, route.kept).inc()
        metrics.LEGS.labels(self._model_name, route.worker.role, kind).inc()
        log_request(request.log_id, "leg placed", choice=self._index, worker=link.hello.id, kind=kind)

    def stop(self) -> None:
        """End its leg, or its wait for one."""
        self._end_leg()
        self.end_lease()
        self._prompt.prefetch.cancel()

    def end_lease(self) -> None:
        if self._lease:
            self._lease[0].end_lease(self._lease[1])
            self._lease = None

    def resume(self, cause: Cause) -> None:
        self._give_up_leg()
        self.timeline.interrupted(time.monotonic(), self._last_token_at, cause)
        metrics.RESUMES.labels(self._model_name, cause).inc()
        log_request(self.request.log_id, "resuming", choice=self._index, cause=cause, tokens=len(self.answer.token_ids))
        self._dispatcher.dispatch_soon(self)

    def record_end(self, now: float) -> None:
        name, tokens, first_token_at = self._model_name, len(self.answer.token_ids), self.timeline.first_token_at
        self.timeline.enter(now, Phase.SEND)
        metrics.REQUEST_LATENCY.labels(name).observe(now - self.arrived)
        metrics.FINISHED.labels(name, self.answer.finish).inc()
        metrics.PROMPT_LENGTH.labels(name).observe(self.request.prompt_len)
        if tokens:
            metrics.ANSWER_LENGTH.labels(name).observe(tokens)
        if tokens > 1 and first_token_at:
            metrics.TIME_PER_OUTPUT_TOKEN.labels(name).observe((now - first_token_at) / (tokens - 1))

    def fail(self, error: Exception) -> None:
        self._listener.fail(error)

    def on_verdict(self, refusal: InvalidRequest | None, *, busy: bool) -> None:
        if refusal:
            self._on_failure(refusal)
        elif busy:
            self._exclude()
            self._give_up_leg()
            if not self._dispatcher.dispatch_elsewhere(self):
                self.fail(Overloaded())
        elif not self.accepted:
            self.accepted = True
            self._listener.on_accepted()

    def on_start(self, queue_seconds: float, load_seconds: float) -> None:
        self.timeline.started(time.monotonic(), queue_seconds, load_seconds)

    def on_output(self, output: Output) -> None:
        if output.token_ids or output.pooled:
            self._time_token(output)
            self._listener.on_delta(self._index, self.answer.push(output))
            if self.answer.finish:
                self.stop()  # after a stop string, the worker would go on
                self.record_end(self._last_token_at)
        elif output.computed_tokens:
            self._prefetch(output.computed_tokens)
        elif output.finish is Finish.HANDED_OFF:
            self._take_lease()
            self.timeline.handed_off(time.monotonic(), self._last_token_at, through_store=not self._lease)
            self._leg, self._handed_off = None, True
            self._dispatcher.dispatch(self)
        elif output.finish is Finish.HANDED_BACK:
            self._take_lease()
            if is_moved := bool(self._leg and self._leg[0].ready):
                self._exclude()
            self.on_lost(Cause.REBALANCE if is_moved else Cause.DRAIN)
        elif output.finish in GRAMMAR_MESSAGES:
            self._on_grammar_failure(GRAMMAR_MESSAGES[output.finish])
        elif output.finish is Finish.REFUSED:
            self._on_failure(InvalidRequest(output.refusal))
        elif output.finish is Finish.RULED_OUT:
            self.fail(InvalidRequest(RULED_OUT_MESSAGE))
        elif output.finish is Finish.NOT_FINITE:
            # A bad worker may have saved bad KV, which another salt keeps out of reach.
            self.request = replace(self.request, cache_salt=secrets.token_hex(16))
            self._on_failure(GenerationFailed(NOT_FINITE_MESSAGE))

    def on_lost(self, cause: Cause) -> None:
        if self._leg:
            self._prompt.visited.discard(self._leg[2].worker.address)
        self._crashes += cause is Cause.CRASH
        if self._crashes > CRASHES_BEFORE_ISOLATION:
            self.fail(GenerationFailed(f"{self._crashes} workers died under this request, the last with no other."))
        else:
            self.resume(cause)

    def _end_leg(self) -> None:
        self._dispatcher.withdraw(self)
        if self._leg:
            if self._leg[2].hand_off:
                self._prompt.prefetch.end()
            self._leg[0].abort(self._leg[1])
            self._leg = None

    def _give_up_leg(self) -> None:
        self._end_leg()
        if not self.answer.token_ids:
            self._prompt.pin.release(self._index)

    def _take_lease(self) -> None:
        """A leg that was handed back before it had its blocks leaves the earlier lease standing."""
        if self._leg and self._leg[2].lease:
            link, leg_id, _ = self._leg
            if self._lease:
                link.end_lease(leg_id)
            else:
                link.keep_lease(leg_id)
                self._lease = link, leg_id

    def _prefetch(self, computed: int) -> None:
        prompt, holder = self._prompt, self._leg and self._leg[2].worker
        if holder and prompt.prefetch.is_due(computed):
            demand = replace(self.demand(), is_first_leg=False, holder=holder)
            link = prompt.prefetch.link or self._dispatcher.foresee(demand)
            if link and link.ready and link.view.can_pull(holder):
                prompt.prefetch.pull(link, self.request, computed, holder.source)
                prompt.visited.add(link.view.address)

    def _on_grammar_failure(self, message: str) -> None:
        if self._leg and LARGE_GRAMMARS not in self._leg[2].worker.features:
            if any(LARGE_GRAMMARS in worker.features for worker in self._dispatcher.pools.ready):
                self._features |= {LARGE_GRAMMARS}
                self.resume(Cause.FAILURE)
                return
            message += " The workers are of an older release, whose limits are lower."
        self.fail(InvalidRequest(message, code="invalid_grammar"))

    def _on_failure(self, error: Exception) -> None:
        if self._leg:
            self._dispatcher.pools.fleet.probe(self._leg[0])
        self._exclude()
        self._failures += 1
        if self._failures >= MAX_FAILURES:
            self.fail(error)
        else:
            self.resume(Cause.FAILURE)

    def _exclude(self) -> None:
        if self._leg:
            self.excluded.add(worker := self._leg[2].worker)
            self._prompt.visited.discard(worker.address)

    def _time_token(self, output: Output) -> None:
        now = time.monotonic()
        if self._last_token_at:
            self._inter_token_latency.observe(now - self._last_token_at)
        else:
            metrics.TIME_TO_FIRST_TOKEN.labels(self._model_name).observe(now - self.arrived)
            if self._leg:
                self._dispatcher.learn(self._leg[2], output.cached_tokens)
        self.end_lease()
        if self._is_new_leg:
            self._time_leg(now)
        if self._crashes or self.excluded:
            self._dispatcher.withdraw(self)
            self._crashes, self._failures, self.excluded = 0, 0, set()
        self._last_token_at = now

    def _time_leg(self, now: float) -> None:
        """At its first token."""
        if self._handed_off:
            metrics.HANDOFF_TIME.labels(self._model_name).observe(now - self._last_token_at)
        self._handed_off = self._is_new_leg = False
        self.timeline.got_token(now)
