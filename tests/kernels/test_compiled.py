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
from baton.core.parallel import Split
from baton.engine import start
from baton.kernels import self_check
from baton.kernels.interface import LayerCache
from baton.kernels.latent import IndexerWeights, LatentWeights
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import make_batch
from baton.layers.weights.sources import DummyWeights
from baton_bench.gpu_check.models import LLAMA_8B, QWEN_35B_A3B
from tests.support import shapes
from tests.support.engines import block_bytes, make_engine, make_request, read_blocks, shape_only_checkpoint
from tests.support.gpus import A100, B200, GIB, GPUS, H100, L4, MetaGpu, check_fit, compile_launches, spilled_bytes
from tests.support.heads import HEADS as DRAFT_HEADS
from tests.support.heads import METHODS
from tests.support.kernels import make_sampling
from tests.support.libraries import without_values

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
def test_so_do_those_for_experts_and_fp8_with_no_wait_for_the_gpu(gpu_info, dtype, storage, tmp_path):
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
    "gpt-oss-20b": (
        lambda: rank_of(shapes.GPT_OSS_120B, 2, 1, num_local_experts=32, vocab_size=201088),
        {"_attend", "_multiply"},
    ),
    "deepseek-v3": (
        lambda: rank_of(shapes.DEEPSEEK_V3, 1, 8, *HEADS, "moe_intermediate_size", **SPARSE, vocab_size=129280),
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


ON_EACH_GPU = [*product(LARGE, [A100, H100, B200]), ("deepseek-v3.2", L4), ("gpt-oss", L4)]
DRAFTS = [("llama-8b", method) for method in (None, *METHODS)]
DRAFTS += [("qwen3.5-35b-a3b", "mtp"), ("gpt-oss-20b", "eagle3"), ("deepseek-v3", "mtp")]


def name_of(parameter):
    return getattr(parameter, "name", parameter)


@pytest.fixture
def open_config(tmp_path, monkeypatch):
    """A checkpoint whose weights have no values, since one layer's experts would be gigabytes."""

    def unwatched(load):
        def run(*arguments, **options):
            with _disable_current_modes():
                return load(*arguments, **options)

        return run

    def uniform(name, shape, with_values=DummyWeights.uniform):
        """MLA dequantizes one matrix on the host, and EAGLE-3 checks its map of tokens there."""
        is_read = "kv_b_proj" in name or name == "d2t"
        return with_values(name, shape) if is_read else torch.empty(math.prod(shape), device="meta")

    def open_config(config, name="model"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        return open_checkpoint(str(tmp_path / name), weights=False)

    monkeypatch.setattr(DummyWeights, "uniform", staticmethod(uniform))
    for load in ("load_model", "load_drafter"):
        monkeypatch.setattr(start, load, unwatched(getattr(start, load)))
    return open_config


def check_tuning(compiled):
    assert [kernel.name for kernel in compiled if spilled_bytes(kernel)] == []
    for kernel in compiled:
        if kernel.name in ("_attend", "_attend_latents", "_multiply", "delta_prepare", "scan_prompts"):
            assert re.search(r"\s(mma\.sync|wgmma\.mma_async|tcgen05\.mma)\.", kernel.asm["ptx"]), kernel.name
        if kernel.name.startswith("_attend"):
            buffers = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+xbf16", kernel.asm["ttgir"])
            assert sum(int(count) >= 2 for count in buffers) >= 2, f"{kernel.name} loads the next KV while it works"


@pytest.mark.full
@pytest.mark.parametrize(("name", "gpu_info"), ON_EACH_GPU, ids=name_of)
def test_so_do_those_of_large_models_at_their_real_widths(gpu_info, name, open_config):
    make_config, expected = LARGE[name]
    compiled = compile_and_check(open_config(make_config()), gpu_info, "bfloat16", library=True)
    grouped = set() if gpu_info.has_pdl else {"_place_pairs", "_spread"}
    assert {kernel.name for kernel in compiled} >= expected - grouped
    if name in TUNED:
        check_tuning(compiled)


@pytest.mark.full
@pytest.mark.parametrize("gpu_info", [A100, H100, B200], ids=name_of)
@pytest.mark.parametrize(("name", "method"), DRAFTS)
def test_so_do_those_in_graphs_and_with_drafts_at_real_widths(gpu_info, name, method, open_config):
    checkpoint = open_config(LARGE[name][0]())
    drafts = method and {"method": method, "num_speculative_tokens": 3, "adaptive": False}
    if method in ("draft_model", *DRAFT_HEADS):  # published heads are Llama layers, even for gpt-oss
        head = LLAMA_8B | {"num_hidden_layers": 1, "eagle_aux_hidden_state_layer_ids": [0, 0, 1]}
        head |= {"hidden_size": checkpoint.config.hidden_size, "vocab_size": checkpoint.vocab_size, "head_dim": 128}
        head |= {"eagle3": {"draft_vocab_size": 32000}, "medusa": {"num_heads": 3}}.get(method, {})
        drafts["model"] = str(open_config(head, "head").folder)
    options = {"enforce_eager": False, "speculative_config": drafts}
    check_tuning(compile_and_check(checkpoint, gpu_info, "bfloat16", **options))


@pytest.mark.full
@pytest.mark.parametrize(("name", "gpu_info"), [*ON_EACH_GPU, *product(TUNED, [L4])], ids=name_of)
def test_the_check_at_start_compiles_and_fits_at_real_widths(gpu_info, name, open_config, monkeypatch):
    """Its shapes are not a step's. A launch that failed there would cost a good kernel, and the worker's readiness."""
    from baton.kernels.cuda import choice

    def only_launch(trial, ops, reference, share):
        assert list(self_check._TRIALS[trial](self_check.Trial(ops, reference, share)))

    monkeypatch.setattr(choice, "find_fault", only_launch)
    checkpoint, gpu = open_config(LARGE[name][0]()), MetaGpu(gpu_info)
    share = self_check.Share(checkpoint.config, Split(), checkpoint.vocab_size, lora_rank=16)
    with without_values(), compile_launches(gpu_info) as compiled:
        choice.choose_kernels(gpu, ReferenceOps(gpu.torch_device, torch.bfloat16), [share], "FLASH_ATTN")
    assert {"_add_norm", "_sample", "_shrink"} < {kernel.name for kernel in compiled}
    assert [kernel.name for kernel in compiled if kernel.metadata.shared > gpu_info.shared_memory] == []
    assert [kernel.name for kernel in compiled if (kernel.metadata.tmem_size or 0) > 512] == []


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
    with gpu.watch_ops(strict=False), without_values(), compile_launches(gpu_info) as compiled:
        settings = {"dtype": dtype, "load_format": "dummy", "num_gpu_blocks_override": 4000, "max_num_seqs": 128}
        engine = make_engine(checkpoint, ops=ops, on=gpu, **settings | {"enforce_eager": True} | options)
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
