"""The numba kernels that only some families and FP8 checkpoints use, against the torch reference."""

import pytest
import torch

from baton.checkpoint.experts_config import ExpertsConfig
from baton.kernels.cpu import CpuOps
from baton.kernels.reference import ReferenceOps
from tests.support.kernels import check_every_fp8_value, check_experts, random_weight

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
