"""The recurrent mixers' launches, compiled ahead of time for real GPUs."""

import sys

import pytest
import torch

from baton.core.cache_spec import RecurrentSpec
from baton.kernels.recurrent import StatePool
from tests.support import delta_net as cases
from tests.support.gpus import B200, GPUS, MetaGpu, check_fit, compile_launches

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")

# The streams' scan has one form for decode steps and one for drafts.
SCAN = ["conv_streams", "gated_norm", "scan_prompts", "scan_streams", "scan_streams"]
MIXERS = {
    "TritonDeltaNet": (cases.random_weights, cases.random_inputs, [*SCAN, "delta_prepare"]),
    "TritonMamba2": (cases.mamba2_weights, cases.mamba2_inputs, [*SCAN, "conv_prompts"]),
    "TritonShortConv": (cases.short_conv_weights, cases.short_conv_inputs, ["conv_prompts", "conv_streams"]),
}
QWEN_27B, NEMOTRON = ("TritonDeltaNet", (16, 48, 128, 128, 4)), ("TritonMamba2", (8, 128, 128, 64, 4))
ODD = [("TritonDeltaNet", (2, 2, 12, 8, 4)), ("TritonMamba2", (2, 4, 12, 10, 4)), ("TritonShortConv", (6, 6, 0, 10, 3))]
CASES = [(dtype, *each) for each in (QWEN_27B, NEMOTRON) for dtype in ("bfloat16", "float16", "float32")]
CASES += [("bfloat16", *each) for each in ODD]


def matrix():
    for gpu_info in [*GPUS, B200]:
        for case in CASES:
            marks = () if (gpu_info.name, *case) == ("H100", "bfloat16", *QWEN_27B) else pytest.mark.full
            yield pytest.param(gpu_info, *case, marks=marks, id="-".join(map(str, (gpu_info.name, *case))))


@pytest.mark.parametrize(("gpu_info", "dtype", "mixer", "sizes"), list(matrix()))
def test_each_kernel_compiles_once_and_fits_the_gpu(gpu_info, dtype, mixer, sizes):
    from baton.kernels.cuda import recurrent

    compiled, spec, gpu = set(), RecurrentSpec(*sizes), MetaGpu(gpu_info)
    make_weights, make_inputs, names = MIXERS[mixer]
    ours, pool = getattr(recurrent, mixer)(make_weights(spec), gpu), StatePool(spec, 18, 300, gpu.torch_device)
    for layer, count, length in [(0, 1, 1), (1, 1, 16), (2, 3, 17), (16, 16, 1), (17, 16, 2)]:
        inputs = [x.to(gpu.torch_device, getattr(torch, dtype)) for x in make_inputs(spec, count * length)]
        batch = cases.describe([(5, length, block, block) for block in range(count)], gpu.torch_device)
        with gpu.watch_ops(strict=True), compile_launches(gpu_info) as launched:
            ours(*inputs, pool, layer, *batch)
        compiled |= launched

    assert sorted(kernel.name for kernel in compiled) == sorted(names)
    check_fit(compiled, gpu_info, dtype)
    for kernel in compiled:
        if dtype != "float32" and kernel.name in ("delta_prepare", "scan_prompts"):
            assert "mma" in kernel.asm["ptx"], "prompts run on tensor cores"
