"""A call's many inputs to embed or score. They take turns, so that one large call keeps no other client out."""

from collections.abc import Iterator, Sequence

from baton.text.answer import Delta
from baton_router.serving.choice import Choice
from baton_router.serving.generation import Generation

INPUTS_PER_WORKER = 64


class PoolingGeneration(Generation):
    _queued: Iterator[Choice] = iter(())

    def stop(self) -> None:
        self._queued = iter(())
        super().stop()

    def on_delta(self, index: int, delta: Delta) -> None:
        super().on_delta(index, delta)
        if choice := next(self._queued, None):
            choice.accepted = True  # the call has begun, so it is not turned away
            self._dispatcher.dispatch(choice)

    @property
    def _places(self) -> int:
        return min(self._unfinished, 1)

    def _starting(self) -> Sequence[Choice]:
        at_once = INPUTS_PER_WORKER * max(1, len(self._dispatcher.pools.ready))
        self._queued = iter(self._choices[at_once:])
        return self._choices[:at_once]
