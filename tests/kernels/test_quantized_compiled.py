"""The kernels for integer and FP4 weights and for FP8 KV, compiled ahead of time at real models' widths."""

import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from baton.core.cache_spec import AttentionSpec, LatentSpec
from baton.kernels.interface import AttentionOptions, LayerCache
from baton.kernels.latent import IndexerWeights, LatentWeights
from baton.kernels.self_check import make_batch
from baton.kernels.weight import FP8, Expert
from tests.kernels.test_compiled import EXPERTS, compile_and_check
from tests.support.engines import shape_only_checkpoint
from tests.support.formats import AWQ, random_codes
from tests.support.gpus import A100, B200, H100, L4, MetaGpu, check_fit, compile_launches, spilled_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")
full, on_each_gpu = (
    pytest.mark.full,
    pytest.mark.parametrize("gpu_info", [A100, H100, B200], ids=lambda each: each.name),
)

# The activations' type, the kind, the group and the rest.
STORAGES = {
    "awq": ("float16", "int4", 128, {"zeros": True}),
    "int4": ("bfloat16", "int4", 32, {"zeros": True, "dtype": torch.bfloat16}),
    "int8": ("bfloat16", "int8", 32, {"dtype": torch.bfloat16}),
    "int8-by-row": ("float16", "int8", 4096, {}),
    "nvfp4": ("bfloat16", "fp4", 16, {"row_scales": True, "dtype": torch.bfloat16}),
}


@contextmanager
def compiling(gpu_info, dtype, *names):
    """Yields the operations, and what makes their inputs. The named kernels must be launched, and must not spill."""
    from baton.kernels.cuda import TritonOps

    ops = TritonOps(MetaGpu(gpu_info), getattr(torch, dtype))
    with compile_launches(gpu_info) as compiled:
        yield ops, lambda *shape: torch.empty(shape, dtype=ops.dtype, device="meta")
    assert {kernel.name for kernel in compiled} >= set(names)
    check_fit(compiled, gpu_info, dtype)
    assert [kernel.name for kernel in compiled if kernel.name in names and spilled_bytes(kernel)] == []


def weight_of(storage, rows=4096):
    _, kind, group, options = STORAGES[storage]
    with torch.device("meta"):
        return random_codes(kind, rows, 4096, group, **options)


def steps():
    """Of decode, and with a prompt."""
    tables = torch.zeros(2, 1, dtype=torch.int64)
    return [make_batch(tables, [(5, 6), (0, tokens)], "meta") for tokens in (1, 200)]


def test_a_decode_step_needs_no_hardware_for_four_or_eight_bits():
    with compiling(A100, "bfloat16", "_multiply", "_attend") as (ops, empty):
        ops.linear(replace(weight_of("awq"), order=torch.arange(4096)))(empty(2, 4096))
        cache = LayerCache(ops.make_pool(AttentionSpec(8, 128), 1, 9, FP8), 0, 0)
        ops.attention.forward(empty(2, 4096), *empty(2, 2, 1024), cache, steps()[0], AttentionOptions(32, 0.1))


@full
@on_each_gpu
@pytest.mark.parametrize("storage", STORAGES)
def test_products_in_each_tile_do_not_spill(gpu_info, storage):
    with compiling(gpu_info, STORAGES[storage][0], "_multiply", "_dequantize") as (ops, empty):
        layer = ops.gated_linear(weight_of(storage))
        for rows in (1, 64, 256, 257):
            layer(empty(rows, 4096))
        experts = ops.experts([Expert(weight_of(storage), weight_of(storage))] * 2, 2, "relu2")
        for rows in (1, 256):
            experts(empty(rows, 4096), *ops.top_k(empty(rows, 2), 2, True))


@full
@on_each_gpu
def test_nor_does_attention_over_fp8_kv(gpu_info):
    with compiling(gpu_info, "bfloat16", "_rotate_and_store", "_attend", "_copy_blocks") as (ops, empty):
        pool, options = ops.make_pool(AttentionSpec(8, 128), 1, 9, FP8), AttentionOptions(32, 0.1)
        for batch in steps():
            qkv, rotary = empty(len(batch.positions), 48 * 128), empty(256, 128).float()
            ops.attention.forward_with_rope(qkv, rotary, LayerCache(pool, 0, 0), batch, options)
        pool.scatter(blocks := empty(2).long(), pool.gather(blocks))


@full
@on_each_gpu
@pytest.mark.parametrize(("heads", "is_sparse"), [(16, False), (128, True)])
def test_nor_do_latent_attention_and_the_indexer(gpu_info, heads, is_sparse):
    with compiling(gpu_info, "bfloat16", "_store", "_attend_latents", *["_score", "select_best"] * is_sparse) as (
        ops,
        empty,
    ):
        spec, rotary, matrices = LatentSpec(512, 64, 128), empty(2**14, 64).float(), empty(2, heads, 128, 512)
        attend = ops.latent_attention(LatentWeights(spec, empty(512), *matrices, rotary, 0.1))
        select = ops.indexer(IndexerWeights(spec, 64, 2048, empty(128), empty(128), rotary))
        cache = LayerCache(ops.make_pool(spec, 1, 9, FP8), 0, 0)
        for batch in steps():
            q, kv, *for_indexer = (empty(len(batch.positions), each) for each in (heads * 192, 576, 64 * 128, 128, 64))
            attend(q, kv, cache, batch, select(*for_indexer, cache, batch) if is_sparse else None)


@full
def test_an_engine_compiles_them_at_start_only_and_never_waits_for_the_gpu(tmp_path):
    checkpoint = shape_only_checkpoint(tmp_path, **EXPERTS, quantization_config=AWQ)
    compiled = compile_and_check(checkpoint, L4, "float16", kv_cache_dtype="fp8")
    assert {kernel.name for kernel in compiled} >= {"_multiply", "_dequantize", "_attend"}
