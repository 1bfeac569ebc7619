"""Keeps all choices of a request on one model, so that no reply mixes the answers or vectors of two."""

from baton_router.placement.snapshot import Model


class Pin:
    def __init__(self) -> None:
        self.model = Model()
        self._holders: set[int] = set()
        """The choices that have a leg on that model, or an answer from it."""

    def binds(self, choice: int) -> bool:
        return len(self._holders) > (choice in self._holders)

    def hold(self, choice: int, model: Model) -> None:
        """For a first leg. Release 0.1 may be any model, so the first worker that names its weights decides."""
        if not self.binds(choice) or (model.weights and not self.model.weights):
            self.model = model
        self._holders.add(choice)

    def release(self, choice: int) -> None:
        """Its leg has ended with no token."""
        self._holders.discard(choice)
