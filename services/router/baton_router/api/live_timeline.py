"""For a stream that asks with X-Baton-Timeline: its phases so far, in comments between its events."""

import time
from collections.abc import Callable

from starlette.types import Message, Send

from baton_router.api.plan import encode_json
from baton_router.telemetry.timeline import Timeline

HEADER = "x-baton-timeline"


def with_timeline(send: Send, timeline: Timeline, wake: Callable[[], None]) -> Send:
    """`wake` makes the stream send something, since phases also change while there are no tokens."""
    has_changed = True

    def on_change() -> None:
        nonlocal has_changed
        has_changed = True
        wake()

    async def send_with_timeline(message: Message) -> None:
        nonlocal has_changed
        if has_changed or not message.get("more_body"):
            message["body"], has_changed = _comment(timeline) + message["body"], False
        await send(message)

    timeline.on_change = on_change
    wake()
    return send_with_timeline


def _comment(timeline: Timeline) -> bytes:
    arrived = timeline.marks[0].start
    phases = [
        {
            "phase": mark.phase,
            "worker": mark.worker or None,
            "cause": mark.cause,
            "start": round(mark.start - arrived, 6),
            "end": round(end - arrived, 6),
        }
        for mark, end in timeline.spans(time.monotonic())
    ]
    return b": timeline %b\n\n" % encode_json(phases)
