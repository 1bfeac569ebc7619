"""Drafts from a checkpoint's own head, and drafts on models whose state must be rolled back."""

import random
from collections import deque

import pytest
import torch

from baton import BatonError
from baton.checkpoint.files import open_checkpoint
from baton.core.cache_spec import RecurrentSpec
from baton.engine.kv_cache.block_pool import Ticks
from baton.engine.kv_cache.groups import PoolConfig, StateManager
from baton.engine.sequence import Sequence
from tests.support.engines import hand_off, make_engine, make_request, run, tokens_after
from tests.support.mtp import HEADS, PaperMtp
from tests.support.oracle import Oracle
from tests.support.tiny import edit_json, random_tokens, save_tiny_model

pytestmark = pytest.mark.usefixtures("patience")

MTP = {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False}
# The head and the model share their noise, so at this heat even a random head is often right.
SEEDED = {"temperature": 3, "seed": 1, "max_tokens": 40}


def some_in_full(names, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in names]


@pytest.mark.parametrize("architecture", some_in_full(HEADS, "DeepseekV3ForCausalLM", "Qwen3_5ForCausalLM"))
def test_draft_logits_are_the_papers(tmp_path, monkeypatch, architecture):
    """With overlapped steps, in which the device alone knows where the rounds begin."""
    paper, settings = PaperMtp(tmp_path, architecture), {"max_num_batched_tokens": 9, "async_scheduling": True}
    engine = make_engine(open_checkpoint(str(paper.folder), weights=True), speculative_config=MTP, **settings)
    proposer, rounds = engine._speculator.proposer, deque()
    sample = proposer._sample

    def check(chunk, accepted):
        expected = torch.stack([*paper.logits(chunk.sequence.token_ids, chunk.drafts)])
        torch.testing.assert_close(torch.cat([rounds.popleft() for _ in chunk.drafts]), expected, atol=1e-4, rtol=0)

    monkeypatch.setattr(proposer, "_sample", lambda logits: rounds.append(logits.clone()) or sample(logits))
    monkeypatch.setattr(proposer, "judge", check)
    run(engine, make_request(random_tokens(21, 0), **SEEDED | {"max_tokens": 16}))
    assert 0 < engine.stats().accepted_draft_tokens < engine.stats().draft_tokens


@pytest.mark.parametrize(
    ("architecture", "transfer", "split"),
    [
        ("NemotronHForCausalLM", None, {}),
        *(pytest.param(name, "tcp", {"tensor_parallel_size": 2}, marks=pytest.mark.full) for name in HEADS),
        pytest.param("GlmMoeDsaForCausalLM", None, {"tensor_parallel_size": 2}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_with_a_prefix_hit_and_a_handoff_answers_are_those_without(tmp_path, store, architecture, transfer, split):
    checkpoint = open_checkpoint(str(PaperMtp(tmp_path, architecture).folder), weights=True)
    plain = make_engine(checkpoint, enable_prefix_caching=False)
    prefill = make_engine(checkpoint, store, transfer=transfer, speculative_config=MTP)
    decode = make_engine(checkpoint, store, transfer=transfer, speculative_config=MTP, async_scheduling=True, **split)
    for prompt in (random_tokens(length, 0) for length in (70, 70, 96)):
        assert [hand_off(prefill, decode, prompt, **SEEDED)] == run(plain, make_request(prompt, **SEEDED))
    assert prefill.stats().prefix_cache_hits == 2 * 64
    assert decode.stats().prompt_tokens_loaded == 96
    assert 0 < decode.stats().accepted_draft_tokens < decode.stats().draft_tokens


RECURRENT = ["Qwen3_5ForCausalLM", "NemotronHForCausalLM", "Lfm2ForCausalLM"]


@pytest.mark.parametrize("architecture", some_in_full(RECURRENT, "Qwen3_5ForCausalLM"))
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_state_is_rolled_back_exactly_whichever_drafts_are_right(tmp_path, monkeypatch, architecture, overlaps):
    checkpoint = open_checkpoint(str(save_tiny_model(tmp_path, architecture)), weights=True)
    drafting, rng = {"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}, random.Random(0)
    engine = make_engine(
        checkpoint, speculative_config=drafting, num_gpu_blocks_override=200, async_scheduling=overlaps
    )
    prompts = [random_tokens(length, length) for length in (14, 100, 125)]
    plain = run(make_engine(checkpoint), *(make_request(prompt, max_tokens=160) for prompt in prompts))
    whole = {len(prompt): prompt + answer for prompt, answer in zip(prompts, plain, strict=True)}

    def mostly_right(chunks, lengths):
        rest = [tokens_after(chunk, whole.get(chunk.sequence.request.prompt_len, [])) for chunk in chunks]
        return [[t if rng.random() < 0.7 else 2 for t in each[:n]] for each, n in zip(rest, lengths, strict=True)]

    monkeypatch.setattr(engine._speculator.proposer, "propose", mostly_right)
    assert run(engine, *(make_request(prompt, max_tokens=160) for prompt in prompts)) == plain
    assert 200 < engine.stats().accepted_draft_tokens < engine.stats().draft_tokens
    # A stop among accepted drafts frees their states, and the checkpoints that were left on the way are sound.
    stop = plain[0][30]
    [stopped] = run(engine, make_request(prompts[0], max_tokens=160, stop_token_ids=[stop]))
    assert stopped == plain[0][: plain[0].index(stop) + 1]
    before, [answer] = engine.stats().prefix_cache_hits, run(engine, make_request(whole[125]))
    Oracle(tmp_path).check_greedy(whole[125], answer)
    assert engine.stats().prefix_cache_hits - before > 125


def test_the_drafts_of_many_streams_leave_the_newest_checkpoints():
    states = StateManager(PoolConfig(RecurrentSpec(1, 1, 8, 8, 4), 40, 1024), 16, Ticks(), caching=True)
    for block in states.pool.allocate(30):
        states.pool.cache(block, bytes([block]))
        states.pool.release([block])
    tables = [states.open(states.pool.allocate(1), 0, 0) for _ in range(10)]
    given = [states.reserve(Sequence(make_request([2]), [2]), table, 0, 1, 3) for table in tables]
    assert given == [3] * 6 + [2, 0, 0, 0]
    assert sorted(states.pool.block_by_hash.values()) == list(range(20, 30))


def test_a_checkpoint_without_a_head_is_refused_in_one_line(tmp_path, tiny_model):
    with pytest.raises(BatonError, match=r"^--speculative-config: this LlamaForCausalLM has no MTP head .*\.$"):
        make_engine(open_checkpoint(str(tiny_model), weights=True), speculative_config=MTP)
    folder = save_tiny_model(tmp_path, "DeepseekV3ForCausalLM")
    with pytest.raises(BatonError, match=r"has no MTP head, whose model.layers.2.eh_proj is missing\.$"):
        make_engine(open_checkpoint(str(folder), weights=True), speculative_config={"method": "deepseek_mtp"})
    edit_json(folder / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(BatonError, match="this DeepseekV3ForCausalLM has no MTP head"):
        make_engine(open_checkpoint(str(folder), weights=True), speculative_config=MTP)
