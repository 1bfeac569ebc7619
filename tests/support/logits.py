"""One sequence's logits through chunked prefill, a handoff and decode, and Transformers' for the same tokens."""

from array import array

import torch

from baton.checkpoint.files import open_checkpoint
from baton.core.cache_spec import RecurrentSpec
from baton.engine.inputs import StepLimits
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.runner import Runner
from baton.engine.sequence import BlockTable, Chunk, Sequence
from baton.kernels.device import Device
from baton.models.loader import load_model
from tests.support.engines import make_request, read_blocks
from tests.support.oracle import Oracle
from tests.support.tiny import VOCAB_SIZE, random_tokens

TOKENS = random_tokens(58, seed=1)
# The second leg has the first's three whole blocks, or its state after them, in other places of another pool.
LEGS = [([5, 2, 7, 0], [(0, 1), (1, 20), (20, 22), (22, 48), (48, 55)]), ([3, 6, 1, 4], [(48, 56), (56, 57), (57, 58)])]


def baton_logits(folder, ops, device=None, kv_dtype="float32"):
    model, device = load_model(open_checkpoint(str(folder), weights=True), ops), device or Device()
    groups, logits, handed = model.config.cache_groups, [], []
    for blocks, spans in LEGS:
        cache = KVCache(ops, device, groups, [8] * len(groups), kv_dtype)
        ids = [blocks[:1] * 2 if isinstance(group.spec, RecurrentSpec) else blocks for group in groups]
        for tensors, own, contents in zip(cache.groups, ids, handed, strict=False):
            tensors.write(own[:3], contents)
        runner = Runner(model, ops, device, cache, StepLimits(tokens=64, sequences=1, max_len=64), VOCAB_SIZE)
        sequence = Sequence(make_request(TOKENS), TOKENS, tables=[BlockTable(array("i", own)) for own in ids])
        for span in spans:
            logits.append(runner.forward([Chunk(sequence, *span, samples=True)]).logits().cpu())
            if span[1] == 48:
                handed = [read_blocks(tensors, own[:3]) for tensors, own in zip(cache.groups, ids, strict=True)]
    return torch.cat(logits)


def transformers_logits(folder):
    return Oracle(folder).logits(TOKENS[:1], [*TOKENS[1:], 0])[[end - 1 for _, spans in LEGS for _, end in spans]]


def check_logits(folder, *all_ops, device=None, oracle_folder=None):
    expected = transformers_logits(oracle_folder or folder)
    for ops in all_ops:
        torch.testing.assert_close(baton_logits(folder, ops, device), expected, atol=1e-4, rtol=0)
