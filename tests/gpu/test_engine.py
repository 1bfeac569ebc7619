"""Whole engines on the Triton kernels: graphs against eager steps, handoffs, and the check at start."""

import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.checkpoint.files import open_checkpoint
from baton.core.parallel import Split
from baton.engine.inputs import Inputs
from baton.kernels import cuda
from baton.kernels.backends import create_gpu_ops
from baton.kernels.cuda import choice
from baton.kernels.cuda.latent.indexer import TritonIndexer
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import Share, rows
from baton.stores import open_store
from baton.stores.interface import NO_STORE
from tests.support.engines import hand_off, make_engine, make_request, run
from tests.support.oracle import Oracle
from tests.support.tiny import random_tokens, save_tiny_model

# Three rows are padded to four, and then the batch shrinks through every graph. Two cross a block's edge.
PROMPTS = [random_tokens(length, seed=length) for length in (14, 30, 3)]
LENGTHS = [7, 5, 3]


@pytest.fixture
def start(gpu, checkpoint):
    def start(store=NO_STORE, **settings):
        settings = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "max_model_len": 128} | settings
        engine = make_engine(checkpoint, store, on=gpu, **settings)
        assert engine.failed_kernels == []
        return engine

    return start


def generate(engine, **params):
    return run(engine, *(make_request(p, max_tokens=n, **params) for p, n in zip(PROMPTS, LENGTHS, strict=True)))


def test_graphs_and_eager_steps_give_the_tokens_of_transformers_and_of_the_cpu(start, checkpoint, oracle):
    sampled = {"temperature": 1, "seed": 3, "top_k": 40, "repetition_penalty": 1.3, "logprobs": 2, "min_tokens": 2}
    expected = generate(make_engine(checkpoint, ops=ReferenceOps(), device="cpu"), **sampled)
    graphed, eager = start(), start(enforce_eager=True, async_scheduling=False)
    assert (len(graphed._executor.runner._graphs), len(eager._executor.runner._graphs)) == (7, 0)
    for engine in (graphed, eager):
        for prompt, answer in zip(PROMPTS, generate(engine), strict=True):
            oracle.check_greedy(prompt, answer)
        assert generate(engine, **sampled) == expected


@pytest.mark.full
def test_a_graph_that_reads_a_stale_buffer_would_be_noticed(start, gpu, oracle):
    runner = (engine := start())._executor.runner
    stale, runner._inputs = runner._inputs, Inputs(gpu, runner.limits, runner.cache.table_specs)
    with pytest.raises(AssertionError, match="differs"):
        oracle.check_greedy(PROMPTS[2], *run(engine, make_request(PROMPTS[2], max_tokens=4)))
    del stale  # kept until now, so that the graphs read old values and not freed memory


@pytest.mark.full
def test_a_graph_that_reads_a_moved_pool_would_be_noticed(start, oracle, monkeypatch):
    """The prompt's step is eager, and so writes to the new pool."""
    monkeypatch.setattr("baton.engine.runner.graph_sizes", lambda limits: [(1, 1)])
    engine = start()
    slab = engine._executor.runner.cache.groups[0].pool
    old_pool, slab.layers = slab._pool.zero_(), [(keys.clone(), values.clone()) for keys, values in slab.layers]
    with pytest.raises(AssertionError, match="differs"):
        oracle.check_greedy(PROMPTS[2], *run(engine, make_request(PROMPTS[2], max_tokens=4)))
    assert old_pool.any(), "the graphs wrote to it"


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.05), ("bfloat16", 0.6)])
def test_16_bit_logprobs_stay_close(start, oracle, dtype, tolerance):
    engine, tokens, logprobs = start(dtype=dtype, max_num_seqs=1), [], []
    engine.add(make_request(PROMPTS[1], max_tokens=3, logprobs=0))
    while engine.has_requests:
        for output in engine.step():
            tokens += output.token_ids
            logprobs += [each.logprob for each in output.logprobs]
    expected = oracle.logits(PROMPTS[1], tokens).log_softmax(1)[range(3), tokens]
    assert logprobs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.full
def test_handoffs_between_gpu_engines_and_to_a_cpu(start, checkpoint, oracle, tmp_path):
    store, prompt = open_store(tmp_path.as_uri()), random_tokens(50, seed=0)
    prefill = start(store, max_num_seqs=1)
    for decode in (start(store, max_num_seqs=1), make_engine(checkpoint, store, ReferenceOps(), device="cpu")):
        oracle.check_greedy(prompt, hand_off(prefill, decode, prompt, max_tokens=4))
        assert decode.stats().prompt_tokens_loaded == 48


@pytest.mark.full
def test_a_checkpoints_scales_keep_large_keys_and_values_within_fp8(gpu, tmp_path):
    def logprobs():
        settings = {"kv_cache_dtype": "fp8", "max_num_seqs": 1, "max_num_batched_tokens": 16}
        engine = make_engine(open_checkpoint(str(folder), weights=True), on=gpu, **settings)
        assert engine.failed_kernels == []
        engine.add(make_request(PROMPTS[1], max_tokens=1, prompt_logprobs=0))
        while not (outputs := engine.step()):
            pass
        return [each.logprob for each in outputs[0].prompt_logprobs]

    folder, name = save_tiny_model(tmp_path, num_hidden_layers=1, initializer_range=0.1), "model.layers.0.self_attn"
    usual, tensors = logprobs(), load_file(folder / "model.safetensors")
    factors = {"q": 2**-10, "k": 2**10, "v": 2**11, "o": 2**-11}  # which leave the model as it is
    tensors = {key: each.clone() for key, each in tensors.items()}
    for part, factor in factors.items():
        tensors[f"{name}.{part}_proj.weight"] *= factor
    scales = {f"{name}.{part}_scale": torch.tensor(0.9 * factors[part]) for part in "kv"}
    for given in ({}, scales):
        (folder / "model.safetensors").unlink()
        save_file(tensors | given, folder / "model.safetensors", {"format": "pt"})
        assert (logprobs() == pytest.approx(usual, abs=1e-3)) == bool(given)


def test_a_wrong_or_broken_kernel_is_reported_and_replaced(gpu, checkpoint, oracle, monkeypatch, caplog):
    def fail_to_compile(*_):
        raise RuntimeError("ptxas fatal\nmore")

    monkeypatch.setattr(cuda.linear, "apply_activation", lambda x, *_: x.chunk(2, dim=1)[1])
    monkeypatch.setattr(cuda.paged_kv, "TritonKV", fail_to_compile)
    engine = make_engine(checkpoint, on=gpu, max_num_seqs=4, max_num_batched_tokens=24)
    assert (engine.failed_kernels, engine.stats().kernel_fallbacks) == (["gated_linear", "attention"], 2)
    assert "attention FAILED ITS CHECK, and a slow one stands in: ptxas fatal" in caplog.text
    oracle.check_greedy(PROMPTS[0], generate(engine)[0])


def test_without_triton_every_operation_falls_back(gpu, checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "baton.kernels.cuda.choice", None)
    _, failed = create_gpu_ops(gpu, torch.float16, [Share(checkpoint.config, Split(), checkpoint.vocab_size)])
    assert failed == ["linear", "norm", "gated_linear", "attention", "sample"]


@pytest.mark.full
def test_a_wrong_selection_is_noticed_and_the_reference_takes_over_the_attention_too(gpu, tmp_path, monkeypatch):
    def select_the_worst(self, q, k, weights, *rest, select=TritonIndexer.__call__):
        return select(self, q, k, -weights, *rest)

    monkeypatch.setattr(TritonIndexer, "__call__", select_the_worst)
    folder, prompt = save_tiny_model(tmp_path, "DeepseekV32ForCausalLM", num_hidden_layers=1), PROMPTS[0]
    engine = make_engine(open_checkpoint(str(folder), weights=True), on=gpu, max_num_seqs=1, max_num_batched_tokens=16)
    assert engine.failed_kernels == ["latent_attention"]
    Oracle(folder).check_greedy(prompt, *run(engine, make_request(prompt, max_tokens=2)))


@pytest.mark.full
def test_if_torchs_grouped_product_fails_our_kernel_serves_and_nothing_counts_as_failed(
    gpu, tmp_path, monkeypatch, caplog
):
    model = open_checkpoint(str(save_tiny_model(tmp_path, "MixtralForCausalLM")), weights=False).config
    monkeypatch.setattr(choice, "kernels_of", lambda _: [])
    for module in (cuda.experts, rows):
        monkeypatch.setattr(module, "MOST_GRAPHED_TOKENS", 0)
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", lambda x, stack, offs: x @ stack[0])
    ops, failed = create_gpu_ops(gpu, torch.bfloat16, [Share(model, Split(), model.vocab_size)])
    is_tried = gpu.info.capability[0] in (9, 10)
    assert (failed, ops._grouped, "grouped products failed their check" in caplog.text) == ([], not is_tried, is_tried)
