import random
from collections import Counter

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from baton.engine.sampling.penalties import TokenCounts
from baton.engine.sequence import Row, Sequence
from baton.kernels.cpu import CpuOps
from baton.kernels.device import Device
from baton.kernels.reference import ReferenceOps
from tests.support.engines import make_request

VOCAB_SIZE = 37


def penalized(logits, row):
    """Transformers' repetition penalty, and then OpenAI's formula for the other two."""
    request, token_ids = row.sequence.request, [*row.sequence.token_ids, *row.drafts]
    repeat = RepetitionPenaltyLogitsProcessor(request.params.repetition_penalty)
    logits = repeat(torch.tensor([token_ids]), logits[None].clone())[0]
    for token, count in Counter(token_ids[request.prompt_len :]).items():
        logits[token] -= request.params.presence_penalty + count * request.params.frequency_penalty
    return logits


@pytest.mark.parametrize("make_ops", [lambda: CpuOps(1), ReferenceOps], ids=["cpu", "reference"])
def test_counts_stay_right_as_sequences_come_and_go_grow_and_draft(make_ops):
    chance, generator, counts = random.Random(0), torch.Generator().manual_seed(0), TokenCounts(make_ops(), Device(), 4)

    def tokens(least, most):
        return chance.choices(range(VOCAB_SIZE), k=chance.randint(least, most))

    def new_sequence():
        amounts = {"presence_penalty": chance.uniform(-2, 2), "frequency_penalty": chance.uniform(-2, 2)}
        request = make_request(tokens(1, 9), tokens(0, 5), repetition_penalty=chance.uniform(0.5, 2), **amounts)
        return Sequence(request, list(request.token_ids))

    sequences = [new_sequence() for _ in range(6)]  # more than there are slots
    for _ in range(100):
        rows = []
        for sequence in chance.sample(sequences, chance.randint(1, 4)):
            drafts = tokens(0, 1) * 2 + tokens(0, 1)
            rows += [Row(1 + len(rows) + n, sequence, drafts[:n]) for n in range(1 + len(drafts))]
        logits = torch.randn(1 + len(rows), VOCAB_SIZE, generator=generator)
        expected = torch.stack([logits[0], *(penalized(logits[row.place], row) for row in rows)])
        counts.penalize(logits, rows)
        torch.testing.assert_close(logits, expected)
        for row in rows:
            row.sequence.token_ids += tokens(0, 1)
        if chance.random() < 0.2:
            sequences[chance.randrange(6)] = new_sequence()


def test_a_step_reads_only_the_tokens_that_are_new():
    class Watched(list):
        read = 0

        def __getitem__(self, index):
            self.read += len(found := super().__getitem__(index))
            return found

        def __iter__(self):
            self.read += len(self)
            return super().__iter__()

    request = make_request([5] * 4000, [6] * 4000, presence_penalty=1, repetition_penalty=2)
    sequence, counts = Sequence(request, Watched(request.token_ids)), TokenCounts(CpuOps(1), Device(), 1)
    for _ in range(10):
        counts.penalize(torch.zeros(1, VOCAB_SIZE), [Row(0, sequence, ())])
        sequence.token_ids.append(7)
    assert sequence.token_ids.read == 8000 + 9
