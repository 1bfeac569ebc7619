"""Adapters on the CPU, alone and inside a fused run of layers."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from baton.kernels.cpu import CpuOps
from baton.kernels.interface import AttentionOptions, DenseLayer, Lora
from baton.kernels.reference import ReferenceOps
from tests.kernels.test_cpu_fast_paths import check_fused, make_rotary
from tests.support.formats import random_codes
from tests.support.kernels import random_weight

REFERENCE, full = ReferenceOps(), pytest.mark.full


def make_weight(rows, columns, storage):
    is_codes = storage in ("int8", "int4")
    return random_codes(storage, rows, columns, 32) if is_codes else random_weight(rows, columns, storage)


def make_lora(inputs, ends, token_slots, dtype):
    """Three adapters, of which one leaves a part alone."""
    ranks = torch.tensor([[9, 9, 9], [3, 0, 1], [8, 5, 2]], dtype=torch.int32)[:, : len(ends)].contiguous()
    a = torch.randn(3, len(ends), 9, inputs) / inputs**0.5 * (torch.arange(9) < ranks[..., None])[..., None]
    return Lora(a.to(dtype), (torch.randn(3, 9, ends[-1]) / 5).to(dtype), ranks, ends, token_slots)


def make_slots(count):
    """Runs of every length that a piece can have, and longer ones."""
    lengths = torch.arange(count) % 7 + 1
    return (torch.arange(count) % 4 - 1).repeat_interleave(lengths)[:count]


@pytest.mark.parametrize(
    ("storage", "dtype", "inputs"),
    [
        (torch.bfloat16, torch.bfloat16, 75),
        (torch.float32, torch.float32, 75),
        (16, torch.bfloat16, 64),
        ("int4", torch.bfloat16, 64),
        pytest.param(torch.float16, torch.float16, 75, marks=full),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("ends", "gate"), [((70, 107, 166), None), ((64,), None), ((83, 166), "silu"), ((128,), "gelu")], ids=str
)
def test_each_row_gets_its_adapter_as_it_is_now(storage, dtype, inputs, ends, gate):
    torch.manual_seed(0)
    ops, lora = CpuOps(2), make_lora(inputs, ends, make_slots(70), dtype)
    weight, bias = make_weight(ends[-1], inputs, storage), torch.randn(ends[-1])
    ours, theirs = (each.lora_linear(weight, bias, lora, gate) for each in (ops, REFERENCE))
    for rows in (0, 1, 2, 70, 33):
        x = torch.randn(rows, inputs)
        with ops.running():
            torch.testing.assert_close(ops.to_torch(ours(ops.from_torch(x))), theirs(x), atol=1e-4, rtol=1e-4)
        lora.b.neg_()
        lora.token_slots.copy_(lora.token_slots.roll(rows))


def test_matrices_that_would_be_copied_are_refused():
    lora = make_lora(8, (9,), make_slots(1), torch.float32)
    with pytest.raises(ValueError, match="contiguous"):
        CpuOps(1).lora_linear(torch.randn(9, 8), None, replace(lora, b=lora.b.mT))


def make_layer(ops, storage, dtype, rotary, slots, adapts_all):
    def linear(inputs, ends, gate=None):
        return ops.lora_linear(
            make_weight(ends[-1], inputs, storage), None, make_lora(inputs, ends, slots, dtype), gate
        )

    norms, options = [ops.add_norm(torch.randn(64), 1e-5) for _ in range(2)], AttentionOptions(4, 32**-0.5)
    up = linear(64, (96, 192), "silu") if adapts_all else ops.gated_linear(make_weight(192, 64, storage))
    attention = linear(64, (128, 192, 256)), None, rotary, options, linear(128, (64,))
    return DenseLayer(norms[0], *attention, norms[1], up, linear(96, (64,)))


@pytest.mark.parametrize(
    ("storage", "dtype", "adapts_all"),
    [
        (torch.float32, torch.float32, True),
        pytest.param(torch.bfloat16, torch.bfloat16, False, marks=full),
        pytest.param("int8", torch.bfloat16, True, marks=full),
        pytest.param(16, torch.bfloat16, True, marks=full),
    ],
    ids=str,
)
def test_adapted_layers_stay_in_one_call(storage, dtype, adapts_all, monkeypatch):
    torch.manual_seed(0)
    ops = CpuOps(2, may_round=dtype == torch.bfloat16)
    make = partial(make_layer, ops, storage, dtype, make_rotary(ops), make_slots(140), adapts_all)
    with ops.running():
        assert check_fused(ops, [make() for _ in range(3)], dtype, monkeypatch) == [3]
