"""One API request: its choices, and the buffer between them and its client."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import replace

from baton.core.request import Request, split_choices
from baton.text.answer import Answer, Delta
from baton.text.turn import Turn
from baton_router.errors import Cause
from baton_router.model import ServedModel
from baton_router.placement.pin import Pin
from baton_router.serving.admission import Ticket
from baton_router.serving.choice import Choice, Prompt
from baton_router.serving.dispatcher import Dispatcher
from baton_router.telemetry.timeline import Phase, Timeline

# With this many tokens unsent, and one more for each choice, the legs stop until the client has caught up.
MAX_UNSENT_TOKENS = 1024


class Generation:
    """Workers' outputs arrive as plain calls from the links, so a token costs no task switch until it is sent."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        model: ServedModel,
        requests: Iterable[Request],
        turn: Turn | None,
        max_len: int,
        ticket: Ticket,
        arrived: float,
    ) -> None:
        """It hashes the prompts, and touches nothing shared, so it can run off the event loop."""
        self._dispatcher, self._ticket, self.model_name = dispatcher, ticket, dispatcher.pools.name
        pin = Pin()
        self._prompts = [Prompt(request, max_len, model.text_digest, pin) for request in requests]
        self._choices: list[Choice] = []
        self._first_choices: list[Choice] = []
        for prompt in self._prompts:
            for params in split_choices(prompt.request.params):
                request, answer = replace(prompt.request, params=params), Answer(model.tokenizer, params, turn)
                self._choices.append(Choice(len(self._choices), prompt, request, answer, dispatcher, self, arrived))
            self._first_choices.append(self._choices[-prompt.request.params.n])
        self._unfinished = len(self._choices)
        self._deltas: list[tuple[int, Delta]] = []
        self._being_read = False
        self.paused_at: float | None = None
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def answers(self) -> Sequence[Answer]:
        return [choice.answer for choice in self._choices]

    @property
    def prompt_tokens(self) -> int:
        return sum(choice.request.prompt_len for choice in self._first_choices)

    @property
    def cached_tokens(self) -> int:
        return sum(choice.answer.cached_tokens for choice in self._first_choices)

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.answer.token_ids) for choice in self._choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(answer.reader.reasoning_tokens for answer in self.answers if answer.reader)

    @property
    def first_timeline(self) -> Timeline:
        return self._choices[0].timeline

    @property
    def slowest(self) -> Choice:
        """The one that the client has waited for."""
        return max(self._choices, key=lambda choice: (not choice.answer.finish, choice.timeline.marks[-1].start))

    async def start(self) -> None:
        """Returns once workers have accepted every choice, so that a refusal can still be an HTTP status."""
        for prompt in self._prompts:
            prompt.common_blocks = self._dispatcher.common_blocks(prompt.keys)
        choices, now = self._starting(), time.monotonic()
        for choice in self._choices:
            choice.timeline.enter(now, Phase.QUEUE)
        for choice in choices:
            if not self._error:
                self._dispatcher.dispatch(choice)
                await asyncio.sleep(0)  # many long prompts take a while to place and serialize
        while not all(choice.accepted for choice in choices):
            await self._next_change()

    async def deltas(self) -> AsyncIterator[list[tuple[int, Delta]]]:
        """All that is new each time, with the choices' indices. After `nudge` that may be nothing."""
        self._being_read = True
        while self._unfinished or self._deltas:
            if self.paused_at and not (self._deltas or self._error):
                self.paused_at = None
                self._dispatcher.paused.difference_update(self._choices)
                self._ticket.hold(self._places)
                for choice in self._choices:
                    if not choice.answer.finish:
                        choice.resume(Cause.SLOW_CLIENT)
            if not self._deltas:
                await self._next_change()
            batch, self._deltas = self._deltas, []
            yield batch

    def nudge(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def stop(self) -> None:
        for choice in self._choices:
            choice.stop()

    def close(self) -> None:
        """Its choices point back at it, and would otherwise be freed only by a full garbage collection."""
        self.stop()
        self._ticket.hold(0)
        self._dispatcher.paused.difference_update(self._choices)
        self._choices, self._first_choices, self._error = [], [], None

    def on_accepted(self) -> None:
        self.nudge()

    def on_delta(self, index: int, delta: Delta) -> None:
        self._deltas.append((index, delta))
        if delta.finish:
            self._unfinished -= 1
            self._ticket.hold(self._places)
        if len(self._deltas) > MAX_UNSENT_TOKENS + len(self._choices) and self._being_read:
            self.paused_at = time.monotonic()
            self.stop()
            self._dispatcher.paused.update(choice for choice in self._choices if not choice.answer.finish)
            self._ticket.hold(1)  # it costs the workers nothing now, so it must not keep others out
        self.nudge()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self.stop()
        self.nudge()

    @property
    def _places(self) -> int:
        """How many it holds in the router's queue."""
        return self._unfinished

    def _starting(self) -> Sequence[Choice]:
        return self._choices

    def _next_change(self) -> asyncio.Future[None]:
        """A bare future, which costs a token less than an asyncio.Event does."""
        if self._error:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter
