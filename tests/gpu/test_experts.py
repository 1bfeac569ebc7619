"""Triton's routers and experts, and the way through torch's grouped products, against the reference."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn import functional

from baton.checkpoint.experts_config import ClampedSwiglu, ExpertsConfig, SigmoidRouting
from baton.kernels.cuda import TritonOps
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import TOLERANCES, relative_error
from baton.kernels.weight import Expert, dequantize, mxfp4_weight
from tests.support.gpus import MetaGpu, intercept_launches
from tests.support.kernels import check_experts, random_expert

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN
BF16, CLAMPED, full = torch.bfloat16, ClampedSwiglu(1.702, 1.5), pytest.mark.full


def both(gpu, dtype, **options):
    return TritonOps(gpu, dtype, **options), ReferenceOps(gpu.torch_device, dtype)


def scaled_grouped_mm(x, weights, x_scales, x_kind, scales, kind, *, offs, use_fast_accum):
    """Torch has none for a CPU, but does have the GPU's checks of the arguments."""
    assert x_kind == kind == functional.ScalingType.RowWise
    assert not (offs % 4).any()
    shapes = [
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
        for t in (x, weights, x_scales, scales, offs)
    ]
    torch._scaled_grouped_mm(*shapes, out_dtype=BF16)
    return functional.grouped_mm(x.float() * x_scales[:, None], weights.float() * scales[:, None], offs=offs).to(BF16)


@pytest.fixture
def grouped_calls(monkeypatch):
    """Of either of torch's grouped products."""
    calls = mock.Mock()
    for name in ("grouped_mm", "scaled_grouped_mm"):
        is_faked = name == "scaled_grouped_mm" and not torch.cuda.is_available()
        getattr(calls, name).side_effect = scaled_grouped_mm if is_faked else getattr(functional, name)
        monkeypatch.setattr(functional, name, getattr(calls, name))
    return calls


@pytest.mark.parametrize(
    ("dtype", "storage", "activation", "normalize", "token_counts"),
    [
        (BF16, BF16, "silu", False, [1, 70]),
        (BF16, "mxfp4", CLAMPED, True, [3]),
        (torch.float32, torch.float32, "relu2", True, [2]),
        pytest.param(BF16, "mxfp4", CLAMPED, True, [40, 130], marks=full),
        pytest.param(torch.float32, "mxfp4", "gelu", True, [20], marks=full),
        pytest.param(torch.float16, 32, "silu", True, [1, 20, 400], marks=full),
        pytest.param(torch.float16, 32, "relu2", True, [1, 40], marks=full),
        pytest.param(torch.float32, torch.float32, CLAMPED, True, [1, 40], marks=full),
    ],
    ids=str,
)
def test_experts(gpu, dtype, storage, activation, normalize, token_counts):
    hidden, inner = (96, 32) if storage == "mxfp4" else (48, 40)
    config, biases = ExpertsConfig(5, 3, hidden, inner, activation, normalize, None, ()), activation == CLAMPED
    check_experts(*both(gpu, dtype), storage, config, hidden, token_counts, TOLERANCES[dtype], activation, biases)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(torch.float32, marks=full)], ids=str)
def test_every_mxfp4_code_in_a_row_of_several_tiles(gpu, dtype):
    """The inner rows are all 1, and so each result is the sum of a row of the second matrix."""
    ours, _ = both(gpu, dtype)
    values, scales = torch.zeros(256, 160, dtype=torch.uint8), torch.randint(120, 135, (256, 10), dtype=torch.uint8)
    values[range(256), torch.arange(256) % 160] = torch.arange(256, dtype=torch.uint8)
    down = mxfp4_weight(values, scales)
    experts = ours.experts([Expert(torch.zeros(320, 256), down, torch.ones(320))], 1, "relu2")
    x = ours.from_torch(torch.zeros(1, 256))
    result = experts(x, *ours.top_k(x[:, :1], 1, True))
    assert torch.equal(result[0].cpu(), dequantize(down).sum(1).to(dtype))


@pytest.mark.parametrize("group", [128, pytest.param(384, marks=full)])
def test_experts_with_fp8_activations(gpu, group):
    ours, reference = both(gpu, BF16, w8a8=True)
    weights = [random_expert(group, 384, 32) for _ in range(2)]
    x = ours.from_torch(torch.randn(41, 384) * torch.logspace(-1, 1, 41)[:, None])
    routes = ours.top_k(ours.from_torch(torch.randn(41, 2)), 2, True)
    actual, expected = (each.experts(weights, 2)(x, *routes) for each in (ours, reference))
    assert 0.01 < max(map(relative_error, actual, expected)) < 0.1


@pytest.mark.parametrize(
    ("storage", "activation", "tokens"),
    [
        (BF16, CLAMPED, 4),
        pytest.param(BF16, CLAMPED, 65, marks=full),
        pytest.param(BF16, "relu2", 65, marks=full),
        pytest.param(48, "silu", 65, marks=full),
    ],
    ids=str,
)
def test_experts_on_other_ranks_add_nothing_in_a_graph(gpu, grouped_calls, monkeypatch, storage, activation, tokens):
    """One expert gets no token, and one token has no expert here."""
    monkeypatch.setattr("baton.kernels.cuda.experts.MOST_GRAPHED_TOKENS", 0)
    ours, reference = both(gpu, BF16, w8a8=gpu.info.capability >= (8, 9), grouped=True)
    weights = [random_expert(storage, 48, 32, activation, biases=activation == CLAMPED) for _ in range(3)]
    experts, x, results = ours.experts(weights, 3, activation), ours.from_torch(torch.randn(tokens, 48)), []
    chosen, shares = ours.top_k(ours.from_torch(torch.randn(tokens, 6)), 3, True)
    slots = torch.tensor([2, 3, 3, 0, 3, 3], dtype=chosen.dtype, device=chosen.device)
    here = torch.full_like(chosen, 3)
    replay = gpu.capture(lambda: results.append(experts(x, here, shares)))
    here[1:], shares[0] = slots[chosen[1:]], torch.nan
    replay()

    expected = reference.experts(weights, 3, activation)(x, here, shares)
    assert not results[-1][0].any()
    assert relative_error(results[-1], expected) < (0.01 if storage == BF16 else 0.1)
    majors = (9, 10) if storage == BF16 else (9,)
    assert bool(grouped_calls.mock_calls) == (tokens > 64 and gpu.info.capability[0] in majors)


@pytest.mark.parametrize(
    ("tokens", "ranks", "tile_rows"), [(1024, 1, 128), (1025, 1, None), (1025, 32, 64), (64, 4, 16), (64, 1, 64)]
)
def test_the_product_follows_an_experts_own_rows_and_is_never_torchs_in_a_graph(tokens, ranks, tile_rows):
    """With no `tile_rows`, it is torch's."""
    ops, found = TritonOps(MetaGpu(), BF16, grouped=True), []
    experts = ops.experts([random_expert(BF16, 48, 32)] * 2, 2, ranks=ranks)
    with intercept_launches(lambda kernel, grid, args, options: found.append((kernel.__name__, options.get("ROWS")))):
        experts(ops.from_torch(torch.empty(tokens, 48)), *ops.top_k(ops.from_torch(torch.empty(tokens, 2)), 2, True))
    assert dict(found).get("_multiply") == tile_rows


@pytest.mark.parametrize("storage", ["mxfp4", *(pytest.param(each, marks=full) for each in (BF16, 32))], ids=str)
def test_copying_a_row_of_each_stack_replaces_an_expert(gpu, storage):
    ours, _ = both(gpu, BF16)
    experts = ours.experts([random_expert(storage, 64, 32, CLAMPED, biases=True) for _ in range(2)], 2, CLAMPED)
    x, routes = ours.from_torch(torch.randn(1, 64).repeat(2, 1)), ours.top_k(ours.from_torch(torch.eye(2)), 1, True)
    before = experts(x, *routes)
    for stack in experts.stacks():
        assert stack.dtype == torch.uint8
        stack[0] = stack[1]
    assert not torch.equal(*before)
    assert torch.equal(experts(x, *routes), before[1].expand(2, -1))


GROUPED = SigmoidRouting(4, groups=5, active_groups=2, scale=2.5)


@pytest.mark.parametrize(
    ("weight_type", "count", "routing"),
    [
        (BF16, 15, GROUPED),
        (torch.float32, 7, SigmoidRouting(3, normalize=False)),
        pytest.param(BF16, 256, replace(GROUPED, active=8, groups=8, active_groups=4), marks=full),
        pytest.param(torch.float32, 512, SigmoidRouting(22, eps=1e-6), marks=full),
    ],
    ids=str,
)
def test_sigmoid_router(gpu, weight_type, count, routing):
    """A row of zeros leaves the choice to the bias, which has ties. A row of NaN must still name real experts."""
    ours, reference = both(gpu, BF16)
    weight, bias = (torch.randn(count, 60) / 8).to(weight_type), (2 * torch.randn(count)).round() / 8
    x = ours.from_torch(torch.randn(5, 60))
    x[3], x[4] = 0, torch.nan
    (chosen, shares), expected = (each.sigmoid_router(weight, bias, routing)(x) for each in (ours, reference))
    assert chosen[:4].tolist() == expected[0][:4].tolist()
    torch.testing.assert_close(shares[:4], expected[1][:4])
    assert len(set(chosen[4].tolist()) & set(range(count))) == routing.active
