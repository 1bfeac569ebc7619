"""Reads one streamed answer of any OpenAI-compatible server. It is given the times, and reads no clock."""

import json
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from baton.core.host.terminal import printable
from baton_bench.summary import Outcome
from baton_bench.workload import CountTokens, Item

_MESSAGE_LENGTH = 200


@dataclass
class Reply:
    item: Item
    late: float = 0.0
    """How long after its arrival the client began to send it."""
    times: list[float] = field(default_factory=list)
    """Of each chunk that had text."""
    pieces: list[str] = field(default_factory=list)
    usage: dict[str, int] = field(default_factory=dict)
    finish_reason: str | None = None
    ended: float | None = None
    status: int | None = None
    error: str | None = None
    _partial: bytes = b""

    def feed(self, data: bytes, now: float) -> None:
        """Take some bytes of server-sent events."""
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            name, _, value = line.strip().partition(b":")
            if name == b"error":
                self.fail(f"error in the stream: {error_message(value)}", now)
            elif name == b"data" and value.strip() == b"[DONE]":
                self.ended = self.ended or (self.times[-1] if self.times else now)
            elif name == b"data" and value.strip():
                self.take(value, now)

    def take(self, payload: bytes, now: float) -> None:
        """Take one event, or a whole answer that was not streamed."""
        try:
            event = json.loads(payload)
            if event.get("error") or event.get("object") == "error":
                self.fail(f"error in the stream: {error_message(payload)}", now)
            usage = event.get("usage") or {}
            counts = usage | (usage.get("prompt_tokens_details") or {})
            self.usage |= {name: count for name, count in counts.items() if type(count) is int and 0 < count < 2**40}
            for choice in (event.get("choices") or [])[:1]:
                self._take_choice(choice, now)
        except (ValueError, TypeError, AttributeError, RecursionError):
            self.fail("the answer is not in OpenAI's format", now)

    def close(self, now: float) -> None:
        self.feed(b"\n", now)
        if self.ended is None:
            self.fail("the stream ended before the answer did", now)
        elif not (self.times or self.finish_reason):
            self.fail("the answer was empty", now)

    def fail(self, cause: str, now: float) -> None:
        if self.error is None:
            self.error, self.ended = cause, now

    def outcome(self, count_tokens: CountTokens | None) -> Outcome:
        return Outcome(
            sent=self.item.arrival,
            first_token=self.times[0] if self.times else None if self.error else self.ended,
            last_token=self.ended,
            prompt_tokens=self.usage.get("prompt_tokens", self.item.prompt_tokens),
            output_tokens=self._output_tokens(count_tokens),
            cached_tokens=self.usage.get("cached_tokens", 0),
            gaps=[after - before for before, after in pairwise(self.times)],
            error=self.error,
        )

    def _take_choice(self, choice: Any, now: float) -> None:
        delta = choice.get("delta") or choice.get("message") or {}
        text = choice.get("text") or delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning")
        if text or delta.get("tool_calls"):
            self.times.append(now)
            self.pieces.append(str(text or ""))
        if reason := choice.get("finish_reason"):
            if reason in ("abort", "error"):
                self.fail(f"the server ended the answer with {reason}", now)
            self.finish_reason, self.ended = reason, self.ended or now

    def _output_tokens(self, count_tokens: CountTokens | None) -> int:
        if "completion_tokens" in self.usage:
            return self.usage["completion_tokens"]
        if self.finish_reason == "length":
            return self.item.output_tokens
        text = "".join(self.pieces).encode(errors="replace").decode()
        return min(self.item.output_tokens, max(len(self.times), count_tokens(text) if count_tokens else 0))


def error_message(body: bytes) -> str:
    """The gist of an error's body, whoever wrote it, and safe to print."""
    message: Any
    try:
        message = json.loads(body)
        for key in ("error", "detail", "message"):
            if isinstance(message, dict):
                message = message.get(key) or message
    except (ValueError, RecursionError):
        message = body.decode(errors="replace")
    return printable(" ".join(str(message).split()))[:_MESSAGE_LENGTH].encode(errors="replace").decode()
