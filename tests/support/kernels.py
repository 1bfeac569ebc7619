"""Cases that every backend's kernels are checked on."""

import random

import torch

from baton.kernels.interface import AttentionOptions, LayerCache, Sampling
from baton.kernels.self_check import make_batch
from baton.kernels.weight import FP8, MXFP4_GROUP, Expert, Fp8Weight, mxfp4_weight

SAMPLING_CASES = [
    {"temperature": 0},
    {"temperature": 1e-5},
    {"temperature": 1e6, "top_k": 3},
    {"top_k": -1},
    {"top_k": 10**12},
    {"top_p": 0},
    {"top_p": 0.7},
    {"min_p": 0.1},
    {"min_p": 1},
    {"temperature": 1.7, "top_k": 30, "top_p": 0.9, "min_p": 0.01},
]


def make_sampling(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, device="cpu"):
    seeds = torch.randint(-(2**63), 2**63 - 1, (rows,))
    columns = [torch.full((rows,), value) for value in (float(temperature), top_k, float(top_p), float(min_p))]
    return Sampling(*(column.to(device) for column in [*columns, seeds]))


def attention_steps(lengths):
    """Each step maps a sequence to the positions that it computes: two ragged chunks, and then a decode step."""
    cuts = [random.Random(length).randrange(1, length) for length in lengths]
    steps = [[(0, cut) for cut in cuts], zip(cuts, lengths, strict=True), [(n - 1, n) for n in lengths]]
    return [dict(enumerate(spans)) for spans in steps]


def check_attention(
    ops, reference, dtype, heads, spec, window, steps, tolerance, turning=None, soft_cap=0, sinks=False, first=0
):
    """Outputs and stored blocks, in a pool whose blocks are shuffled and start full of NaN.

    Blocks that have left the window become NaN again. `turning` is how much of a head rope turns.
    """
    longest, device = max(end for step in steps for _, end in step.values()), reference.device
    tables = torch.randperm(len(steps[0]) * (longest // 16 + 1)).view(len(steps[0]), -1)
    blocks, sink_scores = tables.flatten().to(device), torch.randn(heads)
    ours, theirs = (each.make_pool(spec, 2, len(blocks) + 1, dtype) for each in (ops, reference))
    for pool in (ours, theirs):
        every = torch.arange(len(blocks) + 1, device=device)
        pool.scatter(every, [torch.full_like(*theirs.gather(every), torch.nan)])
    angles = 6 * torch.rand(longest, (turning or spec.head_dim) // 2)
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1)

    def attend(backend, pool, x, batch):
        options = AttentionOptions(
            heads, spec.head_dim**-0.5, window, soft_cap, backend.table(sink_scores) if sinks else None, first
        )
        inputs = backend.from_torch(x.clone()), backend.table(rotary)
        return backend.to_torch(backend.attention.forward_with_rope(*inputs, LayerCache(pool, 1, 0), batch, options))

    for step in steps:
        held = tables[list(step)]
        for table, (start, _) in zip(held, step.values(), strict=True):
            table[: max(0, start - window + 1) // 16] = len(blocks)
        batch = make_batch(held, list(step.values()), device)
        qkv = reference.from_torch(torch.randn(len(batch.positions), (heads + 2 * spec.kv_heads) * spec.head_dim))
        expected = attend(reference, theirs, qkv, batch)
        torch.testing.assert_close(attend(ops, ours, qkv, batch), expected, atol=tolerance, rtol=tolerance)
    queries_alone = attend(ops, ours, qkv[:, : heads * spec.head_dim].contiguous(), batch)
    torch.testing.assert_close(queries_alone, expected, atol=tolerance, rtol=tolerance)
    stored = ([part.float() for part in pool.gather(blocks)] for pool in (ours, theirs))
    torch.testing.assert_close(*stored, atol=tolerance, rtol=tolerance, equal_nan=True)


def random_weight(rows, columns, storage):
    """`storage` is a type, "mxfp4", or for FP8 the columns in a group."""
    if storage == "mxfp4":
        scales = 125 - columns.bit_length() // 2 + torch.randint(2, (rows, columns // MXFP4_GROUP))
        return mxfp4_weight(torch.randint(256, (rows, columns // 2), dtype=torch.uint8), scales.to(torch.uint8))
    if isinstance(storage, torch.dtype):
        return (torch.randn(rows, columns) / columns**0.5).to(storage)
    scales = (0.5 + torch.rand(rows, -(-columns // storage))) / (100 * columns**0.5)
    return Fp8Weight((100 * torch.randn(rows, columns)).clamp(-448, 448).to(FP8), scales, storage)


def random_expert(storage, hidden, inner, activation="silu", biases=False):
    shapes = (inner if activation == "relu2" else 2 * inner, hidden), (hidden, inner)
    matrices = [random_weight(*shape, storage) for shape in shapes]
    return Expert(*matrices, *(torch.randn(len(matrix)) for matrix in matrices if biases))


def check_experts(ops, reference, storage, config, hidden, token_counts, tolerance, activation="silu", biases=False):
    """The last expert is never chosen and is all NaN, so a result that used it would show."""
    weights = [
        random_expert(storage, hidden, config.intermediate_size, activation, biases) for _ in range(config.count)
    ]
    for weight in weights[-1][:2]:
        (weight if isinstance(weight, torch.Tensor) else weight.scales).fill_(255 if storage == "mxfp4" else torch.nan)

    def routed(backend):
        experts = backend.experts(iter(weights), config.count, activation)
        return lambda x, logits: experts(x, *backend.top_k(logits, config.active, config.normalize))

    ours, theirs = routed(ops), routed(reference)
    for tokens in token_counts:
        x, logits = torch.randn(tokens, hidden), torch.randn(tokens, config.count).round()  # with many ties
        logits[:, 1] += 2  # a crowded expert
        logits[:, -1] = -9
        actual = ops.to_torch(ours(ops.from_torch(x), ops.from_torch(logits)))
        expected = theirs(reference.from_torch(x), reference.from_torch(logits))
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)

    logits[0] = torch.nan
    spoiled = ops.to_torch(ours(ops.from_torch(x), ops.from_torch(logits)))
    assert spoiled[0].isnan().all()
    torch.testing.assert_close(spoiled[1:], expected[1:], atol=tolerance, rtol=tolerance)


def check_every_fp8_value(ops):
    values = torch.arange(256, dtype=torch.uint8).view(FP8)
    values = values[values.float().isfinite()][:, None]
    result = ops.linear(Fp8Weight(values, torch.ones(254, 1), 1))(ops.from_torch(torch.ones(1, 1)))
    assert torch.equal(ops.to_torch(result).float().cpu(), values.float().T)
