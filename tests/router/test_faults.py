"""A real router in front of workers that misbehave on cue."""

import hashlib
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from baton.core.hashing import extend_block_hashes
from tests.support.fleet import eventually, start_router
from tests.support.scripted import POISON, scripted_workers, token_at

COMPLETIONS = "/v1/completions"


@pytest.fixture
def text(tiny_tokenizer):
    return lambda count: "".join(tiny_tokenizer.token_text(token_at(position)) for position in range(count))


@pytest.fixture
def start(tiny_checkpoint):
    @contextmanager
    def start(count, *flags, **options):
        with (
            scripted_workers(tiny_checkpoint, count, **options) as workers,
            start_router(tiny_checkpoint.folder, *(worker.address for worker in workers), flags=flags) as router,
        ):
            eventually(lambda: router.log.count("joined") >= count)
            yield router, workers
            if router.popen.poll() is None:  # whatever happened, no count has drifted
                eventually(lambda: not (router.metrics()["baton_choices_in_progress"] or running(workers)))
            assert "Traceback" not in router.log

    return start


def running(workers):
    return sum(len(worker.requests) for worker in workers)


def pause(workers, paused=True):
    for worker in workers:
        worker.paused = paused


def test_a_request_that_kills_workers_runs_alone_and_fails_alone(start, text):
    with start(3) as (router, workers), ThreadPoolExecutor(6) as pool:
        pause(workers)
        bystanders = [pool.submit(router.complete, [20 + index], max_tokens=50) for index in range(6)]
        eventually(lambda: running(workers) == 6)
        # The bystanders get no token meanwhile, so some of them are suspected too, and must be cleared one by one.
        poison = router.send(COMPLETIONS, {"prompt": [POISON]})
        eventually(lambda: sum(len(worker.crashed_with) for worker in workers) >= 2)
        pause(workers, False)
        response = poison.getresponse()
        assert (response.status, "3 workers died" in response.read().decode()) == (500, True)
        assert [each.result().choices[0].text for each in bystanders] == [text(50)] * 6
        crashes = [victims for worker in workers for victims in worker.crashed_with]
        assert len(crashes) == 3
        assert [POISON] in crashes


def test_crashes_with_tokens_between_them_never_add_up(start, text):
    with start(1) as (router, [worker]):
        stream, pieces = router.complete([5], stream=True, max_tokens=3000), []
        for _ in range(5):
            submits = len(worker.submits)
            worker.call(worker.crash)
            eventually(lambda: len(worker.submits) > submits)  # noqa: B023
            while len(pieces) < len(worker.submits[-1].token_ids):
                pieces.append(next(stream).choices[0].text)
        assert "".join(pieces + [chunk.choices[0].text for chunk in stream]) == text(3000)
        assert router.metrics()["baton_resumes_total crash"] == 5


def test_a_worker_that_fails_everything_is_left_out_and_probed(start, text):
    with start(2) as (router, (bad, good)):
        bad.failing = True
        assert {router.complete([5], max_tokens=3).choices[0].text for _ in range(4)} == {text(3)}
        eventually(lambda: "simplest request" in (router.workers()["decode-0"]["problem"] or ""))
        assert any(request.cache_salt for request in good.submits), "KV that the bad worker saved is out of reach"
        bad.failing = False
        eventually(lambda: router.workers()["decode-0"]["ready"])


def test_a_slow_worker_keeps_its_requests_and_a_stuck_one_loses_them(start, text):
    with start(2, step_timeout=100) as (router, workers):
        pause(workers)
        response = router.send(COMPLETIONS, {"prompt": [5], "max_tokens": 3, "stream": True}).getresponse()
        [slow] = [worker for worker in workers if worker.requests]
        slow.step_seconds = 60
        assert response.readline() == b": waiting\n", "for longer than it takes to notice a freeze"
        assert sum(len(worker.submits) for worker in workers) == 1

        slow.step_seconds = 101
        pause([worker for worker in workers if worker is not slow], False)
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        assert "".join(event["choices"][0]["text"] for event in events) == text(3)
        assert "--step-timeout" in router.workers()[slow.hello.id]["problem"]


def test_a_client_that_stops_reading_is_paused_and_loses_nothing(start, text):
    with start(1, step_pause=0) as (router, [worker]), socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", router.port))
        body = json.dumps({"prompt": [5], "n": 16, "max_tokens": 4000, "stream": True})
        client.sendall(f"POST {COMPLETIONS} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: len(worker.submits) >= 16 and not worker.requests)
        eventually(lambda: router.metrics()["baton_choices_in_progress"] == 1)
        assert router.complete([6], max_tokens=5).choices[0].text == text(5)
        worker.call(worker.service.drain)  # it is the only one, so it must wait for this client
        eventually(lambda: router.workers()["decode-0"]["problem"])

        texts = [""] * 16
        for line in client.makefile("rb"):
            if line.startswith(b"data: {"):
                [choice] = json.loads(line[6:])["choices"]
                texts[choice["index"]] += choice["text"]
        assert texts == [text(4000)] * 16
        assert router.metrics()["baton_resumes_total slow_client"] >= 16


def test_many_choices_on_fast_workers_are_not_taken_for_a_slow_client(start, text):
    with start(1, step_pause=0, max_num_seqs=1024) as (router, _):
        reply = router.complete([[5]] * 8, n=128, max_tokens=30)
        assert {choice.text for choice in reply.choices} == {text(30)}
        assert not router.metrics()["baton_resumes_total slow_client"]


def test_a_chat_with_no_limit_may_use_a_worker_with_a_slightly_smaller_pool(start):
    with start(2) as (router, workers):
        pause(workers)
        workers[0].hello.max_len -= 16
        workers[0].call(workers[0].crash)
        eventually(lambda: router.log.count("joined") == 3)
        body = {"messages": [{"role": "user", "content": "hi"}], "n": 1}
        connections = [router.send("/v1/chat/completions", body | {"cache_salt": str(salt)}) for salt in range(4)]
        eventually(lambda: running(workers) == 4)
        assert [len(worker.requests) for worker in workers] == [2, 2]
        for connection in connections:
            connection.close()


def test_a_full_queue_gets_429_by_priority_but_a_resume_never_does(start, text):
    with start(2, "--max-queued-requests", 4, max_num_seqs=1) as (router, workers), ThreadPoolExecutor(12) as pool:
        pause(workers)
        admitted = []
        for priority, limit in [(1, 4), (0, 6), (-1, 11)]:
            admitted += [pool.submit(router.complete, [5], priority=priority) for _ in range(limit - len(admitted))]
            eventually(lambda: running(workers) == limit)  # noqa: B023
            with pytest.raises(openai.RateLimitError) as refusal:
                router.complete("x" * 10**7, priority=priority) if priority >= 0 else router.complete("x")
            assert refusal.value.response.headers["Retry-After"] == "1", "and not the 400 that tokenizing would give"
        assert abs(len(workers[0].requests) - len(workers[1].requests)) <= 1, "a burst spreads"

        workers[0].call(workers[0].crash)
        eventually(lambda: router.metrics()["baton_resumes_total crash"] and running(workers) == 11)
        pause(workers, False)
        assert {each.result().choices[0].text for each in admitted} == {text(16)}


def test_routers_side_by_side_and_workers_that_refuse(start, tiny_model):
    with (
        start(2, max_num_seqs=1, max_waiting=0) as (router, workers),
        start_router(tiny_model, *(worker.address for worker in workers)) as other,
        ThreadPoolExecutor(2) as pool,
    ):
        eventually(lambda: other.log.count("joined") == 2)
        pause(workers)
        replies = [pool.submit(each.complete, [5]) for each in (router, other)]
        eventually(lambda: [len(worker.requests) for worker in workers] == [1, 1])
        with pytest.raises(openai.RateLimitError):
            router.complete([5])
        pause(workers, False)
        assert [reply.result().usage.completion_tokens for reply in replies] == [16, 16]


def test_the_picture_of_a_cache_is_rebuilt_after_a_lost_event_and_after_a_restart(start):
    def cached():
        return router.workers()["decode-1"]["kv_blocks_cached"]

    prompt, hashes = [7] * 100, []
    extend_block_hashes(hashes, prompt, "")
    with start(3) as (router, (_, holder, _)):
        holder.call(holder.service.publish, [], dict.fromkeys(hashes, True))
        eventually(lambda: cached() == 6)
        for _ in range(3):
            router.complete(prompt)
        assert len(holder.submits) == 3

        holder.call(lambda: [stream.cache_update([], []) for stream in holder.service._streams])  # never sent
        many = {hashlib.sha256(bytes(str(index), "ascii")).digest(): True for index in range(20000)}
        holder.call(holder.service.publish, [], many | {hashes[-1]: False})
        eventually(lambda: cached() == 20005)

        holder.call(holder.crash)
        eventually(lambda: router.log.count("joined") == 4)
        assert cached() == 0


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_workers_free_the_requests_of_a_router_that_is_gone(start, how):
    with start(1) as (router, workers):
        pause(workers)
        connection = router.send(COMPLETIONS, {"prompt": [5], "stream": True})
        eventually(lambda: running(workers))
        router.popen.send_signal(how)
        eventually(lambda: not running(workers))
        router.popen.kill()
        router.popen.wait()
        connection.close()


@pytest.mark.parametrize("in_time", [True, False])
def test_a_router_drains_on_sigterm(start, text, in_time):
    with start(1, "--drain-seconds", 600 if in_time else 0) as (router, workers):
        pause(workers)
        stream = router.complete([5], stream=True)
        router.popen.terminate()
        router.wait_for_log("Draining")
        pause(workers, not in_time)
        if in_time:
            assert "".join(chunk.choices[0].text for chunk in stream) == text(16)
        else:
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        assert router.popen.wait(60) == 0


def test_a_worker_of_another_protocol_is_left_out(start):
    with start(1) as (router, [worker]):
        worker.hello.protocol += 1
        worker.call(worker.crash)
        router.wait_for_log("left out: it speaks protocol 2")
        assert router.call("/ready")[0] == 503


@pytest.mark.full
def test_a_stream_that_no_worker_can_go_on_with_ends_in_an_error(start):
    with start(1) as (router, [worker]):
        stream = router.complete([5], stream=True, max_tokens=90000)
        next(stream)
        worker.hello.protocol += 1
        worker.call(worker.crash)
        with pytest.raises(openai.APIError, match="No worker that could go on"):
            list(stream)


def test_the_api_key_guards_all_but_the_probes_and_metrics(start):
    with start(1, "--api-key", "sésame") as (router, _):
        bearer = "Bearer sésame".encode()
        for path, body in [("/fleet", None), ("/v1/models", None), ("/nothing", None), (COMPLETIONS, {"prompt": [5]})]:
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": bearer[7:]}):
                status, reply = router.call(path, body, headers)
                assert (status, reply["error"]["code"]) == (401, "invalid_api_key")
        assert router.call(COMPLETIONS, {"prompt": [5]}, {"Authorization": bearer})[0] == 200
        assert router.call("/fleet", None, {"X-Api-Key": bearer[7:]})[0] == 200
        assert [router.call(path)[0] for path in ("/health", "/ready")] == [200, 200]
        assert router.metrics()["baton_request_failure_total 401"] == 12
        assert "sésame" not in router.log


def test_workers_by_dns_name(tiny_checkpoint):
    with scripted_workers(tiny_checkpoint, 1) as [worker]:
        name = worker.address.replace("127.0.0.1", "dns:localhost")
        with start_router(tiny_checkpoint.folder, name) as router:
            router.wait_for_log("joined")
            assert router.workers()["decode-0"]["address"] == worker.address
