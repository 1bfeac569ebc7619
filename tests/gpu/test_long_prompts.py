"""Attention for long prompts by a library, and how one is chosen."""

import importlib.util
from dataclasses import replace
from unittest import mock

import pytest
import torch

from baton.checkpoint.files import open_checkpoint
from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.checkpoint.parse import parse_model_config
from baton.core.cache_spec import AttentionSpec, LatentSpec
from baton.core.parallel import Split
from baton.engine.inputs import buffer
from baton.kernels.cuda import TritonOps, choice, prompts
from baton.kernels.cuda.prompts import Limits, LongPrompts, Prompt, Sizes, divide, libraries
from baton.kernels.interface import LayerCache
from baton.kernels.latent import LatentWeights
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import Share, make_batch
from baton.kernels.weight import FP8
from baton_bench.gpu_check.models import LLAMA_8B, OTHER_FAMILIES
from tests.support.engines import make_engine, make_request, run
from tests.support.gpus import A100, H100
from tests.support.kernels import check_attention
from tests.support.oracle import Oracle
from tests.support.tiny import random_tokens, save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN
IS_REAL, FP16, full = torch.cuda.is_available(), torch.float16, pytest.mark.full
NAMES = ["FLASH_ATTN", *["FLASHINFER"] * (not IS_REAL or bool(importlib.util.find_spec("flashinfer")))]


def with_library(gpu, name, room):
    """Ours, which gives the library every sequence of 20 tokens that fits; the reference; and the library's calls."""
    library = libraries.LIBRARIES[name](gpu.torch_device)
    calls = mock.Mock(wraps=library, has_narrow_values=library.has_narrow_values)
    long = replace(LongPrompts.create(calls, room, FP16, gpu), limits=Limits(room, 20, 0))
    long.buffer.fill_(torch.nan)
    return TritonOps(gpu, FP16, long_prompts=long), ReferenceOps(gpu.torch_device, FP16), calls


@pytest.mark.parametrize("name", [NAMES[0], *(pytest.param(name, marks=full) for name in NAMES[1:])])
@pytest.mark.parametrize(("window", "kv_type"), [pytest.param(WHOLE_CONTEXT, FP16, marks=full), (20, FP8)], ids=str)
def test_prompts_beside_streams_in_dirty_blocks_whole_and_a_head_at_a_time(gpu, name, window, kv_type):
    ours, reference, calls = with_library(gpu, name, room=2 * 2 * 64 * 45)
    steps = [{0: (0, 3), 1: (0, 41), 2: (0, 25)}, {1: (41, 70)}, {0: (3, 4), 2: (25, 55)}]
    check_attention(ours, reference, kv_type, 4, AttentionSpec(2, 64), window, steps, 5e-3 if kv_type == FP16 else 5e-2)
    assert [call.args[1].shape[1] for call in calls.mock_calls[:4]] == [2, 2, 1, 1]


@pytest.mark.parametrize("name", NAMES)
def test_a_prompts_latents_are_expanded(gpu, name):
    ours, reference, calls = with_library(gpu, name, room=2**16)
    spec, tables, angles = LatentSpec(32, 64), torch.randperm(10).view(2, 5), 6 * torch.rand(80, 32)
    rotary, matrices = ours.table(torch.cat([angles.cos(), angles.sin()], 1)), torch.randn(2, 4, 128, 32) / 6
    weights = LatentWeights(spec, torch.rand(32) + 0.5, *matrices, rotary, 0.1)
    layers = [(ops.latent_attention(weights), ops.make_pool(spec, 1, 10, FP16)) for ops in (ours, reference)]
    for _, pool in layers:
        pool.parts[0].fill_(torch.nan)
    for spans in [[(0, 30), (0, 21)], [(30, 31), (21, 70)]]:
        batch = make_batch(tables, spans, gpu.torch_device)
        q, kv = (ours.from_torch(torch.randn(len(batch.positions), width)) for width in (4 * 192, 96))
        results = (attend(q.clone(), kv.clone(), LayerCache(pool, 0, 0), batch, None) for attend, pool in layers)
        torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)
    assert [call.args[0].shape[:2] for call in calls.mock_calls] == [(30, 4), (21, 4), (49, 2), (49, 2)]


def test_our_kernel_keeps_whatever_is_no_longer_than_a_sequence_that_a_library_cannot_take():
    sizes, limits = Sizes(6, 2, WHOLE_CONTEXT, 10), Limits(room=50_000, least_tokens=100, least_rows=1000)
    fits, in_halves, too_wide = range(200), range(900, 1200), range(9000, 9250)
    assert divide([range(7, 8), fits, in_halves], sizes, limits) == (
        [Prompt(1, slice(1, 201), range(200), 6), Prompt(2, slice(201, 501), range(1200), 3)],
        1,
    )
    assert divide([fits, too_wide, in_halves], sizes, limits) == ([Prompt(2, slice(450, 750), range(1200), 3)], 250)
    assert divide([too_wide], sizes._replace(window=51), limits) == (
        [Prompt(0, slice(0, 250), range(8950, 9250), 6)],
        0,
    )
    assert divide([range(4000, 4400)], sizes, limits) == ([], 400), "one head at a time would leave the GPU idle"


@pytest.mark.parametrize(
    ("asked", "gpu_info", "config", "is_installed", "expected", "warning"),
    [
        ("auto", H100, LLAMA_8B, True, ["FLASHINFER"], ""),
        ("auto", A100, LLAMA_8B, True, ["FLASHINFER", "FLASH_ATTN"], ""),
        ("auto", H100, OTHER_FAMILIES["latent"], False, ["FLASH_ATTN"], ""),
        ("auto", A100, OTHER_FAMILIES["indexer"], True, [], ""),
        ("flash_attn", H100, LLAMA_8B, True, ["FLASH_ATTN"], ""),
        ("TRITON_MLA", A100, OTHER_FAMILIES["latent"], True, [], ""),
        ("FLASHINFER", A100, LLAMA_8B, False, ["FLASH_ATTN"], "pip install 'baton-serve[flashinfer]'"),
        ("FLASHMLA", H100, LLAMA_8B, False, [], "no --attention-backend 'FLASHMLA'"),
    ],
)
def test_the_libraries_that_are_tried(monkeypatch, caplog, asked, gpu_info, config, is_installed, expected, warning):
    model = parse_model_config(config)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: is_installed or None)
    assert choice.libraries_to_try(asked, gpu_info, torch.bfloat16, model) == expected
    assert warning in caplog.text
    assert bool(warning) == bool(caplog.text)


@pytest.mark.parametrize("fault", ["a window that is one too long", "it does not load"])
def test_a_library_that_fails_its_check_gives_way_to_the_next(gpu, monkeypatch, caplog, fault):
    class Faulty(libraries.FlashAttention):
        def __init__(self, device):
            assert fault != "it does not load", fault
            super().__init__(device)

        def __call__(self, q, k, v, scale, window):
            return super().__call__(q, k, v, scale, window + 1)

    monkeypatch.setitem(libraries.LIBRARIES, "FLASHINFER", Faulty)
    monkeypatch.setattr(choice, "kernels_of", lambda _: [])
    monkeypatch.setattr(choice, "libraries_to_try", lambda *_: ["FLASHINFER", "FLASH_ATTN"])
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    share = Share(parse_model_config({"model_type": "mistral"} | heads), Split(), 8)
    ops, failed = choice.choose_kernels(gpu, ReferenceOps(gpu.torch_device, FP16), [share], "auto")
    assert (failed, type(ops._long_prompts.library)) == ([], libraries.FlashAttention)
    assert "FLASHINFER failed its check" in caplog.text


@full
@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [("LlamaForCausalLM", {"head_dim": 16}), ("DeepseekV3ForCausalLM", {"qk_nope_head_dim": 16, "v_head_dim": 8})],
)
def test_an_engine_gives_its_large_steps_to_the_library(gpu, tmp_path, monkeypatch, architecture, sizes):
    monkeypatch.setattr(buffer, "MOST_GRAPHED_TOKENS", 16)
    monkeypatch.setattr(prompts, "_LEAST_TOKENS", 16)
    monkeypatch.setattr(prompts, "_TILE_ROWS", 0)
    folder, prompt = save_tiny_model(tmp_path, architecture, num_hidden_layers=1, **sizes), random_tokens(45, seed=0)
    settings = {"dtype": "float16", "attention_backend": "FLASH_ATTN", "enforce_eager": True, "max_num_seqs": 2}
    engine = make_engine(open_checkpoint(str(folder), weights=True), on=gpu, max_num_batched_tokens=24, **settings)
    with mock.patch.object(prompts, "gather", wraps=prompts.gather) as gather:
        _, answer = run(engine, make_request([5], max_tokens=2), make_request(prompt, max_tokens=2))
    assert {call.args[2:4] for call in gather.mock_calls} == {(1, range(23)), (1, range(45))}
    logits = Oracle(folder).logits(prompt, answer)
    assert (logits.amax(1) - logits[range(2), answer]).max() < 0.05
