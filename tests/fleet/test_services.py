"""Services started one by one, as pods are."""

import queue
import sys
from contextlib import ExitStack

import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton.core.host.network import reserve_port
from baton.rpc import CHANNEL_OPTIONS, SECRET_HEADER, convert, worker_pb2, worker_pb2_grpc
from tests.support.engines import make_request
from tests.support.fleet import WORKER_SECRET, Process, eventually, start_router
from tests.support.tiny import random_tokens

GREEDY = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def workers(tiny_model, tmp_path_factory):
    """A prefill pool of 512 tokens and a decode pool of 128."""
    common = [tiny_model, "--dtype", "float32", "--threads", 1, "--kv", tmp_path_factory.mktemp("kv").as_uri()]
    with ExitStack() as stack:
        workers = {
            role: stack.enter_context(Process(role, *common, "--worker-id", role, "--num-gpu-blocks-override", blocks))
            for role, blocks in [("prefill", 32), ("decode", 8)]
        }
        for worker in workers.values():
            worker.wait_for_log("Ready")
        yield workers


def test_a_request_that_fits_no_decode_pool_is_refused_and_blocks_nothing(tiny_model, workers, colocated):
    with start_router(tiny_model, *(worker.address for worker in workers.values())) as router:
        eventually(lambda: router.log.count("joined") == 2)
        with router.counting() as work, pytest.raises(openai.BadRequestError, match="context length is 128"):
            router.complete(random_tokens(200, seed=0))
        assert work["prefill"]["prompt_tokens_computed"] == 0
        prompt = random_tokens(108, seed=1)
        with router.counting() as work:
            assert router.complete(prompt, **GREEDY).choices[0].text == colocated(prompt, **GREEDY)[0].text
        assert work["decode"]["prompt_tokens_loaded"] == 96


def test_with_no_usable_worker_the_router_is_alive_but_not_ready(tiny_model):
    with start_router(tiny_model, f"127.0.0.1:{reserve_port()}") as router:
        assert [router.call(path)[0] for path in ("/health", "/ready")] == [200, 503]
        assert [worker["ready"] for worker in router.call("/fleet")[1]["workers"]] == [False]
        with pytest.raises(openai.InternalServerError) as refusal:
            router.complete("a")
        assert (refusal.value.status_code, refusal.value.response.headers["Retry-After"]) == (503, "1")


@pytest.fixture
def channel(workers):
    with grpc.insecure_channel(workers["prefill"].address, CHANNEL_OPTIONS) as channel:
        yield channel


def test_health(channel):
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


def connect(channel, *submits):
    """A stream that stays open until it is cancelled."""
    commands = queue.SimpleQueue()
    for submit in submits:
        commands.put(worker_pb2.ToWorker(submit=submit))
    call = worker_pb2_grpc.WorkerStub(channel).Connect(
        iter(commands.get, None), metadata=[(SECRET_HEADER, WORKER_SECRET.encode())]
    )
    call.add_done_callback(lambda _: commands.put(None))
    return call


def test_a_worker_refuses_what_a_router_should_not_have_sent(channel):
    submits = [convert.request_to_wire(make_request(prompt)) for prompt in ([10**6], [], [299] * 3_000_000, [5], [5])]
    submits[3].params.top_p = 7
    call = connect(channel, *submits)
    verdicts = (message.verdict for message in call if message.HasField("verdict"))
    assert [next(verdicts).refusal.param for _ in submits] == ["prompt", "prompt", "prompt", "top_p", ""]
    call.cancel()


def test_two_routers_may_use_one_id_and_a_broken_stream_aborts_only_its_own(fleet):
    endless, short = (convert.request_to_wire(make_request([5], max_tokens=count)) for count in (32000, 500))
    short.id = endless.id
    with (
        grpc.insecure_channel(fleet.workers()["decode-0"]["address"], CHANNEL_OPTIONS) as channel,
        fleet.counting() as work,
    ):
        broken = connect(channel, endless)
        next(message for message in broken if message.outputs)
        kept = connect(channel, short)
        outputs = (output for message in kept for output in message.outputs)
        next(outputs)
        broken.cancel()
        assert [next(outputs).finish for _ in range(499)] == [worker_pb2.UNFINISHED] * 498 + [worker_pb2.LENGTH]
        kept.cancel()
    assert work["decode-0"]["generated_tokens"] < 32000


# A worker on a machine where the reference stands in for a kernel that failed its check.
DEGRADED = """
from dataclasses import replace
from baton.engine import start
from baton_cli.main import main
load = start.load_rank
start.load_rank = lambda *args, **more: replace(load(*args, **more), failed_kernels=["paged_kv"])
main()
"""


@pytest.mark.parametrize("allowed", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_worker_whose_kernel_failed_stays_unready_unless_that_is_allowed(tiny_model, allowed):
    flags = ["--allow-kernel-fallback"] if allowed else []
    with (
        Process("decode", tiny_model, *flags, command=[sys.executable, "-c", DEGRADED]) as worker,
        start_router(tiny_model, worker.address) as router,
        grpc.insecure_channel(worker.address, CHANNEL_OPTIONS) as channel,
    ):
        worker.wait_for_log("Ready" if allowed else "Staying unready")
        router.wait_for_log("joined" if allowed else "left out: its GPU kernels failed their check (paged_kv)")
        [seen] = router.workers().values()
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
        assert (seen["ready"], health == health_pb2.HealthCheckResponse.SERVING) == (allowed, allowed)
        assert seen["kernel_fallbacks"] == 1
