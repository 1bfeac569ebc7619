import pytest
import torch

from baton.checkpoint.files import open_checkpoint
from baton.kernels.reference import ReferenceOps
from tests.support.engines import make_engine, make_request, run, tokens_after
from tests.support.heads import save_random_head
from tests.support.mtp import PaperMtp
from tests.support.oracle import Oracle
from tests.support.tiny import random_tokens, save_tiny_model

# The interpreter is slow, so there it leaves out those that add no graph of their own.
METHODS = ["draft_model", "eagle3", "medusa", *["ngram", "eagle"] * torch.cuda.is_available()]


@pytest.mark.full
@pytest.mark.parametrize("method", METHODS)
def test_drafts_are_those_of_a_cpu_and_change_no_token(gpu, checkpoint, oracle, tmp_path, method):
    model = checkpoint.folder if method == "draft_model" else save_random_head(tmp_path, method, checkpoint.config)
    config = {"method": method, "model": str(model), "num_speculative_tokens": 2, "adaptive": False}
    settings, prompt = (
        {"speculative_config": config, "max_num_seqs": 1, "max_num_batched_tokens": 16, "async_scheduling": True},
        random_tokens(5, 1) * 3,
    )

    def drafts_of(engine):
        record, found = engine._speculator.record, []
        engine._speculator.record = lambda step, samples: found.extend(step.chunks[0].drafts) or record(step, samples)
        oracle.check_greedy(prompt, *run(engine, make_request(prompt, max_tokens=8)))
        return found

    found = drafts_of(make_engine(checkpoint, on=gpu, **settings))
    assert found == drafts_of(make_engine(checkpoint, ops=ReferenceOps(), device="cpu", **settings))
    assert found or method == "ngram"


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["Qwen3_5ForCausalLM", "NemotronHForCausalLM", "Lfm2ForCausalLM"])
def test_a_state_is_rolled_back_in_graphs(gpu, tmp_path, monkeypatch, architecture):
    """Of each step's three drafts, the first is right and the second is wrong."""
    folder, prompt = save_tiny_model(tmp_path, architecture), random_tokens(6, seed=1)
    oracle, tokens = Oracle(folder), list(prompt)
    for _ in range(9):
        tokens.append(int(oracle.logits(tokens, [0]).argmax()))

    def propose(chunks, lengths):
        rests = [[*tokens_after(chunk, tokens), 2, 2] for chunk in chunks]
        drafts = [[rest[0], rest[1] ^ 1, 2] for rest in rests]
        return [each[:length] for each, length in zip(drafts, lengths, strict=True)]

    config = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}
    checkpoint = open_checkpoint(str(folder), weights=True)
    engine = make_engine(checkpoint, on=gpu, speculative_config=config, max_num_seqs=1, max_num_batched_tokens=8)
    monkeypatch.setattr(engine._speculator.proposer, "propose", propose)
    assert engine.failed_kernels == []
    assert engine._executor.runner._graphs.padding(4, 1)
    assert run(engine, make_request(prompt, max_tokens=7)) == [tokens[6:13]]
    assert 0 < engine.stats().accepted_draft_tokens < engine.stats().draft_tokens


@pytest.mark.full
def test_an_mtp_head_with_an_indexer_changes_no_token(gpu, tmp_path):
    paper, prompt = PaperMtp(tmp_path, "GlmMoeDsaForCausalLM"), random_tokens(15, seed=1)
    config = {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}
    checkpoint = open_checkpoint(str(paper.folder), weights=True)
    engine = make_engine(checkpoint, on=gpu, speculative_config=config, max_num_seqs=1, max_num_batched_tokens=16)
    assert engine.failed_kernels == []
    [answer] = run(engine, make_request(prompt, max_tokens=4))
    Oracle(paper.folder).check_greedy(prompt, answer)
    assert engine.stats().draft_tokens
