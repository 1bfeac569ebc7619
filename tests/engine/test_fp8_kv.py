"""KV in 8 bits: its size, its name, its scales, and its way from worker to worker."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import BatonError
from baton.checkpoint.files import open_checkpoint
from baton.config.engine import EngineConfig
from baton.core.cache_spec import FP8_KV
from baton.engine.kv_cache.capacity import plan_capacity
from baton.kernels.cpu import CpuOps
from baton.kernels.reference import ReferenceOps
from tests.support.engines import block_bytes, hand_off, make_engine, make_request, run
from tests.support.logits import baton_logits
from tests.support.oracle import Oracle
from tests.support.stores import BACKENDS, start_backend
from tests.support.tiny import GEMMA4_SMALL, random_tokens, save_tiny_model

pytestmark = pytest.mark.usefixtures("patience")

FP8 = {"kv_cache_dtype": "fp8"}
PROMPT = random_tokens(100, 0)
SEEDED = {"temperature": 1, "seed": 1, "max_tokens": 24}


def in_full(*cases):
    return [pytest.param(*case, marks=pytest.mark.full) for case in cases]


def check_handoff(checkpoint, prefill, decode):
    assert [hand_off(prefill, decode, PROMPT, **SEEDED)] == run(
        make_engine(checkpoint, **FP8), make_request(PROMPT, **SEEDED)
    )
    assert decode.stats().prompt_tokens_loaded == 96


def test_it_doubles_the_pool_and_has_a_namespace_of_its_own(tiny_checkpoint, store):
    narrow, wide = (make_engine(tiny_checkpoint, store, dtype="bfloat16", **settings) for settings in (FP8, {}))
    assert 2 * block_bytes(narrow)[0] == block_bytes(wide)[0]
    assert len({narrow.namespace, wide.namespace, make_engine(tiny_checkpoint, store, **FP8).namespace}) == 3
    blocks = [plan_capacity(EngineConfig(**each), tiny_checkpoint.config, 2**33).num_blocks for each in (FP8, {})]
    assert blocks[0] // 2 == blocks[1]


@pytest.mark.parametrize(
    ("architecture", "transfer", "ranks"),
    [
        ("LlamaForCausalLM", "auto", 1),
        *in_full(
            ("LlamaForCausalLM", "tcp", 2),
            ("LlamaForCausalLM", "nixl", 1),
            ("GptOssForCausalLM", "auto", 1),
            ("GlmMoeDsaForCausalLM", "auto", 1),
            ("Qwen3_5ForCausalLM", "auto", 1),
        ),
    ],
)
def test_a_pull_gives_the_colocated_tokens(tmp_path, monkeypatch, architecture, transfer, ranks):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    checkpoint = open_checkpoint(str(save_tiny_model(tmp_path, architecture)), weights=True)
    engines = (make_engine(checkpoint, transfer=transfer, tensor_parallel_size=size, **FP8) for size in (1, ranks))
    check_handoff(checkpoint, *engines)


@pytest.mark.parametrize("backend", ["file", *in_full(*((name,) for name in BACKENDS if name != "file"))])
def test_a_handoff_through_a_store_gives_the_colocated_tokens(tiny_checkpoint, request, backend):
    with start_backend(request, BACKENDS[backend]) as server:
        check_handoff(tiny_checkpoint, *(make_engine(tiny_checkpoint, server.open(), **FP8) for _ in range(2)))


@pytest.mark.full
def test_latents_and_an_indexers_keys_give_the_references_logits(tmp_path):
    folder = save_tiny_model(tmp_path, "GlmMoeDsaForCausalLM")
    ours, theirs = (baton_logits(folder, ops, kv_dtype=FP8_KV) for ops in (CpuOps(2), ReferenceOps()))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def error_of(folder):
    """The mean difference from Transformers' logprobs."""
    engine = make_engine(open_checkpoint(str(folder), weights=True), **FP8)
    engine.add(make_request(PROMPT, max_tokens=1, prompt_logprobs=0))
    [output] = next(filter(None, iter(engine.step, None)))
    expected = Oracle(folder).logits(PROMPT[:1], PROMPT[1:]).log_softmax(1)[range(99), PROMPT[1:]]
    return float((torch.tensor([each.logprob for each in output.prompt_logprobs]) - expected).abs().mean())


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | change(tensors), folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


@pytest.mark.parametrize("spelling", ["{}_scale", "{0}_proj.{0}_scale"])
def test_the_checkpoints_scales_keep_large_keys_and_values_in_range(tmp_path, spelling):
    folder = save_tiny_model(tmp_path, num_hidden_layers=1, initializer_range=0.1)
    usual, name = error_of(folder), "model.layers.0.self_attn"
    factors = {"q": 2**-10, "k": 2**10, "v": 2**11, "o": 2**-11}  # which leave the model as it is
    rewrite(folder, lambda old: {(key := f"{name}.{x}_proj.weight"): old[key] * each for x, each in factors.items()})
    assert error_of(folder) > 3 * usual
    rewrite(folder, lambda _: {f"{name}.{spelling.format(x)}": torch.tensor(0.9 * factors[x]) for x in "kv"})
    assert error_of(folder) == pytest.approx(usual, rel=0.01)
    assert 0 < usual < 0.05
    rewrite(folder, lambda _: {f"{name}.{spelling.format('k')}": torch.tensor(0.0)})
    with pytest.raises(BatonError, match="k_scale is 0, which is no scale"):
        error_of(folder)


@pytest.mark.full
def test_a_layer_that_reads_anothers_kv_takes_that_ones_scales(tmp_path):
    folder = save_tiny_model(tmp_path, "Gemma4ForCausalLM", **GEMMA4_SMALL | {"enable_moe_block": False})
    usual = error_of(folder)
    rewrite(
        folder, lambda _: {f"model.layers.{n}.self_attn.{x}_scale": torch.tensor(0.25) for n in range(3) for x in "kv"}
    )
    assert error_of(folder) == pytest.approx(usual, rel=0.5)
