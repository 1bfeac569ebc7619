"""The GPU runner's own code on tensors that have no values: what would stall or crash on a GPU fails here."""

import inspect
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from baton import BatonError
from baton.checkpoint.files import open_checkpoint
from baton.core.hashing import extend_block_hashes
from baton.engine.graphs import graph_sizes
from baton.engine.inputs import StepLimits
from baton.engine.sampling.sampler import Sampler
from baton.engine.speculation.draft_model import DraftModelProposer
from baton.engine.transfer.messages import Fetch, Find, Save
from baton.kernels.device import Gpu, GpuInfo, open_device
from baton.stores import open_store
from baton.stores.interface import Chain
from tests.support.engines import block_bytes, make_engine, make_request, read_blocks, run
from tests.support.fake_cuda import FakeCuda
from tests.support.gpus import GIB, H100, MetaGpu
from tests.support.heads import HEADS, METHODS, save_random_head
from tests.support.tiny import GEMMA4_SMALL, random_tokens, save_tiny_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")

T4 = GpuInfo("Tesla T4", (7, 5), 40)
PENALIZED = {"presence_penalty": 1, "temperature": 1, "top_p": 0.9}
EVERYTHING = {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "logit_bias": {3: 1}, "logprobs": 3}
EVERYTHING |= {"repetition_penalty": 1.1, "frequency_penalty": 1, "min_tokens": 4, "stop_token_ids": [9]}
EVERYTHING |= {"allowed_token_ids": range(50), "bad_words_token_ids": [[5], [2, 2, 7]]}


@pytest.fixture
def start(tiny_checkpoint):
    def start(gpu, checkpoint=tiny_checkpoint, **settings):
        from baton.kernels.cuda import TritonOps

        with gpu.watch(strict=False):
            settings = {"dtype": "bfloat16", "max_num_seqs": 8, "max_num_batched_tokens": 32} | settings
            engine = make_engine(checkpoint, ops=TritonOps(gpu, torch.bfloat16), on=gpu, **settings)
        gpu.timeline.clear()
        return engine

    return start


@pytest.mark.parametrize("eager", [False, True])
def test_no_step_mixes_devices_or_waits_for_a_copy(start, eager):
    gpu = MetaGpu()
    engine = start(gpu, enforce_eager=eager, num_gpu_blocks_override=9)
    requests = [
        make_request(random_tokens(n, n), max_tokens=40, **EVERYTHING if n % 2 else {}) for n in (70, 1, 16, 33)
    ]
    with gpu.watch():
        assert run(engine, *requests) == [[2] * 40] * 4  # all that this GPU ever sends back
    assert engine.stats().preemptions
    assert ("graph" not in gpu.timeline) == eager


@pytest.mark.parametrize(("architecture", "sizes"), [("Gemma4ForCausalLM", GEMMA4_SMALL), ("Qwen3NextForCausalLM", {})])
def test_nor_does_one_with_windows_or_recurrent_state(start, tmp_path, architecture, sizes):
    gpu = MetaGpu()
    checkpoint = open_checkpoint(str(save_tiny_model(tmp_path / "model", architecture, **sizes)), weights=True)
    engine = start(gpu, checkpoint)
    with gpu.watch():
        assert run(engine, *(make_request(random_tokens(n, 0), max_tokens=20) for n in (70, 33))) == [[2] * 20] * 2
        for pool in engine._executor.runner.cache.groups:
            pool.write([1], read_blocks(pool, [0], gpu))
    assert "graph" in gpu.timeline


@pytest.mark.parametrize("method", METHODS)
def test_nor_does_one_with_drafts_a_grammar_or_prompt_logprobs(start, tiny_checkpoint, tmp_path, method):
    gpu, is_head = MetaGpu(), method in HEADS
    model = save_random_head(tmp_path, method, tiny_checkpoint.config) if is_head else tiny_checkpoint.folder
    engine = start(gpu, speculative_config={"method": method, "model": str(model), "adaptive": False})
    guided = replace(make_request([2] * 5, max_tokens=20, **EVERYTHING), grammar="start: /(?s:.*)/")
    with gpu.watch():
        assert run(engine, guided, make_request([2] * 40, max_tokens=20, prompt_logprobs=1)) == [[2] * 20] * 2
    assert engine.stats().accepted_draft_tokens


def test_a_decode_step_is_one_upload_and_is_launched_before_the_last_one_is_read(start):
    gpu = MetaGpu()
    engine = start(gpu)
    with gpu.watch():
        for token in range(3):
            engine.add(make_request([token]))
        engine.step()
        last_step, launched = gpu.timeline[-1][1], len(gpu.timeline)
        assert len(engine.step()) == 3
    step = gpu.timeline[launched:]
    assert step.count("upload") == 1
    assert [event for event in step if event[0] == "wait"] == [("wait", last_step)]
    assert step[-5:-1] == [("wait", last_step), "_sample", "download", "download"]
    assert step[:2] == ["upload", "graph"]
    assert gpu.cuda.ranges[-4:] == ["inputs", "forward", "wait", "sample"]


@pytest.mark.parametrize(
    ("params", "method", "expected"),
    [
        ({}, None, (1, 6)),
        (PENALIZED, None, (1, 9)),
        ({}, "ngram", (1, 11)),
        (PENALIZED, "ngram", (1, 14)),
        ({}, "draft_model", (4, 14)),
        ({}, "eagle3", (5, 20)),
        ({}, "medusa", (4, 17)),
    ],
    ids=["greedy", "penalties", "ngram", "ngram and penalties", "draft_model", "eagle3", "medusa"],
)
def test_a_steady_step_is_graphs_and_a_fixed_handful_of_kernels(
    start, tiny_checkpoint, tmp_path, params, method, expected
):
    """Graphs and other launches. The host waits only for work from before the step's own graph, once that is queued.

    With three drafts a proposer has three rounds, and a head has one more graph that stores its KV.
    """
    model = save_random_head(tmp_path, method, tiny_checkpoint.config) if method in HEADS else tiny_checkpoint.folder
    config = method and {"method": method, "model": str(model), "num_speculative_tokens": 3, "adaptive": False}
    engine = start(gpu := MetaGpu(), speculative_config=config)
    with gpu.watch():
        for rows in (1, 4):
            for _ in range(rows):
                engine.add(make_request([2] * 4, max_tokens=100, **params))
            for _ in range(5):
                gpu.operations.clear()
                before, outputs = len(gpu.timeline), engine.step()
            assert len(outputs) == rows * (4 if method else 1)
            graphs = [at for at, event in enumerate(gpu.timeline) if at >= before and event == "graph"]
            assert (len(graphs), len(gpu.operations)) == expected
            own = graphs[3 if len(graphs) > 1 else 0]
            waits = [(at, event[1]) for at, event in enumerate(gpu.timeline) if at >= before and event[0] == "wait"]
            assert waits
            assert all(recorded < own and graphs[-1] < at for at, recorded in waits)
            engine.reset()


def test_while_drafts_would_not_pay_a_head_costs_one_graph_for_each_block(start, tiny_checkpoint, tmp_path):
    head = save_random_head(tmp_path, "eagle3", tiny_checkpoint.config)
    engine = start(gpu := MetaGpu(), speculative_config={"method": "eagle3", "model": str(head), "adaptive": False})
    engine._speculator._plan = lambda chunks, *_: [0] * len(chunks)
    with gpu.watch():
        engine.add(make_request([2] * 4, max_tokens=100))
        for _ in range(21):
            engine.step()
    assert gpu.timeline.count("graph") == 2 + 20 + 1


def test_a_trial_draft_waits_for_nothing_either(start, tiny_checkpoint):
    engine = start(gpu := MetaGpu(), speculative_config={"model": str(tiny_checkpoint.folder)})
    engine._speculator._plan = lambda chunks, *_: [0] * len(chunks)
    with gpu.watch():
        engine.add(make_request([2] * 70, max_tokens=100))
        while not engine.stats().drafts:
            before = len(gpu.timeline)
            engine.step()
            step = gpu.timeline[before:]
            assert not any(event[0] == "wait" for event in step[: len(step) - step[::-1].index("graph")])


def test_a_draft_model_warms_up_within_its_own_context(start, tmp_path, monkeypatch):
    """On a GPU, a position past its table would be an illegal access."""
    draft, ends = save_tiny_model(tmp_path, "GPT2LMHeadModel", max_position_embeddings=10), []
    monkeypatch.setattr(DraftModelProposer, "_run", lambda _, graphs, forward, work: ends.extend(c.end for c in work))
    monkeypatch.setattr(DraftModelProposer, "_can_draft", lambda *_: False)
    start(MetaGpu(), speculative_config={"model": str(draft)}, max_num_batched_tokens=128)
    assert max(ends) == 10


def test_graphs_are_captured_on_the_engines_own_stream_and_can_be_released(start):
    engine = start(gpu := MetaGpu())
    [stream] = {graph.stream for graph in gpu.cuda.graphs}
    assert stream not in (None, gpu.cuda.default_stream)
    gpu.release_graphs()
    with gpu.watch(), pytest.raises(AssertionError, match="after its reset"):
        run(engine, make_request([5]))


def test_blocks_pass_through_memory_that_was_pinned_at_start(start, store):
    engine = start(gpu := MetaGpu(), store=store)
    registered, mover = dict(gpu.cuda.registered), engine._mover
    with gpu.watch():
        run(engine, make_request(prompt := random_tokens(50, 0), max_tokens=1))
        while engine.is_moving_kv:  # its own save, on a thread that would share the fake's current stream
            engine.wait_for_work()
            engine.step()
        extend_block_hashes(hashes := [], prompt, "")
        chain, gpu.timeline[:] = Chain("ns", hashes, 2**20), []
        assert mover.save(Save(0, chain, [0, 1, 2])) == mover.fetch(Fetch(9, 0, chain, [0, 1, 2], [5, 6, 7])) == 3
    moves = ["upload", "_copy_blocks", "download", "upload", "upload", "_copy_blocks"]
    assert [each for each in gpu.timeline if isinstance(each, str)] == moves
    assert gpu.cuda.registered == registered


@pytest.mark.parametrize("eager", [False, True])
def test_a_read_of_blocks_whose_step_has_not_landed_would_be_noticed(start, eager):
    engine = start(gpu := MetaGpu(), enforce_eager=eager)
    [pool] = engine._executor.runner.cache.groups
    engine.add(make_request([5]))
    with gpu.watch():
        engine.step()
        with pytest.raises(AssertionError, match="may not have written yet"):
            read_blocks(pool, [0], gpu)


def test_a_save_starts_only_once_its_step_has_landed(start, store):
    def start_save(save):
        read_blocks(pool, [0], gpu)
        steps_before.append(gpu.timeline.count("graph"))
        return begin(save)

    engine = start(gpu := MetaGpu(), store=store)
    [pool], begin, steps_before = engine._executor.runner.cache.groups, engine._transfers._start_save, []
    engine._transfers._start_save, engine._mover.save = start_save, lambda _: 1
    with gpu.watch():
        run(engine, make_request(random_tokens(20, 0), max_tokens=1))
    assert steps_before == [1]


def test_a_step_on_blocks_that_are_still_being_written_would_be_noticed(start):
    engine = start(gpu := MetaGpu())
    [pool] = engine._executor.runner.cache.groups
    with gpu.watch():
        pool.write([1], content := read_blocks(pool, [0], gpu))
        run(engine, make_request([5], max_tokens=1))
        with mock.patch.object(gpu, "record"):
            pool.write([1], content)
        with pytest.raises(AssertionError, match="may not have written yet"):
            run(engine, make_request([5]))


def test_the_fake_is_called_as_torch_would_be():
    """Its calls take a subset of the real ones' arguments, in their order."""
    for name, fake in vars(FakeCuda).items():
        if callable(fake) and name[0] != "_" and name not in ("launch", "pin", "copy", "wait_for"):
            own, real = (list(inspect.signature(each).parameters) for each in (fake, getattr(torch.cuda, name)))
            assert own[1:] == [parameter for parameter in real if parameter in own[1:]], name


def test_a_block_can_be_pulled_only_once_its_step_has_landed(start):
    engine, prompt = start(gpu := MetaGpu(), transfer="tcp"), random_tokens(70, 0)
    extend_block_hashes(hashes := [], prompt, "")
    with gpu.watch():
        engine.add(make_request(prompt))
        found = [engine.step() or sum(map(bool, engine._mover.blocks.find(Find(0, hashes)).places)) for _ in range(3)]
    assert found == [0, 2, 4]  # each step launches two blocks, and lands the step before


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda logits: logits.max().item(), "meta"),
        (lambda logits: logits.cpu(), "blocks the host"),
        (lambda logits: torch.ones(3).to(logits.device, non_blocking=True), "blocks the host"),
        (lambda logits: logits[:, torch.tensor([1, 2])], "mixes devices"),
        (lambda logits: logits[logits > 0], "nonzero"),
    ],
    ids=["a read", "a blocking copy", "memory that is not pinned", "an index on the host", "a boolean mask"],
)
def test_such_mistakes_would_be_noticed(start, monkeypatch, mistake, message):
    gpu = MetaGpu()
    engine = start(gpu)
    monkeypatch.setattr(Sampler, "_adjust", lambda self, logits, _: mistake(logits))
    with gpu.watch(), pytest.raises(Exception, match=message):
        run(engine, make_request([5], min_tokens=1))


def test_one_pinned_buffer_for_every_step_would_be_noticed(start):
    gpu = MetaGpu()
    engine = start(gpu)
    stages = engine._executor.runner._inputs._stages
    stages[1] = stages[0]
    with gpu.watch(), pytest.raises(AssertionError, match="changed during its copy"):
        run(engine, make_request([5]))


def test_graphs_cover_every_batch_with_little_padding():
    assert graph_sizes(StepLimits(1, 1, 64)) == [(1, 1)]
    decode, mixed = [(size, size) for size in (1, 2, 4, 8, 10)], [(4, 3), (8, 7), (16, 10), (20, 10)]
    assert graph_sizes(StepLimits(20, 10, 64)) == decode + mixed
    assert {(512, 512), (1024, 1023)} < set(sizes := graph_sizes(StepLimits(8192, 4096, 64)))
    assert max(sizes) == (1024, 1023)


def test_the_pool_is_what_the_profiling_pass_leaves(start, tmp_path):
    def pool_gib(gpu, **settings):
        engine = start(gpu, num_gpu_blocks_override=None, enforce_eager=True, **settings)
        return round(engine.stats().kv_blocks_total * block_bytes(engine)[0] / GIB, 2)

    assert pool_gib(MetaGpu(total=4 * GIB, working=GIB // 2)) == 3.6 - 0.5 - 1
    assert pool_gib(MetaGpu(total=4 * GIB, working=GIB // 2), gpu_memory_utilization=0.5) == 0.5
    assert pool_gib(MetaGpu(available=3 * GIB)) == 1
    assert pool_gib(MetaGpu(available=3 * GIB), store=open_store(tmp_path.as_uri())) == 0.87


@pytest.mark.parametrize(
    ("memory", "settings", "message"),
    [
        ({"total": GIB}, {}, "1024 to work in .* 0.9 allows 921 of 1024 MiB.*raise --gpu-memory-utilization"),
        ({"available": 2 * GIB}, {}, "2048 to work in.* 2048 is free; free the GPU"),
        ({"available": 2 * GIB + 2**21}, {"max_model_len": 30000}, r"pass --max-model-len \d+ or less"),
        ({}, {"num_gpu_blocks_override": 10**8}, r"pass --num-gpu-blocks-override \d+ or less"),
        ({"gpu_info": T4}, {}, "needs compute capability 8.0, and Tesla T4 has 7.5; pass --dtype float16"),
    ],
    ids=["weights", "another process", "the context", "the pool", "bfloat16"],
)
def test_what_the_gpu_cannot_do_is_one_line_with_numbers_and_a_flag(start, memory, settings, message):
    with pytest.raises(BatonError, match=f"^.*{message}.*$"):
        start(MetaGpu(**memory), **{"num_gpu_blocks_override": None} | settings)


def test_gemma_3_is_refused_in_float16(start, tmp_path):
    checkpoint = open_checkpoint(str(save_tiny_model(tmp_path, "Gemma3ForCausalLM")), weights=True)
    with pytest.raises(BatonError, match="overflows in float16; pass --dtype bfloat16"):
        start(MetaGpu(), checkpoint, dtype="float16")


def test_running_out_of_memory_at_start_is_one_line(start, monkeypatch):
    def overflow(self, work):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(MetaGpu, "peak_bytes", overflow)
    with pytest.raises(BatonError, match=r"lower --max-num-batched-tokens \(32\)"):
        start(MetaGpu())


def test_memory_that_cannot_be_pinned_is_one_line(monkeypatch):
    monkeypatch.setattr(FakeCuda, "cudart", lambda _: SimpleNamespace(cudaHostRegister=lambda *_: 2))
    with pytest.raises(BatonError, match=r"^CUDA cannot pin 3 MiB of host memory \(error 2\)\.$"):
        MetaGpu().pin(np.empty(3 * 2**20, np.uint8))


def test_a_gpu_is_taken_where_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(Gpu, "cuda", FakeCuda(H100))
    assert (open_device("auto").info, isinstance(open_device("cpu"), Gpu)) == (H100, False)


def test_cuda_without_a_gpu():
    with pytest.raises(BatonError, match=r"finds 0 GPUs.*--device cpu"):
        open_device("cuda")
