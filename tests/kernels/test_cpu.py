"""The numba kernels against the torch reference."""

from dataclasses import replace

import pytest
import torch

from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.core.cache_spec import AttentionSpec
from baton.kernels.cpu import CpuOps
from baton.kernels.interface import AttentionOptions, LayerCache
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import make_batch
from tests.support.kernels import SAMPLING_CASES, attention_steps, check_attention, make_sampling

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
REFERENCE = ReferenceOps()


@pytest.fixture(params=[1, 2], ids="{}-threads".format)
def ops(request):
    torch.manual_seed(0)
    ops = CpuOps(request.param)
    with ops.running():
        yield ops


def assert_close(ops, actual, expected, tolerance=2e-5):
    torch.testing.assert_close(ops.to_torch(actual), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["linear", "gated_linear"])
def test_linear_layers_on_every_tile_and_panel_edge(ops, kind, dtype):
    for outputs, inputs, has_bias in [(2, 1, False), (128, 64, False), (166, 37, True)]:
        weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
        bias = torch.randn(outputs).to(dtype) if has_bias else None
        ours, theirs = getattr(ops, kind)(weight, bias), getattr(REFERENCE, kind)(weight, bias)
        for rows in [*range(18), 49, 67, 131]:
            x = torch.randn(rows, inputs)
            assert_close(ops, ours(ops.from_torch(x)), theirs(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_more_rows_than_the_cache_holds(ops, dtype):
    weight, x = (torch.randn(100, 2048) / 45).to(dtype), torch.randn(301, 2048)
    assert_close(ops, ops.linear(weight)(ops.from_torch(x)), x @ weight.float().T)


def test_silu_over_the_whole_range(ops):
    x = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([-1e30, 1e30, 0])])[:, None]
    weight, bias = torch.tensor([[1.0], [0.0]]), torch.tensor([0.0, 1.0])
    result = ops.to_torch(ops.gated_linear(weight, bias)(ops.from_torch(x)))
    torch.testing.assert_close(result, torch.nn.functional.silu(x), rtol=1e-6, atol=1e-8)


def test_exact_gelu_over_the_whole_range(ops):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, 1e30, 0, torch.nan])])[:, None]
    result = ops.to_torch(ops.gelu_linear(torch.ones(1, 1), exact=True)(ops.from_torch(x)))
    expected = torch.nn.functional.gelu(x.double()).float()
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("kind", "outputs"), [("linear", 70), ("linear", 600), ("gated_linear", 700)])
def test_a_rows_result_does_not_depend_on_its_batch(ops, kind, outputs, dtype):
    linear, x = getattr(ops, kind)(torch.randn(outputs, 90).to(dtype)), torch.randn(23, 90)
    alone = torch.cat([ops.to_torch(linear(ops.from_torch(row[None]))) for row in x])
    assert torch.equal(ops.to_torch(linear(ops.from_torch(x))), alone)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embedding_rows_come_back_exactly(ops, dtype):
    weight, token_ids = torch.randn(77, 19).to(dtype), torch.randperm(77)
    assert torch.equal(ops.to_torch(ops.embedding(weight).lookup(token_ids)), weight[token_ids].float())


def test_add_norm_updates_the_residual(ops):
    weight, residual, update = torch.randn(75).bfloat16(), torch.randn(5, 75), torch.randn(5, 75)
    ours = ops.from_torch(residual.clone())
    result = ops.add_norm(weight, 1e-5)(ours, ops.from_torch(update))
    assert_close(ops, result, REFERENCE.add_norm(weight, 1e-5)(residual, update))
    assert_close(ops, ours, residual)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"),
    [(9, 3, 64, WHOLE_CONTEXT), (2, 2, 10, WHOLE_CONTEXT), (10, 1, 80, WHOLE_CONTEXT), (2, 1, 64, 33), (1, 1, 64, 1)],
)
def test_attention_on_ragged_batches_in_shuffled_dirty_blocks(ops, dtype, heads, kv_heads, head_dim, window):
    # A last bit of difference before a key is rounded can move it by a whole step of its type.
    tolerance = max(2e-5, 2 * torch.finfo(dtype).eps)
    steps = attention_steps([2, 15, 16, 17, 18, 32, 33, 34, 49, 100])
    check_attention(ops, REFERENCE, dtype, heads, AttentionSpec(kv_heads, head_dim), window, steps, tolerance)


def test_attention_with_partial_rope_a_soft_cap_and_sinks(ops):
    steps, more = attention_steps([2, 17, 100]), {"turning": 8, "soft_cap": 1.5, "sinks": True}
    check_attention(ops, REFERENCE, torch.float32, 6, AttentionSpec(2, 24), 20, steps, 2e-5, **more)


@pytest.mark.parametrize("window", [WHOLE_CONTEXT, 20])
def test_attention_that_hides_the_first_position(ops, window):
    check_attention(
        ops, REFERENCE, torch.float32, 6, AttentionSpec(2, 24), window, attention_steps([2, 50]), 2e-5, first=1
    )


@pytest.mark.parametrize(("window", "soft_cap"), [(WHOLE_CONTEXT, 0), (37, 2.5)])
def test_a_tokens_attention_does_not_depend_on_how_its_prompt_is_cut(ops, window, soft_cap):
    qkv, rotary = torch.randn(150, 10 * 24), ops.table(torch.randn(150, 24))
    options = AttentionOptions(6, 0.1, window, soft_cap, ops.table(torch.randn(6)) if soft_cap else None)

    def in_steps_of(size):
        cache = LayerCache(ops.make_pool(AttentionSpec(2, 24), 1, 10, torch.bfloat16), 0, 0)
        for start in range(0, 150, size):
            batch = make_batch(torch.arange(10)[None], [(start, start + size)], "cpu")
            rows = ops.from_torch(qkv[start : start + size].clone())
            yield from ops.attention.forward_with_rope(rows, rotary, cache, batch, options).tolist()

    assert list(in_steps_of(1)) == list(in_steps_of(25)) == list(in_steps_of(150))


@pytest.mark.parametrize("starts", [(0, 8, 16), (16, 0, 8), (0, 8, 8)])
def test_queries_keys_and_values_may_be_any_columns_of_one_array(ops, starts):
    whole, batch = torch.randn(9, 24).numpy().copy(), make_batch(torch.tensor([[0]]), [(0, 9)], "cpu")
    parts = [whole[:, start : start + 8] for start in starts]
    rest = LayerCache(ops.make_pool(AttentionSpec(1, 8), 1, 1, torch.float32), 0, 0), batch, AttentionOptions(1, 1)
    copies = [each.copy() for each in parts]
    assert ops.attention.forward(*parts, *rest).tolist() == ops.attention.forward(*copies, *rest).tolist()


@pytest.mark.parametrize(("heads", "span", "window"), [(2, 1000, WHOLE_CONTEXT), (6, 7, WHOLE_CONTEXT), (4, 25, 20)])
def test_attention_that_looks_ahead_and_turns_by_other_rows(ops, heads, span, window):
    """Tokens see up to the end of their span, which for an encoder is the whole text."""
    lengths, rotary = torch.tensor([1, 10, 33, 70]), torch.randn(50, 32)
    batch = make_batch(torch.randperm(20).view(4, 5), [(0, length) for length in lengths.tolist()], "cpu")
    last_seen = ((batch.positions // span + 1) * span).minimum(lengths.repeat_interleave(lengths)) - 1
    batch = replace(batch, last_seen=last_seen, rope_rows=torch.randint(50, last_seen.shape))
    qkv = torch.randn(len(last_seen), (heads + 4) * 32)

    def attend(backend):
        cache = LayerCache(backend.make_pool(AttentionSpec(2, 32), 1, 20, torch.float32), 0, 0)
        inputs = backend.from_torch(qkv.clone()), backend.table(rotary)
        return backend.attention.forward_with_rope(*inputs, cache, batch, AttentionOptions(heads, 0.1, window))

    assert_close(ops, attend(ops), attend(REFERENCE))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_values_are_rounded_as_torch_rounds_them_and_never_overflow(ops, dtype):
    values = torch.cat([torch.randn(58), torch.tensor([1e6, -1e6, 1e-7, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11])])
    cache, batch = ops.make_pool(AttentionSpec(1, 64), 1, 1, dtype), make_batch(torch.tensor([[0]]), [(0, 1)], "cpu")
    qkv = ops.from_torch(torch.cat([torch.zeros(128), values])[None])
    ops.attention.forward(
        qkv[:, :64], qkv[:, 64:128], qkv[:, 128:], LayerCache(cache, 0, 0), batch, AttentionOptions(1, 1)
    )
    largest = torch.finfo(dtype).max
    assert torch.equal(cache.gather(torch.tensor([0]))[0][0, 1, 0, 0, 0], values.clamp(-largest, largest).to(dtype))


@pytest.mark.parametrize("options", SAMPLING_CASES, ids=str)
def test_sampling_draws_the_references_tokens(ops, options):
    logits, sampling = 2 * torch.randn(200, 1003), make_sampling(200, **options)
    logits[:, ::7] = -torch.inf
    assert torch.equal(ops.sample(logits, sampling), REFERENCE.sample(logits, sampling))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.4, 0.2, 0.2, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.16, 0.04, 0.04, 0.0225, 0.0025]),
        ({"top_k": 2}, [0.4, 0.2, 0.2, 0, 0]),
        ({"top_p": 0.5}, [0.4, 0.2, 0.2, 0, 0]),
        ({"top_p": 0.39}, [1, 0, 0, 0, 0]),
        ({"min_p": 0.3}, [0.4, 0.2, 0.2, 0.15, 0]),
    ],
    ids=str,
)
def test_samples_follow_the_filtered_distribution_and_keep_ties(ops, options, expected):
    draws, expected = 20000, torch.tensor(expected) / sum(expected)
    logits = torch.tensor([0.4, 0.2, 0.2, 0.15, 0.05]).log().repeat(draws, 1)
    counts = ops.sample(logits, make_sampling(draws, **options)).bincount(minlength=5)
    assert ((counts - draws * expected).abs() <= 4 * (draws * expected * (1 - expected)).sqrt()).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_gives_the_bad_token(ops, bad):
    logits = torch.randn(2, 50)
    logits[1, 7] = bad
    assert ops.sample(logits, make_sampling(2, top_p=0.5))[1] == 7
