"""What is known of one HTTP request, and the log line that ends it. It holds none of the request's text."""

from collections import defaultdict
from dataclasses import dataclass, field

from baton.config.logs import access_log
from baton_router.telemetry.timeline import Phase, Timeline


@dataclass(eq=False)
class Record:
    request_id: str
    arrived: float
    traceparent: str = ""
    route: str = ""
    """As it is declared, and so empty for a path that is no route."""
    model: str = ""
    response_id: str = ""
    status: int = 0
    """Of a stream that failed, the one that it would have got."""
    error: str = ""
    finish_reason: str = ""
    tokens: dict[str, int] = field(default_factory=dict)
    timeline: Timeline = field(init=False)
    """Of the choice that ended last."""

    def __post_init__(self) -> None:
        self.timeline = Timeline(self.arrived)


def log_end(record: Record, ended: float, trace_id: str) -> None:
    timeline, seconds = record.timeline, defaultdict[Phase, float](float)
    for mark, end in timeline.spans(ended):
        seconds[mark.phase] += end - mark.start
    times = {"total": ended - record.arrived}
    if timeline.first_token_at:
        times["ttft"] = timeline.first_token_at - record.arrived
    times |= {phase.value: seconds[phase] for phase in Phase if phase in seconds}
    fields = {
        "request_id": record.request_id,
        "response_id": record.response_id,
        "trace_id": trace_id,
        "route": record.route,
        "model": record.model,
        "status": record.status,
        "error": record.error,
        "finish_reason": record.finish_reason,
        **record.tokens,
        **{f"{name}_ms": round(1000 * each, 1) for name, each in times.items()},
        "workers": ",".join(dict.fromkeys(mark.worker for mark in timeline.marks if mark.worker)),
        "resumes": ",".join(mark.cause for mark in timeline.marks if mark.cause),
    }
    access_log.info("Request ended", extra={"fields": {name: each for name, each in fields.items() if each != ""}})
