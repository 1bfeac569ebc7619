"""What an operator sees and sets: draining, the handoff rule, metrics, logs, secrets and TLS."""

import gzip
import json
import os
import pty
import signal
import subprocess

import pytest

from tests.support.fleet import BATON, Process, eventually, scrape, serve, start_router
from tests.support.stores import server_program
from tests.support.tiny import random_tokens

GREEDY = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}


def test_a_drained_worker_hands_its_stream_back_with_its_kv(tiny_model, colocated, tmp_path):
    prompt, params = random_tokens(40, seed=0), {"seed": 2, "max_tokens": 2000, "ignore_eos": True}
    with serve(
        tiny_model,
        "--dtype",
        "float32",
        "--prefill",
        0,
        "--decode",
        2,
        "--kv",
        tmp_path.as_uri(),
        "--kv-transfer",
        "store",
    ) as fleet:
        stream = fleet.complete(prompt, stream=True, **params)
        chunks = [next(stream) for _ in range(200)]
        eventually(lambda: fleet.total("running"))
        other, drained = sorted(fleet.workers().values(), key=lambda worker: worker["running"])
        os.kill(drained["pid"], signal.SIGTERM)
        assert "".join(chunk.choices[0].text for chunk in [*chunks, *stream]) == colocated(prompt, **params)[0].text
        assert fleet.metrics()["baton_resumes_total drain"] == 1
        metrics = scrape(other["metrics_url"])
        assert metrics["baton_kv_bytes_loaded_total"] >= 14 * 12288
        assert not any(count for name, count in metrics.items() if name.startswith("baton_recomputed_tokens_total"))
        fleet.wait_for_log(f"{drained['id']} exited with status 0")


def test_a_running_worker_gives_a_torch_profile(tiny_model, fleet, tmp_path):
    status, refusal = fleet.call("/start_profile", b"")
    assert (status, "--profiler-config" in refusal["error"]["message"]) == (400, True)
    with serve(tiny_model, "--prefill", 0, "--profiler-config.torch_profiler_dir", tmp_path / "new") as profiled:
        assert profiled.call("/start_profile", b"") == (200, {"workers": ["decode-0"]})
        profiled.complete([5, 6], **GREEDY)
        assert profiled.call("/stop_profile", b"")[0] == 200
        profiled.wait_for_log("The profile of 20 steps is in")
    [trace] = (tmp_path / "new").iterdir()
    assert any(
        "aten::" in event.get("name", "") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    )


def test_only_prompts_with_enough_uncached_tokens_are_handed_off(tiny_model, fleet):
    def handed_off(prompt):
        with router.counting() as work:
            router.complete(prompt, **GREEDY)
        return bool(work["prefill-0"]["generated_tokens"])

    addresses = [worker["address"] for worker in fleet.workers().values()]
    with start_router(
        tiny_model, *addresses, flags=["--served-model-name", "tiny", "--min-handoff-tokens", 128]
    ) as router:
        eventually(lambda: router.log.count("joined") == 2)
        long, short = random_tokens(300, seed="long"), random_tokens(127, seed="short")
        assert [handed_off(prompt) for prompt in (long, short, [*long, 5, 6])] == [True, False, False]


def test_metrics_follow_a_request(fleet):
    def scrape_all():
        return [fleet.metrics(), *(scrape(worker["metrics_url"]) for worker in fleet.workers().values())]

    before, prompt = scrape_all(), random_tokens(100, seed="metrics")
    for _ in range(2):
        fleet.complete(prompt, **GREEDY)
    eventually(lambda: not fleet.metrics()["baton_choices_in_progress"])
    after = scrape_all()
    router, prefill, decode = (
        {name[6:]: new[name] - old[name] for name in new} for old, new in zip(before, after, strict=True)
    )
    assert all(name.startswith("baton_") for metrics in after for name in metrics)
    expected = {
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 38,
        "handoff_time_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "request_time_per_output_token_seconds_count": 2,
        "request_prompt_tokens_sum": 200,
        "request_generation_tokens_sum": 40,
        "request_success_total length": 2,
        "prompt_tokens_total": 200,
        "prompt_tokens_cached_total": 96,
        "generation_tokens_total": 40,
    }
    assert router.items() >= expected.items()
    assert (prefill["prefix_cache_queries_total"], prefill["prefix_cache_hits_total"]) == (200, 96)
    assert prefill["kv_bytes_saved_total"] == decode["kv_bytes_pulled_total"] == 6 * 12288
    assert decode["request_queue_time_seconds_count"] == 2


def test_json_logs_follow_a_request_by_its_id_and_never_hold_its_text(tiny_model):
    def lines():
        return [json.loads(line) for line in fleet.log.splitlines() if line.startswith("{")]

    with serve(tiny_model, "--log-format", "json", env={"BATON_API_KEY": "key"}) as fleet:
        body, key = {"prompt": "confidential " * 9} | GREEDY, {"Authorization": "Bearer key"}
        for given, kept in [("trace-1", True), ('"} {"level', False)]:
            response = fleet.send("/v1/completions", body, key | {"X-Request-Id": given}).getresponse()
            assert (response.status, response.getheader("X-Request-Id") == given) == (200, kept)
        assert fleet.call("/v1/completions", body | {"temperature": "confidential"}, key)[0] == 400
        eventually(lambda: sum(line["message"] == "leg ended" for line in lines()) == 4)
        assert {line["service"] for line in lines() if line.get("request_id") == "trace-1"} == {
            "router",
            "prefill-0",
            "decode-0",
        }
        eventually(lambda: sum(line["message"] == "Request ended" for line in lines()) == 3)
        first, _, refused = (line for line in lines() if line["message"] == "Request ended")
        assert first.items() >= {"request_id": "trace-1", "status": 200, "workers": "prefill-0,decode-0"}.items()
        assert min(first[f"{phase}_ms"] for phase in ("queue", "prefill", "transfer", "decode")) > 0
        assert (refused["status"], refused["error"]) == (400, "invalid_request in temperature")
        assert "confidential" not in fleet.log

        status = [*BATON, "status", "--url", fleet.url]
        assert "give it with --api-key" in subprocess.run(status, capture_output=True, text=True, check=False).stderr
        assert "decode-0" in subprocess.check_output([*status, "--api-key", "key"], text=True)


def test_status_watch_follows_the_fleet(fleet):
    def shows(text):
        return text.encode() in os.read(screen, 65536)

    screen, terminal = pty.openpty()
    command, env = [*BATON, "status", "--watch", "--url", fleet.url], os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=terminal, stdin=terminal, env=env) as watch:
        try:
            eventually(lambda: shows("decode-0"))
            fleet.complete([5], **GREEDY | {"max_tokens": 1000})
            eventually(lambda: shows(f" {fleet.total('generated_tokens', 'decode')}"))
        finally:
            watch.terminate()
    os.close(screen)
    os.close(terminal)


@pytest.fixture(scope="module")
def guarded_worker(tiny_model, tmp_path_factory):
    folder, openssl = tmp_path_factory.mktemp("tls"), server_program("redis", "openssl")
    for name in ("own", "other"):
        request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout {name}.key -out {name}.pem".split()
        subprocess.run([openssl, *request, "-addext", "subjectAltName=DNS:localhost"], cwd=folder, check=True)
    flags = ["--tls-cert", folder / "own.pem", "--tls-key", folder / "own.key"]
    with Process("decode", tiny_model, *flags, env={"BATON_WORKER_SECRET": "right"}) as worker:
        worker.wait_for_log("Ready")
        yield f"dns:localhost:{worker.port}", folder


@pytest.mark.full
def test_kv_is_pulled_over_tls(tiny_model, guarded_worker):
    (address, folder), secret = guarded_worker, {"BATON_WORKER_SECRET": "right"}
    flags = ["--tls-cert", folder / "own.pem", "--tls-key", folder / "own.key", "--kv-transfer", "tcp"]
    with Process("prefill", tiny_model, *flags, env=secret) as prefill:
        addresses, trust = [address, f"dns:localhost:{prefill.port}"], ["--worker-tls-ca", folder / "own.pem"]
        with start_router(tiny_model, *addresses, flags=trust, env=secret) as router:
            eventually(lambda: router.log.count("joined") == 2)
            router.complete(random_tokens(100, seed=0), **GREEDY)
            assert router.total("prompt_tokens_loaded", "decode") == 96


@pytest.mark.parametrize(
    ("secret", "authority", "logged"),
    [
        ("right", "own", "joined"),
        ("wrong", "own", "another --worker-secret"),
        ("right", "other", "CERTIFICATE_VERIFY_FAILED"),
    ],
)
def test_a_worker_with_tls_and_a_secret(tiny_model, guarded_worker, secret, authority, logged):
    address, folder = guarded_worker
    flags = ["--worker-tls-ca", folder / f"{authority}.pem"]
    with start_router(tiny_model, address, flags=flags, env={"BATON_WORKER_SECRET": secret}) as router:
        router.wait_for_log(logged)
        assert router.call("/v1/completions", {"prompt": "a"})[0] == (200 if logged == "joined" else 503)
