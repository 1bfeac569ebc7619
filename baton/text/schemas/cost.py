"""What a schema will cost llguidance, for the keywords whose cost does not follow their length."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

# Each of these takes about a quarter of a second.
_MOST_COPIES, _MOST_REMAINDERS = 20_000, 25_000
# llguidance keeps a remainder in 32 bits, with a digit appended.
_LARGEST_DIVISOR, _MOST_DECIMALS = 2**32 // 10, 9


@dataclass(frozen=True, slots=True)
class Cost:
    size: int = 1
    """In subschemas. A lone `$ref` is one."""
    branches: int = 1
    inlined_size: int = 1
    """Once it is merged with another schema, which copies what its branches refer to."""
    step: Fraction | None = None
    """The costliest `multipleOf` in it."""


def either(costs: list[Cost]) -> Cost:
    return Cost(
        sum(cost.size for cost in costs),
        sum(cost.branches for cost in costs),
        sum(cost.inlined_size for cost in costs),
        costliest(cost.step for cost in costs),
    )


def costliest(steps: Iterable[Fraction | None]) -> Fraction | None:
    return max(filter(None, steps), key=_remainders, default=None)


class Budget:
    """Of one schema. What does not fit is not counted."""

    def __init__(self) -> None:
        self._copies = 0
        self._paid: dict[Fraction, float] = {}

    def merge(self, one: Cost, other: Cost) -> Cost | None:
        """Of a value that must fit both. llguidance merges every branch of one with every branch of the other."""
        branches = one.branches * other.branches
        size = one.branches * other.inlined_size + other.branches * one.inlined_size - branches
        copies = max(size - one.size - other.size, 0)
        step = _lcm(one.step, other.step) if one.step and other.step else one.step or other.step
        if self._copies + copies > _MOST_COPIES or (step and not self.pay(step)):
            return None
        self._copies += copies
        return Cost(size, branches, size, step)

    def pay(self, step: Fraction) -> bool:
        """For a `multipleOf`, if it fits."""
        if step not in self._paid and sum(self._paid.values()) + _remainders(step) <= _MOST_REMAINDERS:
            self._paid[step] = _remainders(step)
        return step in self._paid


def _remainders(step: Fraction) -> float:
    """How many llguidance searches through, for a number that the step divides."""
    decimals = next((count for count in range(_MOST_DECIMALS + 1) if 10**count % step.denominator == 0), None)
    if decimals is None or (divisor := int(step * 10**decimals)) > _LARGEST_DIVISOR:
        return math.inf
    return 1 if 10**6 % divisor == 0 else divisor // math.gcd(divisor, 4)  # appending a few zeros may end the search


def _lcm(one: Fraction, other: Fraction) -> Fraction:
    return Fraction(math.lcm(one.numerator, other.numerator), math.gcd(one.denominator, other.denominator))
