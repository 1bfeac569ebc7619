"""Finds out whether a failed leg was the worker's fault, with a request that is known to be sound."""

import asyncio
from dataclasses import replace

from baton.core.errors import InvalidRequest
from baton.core.request import Finish, Output, Request
from baton.core.sampling_params import SamplingParams
from baton_router.errors import Cause
from baton_router.workers.link import WorkerLink

RETRY_SECONDS = 1.0
_REQUEST = Request(
    id=0,
    token_ids=[0],
    prompt_len=1,
    params=SamplingParams(temperature=0, max_tokens=1),
    priority=-(2**63),
    log_id="probe",
)


async def probe_until_sound(link: WorkerLink) -> None:
    """A worker that fails everything at once looks idle, and would draw every request if it were not left out."""
    while not (link.connected and await _Probe(link).passed):
        link.set_problem("probe", "it fails even the simplest request" if link.connected else None)
        await asyncio.sleep(RETRY_SECONDS)
    link.set_problem("probe", None)


class _Probe:
    tokens_left = 0

    def __init__(self, link: WorkerLink) -> None:
        self.passed: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        link.submit(replace(_REQUEST, pooling="pooling" in link.view.features), self)

    def on_verdict(self, refusal: InvalidRequest | None, *, busy: bool) -> None:
        if refusal:
            self._settle(False)

    def on_start(self, queue_seconds: float, load_seconds: float) -> None:
        """It has no timeline."""

    def on_output(self, output: Output) -> None:
        self._settle(output.finish is not Finish.NOT_FINITE)

    def on_lost(self, cause: Cause) -> None:
        self._settle(True)  # it says nothing, and the next failure starts another

    def _settle(self, passed: bool) -> None:
        if not self.passed.done():
            self.passed.set_result(passed)
