"""Products with integer and FP4 weights, exact and with 8-bit activations, and pools of FP8."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from llvmlite import binding
from torch.nn import functional

from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.core.cache_spec import AttentionSpec
from baton.kernels.cpu import CpuOps
from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.quantized import pack_codes
from baton.kernels.cpu.quantized.dots import Avx2, Dots, Neon, Vnni, best_dots
from baton.kernels.cpu.quantized.layout import Layout
from baton.kernels.cpu.quantized.tiles import write_module
from baton.kernels.cpu.simd import store_rounded
from baton.kernels.cpu.target import FEATURES, FP8_BITS
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import FP8, Expert, dequantize
from tests.support.formats import random_codes
from tests.support.kernels import attention_steps, check_attention

EXACT, INTEGERS, REFERENCE = CpuOps(2), CpuOps(2, integers=True), ReferenceOps()
KINDS = "int8", "int4", "fp4"
OTHER_DOTS = [Dots(4), *(dots for dots, needs in [(Avx2(8), "+avx2"), (Vnni(8), "+avx512vnni")] if needs in FEATURES)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with EXACT.running():
        yield


def on_grid(rows, columns):
    """Inputs that lose nothing in 8 bits: each block of 16 or 32 has whole multiples of a 127th of its peak."""
    x = torch.randint(-127, 128, (rows, columns)).float()
    x[:, ::16] = 127
    return x * (torch.rand(rows, columns // 32 + 1) / 64).repeat_interleave(32, 1)[:, :columns]


def assert_close(ours, theirs, tolerance=5e-5):
    torch.testing.assert_close(torch.from_numpy(ours), theirs, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("ops", [EXACT, INTEGERS], ids=["exact", "integers"])
@pytest.mark.parametrize(
    ("kind", "columns", "group", "extras"),
    [
        ("int8", 96, 32, {}),
        ("int8", 38, 38, {"zeros": True, "dtype": torch.float32}),
        ("int4", 256, 128, {}),
        ("int4", 2, 2, {}),
        ("int4", 96, 48, {"zeros": True, "dtype": torch.bfloat16}),
        ("fp4", 80, 16, {"row_scales": True}),
        ("fp4", 64, 32, {"dtype": torch.bfloat16}),
    ],
    ids=str,
)
def test_products_lose_nothing_but_the_rounding_of_their_inputs(ops, kind, columns, group, extras):
    for name, outputs in product(["linear", "gated_linear", "gelu_linear", "relu2_linear"], [2, 128, 166]):
        weight, bias = random_codes(kind, outputs, columns, group, **extras), torch.randn(outputs)
        ours, theirs = getattr(ops, name)(weight, bias), getattr(REFERENCE, name)(weight, bias)
        for rows in [*range(10), 67]:
            x = on_grid(rows, columns) if ops is INTEGERS else torch.randn(rows, columns)
            assert_close(ours(x.numpy()), theirs(x))


def test_reordered_columns_and_more_rows_than_the_cache_holds():
    weight, x = replace(random_codes("int4", 70, 2048, 32), order=torch.randperm(2048)), torch.randn(300, 2048)
    assert_close(EXACT.linear(weight)(x.numpy()), x @ dequantize(weight).T)
    assert_close(INTEGERS.linear(weight)(x.numpy()), x @ dequantize(weight).T, 0.03)


def test_a_row_depends_on_no_other_even_one_of_nan_or_zeros():
    linear, x = INTEGERS.linear(random_codes("int8", 70, 96, 32)), torch.randn(23, 96).numpy()
    x[3, 40], x[4] = np.nan, 0
    result = linear(x)
    np.testing.assert_array_equal(result, [linear(row[None])[0] for row in x])
    assert np.isnan(result[3]).all()
    assert not result[4].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "dots", [best_dots(), *(pytest.param(each, marks=pytest.mark.full) for each in OTHER_DOTS)], ids=repr
)
def test_each_kind_of_dot_product_holds_the_largest_sums(dots, kind):
    weight, x = random_codes(kind, 64, 64, 32, zeros=kind == "int4"), on_grid(3, 64)
    weight.values[0], weight.values[1], weight.values[-2], weight.values[-1], x[0], x[1] = 0, 255, 0x77, 255, 1, -1
    packed = pack_codes(weight, None, 1, dots, integers=True)
    assert_close(packed(x.numpy(), np.array([0, 3]), 2), x @ dequantize(weight).T)


@pytest.mark.parametrize(
    ("triple", "processor", "dots", "instruction"),
    [("aarch64-linux-gnu", "neoverse-n1", Neon(4), "sdot"), ("x86_64-linux-gnu", "alderlake", Vnni(8), "vpdpbusd")],
)
def test_dot_products_compile_for_other_processors(triple, processor, dots, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(processor)
    module = write_module(Layout("fp4", torch.float16, False, True, True, 16), dots)
    assert instruction in machine.emit_assembly(binding.parse_assembly(str(module)))


@pytest.mark.parametrize("activation", ["silu", "gelu", "relu2"])
@pytest.mark.parametrize(("ops", "tolerance"), [(EXACT, 1e-4), (INTEGERS, 0.06)], ids=["exact", "integers"])
def test_experts_whose_matrices_differ_in_kind(ops, tolerance, activation):
    def expert():
        up = random_codes("int4", 38 if activation == "relu2" else 76, 256, 128)
        down = random_codes("int8", 256, 38, 38, zeros=True, dtype=torch.float32)
        return Expert(up, down, torch.randn(len(up)) / 4, torch.randn(256))

    weights = [expert() for _ in range(5)]
    ours, theirs = (each.experts(weights, 5, activation) for each in (ops, REFERENCE))
    for tokens in (1, 9, 60):
        x, logits = torch.randn(tokens, 256) / 2, torch.randn(tokens, 6)  # the last is on another rank
        logits[:, 2] = -9
        expected = theirs(x, *REFERENCE.top_k(logits, 2, True))
        assert_close(ours(x.numpy(), *ops.top_k(logits.numpy(), 2, True)), expected, tolerance)


@kernel(parallel=False)
def round_all(x, out):
    for i in range(len(x)):
        store_rounded(out, (i,), x[i])


def test_fp8_is_rounded_to_nearest_even_and_saturates():
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    near = [ties.nextafter(torch.tensor(toward)) for toward in (0.0, 500.0)]
    x = functional.pad(
        torch.cat([exact, ties, *near, torch.tensor([1e-40, 464, 1e9, torch.inf])]), (0, 1), value=np.nan
    )
    x = torch.cat([x, -x])
    round_all(x.numpy(), out := np.empty(len(x), FP8_BITS))
    assert out.tolist() == x.clamp(-448, 448).to(FP8).view(torch.int8).tolist()


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "window"), [(9, 3, 64, WHOLE_CONTEXT), (2, 2, 10, 33)])
def test_attention_over_fp8(heads, kv_heads, head_dim, window):
    steps = attention_steps([2, 16, 17, 49, 100])
    check_attention(EXACT, REFERENCE, FP8, heads, AttentionSpec(kv_heads, head_dim), window, steps, 1e-4)
