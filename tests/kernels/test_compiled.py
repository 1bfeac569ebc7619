"""Every launch that the runner makes, compiled ahead of time for real GPUs."""

import sys

import pytest
import torch

from tests.support.engines import block_bytes, make_engine, make_request, read_blocks, shape_only_checkpoint
from tests.support.gpus import GIB, GPUS, H100, MetaGpu, compile_launches, spilled_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")

KERNELS = {"_add_norm", "_activate_and_multiply", "_rotate_and_store", "_plan", "_attend", "_merge", "_copy_blocks"}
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
    assert names >= KERNELS - {"_activate_and_multiply"} | {"_head_norm", "_route", "_list_pairs", "_multiply", "_sum"}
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
    assert ("delta_scan" in names) == (sizes is QWEN)


def takes_fp8_activations(gpu_info, dtype):
    return gpu_info.capability >= (8, 9) and dtype == "bfloat16"


def compile_and_check(checkpoint, gpu_info, dtype):
    from baton.kernels.cuda import TritonOps

    gpu = MetaGpu(gpu_info)
    ops = TritonOps(gpu, getattr(torch, dtype), w8a8=takes_fp8_activations(gpu_info, dtype))
    with gpu.watch_ops(strict=False), compile_launches(gpu_info) as compiled:
        settings = {"dtype": dtype, "load_format": "dummy", "num_gpu_blocks_override": 4000, "max_num_seqs": 128}
        engine = make_engine(checkpoint, ops=ops, on=gpu, enforce_eager=True, **settings)
        cache = engine._executor.runner.cache.groups[0]
        cache.write([3], read_blocks(cache, [1], gpu))
        at_start = set(compiled)
        for count, length in [(1, 1), (1, 16), (3, 17), (1, 100), (15, 32), (16, 700), (128, 2)]:
            for index in range(count):
                engine.add(make_request([index] * length, max_tokens=3, temperature=index % 2, presence_penalty=0.1))
            while engine.has_requests:
                engine.step()
        read_blocks(cache, list(range(16)), gpu)

    assert compiled == at_start
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= gpu_info.shared_memory, kernel.name
        assert "tf32" not in kernel.asm["ptx"]
        if kernel.name in ("_attend", "_multiply"):
            assert "cp.async.cg" in kernel.asm["ptx"], "KV and weights are read 16 bytes at a time, and ahead"
            assert ("mma" in kernel.asm["ptx"]) == (dtype != "float32"), "products run on tensor cores"
        if (gpu_info, dtype) == (H100, "bfloat16"):
            assert spilled_bytes(kernel) == 0, kernel.name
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
