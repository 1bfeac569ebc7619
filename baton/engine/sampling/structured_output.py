"""Compiles grammars on other threads than the step's."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from baton.checkpoint.grammar import GrammarCompiler, GrammarError
from baton.core.request import Finish, Request
from baton.engine.sampling.guide import Guide


class _Job(NamedTuple):
    request: Request
    guide: Future[Guide | Finish]
    cancelled: threading.Event


class StructuredOutputManager:
    """Holds requests until their guides are ready.

    A compile cannot be interrupted, but the router has done the same one within a budget, where it could be killed.
    """

    def __init__(self, compiler: GrammarCompiler, wakeup: threading.Event) -> None:
        self.waiting: dict[int, _Job] = {}
        self._compiler, self._wakeup = compiler, wakeup
        self._threads = ThreadPoolExecutor(2, "grammar")

    def submit(self, request: Request) -> None:
        cancelled = threading.Event()
        self.waiting[request.id] = job = _Job(request, self._threads.submit(self._make, request, cancelled), cancelled)
        job.guide.add_done_callback(lambda _: self._wakeup.set())

    def cancel(self, request_id: int) -> Request | None:
        if job := self.waiting.pop(request_id, None):
            job.cancelled.set()
            job.guide.cancel()
        return job.request if job else None

    def collect(self) -> list[tuple[Request, Guide | Finish]]:
        """The requests that wait no longer, each with its guide or with why it has none."""
        done = [(job.request, job.guide.result()) for job in self.waiting.values() if job.guide.done()]
        for request, _ in done:
            del self.waiting[request.id]
        return done

    def _make(self, request: Request, cancelled: threading.Event) -> Guide | Finish:
        try:
            guide = Guide(self._compiler.start(request.grammar), request, self._compiler.tokenizer.vocab_size)
        except GrammarError:
            return Finish.GRAMMAR_FAILED
        for token_id in request.token_ids[request.prompt_len :]:
            if guide.failure or cancelled.is_set():
                break
            guide.replay(token_id)
        return guide.failure or guide
