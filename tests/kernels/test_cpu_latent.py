"""The CPU's latent attention and sparse indexer against the reference."""

from dataclasses import replace

import pytest
import torch

from baton.core.cache_spec import BLOCK_SIZE, LatentSpec
from baton.kernels.cpu import CpuOps
from baton.kernels.interface import LayerCache
from baton.kernels.latent import IndexerWeights, LatentWeights
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import make_batch
from tests.support.kernels import attention_steps

REFERENCE, ODD, DEEPSEEK = ReferenceOps(), LatentSpec(20, 8), LatentSpec(512, 64)
LENGTHS = [2, 17, 33, 530]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_ops(threads):
    ops = CpuOps(threads)
    ops._threads = threads  # work is shared out for that many, however few cores there are
    return ops


def make_rotary(spec):
    angles = 6 * torch.rand(max(LENGTHS), spec.rope_dim // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class Layer:
    """One backend's operation, over a pool that starts full of NaN."""

    def __init__(self, ops, weights, blocks, dtype, table):
        self.ops, self.blocks, self.pool = ops, torch.arange(blocks), ops.make_pool(weights.spec, 2, blocks, dtype)
        self.pool.scatter(self.blocks, [torch.full_like(part, torch.nan) for part in self.pool.gather(self.blocks)])
        build = ops.indexer if isinstance(weights, IndexerWeights) else ops.latent_attention
        self._run, self._cache = (
            build(replace(weights, rotary=ops.table(weights.rotary))),
            LayerCache(self.pool, 1, table),
        )

    def __call__(self, inputs, *rest):
        """The inputs go in as columns of one array."""
        wide, ends = self.ops.from_torch(torch.cat(inputs, dim=1)), torch.tensor([x.shape[1] for x in inputs]).cumsum(0)
        columns = [wide[:, end - x.shape[1] : end] for x, end in zip(inputs, ends.tolist(), strict=True)]
        return self._run(*columns, self._cache, *rest)


def check(threads, spec, heads, nope_dim, value_dim, dtype=torch.float32, first=0, top_k=0, index_inputs=None):
    """With `top_k`, an indexer of another cache group, with other blocks, selects what is seen."""
    rotary, within = make_rotary(spec), max(1e-4, 2 * torch.finfo(dtype).eps)
    keys, values = ((torch.randn(heads, dim, spec.rank) / spec.rank**0.5).to(dtype) for dim in (nope_dim, value_dim))
    weights = [LatentWeights(spec, torch.rand(spec.rank) + 0.5, keys, values, rotary, nope_dim**-0.5, first)]
    if top_k:
        indexing = replace(spec, index_dim=spec.rope_dim + 4)
        weights.append(IndexerWeights(indexing, 9, top_k, *torch.randn(2, indexing.index_dim), rotary, first))
    blocks = len(LENGTHS) * (max(LENGTHS) // BLOCK_SIZE + 1)
    tables = [torch.randperm(blocks).view(len(LENGTHS), -1) for _ in weights]
    ours, theirs = (
        [Layer(ops, own, blocks, dtype, table) for table, own in enumerate(weights)]
        for ops in (make_ops(threads), REFERENCE)
    )
    for step in [*attention_steps(LENGTHS), {3: (LENGTHS[3] - 1, LENGTHS[3])}]:
        batches = [make_batch(table[list(step)], list(step.values()), "cpu") for table in tables]
        batch, tokens = replace(batches[0], tables=[each.tables[0] for each in batches]), len(batches[0].positions)
        inputs = torch.randn(tokens, heads * (nope_dim + spec.rope_dim)), torch.randn(tokens, spec.rank + spec.rope_dim)
        indexed = index_inputs(tokens, indexing.index_dim) if top_k else None
        actual, expected = (own[0](inputs, batch, indexed and own[1](indexed, batch)) for own in (ours, theirs))
        torch.testing.assert_close(torch.from_numpy(actual), expected, atol=within, rtol=within)
    for layers in zip(ours, theirs, strict=True):
        stored = [layer.pool.gather(layer.blocks) for layer in layers]
        torch.testing.assert_close(*stored, atol=within, rtol=within, equal_nan=True)


def random_index(tokens, dim):
    return torch.randn(tokens, 9 * dim), torch.randn(tokens, dim), torch.randn(tokens, 9)


def tied_index(tokens, dim):
    """Only one head counts, so about half of the scores are zeros of either sign."""
    q, k, weights = random_index(tokens, dim)
    return q, k, weights * (torch.arange(9) == 4)


@pytest.mark.parametrize(("threads", "heads", "first"), [(1, 3, 0), (2, 20, 1), (7, 70, 0)])
def test_attention_on_ragged_batches_in_shuffled_dirty_blocks(threads, heads, first):
    check(threads, ODD, heads, 12, 10, first=first)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.full)], ids=str)
def test_deepseeks_sizes_in_16_bits(dtype):
    check(2, DEEPSEEK, 2, 128, 128, dtype, top_k=600, index_inputs=random_index)


@pytest.mark.parametrize("inputs", [random_index, tied_index])
@pytest.mark.parametrize(("threads", "top_k", "first"), [(1, 1, 0), (2, 16, 1), (7, 300, 0)])
def test_a_selection_serves_a_layer_of_another_group(threads, top_k, first, inputs):
    check(threads, ODD, 3, 12, 10, first=first, top_k=top_k, index_inputs=inputs)


def test_the_pool_holds_each_latent_once_and_fills_what_it_is_given():
    pool, blocks = CpuOps(1).make_pool(DEEPSEEK, 3, 5, torch.bfloat16), torch.tensor([4, 1], dtype=torch.int32)
    assert sum(part.size for part in pool.parts) == 3 * 5 * BLOCK_SIZE * 576
    content = torch.randn(2, *DEEPSEEK.parts("")[0].shape(3)).bfloat16()
    pool.scatter(blocks, [content])
    into = [torch.empty_like(content)]
    assert pool.gather(blocks, into) is into and torch.equal(into[0], content)
