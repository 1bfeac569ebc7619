"""Every launch that the runner makes, compiled ahead of time for real GPUs."""

import json
import math
import re
import sys
from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from baton.checkpoint.files import open_checkpoint
from baton.checkpoint.parse import parse_model_config
from baton.core.cache_spec import LatentSpec
from baton.engine import start
from baton.kernels.interface import LayerCache
from baton.kernels.latent import IndexerWeights, LatentWeights
from baton.kernels.self_check import make_batch
from baton.layers.weights.sources import DummyWeights
from baton_bench.gpu_check.models import LLAMA_8B, QWEN_35B_A3B
from tests.support import shapes
from tests.support.engines import block_bytes, make_engine, make_request, read_blocks, shape_only_checkpoint
from tests.support.gpus import A100, B200, GIB, GPUS, H100, L4, MetaGpu, check_fit, compile_launches, spilled_bytes
from tests.support.kernels import make_sampling
from tests.support.libraries import scaled_grouped_mm_without_values

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")

KERNELS = {"_add_norm", "_activate", "_rotate_and_store", "_plan", "_attend", "merge", "_copy_blocks"}
KERNELS |= {"_sample", "_penalize"}
# Heads, KV heads and head size. The second is Llama-3.1-8B's.
SHAPES = [(9, 3, 64), (32, 8, 128), (8, 4, 256), (28, 4, 96), (32, 1, 128)]
EVERY_DAY = [("A100", "float32", SHAPES[0]), ("H100", "bfloat16", SHAPES[1])]
# Llama-3.1-8B's heads again, so that attention is not compiled anew.
EXPERTS = {"architectures": ["Qwen3MoeForCausalLM"], "num_attention_heads": 32, "num_key_value_heads": 8}
EXPERTS |= {"head_dim": 128, "hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 32, "vocab_size": 128256}
STORAGES = {
    "plain": None,
    "blocks": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "rows": {"quant_method": "fp8"},
}


def cases():
    for gpu_info in GPUS:
        for dtype in ("bfloat16", "float16", "float32"):
            for shape in SHAPES:
                marks = () if (gpu_info.name, dtype, shape) in EVERY_DAY else pytest.mark.full
                yield pytest.param(gpu_info, dtype, shape, marks=marks, id=f"{gpu_info.name}-{dtype}-{shape}")


@pytest.mark.parametrize(("gpu_info", "dtype", "shape"), list(cases()))
def test_kernels_compile_at_start_only_and_fit_the_gpu(gpu_info, dtype, shape, tmp_path):
    heads, kv_heads, head_dim = shape
    checkpoint = shape_only_checkpoint(
        tmp_path,
        hidden_size=32 * heads,
        intermediate_size=1024,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=128256,
    )
    names = {kernel.name for kernel in compile_and_check(checkpoint, gpu_info, dtype)}
    assert names == KERNELS | ({"_multiply"} if gpu_info.has_pdl and dtype != "float32" else set())


def expert_cases():
    for gpu_info in GPUS:
        for dtype in ("bfloat16", "float16", "float32"):
            for storage in STORAGES:
                marks = () if (gpu_info.name, dtype, storage) == ("H100", "bfloat16", "blocks") else pytest.mark.full
                yield pytest.param(gpu_info, dtype, storage, marks=marks, id=f"{gpu_info.name}-{dtype}-{storage}")


@pytest.mark.parametrize(("gpu_info", "dtype", "storage"), list(expert_cases()))
def test_so_do_those_for_experts_and_fp8_with_no_wait_for_the_gpu(gpu_info, dtype, storage, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_grouped_mm", scaled_grouped_mm_without_values)
    checkpoint = shape_only_checkpoint(tmp_path, **EXPERTS, quantization_config=STORAGES[storage])
    compiled = compile_and_check(checkpoint, gpu_info, dtype)
    names = {kernel.name for kernel in compiled}
    assert names >= KERNELS - {"_activate"} | {"_head_norm", "_route", "_list_pairs", "_multiply", "_sum"}
    assert ("_spread" in names) == ((gpu_info, dtype) == (H100, "bfloat16") and storage != "blocks")
    assert ("_quantize" in names) == (storage != "plain" and takes_fp8_activations(gpu_info, dtype))
    assert any("!tt.ptr<i8>" in kernel.asm["ttir"] for kernel in compiled) == (storage != "plain")


# The heads of Gemma-4-31B and of Qwen3.5-27B.
GEMMA = {"architectures": ["Gemma4ForCausalLM"], "layer_types": ["sliding_attention", "full_attention"]}
GEMMA |= {
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
}
GEMMA |= {"hidden_size": 5376, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0, "vocab_size": 1024}
QWEN = {"architectures": ["Qwen3_5ForCausalLM"], "layer_types": ["linear_attention", "full_attention"]}
QWEN |= {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48, "vocab_size": 1024}


@pytest.mark.full
@pytest.mark.parametrize("gpu_info", GPUS, ids=lambda each: each.name)
@pytest.mark.parametrize("sizes", [GEMMA, QWEN], ids=["gemma", "qwen"])
def test_so_do_those_for_windows_and_recurrent_state(gpu_info, sizes, tmp_path):
    checkpoint = shape_only_checkpoint(tmp_path, **sizes, num_hidden_layers=2)
    names = {kernel.name for kernel in compile_and_check(checkpoint, gpu_info, "bfloat16")}
    assert names >= KERNELS | {"_head_norm"}
    assert ("scan_prompts" in names) == (sizes is QWEN)


def rank_of(config, layers, ranks, *divided, **changes):
    """A few layers of one tensor-parallel rank, as a model of its own."""
    settings = parse_model_config(config).settings
    own = {"architectures": None, "num_hidden_layers": layers, "vocab_size": 1024, "pad_token_id": 0}
    return config | {key: settings[key] // ranks for key in divided} | own | changes


HEADS = "num_attention_heads", "num_key_value_heads"
SPARSE, MAMBA2 = {"first_k_dense_replace": 0}, {"hybrid_override_pattern": "ME*-"}
LATENT = {"_store", "_turn", "_attend_latents", "_route_by_sigmoid", "_multiply"}
INDEXED = LATENT | {"_find_owners", "_score", "select_best"}
CONV = {"conv_prompts", "conv_streams"}
SCAN = CONV | {"scan_prompts", "scan_streams", "gated_norm", "_activate", "_place_pairs", "_spread"}
QWEN_LAYERS = {"num_hidden_layers": 2, "layer_types": QWEN["layer_types"]}
# These must meet more on each of the GPUs.
TUNED = "llama-8b", "qwen3.5-35b-a3b", "gpt-oss-20b", "deepseek-v3"
# Each is made only when its test runs, and has some of the kernels that it must launch.
LARGE = {
    "llama-8b": (lambda: LLAMA_8B | {"num_hidden_layers": 1}, KERNELS | {"_gather"}),
    "qwen3.5-35b-a3b": (lambda: QWEN_35B_A3B | QWEN_LAYERS, KERNELS | {"delta_prepare", "scan_prompts", "_spread"}),
    "gpt-oss-20b": (lambda: rank_of(shapes.GPT_OSS_120B, 2, 1, num_local_experts=32), {"_attend", "_multiply"}),
    "deepseek-v3": (
        lambda: rank_of(shapes.DEEPSEEK_V3, 1, 8, *HEADS, "moe_intermediate_size", **SPARSE),
        LATENT | {"_gather"},
    ),
    "deepseek-v3.2": (lambda: rank_of(shapes.DEEPSEEK_V32, 1, 1, **SPARSE), INDEXED),
    "glm-5": (
        lambda: rank_of(
            shapes.GLM_5_2, 2, 8, *HEADS, **SPARSE, indexer_types=["full", "shared"], max_position_embeddings=2**20
        ),
        INDEXED,
    ),
    "gpt-oss": (lambda: rank_of(shapes.GPT_OSS_120B, 2, 1), {"_attend", "_route", "_multiply"}),
    "nemotron-3-nano": (lambda: rank_of(shapes.NEMOTRON_3_NANO, 4, 1, **MAMBA2), SCAN),
    "nemotron-3-ultra": (
        lambda: rank_of(
            shapes.NEMOTRON_3_NANO, 4, 1, **MAMBA2, mamba_num_heads=256, n_routed_experts=512, num_experts_per_tok=22
        ),
        SCAN,
    ),
    "lfm2": (lambda: rank_of(shapes.LFM2_1_2B, 2, 1, full_attn_idxs=[1], num_attention_heads=32), CONV),
}


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "gpu_info"),
    [*product(LARGE, [A100, H100, B200]), ("deepseek-v3.2", L4), ("gpt-oss", L4)],
    ids=lambda each: getattr(each, "name", each),
)
def test_so_do_those_of_large_models_at_their_real_widths(gpu_info, name, tmp_path, monkeypatch):
    def load_unwatched(*arguments, load=start.load_model, **options):
        with _disable_current_modes():
            return load(*arguments, **options)

    def without_values(name, shape, uniform=DummyWeights.uniform):
        """One layer's experts would be gigabytes. MLA dequantizes one matrix on the host."""
        return uniform(name, shape) if "kv_b_proj" in name else torch.empty(math.prod(shape), device="meta")

    monkeypatch.setattr(DummyWeights, "uniform", staticmethod(without_values))
    monkeypatch.setattr(start, "load_model", load_unwatched)
    make_config, expected = LARGE[name]
    (tmp_path / "config.json").write_text(json.dumps(make_config()))
    compiled = compile_and_check(open_checkpoint(str(tmp_path), weights=False), gpu_info, "bfloat16", library=True)
    grouped = set() if gpu_info.has_pdl else {"_place_pairs", "_spread"}
    assert {kernel.name for kernel in compiled} >= expected - grouped
    for kernel in compiled if name in TUNED else ():
        assert spilled_bytes(kernel) == 0, kernel.name
        if kernel.name.startswith("_attend"):
            buffers = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+xbf16", kernel.asm["ttgir"])
            assert max(map(int, buffers)) >= 2, f"{kernel.name} loads the next keys while it works on these"


def test_so_do_the_indexer_and_attention_that_follows_it():
    """With the heads of one of GLM-5's eight ranks, and its longest context."""
    from baton.kernels.cuda import TritonOps

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    ops, spec, rotary = TritonOps(gpu := MetaGpu(), torch.bfloat16), LatentSpec(512, 64, 128), empty(2**20, 64).float()
    attend = ops.latent_attention(LatentWeights(spec, empty(512), empty(8, 192, 512), empty(8, 256, 512), rotary, 0.1))
    select = ops.indexer(IndexerWeights(spec, 32, 2048, empty(128), empty(128), rotary))
    cache = LayerCache(ops.make_pool(spec, 1, 9, torch.bfloat16), 0, 0)
    batch = make_batch(torch.zeros(200, 1, dtype=torch.int64), [(5, 6)] * 200, "meta")
    with gpu.watch_ops(strict=True), compile_launches(H100) as compiled:
        selection = select(empty(200, 32 * 128), empty(200, 128), empty(200, 32), cache, batch)
        attend(empty(200, 8 * 256), empty(200, 576), cache, batch, selection)
    check_fit(compiled, H100, "bfloat16")


@pytest.mark.full
def test_the_sampler_reads_16_bytes_at_a_time_even_from_an_odd_vocabulary():
    from baton.kernels.cuda.sampling import sample

    with compile_launches(H100) as compiled:
        sample(torch.empty(2, 151669, device="meta"), make_sampling(2, device="meta"))
    check_fit(compiled, H100, "bfloat16")
    ptx = compiled.pop().asm["ptx"]
    assert ptx.count("ld.global.v4.b32") >= 16
    assert ptx.count("ld.global.b32") < 8


def takes_fp8_activations(gpu_info, dtype):
    return gpu_info.capability >= (8, 9) and dtype == "bfloat16"


def compile_and_check(checkpoint, gpu_info, dtype, library=False, **options):
    """With `library`, long prompts go to torch's attention."""
    from baton.kernels.cuda import TritonOps
    from baton.kernels.cuda.prompts import ROOM, LongPrompts
    from baton.kernels.cuda.prompts.libraries import FlashAttention

    gpu, long = MetaGpu(gpu_info), None
    if library:
        long = LongPrompts.create(FlashAttention(gpu.torch_device), ROOM, getattr(torch, dtype), gpu)
    ops = TritonOps(
        gpu, getattr(torch, dtype), w8a8=takes_fp8_activations(gpu_info, dtype), grouped=True, long_prompts=long
    )
    with gpu.watch_ops(strict=False), compile_launches(gpu_info) as compiled:
        settings = {"dtype": dtype, "load_format": "dummy", "num_gpu_blocks_override": 4000, "max_num_seqs": 128}
        engine = make_engine(checkpoint, ops=ops, on=gpu, enforce_eager=True, **settings, **options)
        cache = engine._executor.runner.cache.groups[0]
        cache.write([3], read_blocks(cache, [1], gpu))
        at_start = set(compiled)
        for count, length in [(1, 1), (1, 16), (3, 17), (1, 100), (15, 32), (16, 700), (1, 2500), (128, 2)]:
            for index in range(count):
                engine.add(make_request([index] * length, max_tokens=3, temperature=index % 2, presence_penalty=0.1))
            while engine.has_requests:
                engine.step()
        read_blocks(cache, list(range(16)), gpu)

    assert compiled == at_start
    check_fit(compiled, gpu_info, dtype)
    return compiled


def test_weights_that_take_more_than_was_planned_shrink_the_pool(tiny_checkpoint):
    from baton.kernels.cuda import TritonOps

    def pool_bytes(held):
        gpu = MetaGpu()
        gpu.held_bytes = iter([0, held]).__next__
        with gpu.watch(strict=False):
            settings = {"num_gpu_blocks_override": None, "enforce_eager": True, "max_num_seqs": 1}
            engine = make_engine(tiny_checkpoint, ops=TritonOps(gpu, torch.float32), on=gpu, **settings)
        return engine.stats().kv_blocks_total * block_bytes(engine)[0]

    assert pool_bytes(0) - pool_bytes(GIB) == pytest.approx(GIB, rel=1e-2)
