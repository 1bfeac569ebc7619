"""Tensor and pipeline parallelism, over gloo."""

import gc
import os
import re
import signal
import threading
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from baton import LLM, BatonError, SamplingParams
from baton.checkpoint.files import open_checkpoint
from baton.config.engine import EngineConfig
from baton.core.parallel import Split
from baton.engine.executor import processes
from baton.kernels.device import Device
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import dequantize
from baton.layers.parallel import Collectives
from baton.layers.weights.sources import StoredWeights
from baton.models.loader import load_model
from baton.stores import open_store
from baton_cli.sharing import share_machine
from tests.support.engines import hand_off, make_engine, make_request, run
from tests.support.fleet import eventually
from tests.support.tiny import TINY_FAMILIES, random_tokens, save_tiny_model

SPLITS = {
    "TP=2": {"tensor_parallel_size": 2},
    "PP=2": {"pipeline_parallel_size": 2},
    "both": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
}
# One KV head has to be repeated. The other sizes are odd, so that no split is even.
ODD = {"num_hidden_layers": 3, "vocab_size": 301}
# Every rank holds these, or as with gpt-oss's stacks of experts cuts its share out of them.
READ_WHOLE = re.compile(r"_a_proj|indexer|experts\.(gate_up|down)_proj")
QUICK = {("Qwen3MoeForCausalLM", "both"), ("GPT2LMHeadModel", "TP=2"), ("MiniMaxM2ForCausalLM", "PP=2")}


def requests():
    """Through chunks, a prefix hit and preemption, greedy and seeded."""
    prompts = [random_tokens(length, seed=1) for length in (1, 16, 33, 40, 41)]
    options = [{"temperature": 1, "seed": 3, "presence_penalty": 1}, {}]
    return [make_request(prompt, max_tokens=30, **options[index % 2]) for index, prompt in enumerate(prompts)]


def ranks():
    return [child for child in psutil.Process().children() if "baton.engine.follower" in child.cmdline()]


@pytest.fixture(autouse=True)
def no_rank_outlives_its_engine():
    gc.collect()
    yield
    gc.collect()
    assert not ranks()


@pytest.mark.parametrize(
    ("family", "split"),
    [
        pytest.param(family, split, marks=[] if (family, split) in QUICK else [pytest.mark.full])
        for family in TINY_FAMILIES
        for split in SPLITS
    ],
)
def test_a_split_engine_gives_the_single_process_tokens_and_shares_its_stored_blocks(tmp_path, family, split):
    sizes = ODD | ({"num_key_value_heads": 1} if "Qwen3" in family else {})
    checkpoint = open_checkpoint(str(save_tiny_model(tmp_path / "model", family, **sizes)), weights=True)
    store, settings = (
        open_store((tmp_path / "kv").as_uri()),
        {"max_num_batched_tokens": 11, "num_gpu_blocks_override": 9},
    )
    whole = make_engine(checkpoint, store, **settings)
    parts = make_engine(checkpoint, store, async_scheduling=True, **settings, **SPLITS[split])
    assert run(parts, *requests()) == run(make_engine(checkpoint), *requests())
    assert parts.stats().preemptions
    for seed, (prefill, decode) in enumerate([(parts, whole), (whole, parts)], 2):
        prompt, loaded = random_tokens(70, seed), decode.stats().prompt_tokens_loaded
        assert [hand_off(prefill, decode, prompt)] == run(make_engine(checkpoint), make_request(prompt))
        assert decode.stats().prompt_tokens_loaded - loaded == 64


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[] if re.match("Llama|Qwen3Next|Nemotron", name) else [pytest.mark.full])
        for name in TINY_FAMILIES
    ],
)
@pytest.mark.parametrize("split", [Split(2, 1), Split(1, 2)], ids=["TP=2", "PP=2"])
def test_each_of_two_ranks_takes_about_half_the_weights(tmp_path, monkeypatch, family, split):
    checkpoint = open_checkpoint(str(save_tiny_model(tmp_path, family, num_hidden_layers=16)), weights=True)
    get, taken = StoredWeights.get, []

    def recorded(weights, name, *args, **ranges):
        tensor = get(weights, name, *args, **ranges)
        taken.extend([] if READ_WHOLE.search(name) else [tensor])
        return tensor

    monkeypatch.setattr(StoredWeights, "get", recorded)

    def size(split):
        taken.clear()
        load_model(checkpoint, ReferenceOps(), type("Some", (Collectives,), {"split": split})())
        return sum(dequantize(weight).numel() for weight in taken)

    # Layers that share an indexer stay in one stage.
    shares = [7 / 16, 9 / 16] if (family, split.pipeline) == ("GlmMoeDsaForCausalLM", 2) else [0.5] * 2
    assert [size(replace(split, rank=rank)) / size(Split()) for rank in range(2)] == pytest.approx(shares, abs=0.05)


def test_a_pipeline_has_several_steps_in_flight_and_survives_a_reset(tiny_checkpoint):
    engine, most = make_engine(tiny_checkpoint, pipeline_parallel_size=2), 0
    for request in requests():
        engine.add(request)
    for _ in range(9):
        most = max(most, len(engine.step()) and len(engine._launched))
    assert most == 1  # one is left running while the other's tokens are given out
    engine.reset()
    assert run(engine, *requests()) == run(make_engine(tiny_checkpoint), *requests())


@pytest.mark.parametrize(
    "fault", ["killed", *(pytest.param(each, marks=pytest.mark.full) for each in ("frozen", "stuck"))]
)
def test_a_lost_rank_is_an_error_and_leaves_no_process(tiny_model, monkeypatch, fault):
    before = {each.laddr for each in psutil.Process().net_connections()}  # an earlier test's download, for one
    llm = LLM(tiny_model, tensor_parallel_size=2)
    [rank] = ranks()
    addresses = {each.laddr for process in (rank, psutil.Process()) for each in process.net_connections()}
    assert {address.ip for address in addresses - before} == {"127.0.0.1"}
    if fault == "stuck":  # its heartbeat goes on, but it never takes up the step
        monkeypatch.setattr(llm._engine._executor.runner._parallel, "order", lambda *_: None)
    else:
        os.kill(rank.pid, signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    monkeypatch.setattr(processes, "SILENCE_SECONDS", 3)
    message = {"killed": "rank 1 exited with code -9", "frozen": "frozen", "stuck": "no progress"}[fault]
    for _ in range(2):
        with pytest.raises(BatonError, match=f"cannot go on.*{message}"):
            llm.generate("a", SamplingParams(), use_tqdm=False)
    assert not ranks()


@pytest.mark.full
def test_graphs_go_before_the_collectives_are_aborted_and_an_abort_that_hangs_is_left(tiny_checkpoint, monkeypatch):
    """NCCL's abort waits for every graph that holds one of its collectives."""
    calls, unblocked = [], threading.Event()
    monkeypatch.setattr(processes, "_ABORT_SECONDS", 0.1)
    monkeypatch.setattr(Device, "release_graphs", lambda _: calls.append("graphs"))
    monkeypatch.setattr(processes.ParallelGroups, "abort", lambda _: (calls.append("abort"), unblocked.wait()))
    engine = make_engine(tiny_checkpoint, tensor_parallel_size=2)
    watchdog = engine._executor._processes._watchdog
    ranks()[0].kill()
    try:
        eventually(lambda: len(calls) == 2 and not watchdog.is_alive())
    finally:
        unblocked.set()
    assert calls == ["graphs", "abort"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 4}, "6 heads and 2 KV heads; choose one of 1, 2, 6"),
        ({"tensor_parallel_size": 3}, "does not divide"),
        ({"pipeline_parallel_size": 3}, "more than the 2 layers"),
        ({"tensor_parallel_size": 2, "nnodes": 4}, "multiple of --nnodes 4"),
        ({"node_rank": 1}, "--node-rank must be"),
        ({"tensor_parallel_size": 2, "nnodes": 2, "node_rank": 1}, "--headless"),
    ],
    ids=str,
)
def test_a_split_that_cannot_be_is_one_line(tiny_model, settings, message):
    with pytest.raises(BatonError, match=f"^.*{message}.*$"):
        LLM(tiny_model, **settings)


def test_gpus_are_counted_and_shared_out_in_groups():
    config = EngineConfig(tensor_parallel_size=2)
    with pytest.raises(BatonError, match="need 2 GPUs on this host, and it has 1"):
        config.require_gpus(1)
    shares = share_machine(config, 3, 12, ["4", "5", "6", "7", "8"], Path())
    assert [share.environment["CUDA_VISIBLE_DEVICES"] for share in shares] == ["4,5", "6,7", "4,5"]
    assert [share.engine.gpu_memory_utilization for share in shares] == [0.45, 0.9, 0.45]
