"""A fleet on each real backend, in good times and bad."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from uuid import uuid4

import pytest

from baton.config.engine import EngineConfig
from baton.core.hashing import extend_block_hashes
from baton.engine.kv_cache.namespace import kv_namespace
from baton.stores.interface import Chain
from baton.stores.value import MAX_HEADER_BYTES
from tests.support.fleet import eventually, serve
from tests.support.stores import BACKENDS, SECRET, KVStoreServer, RedisServer, save_all, start_backend
from tests.support.tiny import random_tokens

GREEDY = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
BLOCK_BYTES = 12288


def new_prompt(length=100):
    return random_tokens(length, seed=uuid4().hex)


@pytest.fixture(
    scope="module", params=[pytest.param(kind, marks=[pytest.mark.full] * (kind != "kvstore")) for kind in BACKENDS]
)
def backend(request):
    with start_backend(request, BACKENDS[request.param]) as backend:
        yield backend


@pytest.fixture(scope="module")
def shared_fleet(tiny_model, backend):
    with serve(tiny_model, "--dtype", "float32", "--kv-transfer", "store", env={"BATON_KV": backend.url}) as fleet:
        yield fleet
        commands = [child.cmdline() for child in fleet.children()]
        assert SECRET not in f"{fleet.log} {json.dumps(fleet.call('/fleet'))} {commands}"


def loaded_by_decode(fleet, prompt):
    with fleet.counting() as work:
        fleet.complete(prompt, **GREEDY)
    return work["decode-0"]["prompt_tokens_loaded"]


def wait_until_kv_moves(fleet):
    eventually(lambda: all(loaded_by_decode(fleet, new_prompt()) == 96 for _ in range(3)))


def test_a_handoff_gives_the_colocated_answer(fleet, colocated):
    wait_until_kv_moves(fleet)
    prompt = random_tokens(500, seed=0)
    with fleet.counting() as work:
        assert fleet.complete(prompt, **GREEDY).choices[0].text == colocated(prompt, **GREEDY)[0].text
    assert (work["decode-0"]["prompt_tokens_loaded"], work["decode-0"]["prompt_tokens_computed"]) == (496, 4)


def test_prefill_loads_the_last_turn_of_a_chat_from_decode(fleet, backend, colocated, chain_of):
    wait_until_kv_moves(fleet)
    prompt, params = random_tokens(40, seed=1), GREEDY | {"max_tokens": 60}
    fleet.complete(prompt, **params)
    next_turn = [*prompt, *colocated(prompt, **params)[0].token_ids, 5, 6]
    store = backend.open()
    eventually(lambda: all(store.lookup(chain_of(next_turn))))
    with fleet.counting() as work:
        reply = fleet.complete(next_turn, **GREEDY)
    assert reply.choices[0].text == colocated(next_turn, **GREEDY)[0].text
    assert (reply.usage.prompt_tokens_details.cached_tokens, work["prefill-0"]["prompt_tokens_loaded"]) == (96, 64)


@pytest.fixture
def chain_of(tiny_checkpoint):
    def chain_of(tokens):
        extend_block_hashes(hashes := [], tokens, "")
        namespace = kv_namespace(tiny_checkpoint, EngineConfig(dtype="float32"))
        return Chain(namespace, hashes, BLOCK_BYTES + MAX_HEADER_BYTES)

    return chain_of


@contextmanager
def traffic(fleet, colocated):
    """Two clients ask without a pause, and every answer is checked at the end. Yields a call that waits for more."""

    def client(number):
        for turn in itertools.count():
            if stop.is_set():
                return
            # Few prompts, so that the oracle is quick, and a fresh salt, so that each must pass through the store.
            index = (number + turn) % len(prompts)
            answers.append((index, fleet.complete(prompts[index], cache_salt=uuid4().hex, **GREEDY).choices[0].text))

    def wait_for_answers():
        count = len(answers) + 8
        eventually(lambda: len(answers) >= count or any(each.done() for each in clients))

    prompts, answers, stop = [random_tokens(100, seed) for seed in range(4)], [], threading.Event()
    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(client, number) for number in range(2)]
        try:
            wait_for_answers()
            yield wait_for_answers
            wait_for_answers()
        finally:
            stop.set()
    for each in clients:
        each.result()
    expected = [colocated(prompt, **GREEDY)[0].text for prompt in prompts]
    assert [text for _, text in answers] == [expected[index] for index, _ in answers]


@pytest.mark.parametrize("fault", ["killed", "frozen", "filled"])
def test_a_fault_in_the_middle_of_traffic_changes_no_answer(fleet, backend, colocated, fault):
    wait_until_kv_moves(fleet)
    logged = len(fleet.log)
    with traffic(fleet, colocated) as wait_for_answers, getattr(backend, fault)():
        wait_for_answers()
        wait_for_answers()
        assert fleet.log[logged:].count("are failing") <= 6, "at most once for each worker and kind of call"
    assert fault == "filled" or "are failing" in fleet.log[logged:]
    wait_until_kv_moves(fleet)


def test_corrupt_blocks_in_the_middle_of_traffic_change_no_answer(fleet, backend, colocated, chain_of):
    wait_until_kv_moves(fleet)
    store, prompt = backend.open(), random_tokens(100, seed=2)
    with traffic(fleet, colocated):
        save_all(store, chain_of(prompt), BLOCK_BYTES)
        assert fleet.complete(prompt, **GREEDY).choices[0].text == colocated(prompt, **GREEDY)[0].text
    fleet.wait_for_log("A stored block is recomputed because its version or checksum is wrong")
    repaired = [value.startswith(b"BTKV") for value in store.load(chain_of(prompt), range(6))]
    assert repaired == [True] * 6 or backend.url.startswith("lmcache")
    wait_until_kv_moves(fleet)


@pytest.mark.full
@pytest.mark.parametrize("kind", [KVStoreServer, RedisServer])
def test_a_store_may_start_after_the_fleet_and_outlives_its_workers(tiny_model, colocated, kind):
    late, prompt = kind(), random_tokens(100, seed=3)
    with serve(tiny_model, "--dtype", "float32", "--kv-transfer", "store", "--kv", late.url) as fleet:
        fleet.wait_for_log("KV lookups are failing")
        assert fleet.complete(prompt[:50], **GREEDY).choices[0].text == colocated(prompt[:50], **GREEDY)[0].text
        with late:
            wait_until_kv_moves(fleet)
            cold = fleet.complete(prompt, **GREEDY)
            old = {worker["pid"] for worker in fleet.workers().values()}
            for name in fleet.workers():
                fleet.kill_worker(name)
            eventually(lambda: all(each["ready"] and each["pid"] not in old for each in fleet.workers().values()))
            warm = fleet.complete(prompt, **GREEDY)
            assert (warm.choices, warm.usage.prompt_tokens_details.cached_tokens) == (cold.choices, 96)
