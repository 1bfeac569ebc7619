"""Triton's recurrent mixers against the reference."""

import pytest
import torch

from baton.core.cache_spec import RecurrentSpec
from baton.kernels.cuda.recurrent import TritonDeltaNet, TritonMamba2, TritonShortConv
from baton.kernels.self_check import TOLERANCES
from tests.support.delta_net import (
    DRAFT_STEPS,
    LAYER,
    REFERENCES,
    STEPS,
    check_delta_net,
    describe,
    mamba2_inputs,
    mamba2_weights,
    random_inputs,
    random_weights,
    repeated_inputs,
    short_conv_inputs,
    short_conv_weights,
    spoiled_pool,
)

# The interpreter's numpy reports overflows that do no harm: in a saturated gate, and in rows that are written again.
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")

MIXERS = {
    "delta_net": (TritonDeltaNet, random_weights, random_inputs),
    "mamba2": (TritonMamba2, mamba2_weights, mamba2_inputs),
    "short_conv": (TritonShortConv, short_conv_weights, short_conv_inputs),
}
SMALL = [("delta_net", (1, 2, 12, 8, 4)), ("mamba2", (1, 2, 12, 10, 4)), ("short_conv", (2, 2, 0, 10, 3))]
LARGER = [("delta_net", sizes) for sizes in [(2, 4, 12, 8, 4), (1, 3, 24, 40, 3), (1, 2, 128, 128, 4)]]
LARGER += [("mamba2", (2, 6, 12, 10, 5)), ("mamba2", (1, 2, 128, 64, 4)), ("short_conv", (2, 2, 0, 150, 2))]


def check(gpu, mixer, sizes, dtype, steps, inputs=None):
    kernel, make_weights, make_inputs = MIXERS[mixer]
    weights = make_weights(RecurrentSpec(*sizes))
    ours = kernel(weights, gpu)
    check_delta_net(ours, weights, steps, inputs or make_inputs, gpu.torch_device, dtype, TOLERANCES[dtype])


@pytest.mark.parametrize(("mixer", "sizes"), SMALL, ids=str)
def test_prompts_streams_and_drafts_from_zeros_and_from_a_checkpoint(gpu, mixer, sizes):
    steps = [[(0, 1, 1, 1), (0, 18, 8, 0)], [(18, 2, 0, 2), (18, 1, 0, 3), (1, 4, 1, 1, 4, 5)]]
    check(gpu, mixer, sizes, torch.float32, steps)


@pytest.mark.full
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("mixer", "sizes"), LARGER, ids=str)
def test_mixed_steps(gpu, mixer, sizes, dtype):
    check(gpu, mixer, sizes, dtype, STEPS)


@pytest.mark.full
@pytest.mark.parametrize(("mixer", "sizes"), SMALL, ids=str)
def test_drafts_roll_back(gpu, mixer, sizes):
    check(gpu, mixer, sizes, torch.float32, DRAFT_STEPS)


@pytest.mark.parametrize(
    "dtype",
    [torch.float16, *(pytest.param(d, marks=pytest.mark.full) for d in (torch.float32, torch.bfloat16))],
    ids=str,
)
def test_repeated_tokens_and_saturated_gates(gpu, dtype):
    check(gpu, "delta_net", (1, 2, 32, 32, 4), dtype, [[(0, 65, 0, 0)], [(65, 1, 0, 0)]], repeated_inputs)


@pytest.mark.parametrize(("mixer", "sizes"), SMALL, ids=str)
def test_a_graph_follows_its_inputs_and_padding_spoils_nothing(gpu, mixer, sizes):
    (kernel, make_weights, make_inputs), spec, device = MIXERS[mixer], RecurrentSpec(*sizes), gpu.torch_device
    weights, pool, expected_pool = make_weights(spec), spoiled_pool(spec, device), spoiled_pool(spec, device)
    ours, reference = kernel(weights, gpu), REFERENCES[type(weights)](weights, device)

    def padded(sequence):
        """To five tokens and three sequences, with stale tables that lead far out of the pool."""
        starts, positions, blocks, table_starts = describe([sequence], device)
        fill = [(starts, 4, sequence[1]), (positions, 5, 0), (blocks, 6, -1), (table_starts, 4, 2**40)]
        batch = [torch.cat([x, x.new_full([size - len(x)], value)]) for x, size, value in fill]
        return [x.to(device) for x in make_inputs(spec, 5)], batch

    (inputs, batch), results = padded((0, 1, 8, 8)), []
    replay = gpu.capture(lambda: results.append(ours(*inputs, pool, LAYER, *batch)))
    for sequence in [(0, 3, 3, 3), (3, 2, 3, 3, 5), (5, 1, 5, 5)]:
        for old, new in zip(inputs + batch, sum(padded(sequence), []), strict=True):  # noqa: RUF017
            old.copy_(new)
        own = [x[: sequence[1]] for x in inputs]
        expected = reference(*own, expected_pool, LAYER, *describe([sequence], device))
        replay()
        torch.testing.assert_close(results[-1][: sequence[1]], expected, atol=1e-4, rtol=1e-4)
