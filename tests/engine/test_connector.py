"""Handoffs between engines through the file store, and what happens when it misbehaves."""

import logging
import shutil
import threading
from types import SimpleNamespace
from uuid import uuid4

import pytest

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import EngineConfig
from baton.core.cache_spec import AttentionSpec
from baton.core.hashing import extend_block_hashes
from baton.engine.compute_rate import ComputeRate
from baton.engine.connector import breaker, io_thread, worker_side
from baton.engine.connector.breaker import Breaker
from baton.engine.connector.scheduler_side import SchedulerConnector
from baton.engine.connector.worker_side import WorkerConnector
from baton.engine.kv_cache.groups import PoolConfig
from baton.engine.kv_cache.manager import KVCacheManager
from baton.engine.kv_cache.namespace import kv_namespace
from baton.engine.sequence import BlockTable, Chunk, Sequence
from baton.kernels.reference import ReferenceOps
from tests.support.engines import hand_off, make_engine, make_request, run
from tests.support.fleet import eventually
from tests.support.tiny import edit_json, random_tokens, save_tiny_model

pytestmark = pytest.mark.usefixtures("patience")

PROMPT = random_tokens(100, seed=0)


@pytest.fixture
def gate():
    """Freezes whoever waits on it, until it is set."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def prefill(tiny_checkpoint, store):
    return make_engine(tiny_checkpoint, store, max_num_batched_tokens=40)


@pytest.fixture
def decode(tiny_checkpoint, store):
    return make_engine(tiny_checkpoint, store, num_gpu_blocks_override=16)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_kv_passes_between_backends_with_other_layouts(tiny_checkpoint, store, dtype):
    prefill = make_engine(tiny_checkpoint, store, dtype=dtype)
    decode = make_engine(tiny_checkpoint, store, ReferenceOps(), dtype=dtype)
    assert [hand_off(prefill, decode, PROMPT)] == run(prefill, make_request(PROMPT))
    assert (decode.stats().prompt_tokens_loaded, decode.stats().prompt_tokens_computed) == (96, 4)


def test_each_chunk_is_saved_as_it_is_computed_and_only_what_the_store_lacks(prefill, store, tmp_path):
    saved = []
    store.before["save"] = lambda chain, indices, _: saved.append((chain, indices))
    run(prefill, make_request(PROMPT, hand_off=True))
    assert [indices for _, indices in saved] == [[0, 1], [2, 3, 4], [5]]
    store.delete(saved[-1][0], [1, 4])
    saved.clear()
    run(prefill, make_request(PROMPT, hand_off=True))
    assert [indices for _, indices in saved] == [[1, 4]]


def test_the_first_token_does_not_wait_for_the_store_but_the_end_of_the_leg_does(prefill, store, gate):
    store.before["save"] = lambda *_: gate.wait()
    prefill.add(make_request(PROMPT, hand_off=True))
    [first] = eventually(prefill.step)
    assert (len(first.token_ids), first.finish, prefill.stats().kv_blocks_used) == (1, None, 6)
    assert prefill.step() == []
    gate.set()
    assert [output.finish for output in eventually(prefill.step)] == ["handed_off"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes()[:-4] + b"oops"),
    ],
    ids=["evicted", "truncated", "changed"],
)
def test_a_block_that_goes_bad_after_the_lookup_is_recomputed_and_then_repaired(
    tiny_checkpoint, prefill, decode, store, tmp_path, tiny_oracle, damage
):
    store.before["load"] = lambda chain, _: damage(tmp_path / "baton-blocks" / chain.key(2))
    tiny_oracle.check_greedy(PROMPT, hand_off(prefill, decode, PROMPT))
    assert (decode.stats().prompt_tokens_loaded, decode.stats().kv_load_failures) == (32, 1)

    store.before.clear()
    fresh = make_engine(tiny_checkpoint, store)
    tiny_oracle.check_greedy(PROMPT, hand_off(prefill, fresh, PROMPT))
    assert fresh.stats().prompt_tokens_loaded == 96


@pytest.mark.parametrize("fault", ["down", "frozen"])
@pytest.mark.parametrize("call", ["lookup", "load", "save"])
def test_a_failing_store_fails_no_request_and_is_used_again_when_it_returns(
    prefill, decode, store, gate, tiny_oracle, monkeypatch, caplog, call, fault
):
    def misbehave(*_):
        if fault == "down" and not gate.is_set():
            raise OSError("No space left on device")
        gate.wait()

    caplog.set_level(logging.WARNING)
    monkeypatch.setattr(io_thread, "BASE_SECONDS", 0.5)
    store.before[call] = misbehave
    for seed in range(3):
        prompt = random_tokens(50, seed)
        tiny_oracle.check_greedy(prompt, hand_off(prefill, decode, prompt))
    assert decode.stats().prompt_tokens_loaded == 0
    line, engines = f"KV {call}s are failing", 1 if call == "load" else 2
    eventually(lambda: decode.step() or caplog.text.count(line) >= engines)  # decode does not wait for its saves
    assert caplog.text.count(line) == engines

    gate.set()
    seeds = iter(range(10, 10**6))
    eventually(
        lambda: hand_off(prefill, decode, random_tokens(50, next(seeds))) and decode.stats().prompt_tokens_loaded
    )


def test_loads_that_fill_the_pool_do_not_stop_a_running_request(prefill, decode, store, gate, tiny_oracle):
    prompts = [random_tokens(70, seed) for seed in range(5)]
    firsts = run(prefill, *(make_request(prompt, hand_off=True) for prompt in prompts))
    store.before["load"] = lambda *_: gate.wait()
    tokens = {}
    waiting = [make_request(prompt, first) for prompt, first in zip(prompts, firsts, strict=True)]

    def step():
        for output in decode.step():
            tokens.setdefault(output.request_id, []).extend(output.token_ids)

    for request in waiting:
        decode.add(request)
    eventually(lambda: step() or decode.stats().kv_blocks_used == 15)
    stream = make_request([5], [6], max_tokens=100, priority=-1)
    decode.add(stream)
    eventually(lambda: step() or len(tokens.get(stream.id, ())) == 99)
    assert list(tokens) == [stream.id]

    gate.set()
    eventually(lambda: step() or not decode.has_requests)
    for request in waiting:
        tiny_oracle.check_greedy(request.token_ids, tokens[request.id])
    assert decode.stats().prompt_tokens_loaded == 5 * 64


def test_an_aborted_load_never_writes_to_blocks_that_have_a_new_owner(
    tiny_checkpoint, prefill, store, gate, tiny_oracle
):
    decode = make_engine(tiny_checkpoint, store, num_gpu_blocks_override=7)
    aborted = make_request(PROMPT, *run(prefill, make_request(PROMPT, hand_off=True)))
    store.before["load"] = lambda *_: gate.wait()
    decode.add(aborted)
    eventually(lambda: decode.step() or decode.stats().kv_blocks_used)
    decode.abort(aborted.id)
    assert decode.stats().kv_blocks_used == 0

    other = random_tokens(100, seed=9)
    run(decode, make_request(other))
    decode.wakeup.clear()
    gate.set()
    assert decode.wakeup.wait(60), "the load ends"
    tiny_oracle.check_greedy(other, *run(decode, make_request(other)))


def record_saves(store):
    saved = []
    store.before["save"] = lambda chain, indices, _: saved.extend(indices)
    return saved


def wait_for_saves(engine):
    """A handoff's leg ends after all the saves that came before its end."""
    run(engine, make_request(random_tokens(16, seed=uuid4().hex), hand_off=True))


def test_prefill_loads_what_any_worker_computed_and_saves_none_of_it(tiny_checkpoint, prefill, decode, store):
    prompt = PROMPT[:96]
    [expected] = run(decode, make_request(prompt, max_tokens=1))
    wait_for_saves(decode)
    saved = record_saves(store)
    assert run(prefill, make_request(prompt, hand_off=True)) == [expected]
    assert (prefill.stats().prompt_tokens_loaded, saved) == (80, [])


def test_the_next_turn_hits_what_decode_generated(tiny_checkpoint, prefill, decode, store, tiny_oracle):
    saved = record_saves(store)
    next_turn = PROMPT + hand_off(prefill, decode, PROMPT, max_tokens=70) + [5, 6, 7]
    wait_for_saves(decode)
    assert saved[:-1] == list(range(10))
    other = make_engine(tiny_checkpoint, store)
    tiny_oracle.check_greedy(next_turn, *run(other, make_request(next_turn)))
    assert other.stats().prompt_tokens_loaded == 160


def test_twins_save_their_prompt_once_and_all_wait_for_it(prefill, store, gate):
    saved, outputs = [], []
    store.before["save"] = lambda chain, indices, _: gate.wait() and saved.extend(indices)
    for _ in range(3):
        prefill.add(make_request(PROMPT, hand_off=True))
    eventually(lambda: outputs.extend(prefill.step()) or len(outputs) >= 3)
    assert [output.finish for output in outputs + prefill.step()] == [None] * 3
    gate.set()
    eventually(lambda: prefill.step() and not prefill.has_requests)
    assert saved == list(range(6))


def test_a_block_whose_last_token_is_unread_is_saved_in_a_later_step():
    kv_cache = KVCacheManager([PoolConfig(AttentionSpec(1, 2), 9)], 16)
    connector = SchedulerConnector(SimpleNamespace(has_store=True, look_up=lambda *_: None), "ns", kv_cache, [8])
    sequence = Sequence(make_request(PROMPT[:15]), PROMPT[:15], (), frozenset(), tables=[BlockTable([7, 8])])
    assert connector.get_num_new_matched_tokens(sequence, 0) == 0
    connector.update_state_after_alloc(sequence, 0)

    def saves(end):
        sequence.num_computed = end
        return [each.indices for each in connector.build_connector_meta([Chunk(sequence, end - 1, end, True)]).saves]

    assert saves(16) == []
    extend_block_hashes(sequence.block_hashes, PROMPT[:16], "")
    assert (saves(17), saves(18)) == ([[0]], [])


@pytest.mark.parametrize(("seconds_per_token", "loaded"), [(1e-9, 0), (60, 96)], ids=["fast engine", "slow engine"])
def test_a_load_is_waited_for_as_long_as_recomputing_would_take(
    prefill, decode, store, gate, tiny_oracle, monkeypatch, seconds_per_token, loaded
):
    def start_load_kv(self, meta, tick, start=WorkerConnector.start_load_kv):
        if meta.loads:  # not before, or the lookup could be late
            monkeypatch.setattr(io_thread, "BASE_SECONDS", 0.1)
        start(self, meta, tick)

    [first] = run(prefill, make_request(PROMPT, hand_off=True))
    monkeypatch.setattr(ComputeRate, "seconds_for", lambda _, tokens: tokens * seconds_per_token)
    monkeypatch.setattr(WorkerConnector, "start_load_kv", start_load_kv)
    store.before["load"] = lambda *_: gate.wait(1 if loaded else None)
    request = make_request(PROMPT, first)
    tiny_oracle.check_greedy(request.token_ids, *run(decode, request))
    assert decode.stats().prompt_tokens_loaded == loaded


def test_a_breaker_rests_ever_longer_until_a_probe_succeeds():
    state, calls = Breaker(), []
    for now in range(70):
        if not state.is_resting(now):
            calls.append(now)
            state.record(succeeded=now > 60, now=now)
    assert calls == [0, 1, 2, 3, 5, 9, 17, 33, 49, 65, 66, 67, 68, 69]


def test_a_store_that_keeps_failing_is_left_alone(decode, store, monkeypatch):
    def fail(chain, *_):
        calls.append(chain)
        raise OSError("down")

    calls = []
    monkeypatch.setattr(breaker, "FIRST_REST_SECONDS", 600)
    monkeypatch.setattr(breaker, "LONGEST_REST_SECONDS", 600)
    store.before["save"] = fail
    for seed in range(8):
        run(decode, make_request(random_tokens(20, seed), hand_off=True))
    assert (len(calls), decode.stats().kv_save_failures) == (3, 8)


def test_a_block_that_is_reused_before_its_turn_to_be_saved_is_counted_and_not_stored(
    tiny_checkpoint, decode, store, gate, tiny_oracle, monkeypatch
):
    monkeypatch.setattr(worker_side, "STORE_THREADS", 1)
    small = make_engine(tiny_checkpoint, store, num_gpu_blocks_override=7, max_num_batched_tokens=16)
    store.before["save"] = lambda *_: gate.wait()
    run(small, make_request(PROMPT, max_tokens=1))
    run(small, make_request(random_tokens(100, seed=1), max_tokens=1))
    gate.set()
    eventually(lambda: small.step() or not small.is_moving_kv)
    tiny_oracle.check_greedy(PROMPT, *run(decode, make_request(PROMPT)))
    assert small.stats().kv_save_failures >= 5
    assert decode.stats().prompt_tokens_loaded <= 16


def test_another_salt_is_no_hit(prefill, decode):
    run(prefill, make_request(PROMPT, hand_off=True, cache_salt="a"))
    run(decode, make_request(PROMPT, cache_salt="b"))
    assert decode.stats().prompt_tokens_loaded == 0


def test_the_namespace_follows_what_the_model_is_and_not_where_it_is(tiny_model, tmp_path):
    def namespace(folder, **settings):
        return kv_namespace(open_checkpoint(str(folder), weights=True), EngineConfig(**settings))

    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    assert namespace(copy, max_model_len=99) == namespace(tiny_model)
    names = [namespace(copy), namespace(copy, dtype="float32"), namespace(copy, load_format="dummy")]
    other_weights = save_tiny_model(tmp_path / "other", seed=1) / "model.safetensors"
    (copy / "model.safetensors").write_bytes(other_weights.read_bytes())
    shutil.copystat(tiny_model / "model.safetensors", copy / "model.safetensors")
    names.append(namespace(copy))
    for change in ({"rope_parameters": {"rope_theta": 5.0}}, {"rms_norm_eps": 0.1}):
        edit_json(copy / "config.json", **change)
        names.append(namespace(copy))
    assert len(set(names)) == len(names)
