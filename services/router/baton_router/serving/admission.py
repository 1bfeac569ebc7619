"""Bounds the work that the router takes on."""

from baton_router.errors import Overloaded

MOST_URGENT = -1


def admission_limit(max_num_seqs: int, max_queued: int, priority: int) -> int:
    """Lower priorities lose their place in the queue first, and higher ones have room when it is full."""
    return max_num_seqs + (max_queued if priority == 0 else 2 * max_queued + 1 if priority < 0 else max_queued // 2)


class Admission:
    def __init__(self, max_queued: int) -> None:
        self.in_progress = 0
        self._max_queued = max_queued

    def is_full(self, max_num_seqs: int, priority: int) -> bool:
        return self.in_progress >= admission_limit(max_num_seqs, self._max_queued, priority)

    def check(self, max_num_seqs: int, priority: int) -> None:
        if self.is_full(max_num_seqs, priority):
            raise Overloaded

    def admit(self, choices: int, max_num_seqs: int, priority: int) -> "Ticket":
        """A request's choices come in together or not at all, so the last one in may pass the limit."""
        self.check(max_num_seqs, priority)
        self.in_progress += choices
        return Ticket(self, choices)


class Ticket:
    def __init__(self, admission: Admission, choices: int) -> None:
        self._admission, self._choices = admission, choices

    def hold(self, choices: int) -> None:
        """Keep only this many places, or take them back after a pause."""
        self._admission.in_progress += choices - self._choices
        self._choices = choices
