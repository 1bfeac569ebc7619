"""The kernels for adapters, and attention for encoders and images, compiled ahead of time at real models' widths."""

import re
import sys
from dataclasses import replace

import pytest
import torch

from baton.core.cache_spec import AttentionSpec
from baton.kernels.interface import AttentionOptions, LayerCache, Lora
from baton.kernels.self_check import make_batch
from tests.support.gpus import A100, B200, H100, MetaGpu, check_fit, compile_launches, spilled_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")

# Inputs and each part's end, in Llama-3.1-8B.
QKV, DOWN = (4096, (4096, 5120, 6144)), (14336, (4096,))
OTHERS = [(A100, "float16", 64, QKV), (B200, "bfloat16", 256, DOWN), (H100, "float32", 8, DOWN)]


@pytest.mark.parametrize(
    ("gpu_info", "dtype", "rank", "shape"),
    [(H100, "bfloat16", 16, QKV), *(pytest.param(*case, marks=pytest.mark.full) for case in OTHERS)],
)
def test_adapters_take_two_kernels_at_any_batch_and_never_wait(gpu_info, dtype, rank, shape):
    from baton.kernels.cuda.lora import TritonLoraLinear

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")

    (inputs, ends), gpu = shape, MetaGpu(gpu_info)
    matrices = empty(8, len(ends), rank, inputs), empty(8, rank, ends[-1])
    lora = Lora(*matrices, empty(8, len(ends), dtype="int32"), ends, empty(8192, dtype="int64"))
    layer = TritonLoraLinear(lambda x: empty(len(x), ends[-1]), lora, None, gpu_info)
    with gpu.watch_ops(strict=True), compile_launches(gpu_info) as compiled:
        for tokens in (1, 16, 77, 8192):
            layer(empty(tokens, inputs))
    assert sorted(kernel.name for kernel in compiled) == ["_expand", "_shrink"]
    check_fit(compiled, gpu_info, dtype)
    for kernel in compiled:
        assert spilled_bytes(kernel) == 0
        assert ("mma" in kernel.asm["ptx"]) == (dtype != "float32")
        assert re.search(r"cp\.async\.cg", kernel.asm["ptx"]), f"{kernel.name} reads ahead, 16 bytes at a time"


@pytest.mark.full
@pytest.mark.parametrize("gpu_info", [A100, H100, B200], ids=lambda each: each.name)
def test_attention_both_ways_is_the_causal_kernel_and_does_not_spill_with_minilms_heads(gpu_info):
    from baton.kernels.cuda import TritonOps

    ops = TritonOps(MetaGpu(gpu_info), torch.bfloat16)
    cache = LayerCache(ops.make_pool(AttentionSpec(12, 32), 1, 9, torch.bfloat16), 0, 0)
    causal, other = (make_batch(torch.zeros(1, 1, dtype=torch.int64), [(0, 200)], "meta") for _ in range(2))
    found = []
    for batch in (causal, replace(other, last_seen=other.positions + 1, rope_rows=other.positions + 2)):
        with compile_launches(gpu_info) as compiled:
            ops.attention.forward(*ops.from_torch(torch.empty(3, 200, 384)), cache, batch, AttentionOptions(12, 0.2))
        found.append(compiled)
    assert found[0] == found[1]
    check_fit(compiled, gpu_info, "bfloat16")
    assert [kernel.name for kernel in compiled if spilled_bytes(kernel)] == []
