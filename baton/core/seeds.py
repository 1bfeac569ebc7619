"""--seed: the source of seeds for requests that bring none."""

from dataclasses import replace
from random import Random

from baton.core.request import Request


class Seeds:
    def __init__(self, seed: int | None) -> None:
        self._random = None if seed is None else Random(seed)

    def give(self, request: Request) -> Request:
        """Without --seed the request stays as it is, and gets a random one when it is split into choices."""
        if self._random is None or request.params.seed is not None:
            return request
        return replace(request, params=replace(request.params, seed=self._random.getrandbits(64)))
