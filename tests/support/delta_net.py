"""Checks that every backend's gated delta net must pass."""

from itertools import accumulate

import torch

from baton.kernels.recurrent import DeltaNetWeights, StatePool
from baton.kernels.reference.recurrent import ReferenceDeltaNet

LAYERS, LAYER, BLOCKS = 2, 1, 9
# A sequence is (first position, tokens, source block, target block). Block 0 becomes a checkpoint, and 8 stays unused.
STEPS = [
    [(0, 70, 8, 0), (0, 1, 1, 1), (0, 2, 2, 2)],
    [(1, 1, 1, 1), (70, 3, 0, 3), (70, 1, 0, 4), (2, 33, 2, 2), (70, 2, 0, 5), (0, 1, 8, 6)],
    [(2, 1, 1, 1), (70, 1, 0, 7), (0, 1, 2, 2), (73, 1, 3, 3)],
    [(3, 2, 1, 1), (71, 16, 4, 4)],
]


def random_weights(spec):
    """The first head hardly forgets, and the last forgets nearly all at each token."""
    conv = torch.randn(spec.key_heads, spec.conv_width, spec.conv_channels) / 2
    a_log = torch.linspace(-5, 3, spec.value_heads)
    return DeltaNetWeights(spec, conv, a_log, torch.randn(spec.value_heads), torch.rand(spec.value_dim) + 0.5, 1e-5)


def random_inputs(spec, tokens):
    width = spec.key_heads * spec.conv_channels + spec.value_heads * spec.value_dim
    return torch.randn(tokens, width), torch.randn(tokens, 2 * spec.value_heads)


def repeated_inputs(spec, tokens):
    """Equal keys with beta 1 and no decay are the hardest for a chunk's inverse. Some gates overflow a plain exp."""
    qkvz, ba = (x.repeat(tokens, 1) for x in random_inputs(spec, 1))
    ba[:, 0], ba[:, spec.value_heads], ba[::7, 1], ba[::5, -1] = 100, -100, -100, 100
    return qkvz, ba


def describe(sequences, device="cpu"):
    """The step's `starts`, `positions` and `slots`."""
    starts = [0, *accumulate(tokens for _, tokens, _, _ in sequences)]
    positions = [first + i for first, tokens, _, _ in sequences for i in range(tokens)]
    slots = torch.tensor([block for sequence in sequences for block in sequence[2:]] + [-1], dtype=torch.int32)
    return torch.tensor(starts).to(device), torch.tensor(positions).to(device), slots.to(device)


def spoiled_pool(spec, device="cpu"):
    pool = StatePool(spec, LAYERS, BLOCKS, device)
    pool.conv.fill_(torch.nan)
    pool.state.fill_(torch.nan)
    return pool


def check_delta_net(ours, weights, steps=STEPS, inputs=random_inputs, device="cpu", dtype=torch.float32, within=1e-4):
    """`ours` takes and gives tensors. Whole pools are compared, so a stray write shows too."""
    reference, spec = ReferenceDeltaNet(weights, device), weights.spec
    pool, expected_pool = spoiled_pool(spec, device), spoiled_pool(spec, device)
    for sequences in steps:
        batch = describe(sequences, device)
        qkvz, ba = (x.to(device, dtype) for x in inputs(spec, len(batch[1])))
        expected = reference(qkvz, ba, expected_pool, LAYER, *batch)
        torch.testing.assert_close(ours(qkvz, ba, pool, LAYER, *batch), expected, atol=within, rtol=within)
        torch.testing.assert_close(pool.conv, expected_pool.conv, atol=0, rtol=0, equal_nan=True)
        torch.testing.assert_close(pool.state, expected_pool.state, atol=within, rtol=within, equal_nan=True)
