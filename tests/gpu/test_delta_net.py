"""Triton's gated delta net against the reference."""

import pytest
import torch

from baton.core.cache_spec import RecurrentSpec
from baton.kernels.cuda.delta_net import TritonDeltaNet
from baton.kernels.reference.recurrent import ReferenceDeltaNet
from baton.kernels.self_check import TOLERANCES
from tests.support.delta_net import (
    LAYER,
    STEPS,
    check_delta_net,
    describe,
    random_inputs,
    random_weights,
    repeated_inputs,
    spoiled_pool,
)

# The interpreter's numpy reports overflows that do no harm: in a saturated gate, and in rows that are written again.
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")


def check(gpu, sizes, dtype, steps=STEPS, inputs=random_inputs):
    weights = random_weights(RecurrentSpec(*sizes))
    check_delta_net(TritonDeltaNet(weights, gpu), weights, steps, inputs, gpu.torch_device, dtype, TOLERANCES[dtype])


def test_prompts_and_streams_from_zeros_and_from_a_checkpoint(gpu):
    steps = [[(0, 1, 1, 1), (0, 18, 8, 0)], [(18, 2, 0, 2), (18, 1, 0, 3), (1, 1, 1, 1)]]
    check(gpu, (1, 2, 12, 8, 4), torch.float32, steps)


@pytest.mark.full
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("sizes", [(2, 4, 12, 8, 4), (1, 3, 24, 40, 3), (1, 2, 128, 128, 4)], ids=str)
def test_mixed_steps(gpu, sizes, dtype):
    check(gpu, sizes, dtype)


@pytest.mark.parametrize(
    "dtype",
    [torch.float16, *(pytest.param(d, marks=pytest.mark.full) for d in (torch.float32, torch.bfloat16))],
    ids=str,
)
def test_repeated_tokens_and_saturated_gates(gpu, dtype):
    check(gpu, (1, 2, 32, 32, 4), dtype, [[(0, 65, 0, 0)], [(65, 1, 0, 0)]], repeated_inputs)


def test_a_graph_follows_its_inputs_and_padding_spoils_nothing(gpu):
    spec, device = RecurrentSpec(1, 1, 12, 8, 4), gpu.torch_device
    weights, pool, expected_pool = random_weights(spec), spoiled_pool(spec, device), spoiled_pool(spec, device)
    ours, reference, padding = TritonDeltaNet(weights, gpu), ReferenceDeltaNet(weights, device), [(0, 1, 8, 8)] * 2

    def arguments(stream):
        return [*(x.to(device) for x in random_inputs(spec, 3)), *describe([stream, *padding], device)]

    held, results = arguments(padding[0]), []

    def work():
        results.append(ours(*held[:2], pool, LAYER, *held[2:]))

    replay = gpu.capture(work)
    for stream in [(0, 1, 3, 3), (1, 1, 3, 5), (2, 1, 5, 5)]:
        for old, new in zip(held, arguments(stream), strict=True):
            old.copy_(new)
        expected = reference(*held[:2], expected_pool, LAYER, *held[2:])
        replay()
        torch.testing.assert_close(results[-1][0], expected[0], atol=1e-4, rtol=1e-4)
