"""Workers of several ranks, on one host and on two."""

import os
import signal
import time
from contextlib import ExitStack

import psutil
import pytest

from baton import LLM, SamplingParams
from baton.core.host.network import reserve_port
from tests.support.fleet import WORKER_SECRET, Process, eventually, serve, start_router
from tests.support.tiny import TINY_FAMILIES, random_tokens, save_tiny_model

SECRET = {"BATON_WORKER_SECRET": WORKER_SECRET}
SPLITS = {"TP=2": ["--tensor-parallel-size", 2], "PP=2": ["--pipeline-parallel-size", 2]}
SPLITS["both"] = SPLITS["TP=2"] + SPLITS["PP=2"]


def are_gone(processes):
    return all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in processes)


@pytest.mark.parametrize(
    ("split_role", "fault"),
    [
        ("decode", signal.SIGKILL),
        pytest.param("decode", signal.SIGSTOP, marks=pytest.mark.full),
        pytest.param("prefill", None, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_pools_may_be_split_differently_and_a_stream_outlives_a_rank(
    tiny_model, tmp_path, colocated, split_role, fault
):
    prompt, params = random_tokens(100, seed=9001), {"seed": 1, "max_tokens": 600, "ignore_eos": True}
    with ExitStack() as stack:
        workers = {}
        for role in ("prefill", "decode"):
            flags = ["--dtype", "float32", "--kv", tmp_path.as_uri(), *(SPLITS["TP=2"] if role == split_role else [])]
            workers[role] = stack.enter_context(Process(role, tiny_model, *flags, "--worker-id", role, env=SECRET))
        router = stack.enter_context(start_router(tiny_model, *(worker.address for worker in workers.values())))
        eventually(lambda: all(worker["ready"] for worker in router.workers().values()))
        [rank] = psutil.Process(workers[split_role].popen.pid).children()
        rank.terminate()  # as a service manager does to every process at once; that is for rank 0 to act on
        stream = router.complete(prompt, stream=True, **params)
        text = "".join(next(stream).choices[0].text for _ in range(5))
        assert eventually(lambda: router.total("prompt_tokens_loaded", "decode")) == 96
        if fault:
            started = time.monotonic()
            os.kill(rank.pid, fault)
            assert workers[split_role].popen.wait(120) == 1
            print(f"The worker exited after {time.monotonic() - started:.1f} s")
            assert "Traceback" not in workers[split_role].log
        assert text + "".join(chunk.choices[0].text for chunk in stream) == colocated(prompt, **params)[0].text
        assert bool(router.metrics()["baton_resumes_total crash"]) == bool(fault)
        workers[split_role].popen.kill()
        eventually(lambda: are_gone([rank]))


@pytest.mark.parametrize(
    ("family", "split"),
    [
        pytest.param(family, split, marks=[] if (family, split) == ("LlamaForCausalLM", "TP=2") else [pytest.mark.full])
        for family in TINY_FAMILIES
        for split in SPLITS
    ],
)
def test_two_hosts_give_the_single_process_tokens(tmp_path, family, split):
    model, prompts = save_tiny_model(tmp_path, family), [random_tokens(length, seed=length) for length in (3, 40, 70)]
    common = [*SPLITS[split], "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", reserve_port()]
    with Process("serve", model, *common, "--node-rank", 1, "--headless") as second:
        with serve(model, "--prefill", 0, "--dtype", "float32", *common) as fleet:
            reply = fleet.complete(prompts, seed=1, max_tokens=20)
            processes = fleet.children() + psutil.Process(second.popen.pid).children()
            addresses = {each.laddr.ip for process in processes for each in process.net_connections()}
            assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
        assert second.popen.wait(120) == 1
        assert "Traceback" not in second.log
    eventually(lambda: are_gone(processes))
    expected = LLM(model, dtype="float32").generate(prompts, SamplingParams(seed=1, max_tokens=20), use_tqdm=False)
    assert [choice.text for choice in reply.choices] == [result.outputs[0].text for result in expected]


@pytest.mark.full
def test_a_frozen_rank_ends_both_hosts(tiny_model):
    common = [*SPLITS["TP=2"], "--nnodes", 2, "--master-port", reserve_port()]
    with (
        Process("decode", tiny_model, *common, "--node-rank", 1, "--headless") as second,
        Process("decode", tiny_model, *common) as first,
    ):
        first.wait_for_log("Ready")
        [rank], started = psutil.Process(second.popen.pid).children(), time.monotonic()
        rank.suspend()
        assert (first.popen.wait(120), second.popen.wait(120)) == (1, 1)
        print(f"Both exited after {time.monotonic() - started:.1f} s")
        assert are_gone([rank])


@pytest.mark.full
def test_a_host_with_other_weights_is_refused(tiny_model, tmp_path):
    common = [*SPLITS["TP=2"], "--nnodes", 2, "--master-port", reserve_port()]
    with (
        Process("decode", save_tiny_model(tmp_path, seed=5), *common, "--node-rank", 1, "--headless") as second,
        Process("decode", tiny_model, *common) as first,
    ):
        assert (first.popen.wait(120), second.popen.wait(120)) == (1, 1)
        assert "baton: error: rank 1 has 2 x 1 ranks on 2 hosts" in first.log
