"""Keeps answers to their grammars. A grammar's state is rebuilt from the tokens, so it spans a handoff or a resume."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from baton.checkpoint.grammar import GrammarCompiler, GrammarError
from baton.core.request import Request

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Every stream of the step waits for a mask. llguidance bounds most of its work, and this catches the rest.
_LONGEST_MASK_SECONDS = 1.0


class Guide:
    def __init__(self, matcher: "LLMatcher", request: Request, vocab_size: int) -> None:
        self._matcher, self._consumed = matcher, request.prompt_len
        self.mask_bytes = 4 * -(-vocab_size // 32)
        self._catch_up(request.token_ids)

    def write_masks(self, token_ids: Sequence[int], drafts: Sequence[int], masks: NDArray[np.uint8]) -> int:
        """A bit for each token that may follow `token_ids`, and then each draft. Returns how many rows it wrote."""
        deadline = time.thread_time() + _LONGEST_MASK_SECONDS
        self._catch_up(token_ids)
        matcher, masks[1:] = self._matcher, 255
        for row, mask in enumerate(masks):
            if row:
                draft = drafts[row - 1]
                if not masks[row - 1, draft // 8] >> draft % 8 & 1:
                    return row
                matcher = matcher.deep_copy() if row == 1 else matcher  # not every grammar can be rolled back
                matcher.consume_token(draft)
            matcher.unsafe_compute_mask_ptr(mask.ctypes.data, len(mask))
            if matcher.is_error() or time.thread_time() >= deadline:
                return row
        return len(masks)

    def _catch_up(self, token_ids: Sequence[int]) -> None:
        if len(token_ids) > self._consumed:
            self._matcher.consume_tokens(list(token_ids[self._consumed :]))
            self._consumed = len(token_ids)


class StructuredOutputManager:
    """Holds requests while their grammars compile, on other threads than the step's."""

    def __init__(self, compiler: GrammarCompiler, wakeup: threading.Event) -> None:
        self.waiting: dict[int, tuple[Request, Future[Guide | None]]] = {}
        self._compiler, self._wakeup = compiler, wakeup
        self._threads = ThreadPoolExecutor(2, "grammar")

    def submit(self, request: Request) -> None:
        future = self._threads.submit(self._make, request)
        self.waiting[request.id] = request, future
        future.add_done_callback(lambda _: self._wakeup.set())

    def cancel(self, request_id: int) -> None:
        if entry := self.waiting.pop(request_id, None):
            entry[1].cancel()

    def collect(self) -> list[tuple[Request, Guide | None]]:
        """The requests that wait no longer. One whose grammar does not compile has no guide."""
        done = [(request, future.result()) for request, future in self.waiting.values() if future.done()]
        for request, _ in done:
            del self.waiting[request.id]
        return done

    def _make(self, request: Request) -> Guide | None:
        try:
            return Guide(self._compiler.start(request.grammar), request, self._compiler.tokenizer.vocab_size)
        except GrammarError:
            return None
