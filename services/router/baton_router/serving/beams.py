"""Drives beam searches over the fleet. Each step of each beam is a leg, so it is placed and resumed like any other."""

import time
from bisect import insort
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

from baton.core.beam_search import Beam, BeamSearch
from baton.core.request import Output, Request
from baton.text.answer import Answer
from baton.text.turn import Turn
from baton_router.model import ServedModel
from baton_router.serving.admission import Ticket
from baton_router.serving.choice import Choice
from baton_router.serving.dispatcher import Dispatcher
from baton_router.serving.generation import Generation
from baton_router.telemetry.timeline import Phase

# A worker hashes all of a leg's tokens between two of its steps, so one request gets few legs at once.
MAX_STEPS_AT_ONCE, MAX_TOKENS_AT_ONCE = 32, 2**15


@dataclass(frozen=True)
class BeamSettings:
    eos_token_ids: Set[int]
    length_penalty: float


class _Step(Choice):
    """One more token for one beam. That token is no part of the answer, so it is neither sent nor timed."""

    on_done: Callable[["_Step"], None]

    @property
    def length(self) -> int:
        return self.request.prompt_len + len(self.answer.token_ids)

    def on_output(self, output: Output) -> None:
        if not output.token_ids:
            super().on_output(output)
            return
        self.stop()
        self.answer.logprobs, self.answer.cached_tokens = [*output.logprobs], output.cached_tokens
        self.on_done(self)


class BeamGeneration(Generation):
    """Its choices never run. When a prompt's search ends, each of them is given a whole beam."""

    def __init__(
        self,
        settings: BeamSettings,
        dispatcher: Dispatcher,
        model: ServedModel,
        requests: Iterable[Request],
        turn: Turn | None,
        max_len: int,
        ticket: Ticket,
        arrived: float,
    ) -> None:
        super().__init__(dispatcher, model, requests, turn, max_len, ticket, arrived)
        self._tokenizer, self._arrived = model.tokenizer, arrived
        eos, length_penalty = settings.eos_token_ids, settings.length_penalty
        self._searches = [BeamSearch(prompt.request, eos, length_penalty, max_len) for prompt in self._prompts]
        self._steps = [[self._step(index, Beam())] for index in range(len(self._prompts))]
        for choice, [step] in zip(self._first_choices, self._steps, strict=True):
            step.timeline = choice.timeline  # the later steps are one phase of it
        self._queued: list[tuple[int, _Step]] = []
        """By prompt. Searches that all took turns could push each other's prompts out of the cache at every step."""
        self._placed: set[_Step] = set()
        self._cached_tokens: dict[int, int] = {}

    def stop(self) -> None:
        steps, self._steps, self._queued, self._placed = self._steps, [], [], set()
        for group in steps:
            for step in group:
                step.stop()

    def _starting(self) -> Sequence[Choice]:
        return [step for [step] in self._steps]

    def _step(self, index: int, beam: Beam) -> _Step:
        """To a `Choice`, the beam is an answer so far. So it follows the prompt's blocks, and is never turned away."""
        prompt, params = self._prompts[index], self._searches[index].step_params(beam)
        answer = Answer(self._tokenizer, params)
        answer.token_ids += beam.token_ids
        step = _Step(
            index, prompt, replace(prompt.request, params=params), answer, self._dispatcher, self, self._arrived
        )
        step.accepted, step.on_done = bool(beam.token_ids), partial(self._on_step, index)
        return step

    def _on_step(self, index: int, step: _Step) -> None:
        self._placed.discard(step)
        if all(each.answer.logprobs for each in self._steps[index]):
            self._advance(index)
        # A router that is shutting down fails the first at once, which empties the queue.
        while self._queued and self._has_room(self._queued[0][1]):
            self._placed.add(step := self._queued.pop(0)[1])
            self._dispatcher.dispatch_soon(step)

    def _has_room(self, step: _Step) -> bool:
        tokens = step.length + sum(each.length for each in self._placed)
        return not self._placed or (len(self._placed) < MAX_STEPS_AT_ONCE and tokens <= MAX_TOKENS_AT_ONCE)

    def _advance(self, index: int) -> None:
        search, steps = self._searches[index], self._steps[index]
        self._cached_tokens.setdefault(index, steps[0].answer.cached_tokens)
        self._first_choices[index].timeline.enter(time.monotonic(), Phase.DECODE)
        search.advance([step.answer.logprobs[0] for step in steps])
        self._steps[index] = [self._step(index, beam) for beam in search.running]
        for step in self._steps[index]:
            insort(self._queued, (index, step), key=itemgetter(0))
        if not search.running:
            self._deliver(index)

    def _deliver(self, index: int) -> None:
        params, cached, now = self._prompts[index].request.params, self._cached_tokens[index], time.monotonic()
        for place, beam in enumerate(self._searches[index].finished, start=index * params.n):
            answer, logprobs = self._choices[place].answer, () if params.logprobs is None else beam.logprobs
            self.on_delta(place, answer.push(Output(0, beam.token_ids, logprobs, beam.finish, cached)))
            self._choices[place].record_end(now)
