"""Each Triton kernel against its reference."""

from dataclasses import replace

import pytest
import torch

from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.core.cache_spec import AttentionSpec
from baton.kernels.cuda import TritonOps
from baton.kernels.interface import AttentionOptions, LayerCache
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import TOLERANCES, make_batch, relative_error
from tests.support.kernels import (
    SAMPLING_CASES,
    attention_steps,
    check_attention,
    check_every_fp8_value,
    make_sampling,
    random_weight,
)

DTYPES = [torch.bfloat16, *(pytest.param(dtype, marks=pytest.mark.full) for dtype in (torch.float32, torch.float16))]


def first(count, cases):
    """The others are for the full run."""
    rest = (case if isinstance(case, tuple) else (case,) for case in cases[count:])
    return [*cases[:count], *(pytest.param(*case, marks=pytest.mark.full) for case in rest)]


def both(gpu, dtype):
    return TritonOps(gpu, dtype), ReferenceOps(gpu.torch_device, dtype)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[actual.dtype] / 2, rtol=TOLERANCES[actual.dtype] / 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [75, 4096])
def test_add_norm_and_activations(gpu, dtype, width):
    ours, reference = both(gpu, dtype)
    weight, residual, update = torch.randn(width), *(ours.from_torch(torch.randn(3, width)) for _ in range(2))
    updated = residual.clone()
    assert_close(ours.add_norm(weight, 1e-5)(updated, update), reference.add_norm(weight, 1e-5)(residual, update))
    assert_close(updated, residual)
    assert_close(ours.rms_norm(weight, 1e-5)(residual), reference.rms_norm(weight, 1e-5)(residual))

    weight, x = torch.randn(2 * width, 8), ours.from_torch(torch.randn(3, 8))
    for activation in ("silu", "gelu"):
        assert_close(
            ours.gated_linear(weight, None, activation)(x), reference.gated_linear(weight, None, activation)(x)
        )
    for rows in (x, x.repeat(6, 1)):
        assert_close(*(each.relu2_linear(weight[:70] / 2)(rows) for each in (ours, reference)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_head_norm(gpu, dtype):
    ours, reference = both(gpu, dtype)
    weight, x = torch.randn(11, 24), ours.from_torch(torch.randn(2, 12 * 24))
    assert_close(ours.head_norm(weight, 1e-5)(x.clone()), reference.head_norm(weight, 1e-5)(x))


@pytest.mark.parametrize(
    ("dtype", "group"), first(1, [(torch.bfloat16, 128), (torch.float16, 200), (torch.float32, 24)]), ids=str
)
def test_fp8_products_in_every_shape_of_tile(gpu, dtype, group):
    ours, reference = both(gpu, dtype)
    weight, bias = random_weight(130, 200, group), torch.randn(130)
    for rows in (0, 1, 17, 70 if dtype != torch.float32 else 2):
        x = ours.from_torch(torch.randn(rows, 200))
        assert_close(ours.linear(weight, bias)(x), reference.linear(weight, bias)(x))
    check_every_fp8_value(ours)


@pytest.mark.parametrize("group", first(1, [128, 256]))
def test_products_with_fp8_activations(gpu, monkeypatch, group):
    """By our kernel with block scales, and by torch's with a scale for each row."""
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    ours, reference = TritonOps(gpu, torch.bfloat16, w8a8=True), ReferenceOps(gpu.torch_device, torch.bfloat16)
    weight, bias = random_weight(96, 256, group), torch.randn(96) / 10
    x = ours.from_torch(torch.randn(67, 256) * torch.logspace(-1, 1, 67)[:, None])
    actual, expected = (each.gated_linear(weight, bias)(x) for each in (ours, reference))
    assert actual.shape == expected.shape
    assert 0.01 < max(map(relative_error, actual, expected)) < 0.15


@pytest.mark.parametrize(
    ("dtype", "storage"),
    first(1, [(torch.bfloat16, torch.bfloat16), (torch.float16, 200), (torch.bfloat16, 128)]),
    ids=str,
)
def test_products_of_a_few_rows_with_a_bias_and_a_gate(gpu, dtype, storage):
    ours, reference = both(gpu, dtype)
    weight, bias, x = random_weight(74, 200, storage), torch.randn(74), ours.from_torch(torch.randn(5, 200))
    assert_close(ours.linear(weight, bias)(x), reference.linear(weight, bias)(x))
    assert_close(ours.gated_linear(weight, bias)(x), reference.gated_linear(weight, bias)(x))


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_dim", "window"),
    first(
        2,
        [
            (torch.bfloat16, 2, 1, 256, 20),
            (torch.float32, 20, 1, 80, WHOLE_CONTEXT),
            (torch.bfloat16, 8, 2, 128, WHOLE_CONTEXT),
            (torch.bfloat16, 8, 1, 512, WHOLE_CONTEXT),
            (torch.float16, 9, 3, 64, WHOLE_CONTEXT),
            (torch.float16, 7, 1, 96, 70),
            (torch.float32, 2, 2, 64, 16),
            (torch.float32, 1, 1, 256, 1),
        ],
    ),
    ids=str,
)
def test_attention_on_ragged_batches_in_shuffled_dirty_blocks(gpu, dtype, heads, kv_heads, head_dim, window):
    lengths = [2, 15, 16, 17, 33, 65, 130]
    # The last steps are small enough that each sequence's keys are split, with some splits left empty.
    steps = [*attention_steps(lengths), {6: (129, 130)}, {0: (1, 2), 5: (64, 65)}]
    shape = AttentionSpec(kv_heads, head_dim)
    check_attention(*both(gpu, dtype), dtype, heads, shape, window, steps, TOLERANCES[dtype] / 2)


def test_attention_with_partial_rope_a_soft_cap_and_sinks(gpu):
    steps, more = [*attention_steps([2, 17, 100]), {2: (99, 100)}], {"turning": 8, "soft_cap": 1.5, "sinks": True}
    check_attention(*both(gpu, torch.float32), torch.float32, 6, AttentionSpec(2, 24), 20, steps, 5e-5, **more)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "runs"),
    [(2, 2, 32, WHOLE_CONTEXT, [(0, 149), (150, 152)]), (4, 1, 16, 20, [(3, 70), (71, 140), (151, 152)])],
    ids=["an encoder", "images in a window"],
)
def test_attention_both_ways_with_other_angles(gpu, heads, kv_heads, head_dim, window, runs):
    """The tokens in each run of rows see each other."""
    batch = make_batch(torch.randperm(30).view(3, 10), [(0, 150), (0, 3), (0, 1)], gpu.torch_device)
    last_seen = batch.positions.clone()
    for begin, last in runs:
        last_seen[begin:last] = last_seen[last]
    batch = replace(batch, last_seen=last_seen, rope_rows=torch.randint(9, (154,), device=gpu.torch_device))
    qkv, rotary = torch.randn(154, (heads + 2 * kv_heads) * head_dim), torch.rand(9, head_dim)

    def attend(ops):
        cache = LayerCache(ops.make_pool(AttentionSpec(kv_heads, head_dim), 1, 30, ops.dtype), 0, 0)
        options = AttentionOptions(heads, head_dim**-0.5, window)
        return ops.attention.forward_with_rope(ops.from_torch(qkv), ops.table(rotary), cache, batch, options)

    assert_close(*map(attend, both(gpu, torch.float16)))


def test_attention_that_hides_the_first_position(gpu):
    steps = [{0: (0, 1), 1: (0, 70)}, {0: (1, 2), 1: (70, 71)}]
    check_attention(
        *both(gpu, torch.float16), torch.float16, 2, AttentionSpec(1, 24), WHOLE_CONTEXT, steps, 5e-3, first=1
    )


@pytest.mark.full
def test_a_short_chunk_and_drafts_after_long_contexts_have_their_keys_split(gpu):
    steps = [{0: (0, 2200), 1: (0, 600), 2: (0, 3)}, {0: (2180, 2200), 1: (597, 600), 2: (2, 3)}]
    check_attention(*both(gpu, torch.float16), torch.float16, 4, AttentionSpec(1, 16), WHOLE_CONTEXT, steps, 5e-3)


@pytest.mark.full
def test_a_batch_of_more_sequences_than_one_search_covers(gpu):
    steps = [{row: (0, 1 + (row % 50 == 0)) for row in range(260)}]
    check_attention(*both(gpu, torch.float16), torch.float16, 1, AttentionSpec(1, 64), WHOLE_CONTEXT, steps, 5e-3)


def test_blocks_past_2_to_the_31_elements(gpu):
    """It takes 8 GiB of a GPU. On the host, pages that are never written cost nothing."""
    ours, reference = both(gpu, torch.float16)
    shape, far = AttentionSpec(2, 128), 2**31 // (2 * 16 * 128) + 5
    large, small = ours.make_pool(shape, 1, far + 1, torch.float16), reference.make_pool(shape, 1, 1, torch.float16)
    content, qkv = ours.from_torch(torch.randn(1, 2, 1, 2, 16, 128)), ours.from_torch(torch.randn(3, 6 * 128))
    rotary, results = ours.table(torch.rand(16, 128)), []
    for cache, block in [(large, far), (small, 0)]:
        blocks = torch.tensor([block], device=gpu.torch_device)
        cache.scatter(blocks, [content])
        batch = make_batch(torch.tensor([[block]]), [(9, 12)], gpu.torch_device)
        backend, options = (ours if cache is large else reference).attention, AttentionOptions(2, 128**-0.5)
        mixed = backend.forward_with_rope(qkv.clone(), rotary, LayerCache(cache, 0, 0), batch, options)
        results.append([mixed, *cache.gather(blocks)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("options", first(2, SAMPLING_CASES[::-1]), ids=str)
def test_sampling_draws_the_tokens_that_a_cpu_draws(gpu, options):
    rows = 200 if torch.cuda.is_available() else 6
    logits, sampling = 2 * torch.randn(rows, 9001), make_sampling(rows, **options)
    logits[:, ::7] = -torch.inf
    logits[0, [8999, 50]] = 20  # a tie, across two spans
    on_gpu = type(sampling)(**{name: tensor.to(gpu.torch_device) for name, tensor in vars(sampling).items()})
    tokens = TritonOps(gpu, torch.float32).sample(logits.to(gpu.torch_device), on_gpu)
    assert torch.equal(tokens.cpu(), ReferenceOps().sample(logits, sampling))


def test_top_k_when_one_lane_holds_most_of_the_likeliest_tokens(gpu):
    logits, sampling = torch.randn(8, 4 * 8192), make_sampling(8, temperature=5, top_k=3, top_p=0.99)
    logits[:, 7::8192] = torch.tensor([9.0, 8.0, 7.0, 6.9])
    on_gpu = type(sampling)(**{name: tensor.to(gpu.torch_device) for name, tensor in vars(sampling).items()})
    tokens = TritonOps(gpu, torch.float32).sample(logits.to(gpu.torch_device), on_gpu)
    assert torch.equal(tokens.cpu(), ReferenceOps().sample(logits, sampling))


def test_a_row_that_is_not_finite_gives_the_bad_token(gpu):
    logits = torch.randn(3, 9001)
    logits[0, 7], logits[1, 8888], logits[2] = torch.nan, torch.inf, -torch.inf
    sampling = make_sampling(3, top_p=0.5, device=gpu.torch_device)
    assert TritonOps(gpu, torch.float32).sample(logits.to(gpu.torch_device), sampling).tolist() == [7, 8888, 0]
