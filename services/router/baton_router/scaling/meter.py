"""Adds up what workers report. Their reports cover every router's requests, so any one router sees the whole load."""

from collections.abc import Iterable
from typing import Protocol

from baton.core.request import EngineStats
from baton_router.placement.snapshot import Worker
from baton_router.scaling.snapshot import Work


class Reporter(Protocol):
    view: Worker
    connected: bool

    @property
    def stats(self) -> EngineStats: ...


class Meter:
    def __init__(self) -> None:
        self._last: dict[Reporter, EngineStats] = {}
        self._work: dict[Reporter, Work] = {}

    def sample(self, links: Iterable[Reporter], seconds: float) -> None:
        """`seconds` have passed since the last call."""
        before, self._last = self._last, {link: link.stats for link in links if link.connected}
        for link, stats in self._last.items():
            old = before.get(link)
            # Totals that fall are those of a worker that has restarted.
            if old is None or stats.generated_tokens < old.generated_tokens:
                continue
            work = self._work.setdefault(link, Work())
            work.seconds += seconds
            work.prompt_tokens += max(0, stats.prompt_tokens_computed - old.prompt_tokens_computed)
            work.generated_tokens += stats.generated_tokens - old.generated_tokens
            work.prompts += max(0, stats.prompts - old.prompts)
            work.prompt_seconds += max(0, stats.prompt_seconds - old.prompt_seconds)
            work.stream_step_seconds += seconds * stats.stream_seconds
            work.queue_growth += stats.queued_tokens - old.queued_tokens
            work.busy_seconds += seconds * bool(stats.running)
            work.running_seconds += seconds * stats.running
            work.waiting_seconds += seconds * stats.waiting
            work.block_seconds += seconds * stats.kv_blocks_used
            work.queued_tokens, work.seconds_per_token = stats.queued_tokens, stats.seconds_per_token
            work.max_num_seqs, work.blocks = link.view.max_num_seqs, stats.kv_blocks_total

    def take(self) -> dict[str, list[Work]]:
        """Each worker's work since the last call, by role."""
        by_role: dict[str, list[Work]] = {}
        for link, work in self._work.items():
            by_role.setdefault(link.view.role, []).append(work)
        self._work = {}
        return by_role
