"""Engines with sliding windows, latents and recurrent state: what they hold, what they hit, and what they hand off."""

import random
import threading
from dataclasses import replace

import pytest

from baton import LLM, BatonError, SamplingParams
from baton.checkpoint.files import open_checkpoint
from baton.engine.connector import io_thread
from tests.support.engines import block_bytes, hand_off, make_engine, make_request, run, source_of
from tests.support.oracle import Oracle
from tests.support.stores import BACKENDS, start_backend
from tests.support.tiny import EOS, GEMMA4_SMALL, random_tokens, save_tiny_model

pytestmark = pytest.mark.usefixtures("patience")

WINDOW = 48
KINDS = {
    "gemma": ("Gemma4ForCausalLM", GEMMA4_SMALL | {"sliding_window": WINDOW}),
    "qwen": (
        "Qwen3_5MoeForCausalLM",
        {"layer_types": ["linear_attention"] * 2 + ["full_attention"], "num_hidden_layers": 3},
    ),
    "mistral": ("MistralForCausalLM", {"sliding_window": WINDOW}),
}
LARGE = {
    "deepseek": ("DeepseekV3ForCausalLM", {}),
    "deepseek-v3.2": ("DeepseekV32ForCausalLM", {}),
    "glm-4": ("Glm4MoeForCausalLM", {}),
    "glm-5": ("GlmMoeDsaForCausalLM", {}),
    "gpt-oss": ("GptOssForCausalLM", {"sliding_window": WINDOW}),
    "lfm2": ("Lfm2MoeForCausalLM", {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}),
    "minimax": ("MiniMaxM2ForCausalLM", {"num_key_value_heads": 1}),
    "mixtral": ("MixtralForCausalLM", {}),
    "nemotron": ("NemotronHForCausalLM", {"moe_latent_size": 28, "mlp_bias": True, "use_bias": True}),
}
NEW = ["gemma", "qwen"]
FOUR_RANKS = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {
        kind: save_tiny_model(tmp_path_factory.mktemp(kind), name, **more) for kind, (name, more) in KINDS.items()
    }
    return {kind: open_checkpoint(str(folder), weights=True) for kind, folder in folders.items()}


def alone(checkpoint, prompt, **options):
    return run(make_engine(checkpoint, enable_prefix_caching=False), make_request(prompt, **options))[0]


def play(rng, engines, expected):
    """Requests with shared prefixes wander among the engines: handed off, killed with their engine, and resumed."""
    stems, answers, live = [random_tokens(90, rng.random()) for _ in range(2)], {}, {}
    for stem in stems:
        stem[rng.randrange(64, 70)] = EOS

    def submit(origin, hand_off=False):
        request = make_request(origin.token_ids, [token for token, _ in answers[origin.id]], hand_off=hand_off)
        live[request.id] = origin, engine = origin, rng.choice(engines)
        engine.add(replace(request, params=origin.params))

    origins = []
    for _ in range(8):  # some end on a block's edge, and some 1 to 3 tokens past one
        prompt = rng.choice(stems)[: rng.choice([16, 32, 64, 80]) + rng.randrange(4)]
        prompt = rng.choice([prompt, prompt, prompt + random_tokens(rng.randint(1, 3), rng.random())])
        origins.append(make_request(prompt, max_tokens=rng.choice([3, 24]), temperature=1, seed=1, logprobs=0))
    waiting = origins[:]
    while waiting or live:
        if waiting and rng.random() < 0.3:
            answers[waiting[-1].id] = []
            submit(waiting.pop(), hand_off=rng.random() < 0.5)
        engine = rng.choice([engine for engine in engines if engine.has_requests] or engines)
        if rng.random() < 0.01:
            engine.reset()
            for leg in [leg for leg, (_, own) in live.items() if own is engine]:
                if len(answers[(origin := live.pop(leg)[0]).id]) < origin.params.max_tokens:
                    submit(origin)
        for output in engine.step():
            origin = live[output.request_id][0]
            answers[origin.id] += zip(output.token_ids, [each.logprob for each in output.logprobs], strict=True)
            if output.finish:
                del live[output.request_id]
            if output.finish == "handed_off":
                submit(origin)
        if engine.has_requests:  # or the kills would come faster than the store's threads can answer
            engine.wait_for_work()
    for origin in origins:
        tokens, logprobs = map(list, zip(*answers[origin.id], strict=True))
        assert tokens == expected(origin)
        yield origin.token_ids, tokens, logprobs
    assert [engine.stats().kv_blocks_used for engine in engines] == [0] * len(engines)


@pytest.mark.parametrize(
    ("kind", "split", "seeds"),
    [
        ("gemma", {"pipeline_parallel_size": 2}, range(2)),
        ("qwen", {"tensor_parallel_size": 2}, range(2)),
        ("glm-5", {"tensor_parallel_size": 2}, range(1)),
        *(pytest.param(kind, FOUR_RANKS, range(11, 17), marks=pytest.mark.full) for kind in LARGE),
        # Under seed 10, two of Qwen's experts tie within 2e-7, so rounding decides which of them runs.
        *(pytest.param(kind, FOUR_RANKS, range(11, 26), marks=pytest.mark.full) for kind in KINDS),
    ],
    ids=str,
)
def test_no_way_through_the_engines_changes_a_token(tmp_path_factory, store, kind, split, seeds):
    name, more = (KINDS | LARGE)[kind]
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), name, **more)
    checkpoint, oracle, small = (
        open_checkpoint(str(folder), weights=True),
        Oracle(folder),
        {"num_gpu_blocks_override": 9},
    )
    plain = make_engine(checkpoint, enable_prefix_caching=False)
    engines = [
        make_engine(checkpoint, store, max_num_batched_tokens=3, async_scheduling=True, **small),
        make_engine(checkpoint, store, max_num_batched_tokens=23, **small),
        make_engine(checkpoint, store, max_num_batched_tokens=40, **small, **split),
    ]
    for seed in seeds:
        for prompt, tokens, logprobs in play(random.Random(seed), engines, lambda request: run(plain, request)[0]):
            theirs = oracle.logits(prompt, tokens).log_softmax(1)[range(len(tokens)), tokens]
            assert logprobs == pytest.approx(theirs.tolist(), abs=2e-4)
    for engine in engines:  # whatever the draws gave, each also preempts, and takes a handoff from the split one
        *short, long = (random_tokens(length, f"{engines.index(engine)} {length}") for length in (20, 21, 22, 60))
        before = engine.stats()
        answers = run(engine, *(make_request(prompt, max_tokens=60) for prompt in short))
        assert answers == run(plain, *(make_request(prompt, max_tokens=60) for prompt in short))
        assert engine.stats().preemptions > before.preemptions
        source = engines[0] if engine is engines[-1] else engines[-1]
        loaded = engine.stats().prompt_tokens_loaded
        assert [hand_off(source, engine, long)] == run(plain, make_request(long))
        assert engine.stats().prompt_tokens_loaded == loaded + 48


@pytest.mark.parametrize("kind", ["gemma", "mistral"])
def test_a_request_of_20_windows_holds_and_hands_off_about_one(models, store, kind):
    prefill, decode = (make_engine(models[kind], store, max_num_batched_tokens=16) for _ in range(2))
    prompt, pool = random_tokens(20 * WINDOW, seed=0), prefill._scheduler.kv_cache.groups[-1].pool
    prefill.add(make_request(prompt, hand_off=True))
    held, outputs = [], []
    while prefill.has_requests:
        outputs += prefill.step()
        held.append(pool.num_used)
    assert max(held) == WINDOW // 16 + 1  # and the chunk's own block
    [first] = [token for output in outputs for token in output.token_ids]
    [rest] = run(decode, make_request(prompt, [first]))
    Oracle(models[kind].folder).check_greedy(prompt, [first, *rest])
    *full, sliding = block_bytes(decode)
    assert decode.stats().prompt_tokens_loaded == len(prompt)
    assert decode.stats().kv_bytes_loaded == 60 * sum(full) + 3 * sliding
    assert prefill.stats().kv_bytes_saved == 60 * sum(full) + 4 * sliding  # a retry of the prompt starts a block sooner


@pytest.mark.parametrize("kind", NEW)
def test_a_second_turn_and_a_second_chat_with_the_same_system_prompt_hit(models, kind):
    llm, params = LLM(models[kind].folder, dtype="float32"), SamplingParams(temperature=0, max_tokens=20)
    oracle, system = Oracle(models[kind].folder), {"role": "system", "content": "Z" * 350}

    def ask(*texts):
        turns = [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(texts)]
        [result] = llm.chat([system, *turns], params, use_tqdm=False)
        oracle.check_greedy(result.prompt_token_ids, result.outputs[0].token_ids)
        return result

    first = ask("A" * 200)
    assert first.num_cached_tokens == 0
    assert ask("B" * 200).num_cached_tokens == (first.prompt_token_ids.index(EOS) + 1) // 16 * 16
    assert ask("A" * 200, "C" * 30, "D").num_cached_tokens >= len(first.prompt_token_ids) - 16


@pytest.mark.parametrize("kind", NEW)
def test_prompts_that_part_with_no_end_of_turn_hit_at_an_interval_and_then_where_they_part(models, kind):
    engine, hits = make_engine(models[kind], num_gpu_blocks_override=200, max_num_batched_tokens=32), []
    interval = engine._scheduler.config.pools[1].checkpoint_interval
    for seed in range(1, 4):
        prompt, before = random_tokens(interval + 100, 0) + random_tokens(400, seed), engine.stats().prefix_cache_hits
        assert run(engine, make_request(prompt)) == [alone(models[kind], prompt)]
        hits.append(engine.stats().prefix_cache_hits - before)
    assert (hits[0], hits[2]) == (0, interval + 96)
    assert hits[1] >= interval


def test_a_long_request_does_not_evict_the_last_window_of_another(models):
    engine, chat = (
        make_engine(models["gemma"], num_gpu_blocks_override=200, max_num_batched_tokens=32),
        random_tokens(100, 0),
    )
    pool = engine._scheduler.config.pools[1]
    long = random_tokens(16 * pool.num_blocks + 16, 1)
    run(engine, make_request(chat))
    run(engine, make_request(long))
    run(engine, make_request(chat))
    assert engine.stats().prefix_cache_hits == 96


@pytest.mark.parametrize("kind", NEW)
def test_choices_compute_their_prompt_once(models, kind):
    engine, prompt = make_engine(models[kind]), random_tokens(100, 0)
    assert run(engine, *(make_request(prompt) for _ in range(3))) == [alone(models[kind], prompt)] * 3
    assert engine.stats().prompt_tokens_computed == 96 + 3 * 4


@pytest.mark.parametrize("kind", NEW)
def test_prompt_logprobs_span_the_checkpoints(models, kind):
    prompt, params = random_tokens(150, 0), SamplingParams(max_tokens=1, prompt_logprobs=0)
    [result] = LLM(models[kind].folder, dtype="float32").generate(prompt, params, use_tqdm=False)
    expected = Oracle(models[kind].folder).logits(prompt[:1], prompt[1:]).log_softmax(1)[range(149), prompt[1:]]
    ours = [entry[token].logprob for entry, token in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)]
    assert ours == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_window_or_state_that_goes_bad_after_the_lookup_is_recomputed_and_repaired(models, store, tmp_path, kind):
    def damage(chain, indices):
        if chain.window:
            (tmp_path / "baton-blocks" / chain.key(indices[-1])).write_bytes(b"oops")

    prefill, decode, fresh = (make_engine(models[kind], store) for _ in range(3))
    prompt, store.before["load"] = random_tokens(100, 0), damage
    assert hand_off(prefill, decode, prompt) == alone(models[kind], prompt)
    assert (decode.stats().kv_load_failures, decode.stats().recomputed_after_failed_load) == (1, 96)
    store.before.clear()
    assert hand_off(prefill, fresh, prompt) == alone(models[kind], prompt)
    assert fresh.stats().prompt_tokens_loaded == 96


@pytest.mark.parametrize("kind", NEW)
def test_a_decode_worker_loads_a_shared_prefix_once(models, store, kind):
    prefill, decode = (make_engine(models[kind], store) for _ in range(2))
    for seed in (1, 2):
        prompt, before = random_tokens(320, 0) + random_tokens(70, seed), decode.stats().kv_bytes_loaded
        assert hand_off(prefill, decode, prompt) == alone(models[kind], prompt)
    full, other = block_bytes(decode)
    assert decode.stats().kv_bytes_loaded - before == 4 * full + {"gemma": 3, "qwen": 1}[kind] * other


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("transfer", [None, "auto"], ids=["store", "direct"])
@pytest.mark.parametrize("settings", [{"async_scheduling": True}, {"enable_prefix_caching": False}], ids=str)
def test_handoffs_that_fill_a_pool_wait_their_turn_and_lose_nothing(models, store, kind, transfer, settings):
    settings = settings | {"transfer": transfer, "max_num_batched_tokens": 48}
    prefill = make_engine(models[kind], store, num_gpu_blocks_override=16, **settings)
    decode, source = make_engine(models[kind], store, **settings), transfer and source_of(prefill)
    prompts = [random_tokens(length, length) for length in (96, 100, 111, 97, 64, 80)]
    legs, firsts = [make_request(prompt, hand_off=True, lease=bool(transfer)) for prompt in prompts], {}
    for leg in legs:
        prefill.add(leg)
    while prefill.has_requests:
        for output in prefill.step():
            firsts.setdefault(output.request_id, []).extend(output.token_ids)
            if output.finish:
                [prompt] = [leg.token_ids for leg in legs if leg.id == output.request_id]
                [rest] = run(decode, make_request(prompt, first := firsts[output.request_id], source=source))
                assert first + rest == alone(models[kind], prompt)
                prefill.abort(output.request_id)
    assert decode.stats().prompt_tokens_loaded == sum(len(prompt) // 16 * 16 for prompt in prompts)
    assert prefill.stats().kv_blocks_used == 0


def test_a_handoff_does_not_wait_for_a_store_that_has_frozen(models, store, monkeypatch):
    prefill, prompt, gate = make_engine(models["qwen"], store), random_tokens(100, 0), threading.Event()
    monkeypatch.setattr(io_thread, "BASE_SECONDS", 0.2)
    store.before["save"] = lambda *_: gate.wait()
    assert run(prefill, make_request(prompt, hand_off=True)) == [alone(models["qwen"], prompt, max_tokens=1)]
    assert prefill.stats().kv_save_failures
    gate.set()


@pytest.mark.parametrize("backend", BACKENDS)
def test_handoffs_through_every_store(models, request, backend):
    with start_backend(request, BACKENDS[backend]) as server:
        for checkpoint in models.values():
            prefill, decode = (make_engine(checkpoint, server.open(), max_num_batched_tokens=64) for _ in range(2))
            for prompt in (random_tokens(length, length) for length in (40, 70, 200)):  # around the first window
                assert hand_off(prefill, decode, prompt) == alone(checkpoint, prompt)
            assert decode.stats().prompt_tokens_loaded == 32 + 64 + 192


@pytest.mark.parametrize("backend", ["file", "lmcache"])
def test_whole_chains_of_a_windowed_model_are_still_hits(models, request, backend):
    """Such as an engine saves that frees no window: the last release's, or one with a draft model."""
    checkpoint, prompt = models["mistral"], random_tokens(200, 1)
    drafting = {"method": "draft_model", "model": str(checkpoint.folder), "adaptive": False}
    with start_backend(request, BACKENDS[backend]) as server:
        keeps_all = make_engine(checkpoint, server.open(), speculative_config=drafting)
        decode = make_engine(checkpoint, server.open())
        assert hand_off(keeps_all, decode, prompt) == alone(checkpoint, prompt)
        assert keeps_all.stats().kv_bytes_saved == 12 * block_bytes(decode)[0]
        assert decode.stats().prompt_tokens_loaded == 192


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_drafts_change_no_token_of_a_model_with_windows(models, method):
    checkpoint, prompt = models["gemma"], random_tokens(20, 0) * 5
    drafting = {"method": method, "model": str(checkpoint.folder), "adaptive": False}
    engine, options = (
        make_engine(checkpoint, speculative_config=drafting, async_scheduling=True),
        {"max_tokens": 80, "repetition_penalty": 0.5},
    )
    assert run(engine, make_request(prompt, **options)) == [alone(checkpoint, prompt, **options)]
    assert engine.stats().accepted_draft_tokens


def test_what_these_models_cannot_do_is_one_line(models):
    with pytest.raises(BatonError, match=r"^--speculative-config: .* cannot draft"):
        make_engine(models["gemma"], speculative_config={"model": str(models["qwen"].folder)})
    with pytest.raises(BatonError, match=r"2 linear key heads; choose one of 1, 2\.$"):
        make_engine(models["qwen"], tensor_parallel_size=6)
    with pytest.raises(BatonError, match=r"more than the 2 stages that this model's shared KV allows\.$"):
        make_engine(models["gemma"], pipeline_parallel_size=3)
