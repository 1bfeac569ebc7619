import math
from array import array

import pytest
import torch

from baton.core.cache_spec import AttentionSpec
from baton.core.request import TokenLogprobs
from baton.engine.inputs import Inputs, StepLimits
from baton.engine.sampling.sampler import Sampler
from baton.engine.sequence import NO_TOKEN, BlockTable, Chunk, Sequence
from baton.kernels.cpu import CpuOps
from baton.kernels.device import Device
from tests.support.engines import make_request

LOGITS = [2.0, -2.0, 1.0, 0.5, 3.0]


def sequence(prompt=(0, 1), generated=(2, 2, 3), **params):
    request = make_request(prompt, generated, **params)
    return Sequence(request, list(request.token_ids), stop_ids=frozenset([4]), tables=[BlockTable(array("i", [0]))])


def sample(logits, sequences):
    inputs = Inputs(Device(), StepLimits(tokens=64, sequences=4, max_len=16), [AttentionSpec(1, 2)])
    inputs.upload(chunks := [Chunk(each, 0, each.num_tokens, samples=True) for each in sequences])
    _, read = Sampler(CpuOps(1), Device(), 4).sample(logits, chunks, inputs.sampling(len(sequences)))
    return read()


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"logit_bias": {1: 6, 4: -1}}, [2, 4, 1, 0.5, 2]),
        ({"repetition_penalty": 2}, [1, -4, 0.5, 0.25, 3]),
        ({"presence_penalty": 1.5}, [2, -2, -0.5, -1, 3]),
        ({"frequency_penalty": -1.5}, [2, -2, 4, 2, 3]),
        ({"min_tokens": 4}, [2, -2, 1, 0.5, -math.inf]),
        ({"min_tokens": 3}, LOGITS),
        ({"temperature": 1e-40}, LOGITS),
    ],
    ids=str,
)
def test_adjustments_touch_only_their_own_row(params, expected):
    logits = torch.tensor([LOGITS, LOGITS])
    samples = sample(logits, [sequence(), sequence(**params)])
    assert logits.tolist() == [LOGITS, expected]
    assert samples.token_ids == [4, expected.index(max(expected))]


def test_logprobs_are_the_models_own():
    sequences = [sequence(), sequence(logprobs=2, logit_bias={3: 50}), sequence(logprobs=0)]
    samples, raw = sample(torch.tensor([LOGITS] * 3), sequences), torch.tensor(LOGITS).log_softmax(0).tolist()
    assert samples.logprobs == {
        1: TokenLogprobs(raw[3], 4, [(4, raw[4]), (0, raw[0])]),
        2: TokenLogprobs(raw[4], 1, []),
    }


def test_noise_depends_on_the_seed_and_the_position_alone():
    sequences = [
        sequence([1, 2], [3], seed=7, temperature=1),
        sequence([4], [5, 6], seed=7, temperature=1),
        sequence([1, 2], [3], seed=8, temperature=1),
        sequence([1, 2], [3, 4], seed=7, temperature=1),
    ]
    first, same, *others = sample(torch.zeros(4, 50000), sequences).token_ids
    assert first == same
    assert first not in others


def test_logits_that_are_not_finite_fail_their_row_alone():
    logits = torch.tensor([LOGITS, [0, 0, math.nan, 0, 0], [-math.inf] * 5])
    sequences = [sequence(temperature=1) for _ in logits]
    assert [token == NO_TOKEN for token in sample(logits, sequences).token_ids] == [False, True, True]
