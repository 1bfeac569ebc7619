"""Real workers' times, in a router's trace."""

import time

import pytest

from tests.support.collector import SEND_AT_ONCE, grpc_collector
from tests.support.fleet import WORKER_SECRET, Process, eventually, start_router
from tests.support.tiny import random_tokens

TRACE_ID, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def test_a_request_that_is_handed_off_and_resumed_is_one_trace_that_adds_up(tiny_model, fleet):
    named, secret = ["--served-model-name", "tiny"], {"BATON_WORKER_SECRET": WORKER_SECRET}
    with grpc_collector() as collector:
        flags = [*named, "--otlp-traces-endpoint", f"grpc://{collector.address}"]
        with (
            Process("decode", tiny_model, "--dtype", "float32", "--worker-id", "doomed", *flags, env=secret) as doomed,
            start_router(
                tiny_model, fleet.workers()["prefill-0"]["address"], doomed.address, flags=flags, env=SEND_AT_ONCE
            ) as router,
        ):
            eventually(lambda: router.log.count("joined") == 2)
            body = {"prompt": random_tokens(300, seed="trace"), "max_tokens": 1500, "ignore_eos": True, "stream": True}
            headers = {"X-Request-Id": "slow", "traceparent": f"00-{TRACE_ID}-{CALLER}-01"}
            sent_at, started = time.time(), time.monotonic()
            response = router.send("/v1/completions", body, headers).getresponse()
            for _ in range(20):
                response.readline()
            doomed.popen.kill()
            assert response.read().endswith(b"[DONE]\n\n")
            seconds, (root, spans) = time.monotonic() - started, collector.trace("slow")
            router.wait_for_log(f"trace_id={TRACE_ID}")

    assert [(span.name, span.attributes.get("baton.worker")) for span in spans] == [
        ("preprocess", None),
        ("queue", "prefill-0"),
        ("prefill", "prefill-0"),
        ("queue", "doomed"),
        ("transfer", "doomed"),
        ("decode", "doomed"),
        ("resume", "prefill-0"),
        ("decode", "prefill-0"),
        ("send", None),
    ]
    assert {span.trace_id for span in collector.spans} == {TRACE_ID}
    assert (root.parent_id, {span.parent_id for span in spans}) == (CALLER, {root.span_id})
    assert (spans[6].attributes["baton.resume.cause"], root.attributes["gen_ai.usage.completion_tokens"]) == (
        "crash",
        1500,
    )
    print(f"The client took {seconds:.4f} s, and the spans {sum(span.seconds for span in spans):.4f} s")
    assert sum(span.seconds for span in spans) == pytest.approx(seconds, rel=0.1)
    assert root.start == pytest.approx(sent_at, abs=0.1 * seconds)
