"""What a router says of each request: its log line, its trace, its histograms, and the timeline in its stream."""

import json
import re
import shlex
import socket

import pytest

from baton.core.errors import BatonError
from baton_router.config import RouterConfig
from baton_router.errors import Cause
from baton_router.telemetry.timeline import Timeline
from baton_router.telemetry.traces import Traces
from tests.support.collector import SEND_AT_ONCE, grpc_collector, http_collector
from tests.support.fleet import eventually, start_router
from tests.support.scripted import POISON, scripted_workers

COMPLETIONS, SECRET = "/v1/completions", "confidential"
CHAT = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 3}
ODD_NAME = 'a worker\nstatus=200 "so"'


@pytest.fixture(scope="module")
def worker(tiny_checkpoint):
    with scripted_workers(tiny_checkpoint, 1) as [worker]:
        worker.hello.id = ODD_NAME
        yield worker


@pytest.fixture(scope="module")
def collector():
    with grpc_collector() as collector:
        yield collector
        assert SECRET.encode() not in collector.received


@pytest.fixture(scope="module")
def router(tiny_model, worker, collector):
    flags = ["--otlp-traces-endpoint", collector.address, "--target-ttft", 0.3, "--target-tpot", 0.033]
    with start_router(tiny_model, worker.address, flags=flags, env=SEND_AT_ONCE) as router:
        router.wait_for_log("joined")
        yield router
        assert SECRET not in router.log and "Traceback" not in router.log


def ending(router, request_id):
    [line] = eventually(lambda: re.findall(rf"Request ended (request_id={request_id} .*)", router.log))
    return dict(pair.split("=", 1) for pair in shlex.split(line))


def send(router, request_id, body, path=COMPLETIONS, **headers):
    return router.send(path, body, {"X-Request-Id": request_id, **headers}).getresponse()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT),
        ("/v1/messages", CHAT),
        ("/v1/responses", {"input": SECRET, "max_output_tokens": 3}),
    ],
)
def test_one_line_and_one_trace_end_a_request_with_its_ids_and_times(router, collector, tiny_model, path, body):
    name = path.replace("/", "-")
    answer = json.load(send(router, name, body, path))
    line, (root, spans) = ending(router, name), collector.trace(name)
    expected = {"response_id": answer["id"], "trace_id": root.trace_id, "route": path, "model": str(tiny_model)}
    assert line.items() >= (expected | {"status": "200", "finish_reason": "length", "completion_tokens": "3"}).items()
    assert [span.name for span in spans] == ["preprocess", "queue", "prefill", "decode", "send"]
    assert [float(line[f"{span.name}_ms"]) for span in spans] == pytest.approx(
        [1000 * s.seconds for s in spans], abs=0.06
    )
    assert sum(span.seconds for span in spans) == pytest.approx(root.seconds)
    assert (root.parent_id, root.attributes["service.name"], root.has_failed) == ("", "baton", False)
    assert (spans[2].attributes["baton.worker"], line["workers"]) == (ODD_NAME, ODD_NAME.replace("\n", r"\n"))


@pytest.mark.parametrize(
    ("name", "body", "status", "error"),
    [
        ("model", {"prompt": "a", "model": SECRET}, "404", "model_not_found in model"),
        ("key", {"prompt": "a", "logit_bias": {SECRET: 1}}, "400", "invalid_request in logit_bias"),
        ("grammar", {"prompt": "a", "guided_grammar": f"start: {SECRET}"}, "400", "invalid_grammar in guided_grammar"),
        (
            "poison",
            {"prompt": [POISON], "stream": True},
            "500",
            "3 workers died under this request, the last with no other.",
        ),
    ],
)
def test_a_failure_has_its_reason_but_never_the_requests_words(router, collector, name, body, status, error):
    answer = send(router, name, body).read().decode()
    line, (root, spans) = ending(router, name), collector.trace(name)
    assert (line["status"], line["error"], root.attributes["baton.error"]) == (status, error, error)
    assert root.has_failed == (name == "poison")
    assert sum(span.name == "resume" for span in spans) == line.get("resumes", "").count("crash") == 2 * root.has_failed
    assert root.has_failed or SECRET in answer
    eventually(lambda: router.call("/ready")[0] == 200)


@pytest.mark.parametrize("searches", [False, True])
def test_many_choices_have_the_spans_of_one(router, collector, searches):
    body = {"prompt": ["a", "b"], "n": 3, "max_tokens": 4, "use_beam_search": searches}
    send(router, f"many-{searches}", body).read()
    root, spans = collector.trace(f"many-{searches}")
    assert [span.name for span in spans if span.name != "prefill"] == ["preprocess", "queue", "decode", "send"]
    assert root.attributes["gen_ai.usage.completion_tokens"] == 24


def test_a_path_that_is_no_route_is_not_quoted(router):
    send(router, "path", {}, f"/{SECRET}").read()
    assert ending(router, "path").keys() == {"request_id", "status", "error", "total_ms", "preprocess_ms"}


def test_a_client_that_gives_up_in_a_queue_is_seen_there(router, worker, collector):
    worker.paused = True
    connection = router.send(COMPLETIONS, {"prompt": SECRET}, {"X-Request-Id": "impatient"})
    eventually(lambda: worker.requests)
    connection.close()
    line, worker.paused = ending(router, "impatient"), False
    assert (line["status"], line["error"]) == ("499", "The client hung up.")
    assert [span.name for span in collector.trace("impatient")[1]] == ["preprocess", "queue"]


def test_a_caller_that_does_not_sample_gets_no_trace_and_a_bad_traceparent_a_new_one(router, collector):
    send(router, "unsampled", {"prompt": "a"}, traceparent=f"00-{'1' * 32}-{'2' * 16}-00").read()
    send(router, "garbled", {"prompt": "a"}, traceparent=SECRET, tracestate=SECRET).read()
    assert collector.trace("garbled")[0].parent_id == ""
    assert "trace_id" not in ending(router, "unsampled")
    assert "1" * 32 not in {span.trace_id for span in collector.spans}


def test_lengths_and_tpot_are_counted_for_each_choice_with_bounds_at_the_targets(router, tiny_model):
    before = router.metrics(str(tiny_model))
    router.complete([5] * 30, max_tokens=7, n=2)
    after = router.metrics(str(tiny_model))
    grown = after - before
    assert [grown[f"baton_request_prompt_tokens_bucket {bound}.0"] for bound in (20, 50)] == [0, 2]
    assert [grown[f"baton_request_generation_tokens_bucket {bound}.0"] for bound in (5, 10)] == [0, 2]
    tpots, gaps = (
        grown[f"baton_{name}_seconds_sum"] for name in ("request_time_per_output_token", "inter_token_latency")
    )
    assert 6 * tpots == pytest.approx(gaps) != 0
    assert "baton_time_to_first_token_seconds_bucket 0.3" in after
    assert "baton_request_time_per_output_token_seconds_bucket 0.033" in after


def test_only_a_stream_that_asks_gets_its_timeline_even_while_it_has_no_tokens(router, worker):
    def phases(line):
        return [each["phase"] for each in json.loads(line.removeprefix(b": timeline "))]

    def choices(lines):
        return [json.loads(line[6:])["choices"] for line in lines if line.startswith(b"data: {")]

    body = {"prompt": "a", "max_tokens": 50, "stream": True}
    plain = list(send(router, "plain", body))
    worker.paused = True
    response = send(router, "asking", body, **{"X-Baton-Timeline": "1"})
    assert phases(response.readline()) == ["preprocess", "queue"]
    worker.call(worker.crash)
    assert any(line.startswith(b": timeline") and "resume" in phases(line) for line in response)
    worker.paused = False
    rest = list(response)
    *_, last = (line for line in rest if line.startswith(b": timeline"))
    assert phases(last) == ["preprocess", "queue", "resume", "prefill", "decode", "send"]
    assert choices(rest) == choices(plain)
    assert not any(line.startswith(b":") for line in plain)


def test_a_collector_that_hangs_holds_up_neither_requests_nor_the_exit(tiny_model, worker):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = SEND_AT_ONCE | {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "8"}
        flags = [
            "--otlp-traces-endpoint",
            f"http://127.0.0.1:{silent.getsockname()[1]}",
            "--disable-uvicorn-access-log",
        ]
        with start_router(
            tiny_model, worker.address, flags=flags, env=env | {"OTEL_BSP_MAX_QUEUE_SIZE": "8"}
        ) as router:
            router.wait_for_log("joined")
            router.complete("a", max_tokens=1)
            with silent.accept()[0]:
                assert all(router.complete("a", max_tokens=1).choices for _ in range(30))
                router.popen.terminate()
                assert router.popen.wait(25) == 0  # the SDK alone would wait for 30 s
            assert 1 <= router.log.count("Queue full") <= 3
            assert "Request ended" not in router.log and "Traceback" not in router.log


@pytest.mark.full
def test_traces_go_over_http_and_the_last_leave_at_the_exit(tiny_model, worker):
    env = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf", "OTEL_SERVICE_NAME": "chat"}
    with http_collector() as collector:
        flags = ["--otlp-traces-endpoint", f"http://{collector.address}"]
        with start_router(
            tiny_model, worker.address, flags=flags, env=env | {"OTEL_BSP_SCHEDULE_DELAY": "3600000"}
        ) as router:
            router.wait_for_log("joined")
            send(router, "last", {"prompt": "a"}).read()
        assert collector.trace("last")[0].attributes["service.name"] == "chat"


def test_a_wrong_endpoint_or_protocol_is_named(monkeypatch):
    for endpoint in ("ftp://collector", "http://", "http://[::1", "a b", "http://user:word@collector"):
        with pytest.raises(BatonError, match="--otlp-traces-endpoint must be a URL"):
            RouterConfig(otlp_traces_endpoint=endpoint)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json")
    with pytest.raises(BatonError, match="TRACES_PROTOCOL must be grpc or http/protobuf, not 'http/json'"):
        Traces("127.0.0.1:1")


def test_a_handoff_through_the_store_and_a_freeze_are_put_where_the_time_went():
    timeline = Timeline(arrived=0)
    timeline.placed(1, "p")
    timeline.started(9, queue_seconds=2, load_seconds=0)
    timeline.got_token(9)
    timeline.handed_off(12, last_token_at=9, through_store=True)
    timeline.placed(13, "d")
    timeline.started(18, queue_seconds=4, load_seconds=3)
    timeline.got_token(18)
    timeline.interrupted(25, last_token_at=20, cause=Cause.FREEZE)
    timeline.placed(26, "e")
    timeline.started(28, queue_seconds=1, load_seconds=1)
    timeline.got_token(28)
    assert [(mark.phase, mark.worker, end) for mark, end in timeline.spans(30)] == [
        ("preprocess", "", 1),
        ("queue", "p", 3),
        ("prefill", "p", 9),
        ("transfer", "p", 12),
        ("queue", "d", 14),
        ("transfer", "d", 17),
        ("decode", "d", 20),
        ("resume", "e", 28),
        ("decode", "e", 30),
    ]
