"""Has a decode worker pull a prompt's first chunks while a prefill worker computes the rest."""

from dataclasses import replace

from baton.core.errors import InvalidRequest
from baton.core.request import Output, Request, Source
from baton.core.sampling_params import SamplingParams
from baton_router.errors import Cause
from baton_router.placement.moves import PREFETCH_TOKENS
from baton_router.workers.link import WorkerLink


class Prefetch:
    """The blocks only go into that worker's cache, so the next leg may still go elsewhere."""

    def __init__(self) -> None:
        self.link: WorkerLink | None = None
        self._asked = 0
        self._leg: tuple[WorkerLink, int] | None = None

    def is_due(self, computed: int) -> bool:
        return not self._leg and computed >= self._asked + PREFETCH_TOKENS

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
            adapter=request.adapter,
            images=tuple(replace(image, data=b"") for image in request.images),
        )
        self._leg = link, link.submit(prefix, self, self._asked + 1, computed - self._asked)
        self.link, self._asked = link, computed

    def end(self) -> None:
        """The next leg has been placed, or there will be none. A pull that has begun ends by itself."""
        if self.link:
            self.link.view.expected -= 1
            self.link = None

    def cancel(self) -> None:
        self.end()
        if self._leg:
            self._leg[0].abort(self._leg[1])
        self._asked, self._leg = 0, None

    def on_verdict(self, refusal: InvalidRequest | None, *, busy: bool) -> None:
        """One that is refused never ends, and so is not tried again."""

    def on_start(self, queue_seconds: float, load_seconds: float) -> None:
        """It has no timeline."""

    def on_output(self, output: Output) -> None:
        self._leg = None

    def on_lost(self, cause: Cause) -> None:
        self.cancel()
