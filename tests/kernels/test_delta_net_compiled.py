"""The gated delta net's launches, compiled ahead of time for real GPUs."""

import sys
from unittest import mock

import pytest
import torch

from baton.core.cache_spec import RecurrentSpec
from baton.kernels.recurrent import StatePool
from tests.kernels.test_compiled import GPUS
from tests.support.delta_net import describe, random_inputs, random_weights
from tests.support.gpus import MetaGpu, intercept_launches

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")

KERNELS = ["delta_convolve", "delta_norm", "delta_prepare", "delta_scan", "delta_step"]
QWEN_27B, ODD = (16, 48, 128, 128, 4), (2, 2, 12, 8, 4)


def cases():
    for gpu_info in GPUS:
        for dtype, sizes in [("bfloat16", QWEN_27B), ("float16", QWEN_27B), ("float32", QWEN_27B), ("bfloat16", ODD)]:
            marks = () if (gpu_info.name, dtype, sizes) == ("H100", "bfloat16", QWEN_27B) else pytest.mark.full
            yield pytest.param(gpu_info, dtype, sizes, marks=marks, id=f"{gpu_info.name}-{dtype}-{sizes}")


@pytest.mark.parametrize(("gpu_info", "dtype", "sizes"), list(cases()))
def test_each_kernel_compiles_once_and_fits_the_gpu(gpu_info, dtype, sizes, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from baton.kernels.cuda.delta_net import TritonDeltaNet

    target = GPUTarget("cuda", 10 * gpu_info.capability[0] + gpu_info.capability[1], 32)
    monkeypatch.setattr(
        driver, "_active", mock.Mock(get_current_target=lambda: target, get_current_device=lambda: gpu_info)
    )
    compiled, spec, gpu = set(), RecurrentSpec(*sizes), MetaGpu(gpu_info)

    def compile_launch(kernel, grid, args, options):
        compiled.add(kernel.run(*args, grid=grid, warmup=True, **options))

    ours, pool = TritonDeltaNet(random_weights(spec), gpu), StatePool(spec, 18, 300, gpu.torch_device)
    for layer, count, length in [(0, 1, 1), (1, 1, 16), (2, 3, 17), (16, 16, 1), (17, 16, 2)]:
        inputs = [x.to(gpu.torch_device, getattr(torch, dtype)) for x in random_inputs(spec, count * length)]
        batch = describe([(5, length, block, block) for block in range(count)], gpu.torch_device)
        with gpu.watch_ops(strict=True), intercept_launches(compile_launch):
            ours(*inputs, pool, layer, *batch)

    assert sorted(kernel.name for kernel in compiled) == KERNELS
    for kernel in compiled:
        assert kernel.metadata.shared <= GPUS[gpu_info], kernel.name
        assert "tf32" not in kernel.asm["ptx"]
        if dtype != "float32" and kernel.name in ("delta_prepare", "delta_scan"):
            assert "mma" in kernel.asm["ptx"], "prompts run on tensor cores"
