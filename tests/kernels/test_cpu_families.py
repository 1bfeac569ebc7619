"""The numba kernels that only some families and FP8 checkpoints use, against the torch reference."""

import pytest
import torch

from baton.checkpoint.experts_config import ClampedSwiglu, ExpertsConfig, SigmoidRouting
from baton.kernels.cpu import CpuOps
from baton.kernels.cpu.quantized.layout import PANEL
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import Expert, dequantize, mxfp4_weight
from tests.support.kernels import check_every_fp8_value, check_experts, random_expert, random_weight

OPS, REFERENCE = CpuOps(2), ReferenceOps()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(actual, expected):
    torch.testing.assert_close(OPS.to_torch(actual), expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("kind", ["linear", "gated_linear"])
@pytest.mark.parametrize("group", [1, 16, 37, 128])
def test_fp8_products_on_every_tile_and_group_edge(kind, group):
    weight, bias = random_weight(166, 37, group), torch.randn(166)
    ours, theirs = getattr(OPS, kind)(weight, bias), getattr(REFERENCE, kind)(weight, bias)
    for rows in [*range(10), 67]:
        x = torch.randn(rows, 37)
        assert_close(ours(OPS.from_torch(x)), theirs(x))


def test_every_fp8_value_is_widened_exactly():
    check_every_fp8_value(OPS)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(
    ("storage", "normalize"),
    [(torch.float32, True), (16, False), pytest.param(torch.bfloat16, True, marks=pytest.mark.full)],
    ids=str,
)
def test_experts(threads, storage, normalize):
    ops = CpuOps(threads)
    ops._threads = threads  # work is shared out for that many, however few cores there are
    check_experts(
        ops, REFERENCE, storage, ExpertsConfig(7, 3, 45, 70, "silu", normalize, None, ()), 45, [1, 2, 9, 150], 2e-5
    )


@pytest.mark.parametrize("storage", [torch.float32, 16], ids=str)
def test_gelu_gates_alone_and_in_experts(storage):
    weight, bias, x = random_weight(166, 37, storage), torch.randn(166), torch.randn(9, 37)
    assert_close(OPS.gated_linear(weight, bias, "gelu")(x.numpy()), REFERENCE.gated_linear(weight, bias, "gelu")(x))
    check_experts(
        OPS, REFERENCE, storage, ExpertsConfig(7, 3, 45, 70, "silu", True, None, ()), 45, [1, 40], 2e-5, "gelu"
    )


@pytest.mark.parametrize("activation", ["silu", "relu2", ClampedSwiglu(1.702, 1)], ids=str)
@pytest.mark.parametrize(("storage", "hidden", "inner"), [(torch.float32, 45, 70), ("mxfp4", 96, 32)], ids=str)
def test_experts_with_biases(activation, storage, hidden, inner):
    config = ExpertsConfig(7, 3, hidden, inner, activation, True, None, ())
    check_experts(OPS, REFERENCE, storage, config, hidden, [1, 2, 9, 60], 1e-4, activation, biases=True)


def test_every_mxfp4_value_is_widened_exactly_and_takes_four_bits():
    scales = torch.arange(32, 224, 3, dtype=torch.uint8).view(64, 1)
    down = mxfp4_weight(torch.arange(64 * 16).to(torch.uint8).view(64, 16), scales)
    # Row i of x makes the i-th inner value 1, and so reads that column of `down`.
    inner = torch.arange(32)[:, None]
    ones = (inner // 2 == inner.T) * (2 << 4 * (inner % 2))
    up = mxfp4_weight(ones.to(torch.uint8), torch.full((32, 2), 127, dtype=torch.uint8))
    experts = OPS.experts([Expert(up, down)], 1, "relu2")
    result = experts(torch.eye(32, 64).numpy(), *OPS.top_k(torch.zeros(32, 1).numpy(), 1, True))
    assert torch.equal(OPS.to_torch(result), dequantize(down).T)
    rows = max(32, PANEL)  # of `up`, with its padding
    assert sum(stack.numel() for stack in experts.stacks()) == (rows + 32) * 64 * 18 // 32 + 4 * (rows + 64)  # biases


@pytest.mark.parametrize("storage", [torch.float32, 16, "mxfp4"], ids=str)
def test_experts_of_other_ranks_add_nothing_and_a_copied_row_replaces_an_expert(storage):
    weights = [random_expert(storage, 64, 32, biases=True) for _ in range(3)]
    ours, theirs = OPS.experts(weights, 3), REFERENCE.experts([weights[2], *weights[1:]], 3)
    for stack in ours.stacks():
        stack[0] = stack[2]
    x, shares = torch.randn(9, 64), torch.rand(9, 2)
    for chosen in (torch.tensor([[0, 3], [3, 3], [1, 2]]).repeat(3, 1), torch.full((9, 2), 3)):
        assert_close(ours(x.numpy(), chosen.numpy(), shares.numpy()), theirs(x, chosen, shares))


@pytest.mark.parametrize(
    "routing",
    [SigmoidRouting(3), SigmoidRouting(4, 5, 2, scale=2.5), SigmoidRouting(2, 4, 1, False), SigmoidRouting(5, eps=0.1)],
    ids=str,
)
@pytest.mark.parametrize("ties", [False, True])
def test_the_sigmoid_router(routing, ties):
    weight, bias, x = torch.randn(20, 37) / 6, torch.randn(20) - 1, torch.randn(50, 37)
    if ties:
        weight, bias = torch.zeros(20, 37), bias.round()
    ours, (chosen, shares) = (
        OPS.sigmoid_router(weight, bias, routing),
        REFERENCE.sigmoid_router(weight, bias, routing)(x),
    )
    assert ours(x.numpy())[0].tolist() == chosen.tolist()
    assert_close(ours(x.numpy())[1], shares)
    chosen, shares = map(OPS.to_torch, ours((x * torch.nan).numpy()))
    assert chosen.min() >= 0 and chosen.max() < 20 and shares.isnan().all()


def test_squared_relu():
    weight, bias, x = torch.randn(70, 37) / 6, torch.randn(70), torch.randn(9, 37)
    assert_close(OPS.relu2_linear(weight, bias)(x.numpy()), REFERENCE.relu2_linear(weight, bias)(x))


def test_gelu_over_the_whole_range():
    x, weight = torch.linspace(-30, 30, 2001)[:, None], torch.tensor([[1.0], [1e6]])
    assert_close(OPS.gelu_linear(weight)(OPS.from_torch(x)), REFERENCE.gelu_linear(weight)(x))


def test_layer_norm_updates_the_residual():
    (weight, bias), residual, update = torch.randn(2, 75), 10 + torch.randn(5, 75), torch.randn(5, 75)
    ours = OPS.from_torch(residual.clone())
    result = OPS.add_layer_norm(weight, bias, 1e-5)(ours, OPS.from_torch(update))
    assert_close(result, REFERENCE.add_layer_norm(weight, bias, 1e-5)(residual, update))
    assert_close(ours, residual)


def test_head_norm_leaves_the_later_heads_alone():
    weight, x = torch.randn(3, 10), torch.randn(5, 40)
    result = OPS.head_norm(weight, 1e-5)(OPS.from_torch(x.clone()))
    assert_close(result, REFERENCE.head_norm(weight, 1e-5)(x.clone()))
    assert_close(result[:, 30:], x[:, 30:])
