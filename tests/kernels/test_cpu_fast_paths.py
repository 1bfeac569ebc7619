"""bfloat16 dot products, whole layers in one call, and shared weights. Each must agree with the plain way."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from baton.checkpoint.experts_config import ExpertsConfig
from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.core.cache_spec import AttentionSpec
from baton.kernels.cpu import CpuOps, layers
from baton.kernels.cpu.sharing import SharedArrays
from baton.kernels.interface import AttentionOptions, DenseLayer, LayerCache
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import make_batch
from tests.support.formats import random_codes
from tests.support.kernels import attention_steps, check_attention, check_experts, random_weight

# On a processor without dot instructions, these are the widening kernels once more.
ROUNDING, REFERENCE = CpuOps(2, may_round=True), ReferenceOps()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with ROUNDING.running():
        yield


@pytest.mark.parametrize("kind", ["linear", "gated_linear"])
def test_products_lose_nothing_but_the_rounding_of_their_inputs(kind):
    for outputs, inputs in [(2, 2), (128, 64), (166, 38), (166, 37)]:
        weight, bias = random_weight(outputs, inputs, torch.bfloat16), torch.randn(outputs)
        ours, theirs = getattr(ROUNDING, kind)(weight, bias), getattr(REFERENCE, kind)(weight, bias)
        for rows in [*range(10), 67, 131]:
            x = torch.randn(rows, inputs).bfloat16().float()
            torch.testing.assert_close(torch.from_numpy(ours(x.numpy())), theirs(x), atol=2e-5, rtol=2e-5)


def test_a_rows_result_does_not_depend_on_its_batch():
    linear, x = ROUNDING.linear(torch.randn(70, 90).bfloat16()), torch.randn(23, 90).numpy()
    assert linear(x).tolist() == [linear(row[None])[0].tolist() for row in x]


def test_embedding_rows_come_back_exactly():
    weight, token_ids = torch.randn(77, 18).bfloat16(), torch.randperm(77)
    assert torch.equal(ROUNDING.to_torch(ROUNDING.embedding(weight).lookup(token_ids)), weight[token_ids].float())


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"),
    [(9, 3, 64, WHOLE_CONTEXT), (2, 2, 10, WHOLE_CONTEXT), (10, 1, 80, WHOLE_CONTEXT), (2, 1, 64, 33), (1, 1, 64, 1)],
)
def test_attention_at_odd_and_even_lengths_in_dirty_blocks(heads, kv_heads, head_dim, window):
    steps = attention_steps([2, 15, 16, 17, 18, 32, 33, 34, 49, 100])
    check_attention(ROUNDING, REFERENCE, torch.bfloat16, heads, AttentionSpec(kv_heads, head_dim), window, steps, 0.02)


def test_experts():
    check_experts(
        ROUNDING, REFERENCE, torch.bfloat16, ExpertsConfig(7, 3, 46, 70, "silu", True, None, ()), 46, [1, 9, 150], 0.02
    )


def make_layer(ops, storage, rotary, *, head_norm=False, inner=96):
    def weight(rows, columns):
        is_codes = storage in ("int8", "int4")
        return random_codes(storage, rows, columns, 32) if is_codes else random_weight(rows, columns, storage)

    qkv = ops.linear(weight(256, 64), torch.randn(256))
    norms = ops.add_norm(torch.randn(64), 1e-5), ops.add_norm(torch.randn(64), 1e-5)
    heads, out = (
        ops.head_norm(torch.randn(6, 32), 1e-5) if head_norm else None,
        ops.linear(weight(64, 128)),
    )
    mlp = ops.gated_linear(weight(2 * inner, 64)), ops.linear(weight(64, inner))
    return DenseLayer(norms[0], qkv, heads, rotary, AttentionOptions(4, 32**-0.5, 40), out, norms[1], *mlp)


def run_stack(ops, stack, stretches, residual, update, batch, pool):
    """The layers outside those stretches run one operation at a time."""
    fused, inside = {own.start: run for own, run in stretches}, {index for own, _ in stretches for index in own}
    for index, layer in enumerate(stack):
        cache = LayerCache(pool, index, 0)
        if index in fused:
            update = fused[index](residual, update, batch, cache)
        elif index not in inside:
            qkv = layer.qkv(layer.attention_norm(residual, update))
            qkv = layer.head_norm(qkv) if layer.head_norm else qkv
            update = layer.out(ops.attention.forward_with_rope(qkv, layer.rotary, cache, batch, layer.options))
            update = layer.down(layer.up(layer.mlp_norm(residual, update)))
    return update


def make_rotary(ops):
    angles = 6 * torch.rand(100, 16)
    return ops.table(torch.cat([angles.cos(), angles.sin()], dim=1))


def run_steps(ops, run, count, dtype):
    torch.manual_seed(2)
    cache, tables, results = ops.make_pool(AttentionSpec(2, 32), count, 21, dtype), torch.randperm(21).view(3, 7), []
    for step in attention_steps([3, 34, 100]):
        batch = make_batch(tables, list(step.values()), "cpu")
        ends = batch.positions[batch.starts[1:] - 1].repeat_interleave(batch.starts.diff())
        batch = replace(batch, rope_rows=batch.positions // 2, last_seen=ends.minimum(batch.positions | 3))
        residual, update = torch.randn(2, len(batch.positions), 64).numpy()
        results += [run(residual, update, batch, cache), residual]
    return torch.cat([torch.from_numpy(result) for result in results])


def check_fused(ops, stack, dtype, monkeypatch):
    """Returns how many layers each fused call of a step ran."""
    calls, kernel, tolerance = [], layers.run_layers, 0.05 if dtype == torch.bfloat16 else 1e-4
    monkeypatch.setattr(layers, "run_layers", lambda *args: (calls.append(len(args[-1])), kernel(*args)))
    expected = run_steps(ops, partial(run_stack, ops, stack, []), len(stack), dtype)
    torch.testing.assert_close(
        run_steps(ops, partial(run_stack, ops, stack, ops.fuse(stack)), len(stack), dtype),
        expected,
        atol=tolerance,
        rtol=tolerance,
    )
    return calls[: len(calls) // len(attention_steps([3, 34, 100]))]


@pytest.mark.parametrize(
    ("threads", "may_round", "storage", "head_norm"),
    [
        (1, True, torch.bfloat16, True),
        (7, True, torch.bfloat16, False),
        (2, False, torch.float32, True),
        (3, False, "int4", True),
        pytest.param(2, True, 16, False, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_fused_layers_give_what_their_operations_give(threads, may_round, storage, head_norm, monkeypatch):
    ops, dtype = CpuOps(threads, may_round=may_round), torch.bfloat16 if may_round else torch.float32
    ops._threads = threads  # work is shared out for that many, however few cores there are
    rotary = make_rotary(ops)
    stack = [make_layer(ops, storage, rotary, head_norm=head_norm) for _ in range(3)]
    assert check_fused(ops, stack, dtype, monkeypatch) == [3]


def test_only_layers_that_differ_in_weights_alone_share_a_call(monkeypatch):
    ops = CpuOps(2)
    make = partial(make_layer, ops, torch.float32, make_rotary(ops))

    def changed(**fields):
        return make()._replace(**fields)

    stack = [
        make(),
        make(),
        make(inner=70),
        make(),
        make(inner=128),
        make(),
        changed(options=AttentionOptions(4, 32**-0.5, 5)),
        make(),
    ]
    stack += [changed(rotary=make_rotary(ops)), make(), make(head_norm=True)]
    assert check_fused(ops, stack, torch.float32, monkeypatch) == [2] + [1] * 8  # a padded matrix is never fused


def test_quantized_layers_share_a_call_only_with_those_of_their_layout(monkeypatch):
    ops = CpuOps(2, integers=True)
    rotary = make_rotary(ops)
    stack = [make_layer(ops, kind, rotary) for kind in ("int4", "int4", "int8", "int8")]
    stack[-1] = stack[-1]._replace(out=ops.linear(random_weight(64, 128, torch.float32)))
    assert check_fused(ops, stack, torch.float32, monkeypatch) == [2, 1]


def test_equal_weights_share_one_file_and_unequal_ones_do_not(tmp_path):
    weight, x = torch.randn(70, 90).bfloat16(), torch.randn(3, 90).numpy()
    for each in (weight, weight.clone(), -weight):
        shared = CpuOps(2, share=SharedArrays(tmp_path)).linear(each)
        assert shared(x).tolist() == CpuOps(2).linear(each)(x).tolist()
    assert len(list(tmp_path.iterdir())) == 2


def test_weights_that_cannot_be_shared_are_kept_with_one_warning(tmp_path, caplog):
    share, array = SharedArrays(tmp_path / "missing"), torch.randn(5).numpy()
    assert share(array) is share(array) is array
    assert caplog.text.count("cannot share") == 1
