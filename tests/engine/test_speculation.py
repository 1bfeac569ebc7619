import json
import math
import random
import shutil
from collections import Counter
from itertools import count

import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import chisquare

from baton import LLM, BatonError, StructuredOutputsParams
from baton.checkpoint.files import open_checkpoint
from baton.core.request import Finish
from baton.engine.sampling import verifier
from baton.engine.sequence import Chunk, Sequence
from baton.engine.speculation.ngram import NgramProposer
from baton.engine.speculation.planner import StepCosts, plan_lengths
from baton.kernels.device import Device
from baton.stores import open_store
from scripts import train_heads
from tests.engine.test_overlap import play
from tests.support.engines import hand_off, make_engine, make_request, read_blocks, run
from tests.support.fleet import serve
from tests.support.heads import HEADS, METHODS, PROMPTS, answers, save_random_head, speculating
from tests.support.tiny import edit_json, random_tokens, save_tiny_model

CASES = [
    {"temperature": 0},
    {"temperature": 1.5, "seed": 1, "top_p": 0.99, "n": 2},
    {"temperature": 0, "frequency_penalty": 0.4, "repetition_penalty": 1.2, "logprobs": 2, "prompt_logprobs": 0},
    {"temperature": 0, "stop": ["the b", "ner"], "min_tokens": 3},
    {"temperature": 0, "stop_token_ids": [71], "min_tokens": 9},  # the letter h
    {"seed": 2, "structured_outputs": StructuredOutputsParams(regex="[a-su-z ,.T]{9,20}!")},
    {
        "temperature": 0,
        "structured_outputs": StructuredOutputsParams(grammar='start: a "!"\na[max_tokens=9]: /[a-z ]+/'),
    },
]


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    threads, folder = torch.get_num_threads(), tmp_path_factory.mktemp("heads")
    train_heads.main(folder)
    torch.set_num_threads(threads)
    return folder


@pytest.fixture(scope="module")
def plain(heads):
    return LLM(heads / "target", dtype="float32")


def start(heads, method, *, config=None, **settings):
    config = speculating(heads, method, **config or {})
    return LLM(heads / "target", dtype="float32", speculative_config=config, **settings)


def assert_alike(found, expected):
    assert [(each.text, each.token_ids, each.finish_reason) for each in found] == [
        (each.text, each.token_ids, each.finish_reason) for each in expected
    ]
    scores = [
        [e.logprob for each in group for top in each.logprobs or () for e in top.values()]
        for group in (found, expected)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_gpu_blocks_override": 9, "max_num_batched_tokens": 13, "async_scheduling": True},
        {"config": {"adaptive": True}},
        pytest.param({"num_gpu_blocks_override": 9, "max_num_batched_tokens": 13}, marks=pytest.mark.full),
        pytest.param({"config": {"adaptive": True}, "async_scheduling": True}, marks=pytest.mark.full),
    ],
    ids=["roomy", "preempted, chunked and overlapped", "adaptive", "preempted and chunked", "adaptive and overlapped"],
)
def test_answers_are_those_of_plain_decoding(heads, plain, method, options):
    llm = start(heads, method, **options)
    for params in CASES:  # from the second on, with a warm cache
        assert_alike(answers(llm, **params), answers(plain, **params))
    stats = llm._engine.stats()
    assert stats.kv_blocks_used == 0
    assert "config" in options or 0 < stats.accepted_draft_tokens < stats.draft_tokens
    assert bool(stats.preemptions) == ("num_gpu_blocks_override" in options)


@pytest.mark.parametrize("method", ["draft_model", "eagle3", "medusa", "mixer"])
def test_overlapped_steps_with_and_without_drafts_change_no_token(tiny_model, tmp_path, monkeypatch, method):
    """Through stops, aborts and preemptions. A `mixer` has recurrent state."""
    folder = save_tiny_model(tmp_path / "model", "Lfm2ForCausalLM") if method == "mixer" else tiny_model
    config = {"model": str(tiny_model), "adaptive": False}
    if method in HEADS:
        head = save_random_head(tmp_path, method, open_checkpoint(str(folder), weights=False).config)
        config |= {"method": method, "model": str(head)}
    checkpoint, settings = open_checkpoint(str(folder), weights=True), {"max_num_batched_tokens": 20}
    engine = make_engine(
        checkpoint, speculative_config=config, async_scheduling=True, num_gpu_blocks_override=9, **settings
    )
    plan, steps, seen = engine._speculator._plan, count(), Counter()
    monkeypatch.setattr(engine._speculator, "_plan", lambda *asked: [n * (next(steps) % 40 < 20) for n in plan(*asked)])
    plain = make_engine(checkpoint, **settings)
    for seed in range(2):
        for found, expected in zip(play(engine, seed, seen), play(plain, seed, Counter()), strict=True):
            assert found[: len(expected)] == expected  # accepted drafts may pass the point of an abort
    assert min(seen[event] for event in ("stop", "abort", "preemption"))
    assert engine.stats().draft_tokens > 50


@pytest.mark.parametrize("method", METHODS[1:])
def test_overlap_changes_no_draft(heads, monkeypatch, method):
    """So the device gives each round the position, the token, the state and the seed that the host would."""

    def drafts_by_place(overlaps):
        llm, found = start(heads, method, async_scheduling=overlaps), {}
        proposer = llm._engine._speculator.proposer

        def judge(chunk, accepted, own=proposer.judge):
            found[*chunk.sequence.token_ids] = chunk.drafts, accepted
            own(chunk, accepted)

        monkeypatch.setattr(proposer, "judge", judge)
        answers(llm, temperature=1.5, seed=1, max_tokens=40, ignore_eos=True)
        return {place: each for place, each in found.items() if len(place) < 48}  # the last steps have fewer

    assert (found := drafts_by_place(overlaps=True)) == drafts_by_place(overlaps=False)
    assert {accepted for _, accepted in found.values()} == ({3} if method == "draft_model" else {0, 1, 2, 3})


@pytest.mark.parametrize("stops", [False, True])
def test_logits_that_are_not_finite_spoil_no_earlier_token_of_their_run(tiny_checkpoint, monkeypatch, stops):
    """Overlapped drafts go on past a stop token, where plain decoding computes nothing."""
    config, prompt = {"model": str(tiny_checkpoint.folder), "adaptive": False}, random_tokens(9, 0)
    engine = make_engine(tiny_checkpoint, speculative_config=config, async_scheduling=True)
    [answer] = run(make_engine(tiny_checkpoint), make_request(prompt, max_tokens=4))

    def overflow_after_the_answer(batch, forward=engine._executor.runner._forward):
        return [forward(batch)[0].masked_fill(batch.token_ids[:, None] == answer[-1], math.nan)]

    monkeypatch.setattr(engine._executor.runner, "_forward", overflow_after_the_answer)
    engine.add(make_request(prompt, max_tokens=20, stop_token_ids=answer[-1:] * stops))
    outputs = [output for _ in range(4) for output in engine.step()]
    assert [token for output in outputs for token in output.token_ids] == answer
    assert outputs[-1].finish is (Finish.STOP if stops else Finish.NOT_FINITE)
    assert (engine.stats().generated_tokens, engine.stats().kv_blocks_used) == (4, 0)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("hands_back", [False, True])
def test_the_blocks_that_the_last_drafts_fill_reach_the_store(tiny_checkpoint, store, patience, overlaps, hands_back):
    config = {"model": str(tiny_checkpoint.folder), "num_speculative_tokens": 32, "adaptive": False}
    engine = make_engine(tiny_checkpoint, store, speculative_config=config, async_scheduling=overlaps)
    engine.add(request := make_request(tokens := random_tokens(9, 0), max_tokens=200 if hands_back else 60))
    while engine.has_requests or engine.is_moving_kv:
        engine.wait_for_work()
        tokens += [token for output in engine.step() for token in output.token_ids]
        if hands_back and len(tokens) > 64:
            engine.hand_back(request.id)
    run(other := make_engine(tiny_checkpoint, store), make_request(tokens, max_tokens=1))
    assert other.stats().prompt_tokens_loaded == 64


def test_ngram_follows_a_copied_passage_past_the_step_in_flight():
    def drafts(known, **more):
        sequence = Sequence(make_request(tokens := [*range(10, 30), *known]), tokens)
        chunk = Chunk(sequence, len(tokens), len(tokens) + 1, samples=True, **more)
        return NgramProposer(3, 2, 4).propose([chunk], [3])[0]

    assert drafts([10, 11]) == [13, 14, 15]
    assert drafts([10, 11], unjudged=[12, 13, 14]) == [16, 17, 18]
    assert drafts([10, 11], unjudged=[12, 99, 14]) == [14, 15, 16]
    assert drafts([10, 99], unjudged=[12, 13, 14]) == []


def test_the_device_counts_as_many_accepted_drafts_as_the_host():
    rng = random.Random(0)
    for _ in range(200):
        chunks = [Chunk(object(), 0, 1, True, drafts=rng.choices([0, 0, 1, -1], k=rng.randint(1, 4)))]
        for _ in range(rng.randrange(4)):
            samples = rng.random() < 0.7
            chunks.append(Chunk(object(), 0, 1, samples, drafts=[0] * rng.randrange(3) * samples))
        rng.shuffle(chunks)
        tokens = rng.choices([0, 0, 0, 1], k=sum(chunk.samples + len(chunk.drafts) for chunk in chunks))
        _, counts = verifier.accepted_rows(chunks, tokens)
        on_device = verifier.count_accepted(chunks, torch.tensor(tokens), Device())
        assert on_device.tolist() == [counts.get(chunk.sequence, 0) for chunk in chunks]


def test_a_model_that_drafts_for_itself_is_always_right_since_it_has_the_same_noise(heads):
    llm = start(heads, "draft_model", num_gpu_blocks_override=12, max_num_batched_tokens=20, async_scheduling=True)
    for seed in range(3):
        answers(llm, temperature=2, seed=seed, ignore_eos=True, max_tokens=50)
    assert llm._engine.stats().accepted_draft_tokens == llm._engine.stats().draft_tokens > 300


@pytest.mark.parametrize("method", [pytest.param(m, marks=() if m == "eagle3" else pytest.mark.full) for m in HEADS])
def test_through_the_fleet_heads_predict_as_well_as_alone(heads, plain, method):
    llm, config = start(heads, method), json.dumps(speculating(heads, method))
    answers(llm, temperature=0)
    alone = 1 + llm._engine.stats().accepted_draft_tokens / llm._engine.stats().drafts
    with serve(heads / "target", "--dtype", "float32", "--speculative-config", config) as fleet:
        greedy = fleet.complete(PROMPTS, temperature=0, max_tokens=24)
        counts = fleet.worker_metrics("decode-0")
        seeded = fleet.complete(PROMPTS, temperature=1.5, seed=1, max_tokens=24)
        assert fleet.total("prompt_tokens_loaded", "decode") >= 16 * len(PROMPTS)
    assert [choice.text for choice in greedy.choices] == [each.text for each in answers(plain, temperature=0)]
    assert [choice.text for choice in seeded.choices] == [each.text for each in answers(plain, temperature=1.5, seed=1)]
    served = 1 + counts["baton_spec_decode_num_accepted_tokens_total"] / counts["baton_spec_decode_num_drafts_total"]
    print(f"{method}: {alone:.2f} tokens a step alone, and {served:.2f} through the fleet")
    assert alone > 1.5
    assert served == pytest.approx(alone, rel=0.1)


@pytest.mark.full
@pytest.mark.parametrize("method", METHODS[:2])
def test_through_the_fleet_the_other_proposers_change_no_answer(heads, plain, method):
    with serve(
        heads / "target", "--dtype", "float32", "--speculative-config", json.dumps(speculating(heads, method))
    ) as fleet:
        for params in CASES[:2] + CASES[3:5]:
            reply = fleet.complete(PROMPTS, max_tokens=24, **params)
            assert [choice.text for choice in reply.choices] == [each.text for each in answers(plain, **params)]
        assert fleet.worker_metrics("decode-0")["baton_spec_decode_num_accepted_tokens_total"]


def test_eagle_and_tensor_parallelism_together(heads, plain):
    llm = start(heads, "eagle", tensor_parallel_size=2, async_scheduling=True)
    assert_alike(answers(llm, temperature=0), answers(plain, temperature=0))
    assert llm._engine.stats().accepted_draft_tokens > 100


@pytest.mark.parametrize(("method", "transfer"), [("eagle", None), ("eagle3", "tcp")])
def test_eagles_kv_travels_with_its_block_under_a_namespace_of_its_own(heads, tmp_path, method, transfer):
    checkpoint, store = open_checkpoint(str(heads / "target"), weights=True), open_store(tmp_path.as_uri())
    prefill, decode = (
        make_engine(checkpoint, store, transfer=transfer, speculative_config=speculating(heads, method))
        for _ in range(2)
    )
    hand_off(prefill, decode, list(range(40)))
    [saved], [loaded] = (read_blocks(each._speculator.proposer.cache.groups[0], [0, 1]) for each in (prefill, decode))
    assert saved.tobytes() == loaded.tobytes()
    assert saved[1].any()
    assert decode.stats().prompt_tokens_loaded == 32
    others = (make_engine(checkpoint, store, speculative_config=speculating(heads, name)) for name in METHODS)
    assert len({engine.namespace for engine in others} | {make_engine(checkpoint, store).namespace}) == 3


@pytest.mark.parametrize("method", ["eagle", "eagle3"])
@pytest.mark.parametrize(("pause", "overlaps"), [(1, False), (5, False), (1, True), (7, True)])
def test_eagle_gives_the_logits_of_the_head_as_it_was_trained(heads, method, pause, overlaps, monkeypatch):
    """After chunked prefill, rejected drafts and steps with none. The first token takes its own state."""
    from transformers import AutoModelForCausalLM

    checkpoint, seen = open_checkpoint(str(heads / "target"), weights=True), []
    config = speculating(heads, method, num_speculative_tokens=1)
    engine = make_engine(checkpoint, speculative_config=config, max_num_batched_tokens=7, async_scheduling=overlaps)
    prompt = list(range(60, 80))
    proposer, sample = engine._speculator.proposer, engine._speculator.proposer._sample
    monkeypatch.setattr(proposer, "_sample", lambda logits: seen.append(logits[0].clone()) or sample(logits))
    monkeypatch.setattr(engine._speculator, "_plan", lambda chunks, *_: [int(chunks[0].end % pause <= overlaps)])
    [answer] = run(engine, make_request(prompt, max_tokens=40, logit_bias={66: 9}, repetition_penalty=9))
    assert engine.stats().accepted_draft_tokens < engine.stats().draft_tokens

    target, weights = (
        AutoModelForCausalLM.from_pretrained(heads / "target"),
        load_file(heads / method / "model.safetensors"),
    )
    hidden = target(torch.tensor([prompt + answer]), output_hidden_states=True).hidden_states
    before = [0, *range(len(prompt + answer) - 1)]
    if method == "eagle":
        (head := train_heads.Eagle1()).load_state_dict(weights)
        known, logits = slice(None), target.lm_head(head(hidden[-1][:, before], hidden[0]))
    else:
        (head := train_heads.Eagle3(known := weights["t2d"].nonzero()[:, 0])).load_state_dict(weights)
        states = head.fc(torch.cat([hidden[layer] for layer in train_heads.AUX_LAYERS], dim=-1))
        logits = head.lm_head(head.norm(head(states[:, before], hidden[0])))
    assert len(seen) > 4
    assert all((logits[0, len(prompt) :] - row[known]).abs().amax(dim=1).min() < 1e-3 for row in seen)


@pytest.mark.full
def test_other_published_layouts_give_the_same_drafts(heads, tmp_path):
    def accepted(folder):
        llm = LLM(heads / "target", speculative_config={"model": str(folder), "adaptive": False})
        answers(llm, temperature=0)
        return llm._engine.stats().accepted_draft_tokens

    def resave(name, source, config, rename):
        (folder := tmp_path / name).mkdir()
        save_file({rename(key): value for key, value in load_file(source).items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def as_vllm(key):
        head, layer, *rest = key.split(".")
        return f"blocks.{head}.layers.0.{rest[-1]}" if layer == "0" else f"lm_heads.{head}.weight"

    medusa = resave("a", heads / "medusa" / "medusa_lm_head.safetensors", {"model_type": "medusa"}, as_vllm)
    layer = json.loads((heads / "eagle3" / "config.json").read_text())
    config = {"transformer_layer_config": layer, "draft_vocab_size": layer["draft_vocab_size"]}
    config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [1, 1, 0]}  # the outputs of these
    eagle = resave("b", heads / "eagle3" / "model.safetensors", config, lambda key: key.replace("midlayer", "layers.0"))
    assert accepted(medusa) == accepted(heads / "medusa") > 50
    assert accepted(eagle) == accepted(heads / "eagle3") > 50


def second_token_p_value(heads, oracle):
    """Of 3,000 samples of the first token that a draft decides, against Transformers' probabilities."""
    llm, temperature = start(heads, "medusa", config={"num_speculative_tokens": 1}), 2.5
    prompt, samples = llm._tokenizer.encode(PROMPTS[1], 99), []
    for seed in range(30):
        samples += answers(llm, [prompt], temperature=temperature, seed=seed, n=100, max_tokens=3, ignore_eos=True)
    assert llm._engine.stats().draft_tokens > 2900
    with torch.no_grad():
        logits = oracle(torch.tensor([[*prompt, first] for first in range(257)])).logits.double() / temperature
    expected = 3000 * logits[0, -2].softmax(0) @ logits[:, -1].softmax(1)
    counts, common = Counter(each.token_ids[1] for each in samples), (expected >= 8).nonzero()[:, 0].tolist()
    observed, expected = [counts[token] for token in common], expected[common].tolist()
    return chisquare([*observed, 3000 - sum(observed)], [*expected, 3000 - sum(expected)]).pvalue


def test_the_distribution_is_the_models_own_and_a_broken_rule_would_show(heads, monkeypatch):
    from transformers import AutoModelForCausalLM

    oracle, sound = AutoModelForCausalLM.from_pretrained(heads / "target"), verifier.accepted_rows
    print(p_value := second_token_p_value(heads, oracle))
    assert p_value > 0.01

    def lenient(chunks, token_ids):
        """It also takes a draft whose id has the sample's parity."""
        row = 0
        for chunk in chunks:
            if chunk.drafts and chunk.drafts[0] % 2 == token_ids[row] % 2:
                token_ids[row] = chunk.drafts[0]
            row += 1 + len(chunk.drafts)
        return sound(chunks, token_ids)

    monkeypatch.setattr(verifier, "accepted_rows", lenient)
    print(p_value := second_token_p_value(heads, oracle))
    assert p_value < 1e-6


# Like a CPU's: ten tokens' arithmetic takes as long as reading the weights.
COSTS = StepCosts([1, 2, 32], [11, 12, 42], [11, 12, 42])


@pytest.mark.parametrize(
    ("rates", "spare", "per_round", "expected"),
    [
        ([0.95], 99, 0, [8]),
        ([0.5], 99, 0, [2]),
        ([0.05], 99, 0, [0]),
        ([0.5], 99, 6, [0]),
        ([0.95, 0.05], 99, 0, [8, 0]),
        ([0.95, 0.95], 4, 0, [2, 2]),
        ([0.7] * 8, 99, 0, [1] * 8),
        ([0.7] * 64, 99, 0, [0] * 64),
    ],
)
def test_the_length_follows_acceptance_cost_and_batch_size(rates, spare, per_round, expected):
    assert plan_lengths(rates, [8] * len(rates), len(rates), spare, COSTS, per_round) == expected


def test_drafts_that_miss_stop_and_start_again_when_they_would_hit(heads, monkeypatch):
    llm = start(heads, "medusa", config={"adaptive": True})
    speculator, clock = llm._engine._speculator, iter(range(10**9))
    speculator._costs = COSTS
    monkeypatch.setattr("baton.engine.speculation.speculator.time", type("Clock", (), {"perf_counter": clock.__next__}))
    propose = speculator.proposer.propose
    with monkeypatch.context() as missing:
        missing.setattr(speculator.proposer, "propose", lambda *asked: [[0] * len(each) for each in propose(*asked)])
        answers(llm, PROMPTS[:1], temperature=0, max_tokens=400)
    assert 0 < llm._engine.stats().draft_tokens < 40
    for prompt in PROMPTS * 2:
        before = llm._engine.stats().accepted_draft_tokens
        answers(llm, [prompt], temperature=0)
    assert llm._engine.stats().accepted_draft_tokens - before > 12


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{method: ngram}", "not JSON"),
        ("[]", "must be an object"),
        ({"method": "suffix"}, "method must be one of"),
        ({"method": "mtp", "model": "other"}, "mtp takes no model"),
        ({"method": "eagle"}, "needs a model"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "from 1 to 32"),
        ({"method": "ngram", "tokens": 2}, "no key 'tokens'"),
        ({"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}, "above"),
        ({"model": "target"}, "another vocabulary"),
        ({"model": "eagle"}, "vocab_size is 257, but the model's is 300"),
        ({"model": "medusa"}, r"0.0.linear.weight is \[48, 48\]"),
        ({"model": "target", "method": "medusa"}, "no Medusa heads"),
    ],
    ids=str,
)
def test_a_bad_config_is_one_line_at_start(heads, tiny_model, config, message):
    config = config | {"model": str(heads / config["model"])} if "model" in config else config
    with pytest.raises(BatonError, match=f"^.*{message}.*$"):
        LLM(tiny_model, speculative_config=config)


def test_a_draft_of_another_family_with_a_shorter_context(tiny_model, tiny_llm, tmp_path):
    draft = save_tiny_model(tmp_path / "draft", "GPT2LMHeadModel", max_position_embeddings=30)
    llm = LLM(tiny_model, dtype="float32", speculative_config={"model": draft, "adaptive": False})
    assert_alike(*(answers(each, [random_tokens(20, 1)], seed=1, ignore_eos=True) for each in (llm, tiny_llm)))
    assert llm._engine.stats().draft_tokens

    shuffled = shutil.copytree(draft, tmp_path / "shuffled")
    model = json.loads((shuffled / "tokenizer.json").read_text())["model"]
    ids = sorted(model["vocab"].values())
    edit_json(
        shuffled / "tokenizer.json",
        model=model | {"vocab": dict(zip(model["vocab"], ids[:2] + ids[:1:-1], strict=True))},
    )
    with pytest.raises(BatonError, match="another vocabulary"):
        LLM(tiny_model, speculative_config={"model": shuffled})
