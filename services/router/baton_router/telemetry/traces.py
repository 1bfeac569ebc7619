"""Sends each request that has ended to an OpenTelemetry collector, as one trace."""

import os
import threading
import time
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.config.values import quoted
from baton.core.errors import BatonError
from baton_router.telemetry.record import Record
from baton_router.telemetry.timeline import Phase

# For the last spans to leave. A collector that is down must not hold up a rollout.
_FAREWELL_SECONDS = 2
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


class Traces:
    """It starts threads, so it is made after the fork server. They send from a bounded queue, and never block `add`."""

    def __init__(self, endpoint: str) -> None:
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "baton"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("baton")

    def add(self, record: Record, ended: float) -> str:
        """The trace's id, unless the sampler has left it out."""
        offset = time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return round(1e9 * offset) + round(1e9 * moment)

        parent = TraceContextTextMapPropagator().extract({"traceparent": record.traceparent})
        root = self._tracer.start_span("llm_request", parent, SpanKind.SERVER, start_time=nanoseconds(record.arrived))
        if not root.is_recording():
            return ""
        root.set_attributes(_attributes(record, ended))
        if record.status >= 500:
            root.set_status(StatusCode.ERROR, record.error)
        within = set_span_in_context(root)
        for mark, end in record.timeline.spans(ended):
            given = {"baton.worker": mark.worker, "baton.resume.cause": mark.cause}
            attributes = {name: str(value) for name, value in given.items() if value}
            span = self._tracer.start_span(
                mark.phase.value, within, attributes=attributes, start_time=nanoseconds(mark.start)
            )
            span.end(nanoseconds(end))
        root.end(nanoseconds(ended))
        return format_trace_id(root.get_span_context().trace_id)

    def close(self) -> None:
        (closing := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
        closing.join(_FAREWELL_SECONDS)


def _attributes(record: Record, ended: float) -> dict[str, str | float]:
    """Those of gen_ai have vLLM's names."""
    timeline = record.timeline
    queues = [end - mark.start for mark, end in timeline.spans(ended) if mark.phase is Phase.QUEUE]
    attributes: dict[str, str | float] = {
        "http.route": record.route,
        "http.response.status_code": record.status,
        "baton.error": record.error,
        "baton.finish_reason": record.finish_reason,
        "gen_ai.request.id": record.request_id,
        "gen_ai.response.id": record.response_id,
        "gen_ai.response.model": record.model,
        **{f"gen_ai.usage.{name}": count for name, count in record.tokens.items()},
        "gen_ai.latency.e2e": ended - record.arrived,
        "gen_ai.latency.time_in_queue": sum(queues, 0.0),
    }
    if timeline.first_token_at:
        attributes["gen_ai.latency.time_to_first_token"] = timeline.first_token_at - record.arrived
    return {name: value for name, value in attributes.items() if value != ""}


def _exporter(endpoint: str) -> SpanExporter:
    variable = next((name for name in _PROTOCOL_VARIABLES if os.environ.get(name)), "")
    protocol, url = os.environ.get(variable, "grpc"), urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
    url = url._replace(scheme="https" if url.scheme == "https" else "http")  # vLLM's examples have grpc://
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(url.geturl())
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl())
    raise BatonError(f"{variable} must be grpc or http/protobuf, not {quoted(protocol)}.")
