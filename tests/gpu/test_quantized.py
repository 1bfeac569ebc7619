"""Integer and FP4 weights and FP8 KV on the Triton kernels, against the reference."""

from dataclasses import replace

import pytest
import torch

from baton.checkpoint.files import open_checkpoint
from baton.core.cache_spec import AttentionSpec
from baton.core.parallel import Split
from baton.kernels.cuda import TritonOps, linear
from baton.kernels.interface import AttentionOptions, LayerCache
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import TOLERANCES, Share, find_fault, make_batch
from baton.kernels.weight import FP8, Expert, QuantizedWeight, dequantize
from tests.support.engines import make_engine, make_request, run
from tests.support.formats import SIZES, quantize, random_codes
from tests.support.oracle import Oracle
from tests.support.tiny import random_tokens, save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN
BF16, F16, F32, full = torch.bfloat16, torch.float16, torch.float32, pytest.mark.full


def both(gpu, dtype):
    return TritonOps(gpu, dtype), ReferenceOps(gpu.torch_device, dtype)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[actual.dtype] / 2, rtol=TOLERANCES[actual.dtype] / 2)


@pytest.mark.parametrize(
    ("dtype", "kind", "columns", "group", "options"),
    [
        (BF16, "int4", 144, 48, {"zeros": True}),
        pytest.param(F16, "int4", 640, 128, {"zeros": True}, marks=full),
        pytest.param(F32, "int4", 134, 134, {"row_scales": True}, marks=full),
        pytest.param(F32, "int4", 768, 256, {"dtype": F32}, marks=full),
        pytest.param(F16, "int8", 130, 130, {"zeros": True}, marks=full),
        pytest.param(F32, "int8", 176, 16, {"zeros": True, "dtype": BF16}, marks=full),
        pytest.param(BF16, "int8", 160, 32, {}, marks=full),
        pytest.param(BF16, "fp4", 208, 16, {"row_scales": True, "dtype": BF16}, marks=full),
        pytest.param(F32, "fp4", 160, 32, {"dtype": BF16}, marks=full),
    ],
    ids=str,
)
def test_products_in_every_shape_of_tile_and_dequantized(gpu, monkeypatch, dtype, kind, columns, group, options):
    monkeypatch.setattr(linear, "MOST_DEQUANTIZED", 1)
    weight = replace(random_codes(kind, 134, columns, group, **options), order=torch.randperm(columns))
    backends, bias = both(gpu, dtype), torch.randn(134)
    for rows in (0, 1, 17, 70, 257) if dtype != F32 else (2, 257):
        x = backends[0].from_torch(torch.randn(rows, columns))
        assert_close(*((each.linear if rows % 2 else each.gated_linear)(weight, bias)(x) for each in backends))


@full
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("kind", ["int4", "int8", "fp4"])
def test_every_code_is_exact_in_every_place_of_a_word(gpu, dtype, kind):
    """On a GPU, this is what tries the inline PTX."""
    ours, columns = TritonOps(gpu, dtype), 128
    values = (torch.arange(256)[:, None] + torch.arange(columns if kind == "int8" else columns // 2)).byte()
    zeros = None if kind == "fp4" else torch.randint(256 if kind == "int8" else 16, (256, 4), dtype=torch.uint8)
    weight = QuantizedWeight(kind, values, torch.randint(-3, 3, (256, 4)).exp2().to(dtype), 32, zeros)
    assert torch.equal(ours.linear(weight)(ours.from_torch(torch.eye(columns))).float().cpu(), dequantize(weight).T)


@pytest.mark.parametrize("tokens", [2, pytest.param(40, marks=full)])
def test_experts_whose_matrices_differ_in_kind_can_be_replaced_under_a_graph(gpu, tokens):
    ours, reference = both(gpu, F16)
    weights = [
        Expert(random_codes("int4", 64, 160, 16, zeros=True, row_scales=True), random_codes("int8", 160, 32, 32))
        for _ in range(3)
    ]
    experts, x, results = ours.experts(weights, 3), ours.from_torch(torch.randn(tokens, 160)), []
    routes = ours.top_k(ours.from_torch(torch.randn(tokens, 3) + torch.tensor([9, 0, 0])), 2, True)
    replay = gpu.capture(lambda: results.append(experts(x, *routes)))
    for stack in experts.stacks():
        stack[0] = stack[2]
    replay()
    assert_close(results[-1], reference.experts([weights[2], *weights[1:]], 3)(x, *routes))


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=full), pytest.param(F16, marks=full)], ids=str)
def test_fp8_kv_rounds_to_nearest_even_saturates_and_is_read_back(gpu, dtype):
    """Each token attends to itself alone, so its result is its stored value."""
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    x = torch.cat([exact, ties, ties * (1 + 2**-20), ties * (1 - 2**-20), torch.tensor([464, 465, 6e4, torch.inf])])
    x = torch.cat([x, -x, torch.zeros(6)]).view(16, 64).to(gpu.torch_device, dtype)
    ours, block = TritonOps(gpu, dtype), torch.tensor([1], device=gpu.torch_device)
    cache = LayerCache(ours.make_pool(AttentionSpec(1, 64), 1, 2, FP8), 0, 0)
    batch, options = make_batch(torch.tensor([[1]]), [(0, 16)], gpu.torch_device), AttentionOptions(1, 1.0, window=1)
    expected = x.float().clamp(-448, 448).to(FP8)

    assert torch.equal(ours.attention.forward(torch.zeros_like(x), x, x, cache, batch, options), expected.to(dtype))
    cache.pool.scatter(block - 1, cache.pool.gather(block))
    [stored] = cache.pool.gather(block - 1)
    assert torch.equal(stored.view(torch.uint8).view(2, 16, 64), expected.view(torch.uint8).expand(2, -1, -1))


@full
@pytest.mark.parametrize(
    ("architecture", "name", "dtype"),
    [
        ("LlamaForCausalLM", "attention", BF16),
        ("DeepseekV3ForCausalLM", "latent_attention", F16),
        ("DeepseekV32ForCausalLM", "latent_attention", F32),
    ],
    ids=str,
)
def test_attention_over_fp8_kv_passes_its_check_at_start(gpu, tmp_path, architecture, name, dtype):
    model = open_checkpoint(str(save_tiny_model(tmp_path, architecture)), weights=False).config
    assert find_fault(name, *both(gpu, dtype), Share(model, Split(), model.vocab_size, fp8_kv=True)) is None


@full
def test_the_check_at_start_tries_the_kv_type_and_each_kind_of_a_mixed_checkpoint(gpu, tmp_path, monkeypatch):
    def without_zeros(weight, pack=linear.pack_codes):
        return pack(replace(weight, zeros=None))

    def unsigned(tensor):
        return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor

    source = save_tiny_model(tmp_path / "source", **SIZES, num_hidden_layers=1)
    quantize(source, tmp_path / "model", "compressed-mixed")
    monkeypatch.setattr(linear, "pack_codes", without_zeros)
    monkeypatch.setattr("baton.kernels.cuda.paged_kv.as_bits", unsigned)
    checkpoint = open_checkpoint(str(tmp_path / "model"), weights=True)
    engine = make_engine(checkpoint, on=gpu, max_num_seqs=1, max_num_batched_tokens=5, kv_cache_dtype="fp8")
    assert engine.failed_kernels == ["linear", "gated_linear", "attention"]


@full
@pytest.mark.parametrize(
    ("architecture", "name"), [("LlamaForCausalLM", "gptq-desc-act"), ("MixtralForCausalLM", "modelopt-nvfp4")]
)
def test_an_engine_decodes_in_graphs(gpu, tmp_path, architecture, name):
    source = save_tiny_model(tmp_path / "source", architecture, **SIZES, num_hidden_layers=1)
    oracle, prompt = Oracle(quantize(source, tmp_path / "model", name)), random_tokens(2, seed=0)
    checkpoint = open_checkpoint(str(tmp_path / "model"), weights=True)
    engine = make_engine(checkpoint, ops=TritonOps(gpu, F32), on=gpu, max_num_seqs=1, max_num_batched_tokens=2)
    oracle.check_greedy(prompt, *run(engine, make_request(prompt, max_tokens=2)))
