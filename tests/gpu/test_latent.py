"""Triton's latent attention and sparse indexer against the reference."""

from dataclasses import replace

import pytest
import torch

from baton.core.cache_spec import BLOCK_SIZE, LatentSpec
from baton.kernels.cuda import TritonOps
from baton.kernels.cuda.latent import indexer
from baton.kernels.interface import BlockTables, LayerCache
from baton.kernels.latent import IndexerWeights, LatentWeights
from baton.kernels.reference import ReferenceOps
from baton.kernels.self_check import TOLERANCES, make_batch
from tests.support.kernels import attention_steps

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning")  # in spare rows
SMALL, NOPE, VALUE, full = LatentSpec(20, 8), 12, 10, pytest.mark.full


class Layers:
    """With a `top_k`: an indexer, and attention that follows another table. The pools begin full of NaN."""

    def __init__(self, ops, spec, heads, longest, blocks, top_k=0, index_heads=3, first=0):
        torch.manual_seed(0)
        self.spec, self.heads, self.index_heads, self._ops = spec, heads, index_heads, ops
        angles, self._select = 6 * torch.rand(longest, spec.rope_dim // 2), None
        keys, values = (torch.randn(heads, dim, spec.rank) / spec.rank**0.5 for dim in (NOPE, VALUE))
        plain, norm = replace(spec, index_dim=0), torch.rand(spec.rank) + 0.5
        self._attend = ops.latent_attention(LatentWeights(plain, norm, keys, values, self._rope(angles), 0.3, first))
        self.pools = [ops.make_pool(each, 2, blocks, ops.dtype) for each in (plain, spec)]
        for part in self.stored():
            part.fill_(torch.nan)
        if top_k:  # quarter turns leave nothing to round, so that both backends choose alike
            exact, norm = self._rope(angles.round() * torch.pi / 2).round(), torch.randn(2, spec.index_dim)
            self._select = ops.indexer(IndexerWeights(spec, index_heads, top_k, *norm, exact, first))

    def inputs(self, tokens):
        return self._ops.from_torch(torch.randn(tokens, sum(self._widths)))

    def stored(self):
        return [part for pool in self.pools for part in pool.parts]

    def __call__(self, inputs, batch):
        q, kv, *for_indexer = inputs.clone().split(self._widths, dim=1)
        self.selection = self._select and self._select(*for_indexer, LayerCache(self.pools[1], 1, 1), batch)
        return self._attend(q, kv, LayerCache(self.pools[0], 1, 0), batch, self.selection)

    @property
    def _widths(self):
        spec, heads = self.spec, self.index_heads
        return (
            self.heads * (NOPE + spec.rope_dim),
            spec.rank + spec.rope_dim,
            heads * spec.index_dim,
            spec.index_dim,
            heads,
        )

    def _rope(self, angles):
        return self._ops.table(torch.cat([angles.cos(), angles.sin()], dim=1))


def build(gpu, dtype, spec, heads, sequences, longest, **options):
    """Ours, the reference, and what makes a step's batch."""
    blocks = sequences * (longest // BLOCK_SIZE + 1)
    backends = TritonOps(gpu, dtype), ReferenceOps(gpu.torch_device, dtype)
    layers = [Layers(ops, spec, heads, longest, blocks + 1, **options) for ops in backends]
    tables = [1 + torch.randperm(blocks).view(sequences, -1) for _ in range(2)]

    def batch_of(step):
        batches = [make_batch(each[list(step)], list(step.values()), gpu.torch_device) for each in tables]
        return replace(batches[0], tables=[each.tables[0] for each in batches])

    return *layers, batch_of


def check(gpu, dtype, spec, heads, steps, **options):
    longest, close = (
        max(end for step in steps for _, end in step.values()),
        dict.fromkeys(["atol", "rtol"], TOLERANCES[dtype] / 2),
    )
    ours, reference, batch_of = build(gpu, dtype, spec, heads, len(steps[0]), longest, **options)
    for batch in map(batch_of, steps):
        inputs = ours.inputs(len(batch.positions))
        actual, expected = ours(inputs, batch), reference(inputs, batch)
        if ours.selection:
            chosen = [row[:count].tolist() for row, count in zip(*ours.selection, strict=True)]
            assert chosen == [row.nonzero().flatten().tolist() for mask in reference.selection for row in mask]
        torch.testing.assert_close(actual, expected, **close)
    torch.testing.assert_close(ours.stored(), reference.stored(), **close, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "spec", "heads", "first", "lengths"),
    [
        (torch.bfloat16, SMALL, 6, 1, [17]),
        pytest.param(torch.float32, SMALL, 20, 0, [2, 17, 35], marks=full),
        pytest.param(torch.float16, LatentSpec(512, 64), 8, 1, [2, 17, 70], marks=full),
        pytest.param(torch.float16, LatentSpec(32, 16), 128, 0, [2, 17], marks=full),
    ],
    ids=str,
)
def test_ragged_batches_in_shuffled_dirty_blocks(gpu, dtype, spec, heads, first, lengths):
    check(gpu, dtype, spec, heads, attention_steps(lengths), first=first)


@full
@pytest.mark.parametrize("top_k", [0, 280])
def test_long_contexts_in_a_small_batch_have_their_keys_split(gpu, top_k):
    spec = replace(SMALL, index_dim=12 if top_k else 0)
    ours, reference, batch_of = build(gpu, torch.float16, spec, 3, 2, 2600, top_k=top_k, index_heads=5)
    for own, theirs in zip(ours.stored(), reference.stored(), strict=True):
        own.copy_(theirs.normal_())
    for batch in map(batch_of, [{0: (2599, 2600)}, {0: (2570, 2600), 1: (0, 1)}, {1: (600, 602)}]):
        inputs = ours.inputs(len(batch.positions))
        torch.testing.assert_close(ours(inputs, batch), reference(inputs, batch), atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize(
    ("dtype", "index_heads", "top_k", "first", "length"),
    [
        (torch.bfloat16, 2, 4, 1, 10),
        pytest.param(torch.float16, 1, 12, 0, 140, marks=full),
        pytest.param(torch.float16, 64, 16, 1, 80, marks=full),
        pytest.param(torch.float32, 24, 1, 0, 40, marks=full),
    ],
    ids=str,
)
def test_the_indexer_chooses_what_the_reference_does(gpu, monkeypatch, dtype, index_heads, top_k, first, length):
    """With few heads many scores are exactly 0, and tie. A step takes several slices, which cut through its tiles."""
    monkeypatch.setattr(indexer, "MOST_SCORES", 5 * (length + -length % 16))
    spec, steps = replace(SMALL, index_dim=12), attention_steps([2, length])
    check(gpu, dtype, spec, 3, steps, top_k=top_k, index_heads=index_heads, first=first)


@full
def test_blocks_past_2_to_the_31_elements(gpu):
    """It takes 9 GiB of a GPU. On the host, pages that are never written cost nothing."""
    ours, reference, _ = build(gpu, torch.float16, LatentSpec(20, 8, 24), 3, 1, 9, top_k=4)
    far, inputs, results = 2**31 // (BLOCK_SIZE * 24) + 1, ours.inputs(9), []
    latents, keys = (part.new_empty(1, far + 1, *part.shape[2:]).expand(2, -1, -1, -1) for part in ours.stored()[1:])
    for pool in ours.pools:
        pool.parts = [latents, keys]
    for layers, block in [(ours, far), (reference, 0)]:
        batch = make_batch(torch.tensor([[block]]), [(0, 9)], gpu.torch_device)
        results.append(layers(inputs, replace(batch, tables=batch.tables * 2)))
    torch.testing.assert_close(*results, atol=5e-3, rtol=5e-3)


@full
@pytest.mark.parametrize("top_k", [3, 0])
def test_a_graph_follows_its_inputs_and_padding_spoils_nothing(gpu, top_k):
    ours, reference, batch_of = build(gpu, torch.float16, replace(SMALL, index_dim=12), 3, 1, 9, top_k=top_k)

    def padded(span):
        """To five tokens and three sequences. The spare tokens are NaN, and the spare tables lead out of the pool."""

        def fill(x, size, value):
            return torch.cat([x, x.new_full([size - len(x), *x.shape[1:]], value)])

        batch, count = batch_of({0: span}), span[1] - span[0]
        tables = [x for t in batch.tables for x in (t.blocks, fill(t.starts, 4, 2**30), fill(t.slots, 5, 0))]
        return (
            fill(ours.inputs(count), 5, torch.nan),
            fill(batch.positions, 5, 0),
            fill(batch.starts, 4, count),
            *tables,
        )

    def work():
        inputs, positions, starts, *tables = held
        tables = [BlockTables(*tables[:3]), BlockTables(*tables[3:])]
        results.append(ours(inputs, replace(first, positions=positions, starts=starts, tables=tables)))

    held, first, results = padded((0, 1)), batch_of({0: (0, 1)}), []
    replay = gpu.capture(work)
    for start, end in [(0, 5), (5, 6), (6, 9)]:
        for old, new in zip(held, padded((start, end)), strict=True):
            old.copy_(new)
        replay()
        expected = reference(held[0][: end - start], batch_of({0: (start, end)}))
        torch.testing.assert_close(results[-1][: end - start], expected, atol=5e-3, rtol=5e-3)
