"""A run's figures, with whatever a reader must know before trusting them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from baton_bench.client.load import Run
from baton_bench.client.server import Server
from baton_bench.summary import Outcome, Summary, Targets, summarize
from baton_bench.workload import Workload

# A client has kept up if its delays are under this many seconds, or under this share of the median TTFT.
_HARMLESS_SECONDS, _HARMLESS_SHARE = 0.025, 0.05
_TOLERANCE = 0.1


@dataclass(frozen=True)
class ClientLag:
    kept_up: bool
    lag_p99: float
    lag_max: float


@dataclass(frozen=True, kw_only=True)
class Measurement:
    outcomes: list[Outcome]
    summary: Summary
    notes: list[str]
    interrupted: bool
    client: ClientLag | None = None

    def as_json(self) -> dict[str, Any]:
        names = "sent", "ttft", "tpot", "e2el", "prompt_tokens", "output_tokens", "cached_tokens", "error"
        return {
            "summary": asdict(self.summary),
            "client": self.client and asdict(self.client),
            "interrupted": self.interrupted,
            "notes": self.notes,
            "requests": [{name: getattr(outcome, name) for name in names} for outcome in self.outcomes],
        }


def judge(run: Run, server: Server, workload: Workload, targets: Targets) -> Measurement:
    count = server.lexicon.count if server.lexicon.tokenizer else None
    outcomes = [reply.outcome(count) for reply in run.replies]
    summary = summarize(outcomes, targets)
    client = client_lag([reply.late for reply in run.replies], run.stalls, summary.ttft.p50 if summary.ttft else 0)
    notes = [*workload.notes, *server.notes, *notes_on_answers(run, summary)]
    waits = [outcome.sent - item.arrival for outcome, item in zip(outcomes, workload.items, strict=False)]
    if workload.duration and any(waits):
        notes.append(
            f"--max-concurrency held back {sum(map(bool, waits)):,} requests, by up to {max(waits):,.3f} s. "
            "The latencies leave that out."
        )
    if run.interrupted:
        notes.append(f"The run was stopped after {len(outcomes)} of {len(workload.items)} requests had been sent.")
    if not client.kept_up:
        notes.append(
            f"The client could not keep up: it ran up to {1000 * client.lag_max:.0f} ms late, and the latencies "
            "include that. Give it a core of its own, or lower the rate."
        )
    return Measurement(outcomes=outcomes, summary=summary, notes=notes, interrupted=run.interrupted, client=client)


def client_lag(late: Sequence[float], stalls: Sequence[float], median_ttft: float) -> ClientLag:
    p99 = max(float(np.percentile(delays or [0.0], 99)) for delays in (late, stalls))
    return ClientLag(p99 <= max(_HARMLESS_SECONDS, _HARMLESS_SHARE * median_ttft), p99, max([0.0, *late, *stalls]))


def notes_on_answers(run: Run, summary: Summary) -> list[str]:
    done, notes = [reply for reply in run.replies if reply.error is None], []
    if not done:
        return []
    if any("completion_tokens" not in reply.usage for reply in done):
        notes.append("The server sent no usage, so tokens were counted here.")
    chunks = sum(len(reply.times) for reply in done)
    if chunks <= len(done) < summary.output_tokens / 2:
        notes.append("Each answer came in one piece, so its first token seems as late as its last.")
    elif chunks and summary.output_tokens > (1 + _TOLERANCE) * chunks:
        each = summary.output_tokens / chunks
        notes.append(f"A chunk held {each:.1f} tokens on average. The time between tokens is that between chunks.")
    for what, got, asked in (
        ("prompts", summary.prompt_tokens, sum(reply.item.prompt_tokens for reply in done)),
        ("answers", summary.output_tokens, sum(reply.item.output_tokens for reply in done)),
    ):
        if abs(got - asked) > _TOLERANCE * asked:
            notes.append(f"The {what} had {got:,} tokens, where the workload has {asked:,}.")
    return notes
