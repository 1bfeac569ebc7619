"""The gated delta net's launches, compiled ahead of time for real GPUs."""

import sys

import pytest
import torch

from baton.core.cache_spec import RecurrentSpec
from baton.kernels.recurrent import StatePool
from tests.support.delta_net import describe, random_inputs, random_weights
from tests.support.gpus import GPUS, MetaGpu, compile_launches

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")

KERNELS = ["delta_convolve", "delta_norm", "delta_prepare", "delta_scan", "delta_step"]
QWEN_27B, ODD = (16, 48, 128, 128, 4), (2, 2, 12, 8, 4)


def cases():
    for gpu_info in GPUS:
        for dtype, sizes in [("bfloat16", QWEN_27B), ("float16", QWEN_27B), ("float32", QWEN_27B), ("bfloat16", ODD)]:
            marks = () if (gpu_info.name, dtype, sizes) == ("H100", "bfloat16", QWEN_27B) else pytest.mark.full
            yield pytest.param(gpu_info, dtype, sizes, marks=marks, id=f"{gpu_info.name}-{dtype}-{sizes}")


@pytest.mark.parametrize(("gpu_info", "dtype", "sizes"), list(cases()))
def test_each_kernel_compiles_once_and_fits_the_gpu(gpu_info, dtype, sizes):
    from baton.kernels.cuda.delta_net import TritonDeltaNet

    compiled, spec, gpu = set(), RecurrentSpec(*sizes), MetaGpu(gpu_info)
    ours, pool = TritonDeltaNet(random_weights(spec), gpu), StatePool(spec, 18, 300, gpu.torch_device)
    for layer, count, length in [(0, 1, 1), (1, 1, 16), (2, 3, 17), (16, 16, 1), (17, 16, 2)]:
        inputs = [x.to(gpu.torch_device, getattr(torch, dtype)) for x in random_inputs(spec, count * length)]
        batch = describe([(5, length, block, block) for block in range(count)], gpu.torch_device)
        with gpu.watch_ops(strict=True), compile_launches(gpu_info) as launched:
            ours(*inputs, pool, layer, *batch)
        compiled |= launched

    assert sorted(kernel.name for kernel in compiled) == KERNELS
    for kernel in compiled:
        assert kernel.metadata.shared <= gpu_info.shared_memory, kernel.name
        assert "tf32" not in kernel.asm["ptx"]
        if dtype != "float32" and kernel.name in ("delta_prepare", "delta_scan"):
            assert "mma" in kernel.asm["ptx"], "prompts run on tensor cores"
