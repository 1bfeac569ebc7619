"""Follows one answer through its grammar. The state is rebuilt from the tokens, so it spans a handoff or a resume."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from baton.core.request import Finish, Request
from baton.engine.sampling.token_filter import Mask, mask_bytes

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Budgets are in CPU time, so that a busy machine refuses no more than an idle one.
LONGEST_MASK_SECONDS = 1.0


def usual_budget(vocab_size: int, grammar: str) -> float:
    """What two masks in a row may not both pass.

    It is about eight times what a grammar of single characters takes, and four times an object of 1,000 optional
    properties. An ambiguous grammar soon passes it, since its cost grows with the cube of the answer's length.
    """
    return 0.01 + 3e-7 * vocab_size + 2e-6 * len(grammar)


@dataclass(frozen=True, slots=True)
class Masks:
    rows: Mask
    """A bit for each token that may come next, and then after each draft. They end where a draft does not fit."""
    seconds: float
    failure: Finish | None


class Guide:
    """Any thread may use it."""

    def __init__(self, matcher: "LLMatcher", request: Request, vocab_size: int) -> None:
        self._matcher, self._consumed, self._width = matcher, request.prompt_len, mask_bytes(vocab_size)
        self._budget, self._was_over = usual_budget(vocab_size, request.grammar), False
        self._lock = threading.Lock()
        self.failure: Finish | None = None

    def replay(self, token_id: int) -> None:
        """Take a token that another engine chose. One at a time, since it holds the GIL."""
        started = time.thread_time()
        self._matcher.consume_token(token_id)
        self._consumed += 1
        self._judge(time.thread_time() - started)

    def build_masks(self, token_ids: list[int], drafts: Sequence[int] = ()) -> Masks:
        with self._lock:
            started, rows = time.thread_time(), np.empty((1 + len(drafts), self._width), np.uint8)
            if not self.failure:
                self._matcher.consume_tokens(token_ids[self._consumed :])
                self._consumed = len(token_ids)
                self._matcher.unsafe_compute_mask_ptr(rows.ctypes.data, self._width)
                self._judge(time.thread_time() - started)
            count = 0 if self.failure else self._follow(drafts, rows, started + self._budget)
            return Masks(rows[:count], time.thread_time() - started, self.failure)

    def _follow(self, drafts: Sequence[int], rows: Mask, deadline: float) -> int:
        """Fill the rows after the first. Returns how many there are then."""
        matcher = self._matcher
        for row, draft in enumerate(drafts, 1):
            if not rows[row - 1, draft // 8] >> draft % 8 & 1 or time.thread_time() > deadline:
                return row
            matcher = matcher.deep_copy() if row == 1 else matcher  # not every grammar can be rolled back
            matcher.consume_token(draft)
            matcher.unsafe_compute_mask_ptr(rows[row].ctypes.data, self._width)
            if matcher.is_error():
                return row
        return len(rows)

    def _judge(self, seconds: float) -> None:
        is_over = seconds > self._budget
        if seconds >= LONGEST_MASK_SECONDS or (is_over and self._was_over):
            self.failure = Finish.GRAMMAR_TOO_COSTLY
        elif self._matcher.is_error():
            self.failure = Finish.GRAMMAR_FAILED
        self._was_over = is_over
