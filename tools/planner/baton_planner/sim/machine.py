"""How the workers of a local fleet take turns at one machine's cores, a step at a time."""

from collections import deque
from dataclasses import replace
from typing import Protocol

from baton.core.step_cost import StepCost

# What the wire, the router and a client take from the same cores. A profile holds the engine's time alone.
_STEP_SECONDS, _TOKEN_SECONDS, _REQUEST_SECONDS = 2e-3, 1e-4, 0.01
# Those cores also copy and check each block that is moved, and the system writes its file.
_BYTES_PER_SECOND = {"save": 0.25e9, "load": 0.5e9, "pull": 1.6e9}


class Tenant(Protocol):
    def wake(self) -> None: ...


class Machine:
    """Unless it is shared, every worker has hardware of its own."""

    def __init__(self, *, is_shared: bool) -> None:
        self.is_shared, self.arrival_seconds = is_shared, _REQUEST_SECONDS * is_shared
        self._line: deque[Tenant] = deque()
        """The first has the turn."""
        self.copies_until = 0.0
        """No step begins before then."""

    def when_serving(self, cost: StepCost) -> StepCost:
        if not self.is_shared:
            return cost
        seconds = tuple(each + _STEP_SECONDS for each in cost.seconds)
        return replace(cost, seconds=seconds, per_row=cost.per_row + _TOKEN_SECONDS)

    def copy(self, direction: str, num_bytes: int, now: float) -> None:
        if self.is_shared:
            self.copies_until = max(self.copies_until, now) + num_bytes / _BYTES_PER_SECOND[direction]

    def take_turn(self, tenant: Tenant) -> bool:
        """A tenant that does not get it is woken when its turn has come."""
        if not self.is_shared:
            return True
        if tenant not in self._line:
            self._line.append(tenant)
        return self._line[0] is tenant

    def end_turn(self) -> None:
        if self.is_shared:
            self._line.popleft()
            if self._line:
                self._line[0].wake()
