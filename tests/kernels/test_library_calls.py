"""Each call of a library at real widths, on tensors with no values. Torch then checks shapes, strides and types."""

import sys
from unittest import mock

import pytest
import torch

from baton.core.cache_spec import AttentionSpec, LatentSpec
from baton.kernels.interface import AttentionOptions, LayerCache
from baton.kernels.latent import LatentWeights
from baton.kernels.self_check import make_batch
from baton.kernels.weight import FP8, Expert, Fp8Weight
from tests.support.gpus import B200, H100, L4, MetaGpu
from tests.support.libraries import without_values

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")
TOKENS = 2049


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(rows, columns, group):
    """In FP8 if there is a `group`."""
    if not group:
        return empty(rows, columns)
    return Fp8Weight(empty(rows, columns, dtype=FP8), empty(rows, -(-columns // group), dtype=torch.float32), group)


@pytest.fixture
def watched():
    """The operations, and the names of all that they launch."""
    from baton.kernels.cuda import TritonOps
    from baton.kernels.cuda.prompts import ROOM, LongPrompts
    from baton.kernels.cuda.prompts.libraries import FlashAttention

    gpu = MetaGpu()
    long = LongPrompts.create(FlashAttention(gpu.torch_device), ROOM, torch.bfloat16, gpu)
    with gpu.watch(strict=False), without_values():
        yield TritonOps(gpu, torch.bfloat16, w8a8=True, grouped=True, long_prompts=long), gpu.operations


@pytest.mark.parametrize(("inputs", "group"), [(4096, 4096), (4096, 128), (2304, 128)])
def test_scaled_mm(watched, inputs, group):
    """Torch 2.16 leaves the layouts to its GPU code, so that code's rules are repeated here."""
    ops, _ = watched
    with mock.patch.object(torch, "_scaled_mm_v2", wraps=torch._scaled_mm_v2) as called:
        out = ops.linear(weight(6144, inputs, group))(empty(TOKENS, inputs))
    assert (out.shape, out.dtype) == ((TOKENS, 6144), torch.bfloat16)
    x, matrix, [x_scales], _, _, [scales], *_, is_fast = called.call_args.args
    assert (x.stride(), matrix.stride(), len(x) % 4) == ((inputs, 1), (1, inputs), 0)
    assert (x.dtype, matrix.dtype, x_scales.dtype, scales.dtype) == (FP8, FP8, torch.float32, torch.float32)
    if group == inputs:
        assert (x_scales.shape, x_scales.stride(), scales.shape, scales.stride(1)) == (
            (len(x), 1),
            (1, 1),
            (1, 6144),
            1,
        )
    else:
        assert not is_fast
        for each, rows in [(x_scales, len(x)), (scales, 6144)]:
            assert (each.shape, each.stride()) == ((rows, inputs // 128), (1, rows))


@pytest.mark.parametrize(
    ("gpu_info", "cuda", "group", "is_torchs"),
    [(H100, "12.9", 128, True), (H100, "12.8", 128, False), (B200, "13.0", 128, False), (L4, "12.8", 4096, True)],
)
def test_scaled_mm_gets_block_scales_only_where_cublas_takes_them(monkeypatch, gpu_info, cuda, group, is_torchs):
    from baton.kernels.cuda import TritonOps

    monkeypatch.setattr(torch.version, "cuda", cuda)
    with (gpu := MetaGpu(gpu_info)).watch(strict=False):
        out = TritonOps(gpu, torch.bfloat16, w8a8=True).linear(weight(6144, 4096, group))(empty(TOKENS, 4096))
    assert out.shape == (TOKENS, 6144)
    assert gpu.operations[-2:] == ["_quantize", "_scaled_mm_v2.default" if is_torchs else "_multiply"]


@pytest.mark.parametrize(("group", "product"), [(0, "_grouped_mm"), (2048, "_scaled_grouped_mm")])
def test_grouped_products(watched, group, product):
    ops, launched = watched
    experts = ops.experts([Expert(weight(1024, 2048, group), weight(2048, 512, group))] * 32, 32)
    assert experts(empty(TOKENS, 2048), *ops.top_k(empty(TOKENS, 32), 8, True)).shape == (TOKENS, 2048)
    assert sum(name.startswith(product) for name in launched) == 2


@pytest.mark.parametrize(("context", "calls"), [(TOKENS, 1), (100_000, 2)])
def test_varlen_attn_for_a_prompt_while_a_stream_keeps_our_kernel(watched, context, calls):
    ops, launched = watched
    batch = make_batch(torch.zeros(2, 1, dtype=torch.int64), [(7, 8), (context - TOKENS + 1, context)], "meta")
    cache = LayerCache(ops.make_pool(AttentionSpec(8, 128), 1, 9, FP8), 0, 0)
    out = ops.attention.forward(empty(TOKENS, 4096), *empty(2, TOKENS, 1024), cache, batch, AttentionOptions(32, 0.1))
    assert out.shape == (TOKENS, 4096)
    assert (launched.count("_varlen_attn.default"), launched.count("_attend")) == (calls, 1)


def test_varlen_attn_for_expanded_latents(watched):
    (ops, launched), spec = watched, LatentSpec(512, 64)
    attend = ops.latent_attention(LatentWeights(spec, empty(512), *empty(2, 16, 128, 512), empty(4096, 64), 0.1))
    batch = make_batch(torch.zeros(1, 1, dtype=torch.int64), [(0, TOKENS)], "meta")
    cache = LayerCache(ops.make_pool(spec, 1, 9, torch.bfloat16), 0, 0)
    assert attend(empty(TOKENS, 16 * 192), empty(TOKENS, 576), cache, batch, None).shape == (TOKENS, 16 * 128)
    assert (launched.count("_varlen_attn.default"), launched.count("_attend_latents")) == (1, 0)
