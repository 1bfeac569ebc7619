"""Checks that every backend's recurrent mixers must pass."""

from itertools import accumulate

import torch

from baton.kernels.recurrent import DeltaNetWeights, Mamba2Weights, ShortConvWeights, StatePool
from baton.kernels.reference.recurrent import ReferenceDeltaNet, ReferenceMamba2, ReferenceShortConv

LAYERS, LAYER, BLOCKS = 2, 1, 42
# A sequence is (first position, tokens, source block, *target blocks). Block 0 becomes a checkpoint, and 8 is unused.
STEPS = [
    [(0, 70, 8, 0), (0, 1, 1, 1), (0, 2, 2, 2)],
    [(1, 1, 1, 1), (70, 3, 0, 3), (70, 1, 0, 4), (2, 33, 2, 2), (70, 2, 0, 5), (0, 1, 8, 6)],
    [(2, 1, 1, 1), (70, 1, 0, 7), (0, 1, 2, 2), (73, 1, 3, 3)],
    [(3, 2, 1, 1), (71, 16, 4, 4)],
]
# Sequences with drafts, beside a prompt and a stream. Some write the block that they read, and each rolls back.
DRAFT_STEPS = [
    [(0, 20, 8, 0), (0, 1, 8, 1), (0, 3, 8, 2, 3, 4)],
    [(20, 33, 0, *range(9, 42)), (1, 1, 1, 1), (0, 19, 8, 5), (2, 2, 3, 3, 2)],
    [(38, 4, 26, 9, 26, 10, 11), (3, 2, 3, 2, 3), (19, 1, 5, 6)],
]
REFERENCES = {DeltaNetWeights: ReferenceDeltaNet, Mamba2Weights: ReferenceMamba2, ShortConvWeights: ReferenceShortConv}


def random_weights(spec):
    """The first head hardly forgets, and the last forgets nearly all at each token."""
    conv = torch.randn(spec.key_heads, spec.conv_width, spec.conv_channels) / 2
    a_log = torch.linspace(-5, 3, spec.value_heads)
    return DeltaNetWeights(spec, conv, a_log, torch.randn(spec.value_heads), torch.rand(spec.value_dim) + 0.5, 1e-5)


def random_inputs(spec, tokens):
    width = spec.key_heads * spec.conv_channels + spec.value_heads * spec.value_dim
    return torch.randn(tokens, width), torch.randn(tokens, 2 * spec.value_heads)


def short_conv_weights(spec):
    conv = torch.randn(spec.key_heads, spec.conv_width, spec.conv_channels) / 2
    return ShortConvWeights(spec, conv, torch.randn(spec.key_heads, spec.conv_channels) / 2)


def short_conv_inputs(spec, tokens):
    return (torch.randn(tokens, 3 * spec.key_heads * spec.conv_channels),)


def mamba2_weights(spec):
    net, conv = random_weights(spec), short_conv_weights(spec)
    skip, norm = torch.randn(spec.value_heads), torch.rand(spec.value_heads * spec.value_dim) + 0.5
    return Mamba2Weights(spec, conv.conv, conv.conv_bias, net.a_log, net.dt_bias, (0.1, 2.0), skip, norm, net.eps)


def mamba2_inputs(spec, tokens):
    return (torch.randn(tokens, spec.key_heads * spec.conv_channels + spec.value_heads * (spec.value_dim + 1)),)


def repeated_inputs(spec, tokens):
    """Equal keys with beta 1 and no decay are the hardest for a chunk's inverse. Some gates overflow a plain exp."""
    qkvz, ba = (x.repeat(tokens, 1) for x in random_inputs(spec, 1))
    ba[:, 0], ba[:, spec.value_heads], ba[::7, 1], ba[::5, -1] = 100, -100, -100, 100
    return qkvz, ba


def describe(sequences, device="cpu"):
    """The step's `starts` and `positions`, and its tables' `blocks` and `starts`."""
    starts = [0, *accumulate(sequence[1] for sequence in sequences)]
    positions = [first + i for first, tokens, *_ in sequences for i in range(tokens)]
    blocks = torch.tensor([block for sequence in sequences for block in sequence[2:]] + [-1], dtype=torch.int32)
    table_starts = [0, *accumulate(len(sequence) - 2 for sequence in sequences)]
    return tuple(torch.as_tensor(each).to(device) for each in (starts, positions, blocks, table_starts))


def spoiled_pool(spec, device="cpu"):
    pool = StatePool(spec, LAYERS, BLOCKS, device)
    pool.conv.fill_(torch.nan)
    pool.state.fill_(torch.nan)
    return pool


def check_delta_net(ours, weights, steps=STEPS, inputs=random_inputs, device="cpu", dtype=torch.float32, within=1e-4):
    """Any mixer, by its weights. `ours` takes and gives tensors. Whole pools are compared, so stray writes show."""
    reference, spec = REFERENCES[type(weights)](weights, device), weights.spec
    pool, expected_pool = spoiled_pool(spec, device), spoiled_pool(spec, device)
    for sequences in steps:
        batch = describe(sequences, device)
        projections = [x.to(device, dtype) for x in inputs(spec, len(batch[1]))]
        expected = reference(*projections, expected_pool, LAYER, *batch)
        torch.testing.assert_close(ours(*projections, pool, LAYER, *batch), expected, atol=within, rtol=within)
        torch.testing.assert_close(pool.conv, expected_pool.conv, atol=0, rtol=0, equal_nan=True)
        torch.testing.assert_close(pool.state, expected_pool.state, atol=within, rtol=within, equal_nan=True)
