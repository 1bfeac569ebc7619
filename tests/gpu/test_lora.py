"""The LoRA kernels against their reference."""

from itertools import pairwise

import pytest
import torch

from baton.core.parallel import Split
from baton.kernels.cuda import lora as kernels
from baton.kernels.interface import Lora
from baton.kernels.self_check import TOLERANCES, Share, find_fault
from tests.gpu.test_kernels import assert_close, both, first
from tests.support.formats import random_codes
from tests.support.kernels import random_weight

INPUTS = 384
# Streams in any order, prompts that cross tiles, and a whole tile with no adapter.
SLOTS = [2, -1, 0, 3, 2, *[0] * 40, *[-1] * 52, *[3] * 3]


def random_lora(ops, most, ends):
    """No token has slot 1. Slot 3 leaves the first part alone."""
    ranks = torch.tensor([most, most, 3, most // 2])[:, None].repeat(1, len(ends)).int()
    ranks[3, 0] = 0
    a, b = torch.zeros(4, len(ends), most, INPUTS), torch.zeros(4, most, ends[-1])
    for slot in range(4):
        for part, (start, end) in enumerate(pairwise((0, *ends))):
            a[slot, part, : ranks[slot, part]].normal_(std=INPUTS**-0.5)
            b[slot, : ranks[slot, part], start:end].normal_(std=most**-0.5)
    a[1] = b[1] = torch.nan
    return Lora(ops.from_torch(a), ops.from_torch(b), ops.table(ranks), ends, ops.table(torch.tensor(SLOTS)))


@pytest.mark.parametrize(
    ("dtype", "storage", "most", "ends", "gate"),
    first(
        2,
        [
            (torch.bfloat16, torch.bfloat16, 8, (130, 150, 300), None),
            (torch.float16, "int4", 40, (24, 48), "silu"),
            (torch.float16, 128, 16, (128, 256), "gelu"),
            (torch.float32, torch.float32, 20, (33, 40, 72, 74), None),
            (torch.float32, torch.float32, 4, (50,), None),
        ],
    ),
    ids=str,
)
def test_adapters_share_a_batch(gpu, dtype, storage, most, ends, gate):
    ours, reference = both(gpu, dtype)
    shape = ends[-1], INPUTS
    weight = random_codes(storage, *shape, 128) if storage == "int4" else random_weight(*shape, storage)
    arguments = weight, torch.randn(ends[-1]), random_lora(ours, most, ends), gate
    for tokens in (5, len(SLOTS)):
        x = ours.from_torch(torch.randn(tokens, INPUTS))
        results = (each.lora_linear(*arguments)(x) for each in (ours, reference))
        torch.testing.assert_close(*results, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def test_a_graph_follows_new_slots_and_new_adapters(gpu):
    ours, reference = both(gpu, torch.float16)
    lora, weight = random_lora(ours, 8, (16,)), random_weight(16, INPUTS, torch.float16)
    x, out = ours.from_torch(torch.randn(4, INPUTS)), ours.from_torch(torch.zeros(4, 16))
    layer = ours.lora_linear(weight, None, lora)
    replay = gpu.capture(lambda: out.copy_(layer(x)))
    for tensor in (lora.a, lora.b, lora.ranks):
        tensor[3] = tensor[0]
    lora.token_slots[:4] = ours.table(torch.tensor([-1, 3, 2, 0]))
    replay()
    assert_close(out, reference.lora_linear(weight, None, lora)(x))


def test_the_check_at_start_notices_a_missing_update(gpu, checkpoint, monkeypatch):
    arguments = "lora", *both(gpu, torch.bfloat16), Share(checkpoint.config, Split(), 8, lora_rank=16)
    assert find_fault(*arguments) is None
    monkeypatch.setattr(kernels, "_add_lora", lambda *_: None)
    assert "not close" in find_fault(*arguments)


def test_an_encoders_gelu_is_exact(gpu):
    ours, _ = both(gpu, torch.float32)
    x = ours.from_torch(torch.linspace(-4, 4, 64)[None])
    torch.testing.assert_close(ours.gelu_linear(torch.eye(64), exact=True)(x), x * (1 + torch.erf(x / 2**0.5)) / 2)
