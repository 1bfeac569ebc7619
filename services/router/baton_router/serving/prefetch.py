"""Has a decode worker pull a prompt's first chunks while a prefill worker computes the rest."""

from baton.core.errors import InvalidRequest
from baton.core.request import Output, Request, Source
from baton.core.sampling_params import SamplingParams
from baton_router.errors import Cause
from baton_router.placement.moves import PREFETCH_TOKENS
from baton_router.workers.link import WorkerLink


class Prefetch:
    """The blocks only go into that worker's cache, so the next leg may still go elsewhere."""

    tokens_left = 0

    def __init__(self) -> None:
        self.link: WorkerLink | None = None
        self._asked, self._is_busy = 0, False

    def is_due(self, computed: int) -> bool:
        return not self._is_busy and computed >= self._asked + PREFETCH_TOKENS

    def pull(self, link: WorkerLink, request: Request, computed: int, source: Source | None) -> None:
        link.view.expected += not self.link
        length = computed + 1  # a request's last token is never loaded
        prefix = Request(
            id=0,
            token_ids=request.token_ids[:length],
            prompt_len=length,
            params=SamplingParams(max_tokens=1),
            priority=request.priority,
            cache_salt=request.cache_salt,
            log_id=request.log_id,
            source=source,
            load_only=True,
        )
        link.submit(prefix, self, self._asked + 1, computed - self._asked)
        self.link, self._asked, self._is_busy = link, computed, True

    def end(self) -> None:
        """The next leg has been placed, or there will be none. A pull that has begun ends by itself."""
        if self.link:
            self.link.view.expected -= 1
            self.link = None

    def on_verdict(self, refusal: InvalidRequest | None, *, busy: bool) -> None:
        """One that is refused stays busy, and so is not tried again."""

    def on_output(self, output: Output) -> None:
        self._is_busy = False

    def on_lost(self, cause: Cause) -> None:
        self.end()
        self._asked, self._is_busy = 0, False
