"""An OTLP receiver, on the protocol's own stubs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.support.fleet import eventually

SEND_AT_ONCE = {"OTEL_BSP_SCHEDULE_DELAY": "20"}


@dataclass
class Span:
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    start: float
    seconds: float
    has_failed: bool
    attributes: dict


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans, self.received = [], b""

    def Export(self, request, context=None):
        self.received += request.SerializeToString()
        for resource in request.resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                ids = (each.hex() for each in (span.trace_id, span.span_id, span.parent_span_id))
                start, end = span.start_time_unix_nano, span.end_time_unix_nano
                pairs = (*resource.resource.attributes, *span.attributes)
                attributes = {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in pairs}
                has_failed = span.status.code == span.status.STATUS_CODE_ERROR
                self.spans.append(Span(span.name, *ids, start / 1e9, (end - start) / 1e9, has_failed, attributes))
        return pb.ExportTraceServiceResponse()

    def trace(self, request_id):
        """Its root, which is sent last, and the other spans in order."""
        [root] = eventually(
            lambda: [each for each in self.spans if each.attributes.get("gen_ai.request.id") == request_id]
        )
        return root, [each for each in self.spans if each.trace_id == root.trace_id and each is not root]


@contextmanager
def grpc_collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(collector, server)
    collector.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield collector
    finally:
        server.stop(None)


@contextmanager
def http_collector():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if is_known := self.path == "/v1/traces":
                collector.Export(pb.ExportTraceServiceRequest.FromString(body))
            self.send_response(200 if is_known else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        collector.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield collector
        server.shutdown()
