"""Handoffs from pool to pool, and what happens when a source misbehaves."""

import socket
import threading
from dataclasses import replace

import pytest

from baton.checkpoint.files import open_checkpoint
from baton.core.host.network import split_address
from baton.core.request import Finish
from baton.engine.connector import breaker, handoffs, worker_side
from baton.engine.transfer import connection, links, rank_blocks
from baton.engine.transfer.connection import Connection, fleet_key
from baton.engine.transfer.messages import Failed, Greeting, Read, Stop
from baton.engine.transfer.sharding import Shard
from tests.support.engines import block_bytes, hand_off, make_engine, make_request, run, source_of
from tests.support.fleet import eventually
from tests.support.oracle import Oracle
from tests.support.tiny import GEMMA4_SMALL, random_tokens, save_tiny_model

pytestmark = pytest.mark.usefixtures("patience")

PROMPT = random_tokens(100, seed=0)
TRANSPORTS = {"auto": "shared memory", "tcp": "tcp", "nixl": "nixl"}


@pytest.fixture(autouse=True)
def patient_sockets(monkeypatch):
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 60)
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")


@pytest.fixture(params=TRANSPORTS)
def transfer(request):
    return request.param


@pytest.fixture
def pair(tiny_checkpoint, transfer, monkeypatch):
    monkeypatch.setattr(worker_side, "RUN_BYTES", 1)  # a block at a time
    return [make_engine(tiny_checkpoint, transfer=transfer, num_gpu_blocks_override=8) for _ in range(2)]


def before_each_read(monkeypatch, engine, hook):
    read = engine._mover.blocks.read
    monkeypatch.setattr(engine._mover.blocks, "read", lambda *args: (hook(*args), read(*args)))


def begin(prefill, prompt=PROMPT):
    """The first leg, and the second, which has yet to run."""
    [first] = run(prefill, leg := make_request(prompt, hand_off=True, lease=True))
    return leg, make_request(prompt, first, source=source_of(prefill))


def test_every_whole_block_arrives_by_the_transport_that_was_asked_for(pair, transfer, tiny_oracle, monkeypatch):
    used, send = set(), rank_blocks.RankBlocks._send
    monkeypatch.setattr(rank_blocks.RankBlocks, "_send", lambda *args: (used.add(args[2].transport), send(*args)))
    tiny_oracle.check_greedy(PROMPT, hand_off(*pair, PROMPT))
    stats = pair[1].stats()
    assert (stats.prompt_tokens_loaded, stats.prompt_tokens_computed) == (96, 4)
    assert (stats.kv_bytes_pulled, used) == (6 * block_bytes(pair[1])[0], {TRANSPORTS[transfer]})


@pytest.mark.parametrize(
    "architecture", ["DeepseekV32ForCausalLM", pytest.param("MiniMaxM2ForCausalLM", marks=pytest.mark.full)]
)
def test_what_every_rank_holds_crosses_the_network_once(tmp_path, monkeypatch, architecture):
    one_kv_head = {"num_key_value_heads": 1} if architecture.startswith("MiniMax") else {}
    checkpoint = open_checkpoint(str(save_tiny_model(tmp_path, architecture, **one_kv_head)), weights=True)
    prefill, decode = (make_engine(checkpoint, transfer="tcp", tensor_parallel_size=size) for size in (1, 2))
    sent = []
    before_each_read(monkeypatch, prefill, lambda group, blocks, shards, target: sent.append(len(target)))
    free, write = prefill._mover.blocks._staging._free, decode._mover.blocks.write

    def once_the_source_has_its_memory_back(*args):
        """Or two workers that pull from each other would wait for each other's."""
        eventually(lambda: free.qsize() == slots)
        write(*args)

    slots = free.qsize()
    monkeypatch.setattr(decode._mover.blocks, "write", once_the_source_has_its_memory_back)
    Oracle(tmp_path).check_greedy(PROMPT, hand_off(prefill, decode, PROMPT))
    assert decode.stats().prompt_tokens_loaded == 96
    assert sent == [3 * block_bytes(prefill)[0]] * 2


def test_damaged_bytes_are_recomputed(pair, tiny_oracle, monkeypatch, caplog):
    def damage(content):
        digest = links.checksum(content)
        content[-1] ^= 1
        return digest

    monkeypatch.setattr(rank_blocks, "checksum", damage)
    tiny_oracle.check_greedy(PROMPT, hand_off(*pair, PROMPT))
    assert (pair[1].stats().prompt_tokens_loaded, pair[1].stats().kv_load_failures) == (0, 1)
    assert "its bytes came damaged" in caplog.text


def test_blocks_that_are_reused_under_a_read_do_not_count(pair, tiny_oracle, monkeypatch):
    (prefill, decode), lock = pair, threading.Lock()
    leg, second = begin(prefill)

    def evict(*_):
        with lock:
            prefill.abort(leg.id)
            run(prefill, make_request(random_tokens(120, seed=1)))

    before_each_read(monkeypatch, prefill, evict)
    tiny_oracle.check_greedy(second.token_ids, *run(decode, second))
    assert (decode.stats().prompt_tokens_loaded, decode.stats().kv_load_failures) == (0, 1)


@pytest.mark.parametrize("fault", ["dies", "freezes"])
def test_what_a_source_sent_before_it_failed_is_kept(pair, tiny_oracle, monkeypatch, fault):
    (prefill, decode), thaw = pair, threading.Event()
    _, second = begin(prefill)
    last = prefill._scheduler._pinned.popitem()[1][0][-1]

    def fail(group, blocks, *_):
        if blocks == [last] and fault == "dies":
            raise OSError("gone")
        if blocks == [last]:
            thaw.wait()

    monkeypatch.setattr(connection, "SILENCE_SECONDS", 3)
    before_each_read(monkeypatch, prefill, fail)
    try:
        tiny_oracle.check_greedy(second.token_ids, *run(decode, second))
    finally:
        thaw.set()
    assert (decode.stats().prompt_tokens_loaded, decode.stats().kv_load_failures) == (80, 1)


@pytest.mark.parametrize("when", ["before the lookup", "in the pull"])
def test_the_store_gives_what_the_source_does_not(tiny_checkpoint, store, tiny_oracle, monkeypatch, when):
    prefill, decode = (make_engine(tiny_checkpoint, store, transfer="tcp") for _ in range(2))
    _, second = begin(prefill)
    eventually(lambda: prefill.step() or prefill.stats().kv_bytes_saved == 6 * block_bytes(prefill)[0])
    if when == "in the pull":
        before_each_read(monkeypatch, prefill, lambda *_: 1 / 0)
    else:
        prefill.reset()
    tiny_oracle.check_greedy(second.token_ids, *run(decode, second))
    assert (decode.stats().prompt_tokens_loaded, decode.stats().kv_bytes_pulled) == (96, 0)


def test_a_source_that_answers_lookups_but_no_pull_is_left_alone(tiny_checkpoint, monkeypatch, caplog):
    prefill, decode = (make_engine(tiny_checkpoint, transfer="tcp") for _ in range(2))
    monkeypatch.setattr(breaker, "FIRST_REST_SECONDS", 16)
    before_each_read(monkeypatch, prefill, lambda *_: 1 / 0)
    for seed in range(3):
        hand_off(prefill, decode, random_tokens(40, seed))
    assert list(decode.stats().unreachable) == source_of(prefill).addresses
    assert caplog.text.count("are failing") == 1


def test_a_direct_handoff_does_not_wait_for_the_store(tiny_checkpoint, store):
    prefill, decode = (make_engine(tiny_checkpoint, store, transfer="auto") for _ in range(2))
    thaw = threading.Event()
    store.before["save"] = lambda *_: thaw.wait()
    try:
        hand_off(prefill, decode, PROMPT)
    finally:
        thaw.set()
    assert decode.stats().prompt_tokens_loaded == 96


@pytest.mark.parametrize(
    ("settings", "problem"),
    [({"secret": "other"}, "another --worker-secret"), ({"dtype": "float16"}, "other weights or another --dtype")],
    ids=["secret", "dtype"],
)
def test_a_stranger_gets_no_block(tiny_checkpoint, caplog, settings, problem):
    decode = make_engine(tiny_checkpoint, transfer="tcp", **settings)
    assert len(hand_off(make_engine(tiny_checkpoint, transfer="tcp"), decode, PROMPT)) == 8
    assert decode.stats().prompt_tokens_loaded == 0
    assert problem in caplog.text


def test_a_caller_with_no_proof_hears_only_the_challenge(tiny_checkpoint):
    engine = make_engine(tiny_checkpoint, transfer="tcp", secret="ours")
    with socket.create_connection(split_address(source_of(engine).addresses[0])) as caller:
        caller.sendall(bytes(48))
        heard = caller.makefile("rb").read()
    assert (heard[:8], heard[24:]) == (b"BATONPX1", bytes(32))


@pytest.mark.parametrize(
    "message",
    [
        Read(0, [64], [Shard(0, 2, 0, 2)], "tcp"),
        Read(0, [-1], [Shard(0, 2, 0, 2)], "tcp"),
        Read(0, [0] * 10**4, [Shard(0, 2, 0, 2)], "tcp"),
        Read(0, [0], [Shard(0, 3, 0, 2)], "tcp"),
        Read(7, [0], [], "tcp"),
        Stop(0, 10**9),
    ],
    ids=["past the pool", "before it", "too many", "other layers", "another group", "a rank's own call"],
)
def test_a_peer_that_asks_for_nonsense_is_refused_and_harms_no_handoff(tiny_checkpoint, message):
    engine = make_engine(tiny_checkpoint, transfer="tcp")
    caller = Connection.open(split_address(source_of(engine).addresses[0]), fleet_key(""), b"")
    caller.expect(Greeting)
    caller.send(message)
    assert isinstance(caller.receive(), Failed)
    caller.close()
    hand_off(make_engine(tiny_checkpoint, transfer="tcp"), engine, PROMPT)
    assert engine.stats().prompt_tokens_loaded == 96


def test_a_lease_keeps_its_blocks_from_other_requests_until_it_lapses(tiny_checkpoint, monkeypatch):
    prefill = make_engine(tiny_checkpoint, transfer="tcp", num_gpu_blocks_override=8)
    leg, _ = begin(prefill)
    prefill.add(make_request(random_tokens(100, seed=1)))
    assert [prefill.step() for _ in range(3)] == [[]] * 3
    monkeypatch.setitem(prefill._handoffs.leases, leg.id, prefill._handoffs.leases[leg.id] - handoffs.LEASE_SECONDS)
    eventually(lambda: prefill.step() and not prefill.has_requests)
    assert (prefill.stats().generated_tokens, prefill.stats().kv_blocks_used) == (9, 0)


def test_a_pull_that_is_aborted_never_writes_to_blocks_that_have_a_new_owner(pair, tiny_oracle, monkeypatch):
    (prefill, decode), asked, thaw = pair, threading.Event(), threading.Event()
    _, second = begin(prefill)
    before_each_read(monkeypatch, prefill, lambda *_: (asked.set(), thaw.wait()))
    decode.add(second)
    eventually(lambda: decode.step() or asked.is_set())
    decode.abort(second.id)
    run(decode, make_request(other := random_tokens(120, seed=9)))
    thaw.set()
    eventually(lambda: not any(each.backlog for pool in decode._transfers._pullers.values() for each in pool._threads))
    tiny_oracle.check_greedy(other, *run(decode, make_request(other)))


def test_chunks_are_pulled_while_the_rest_of_the_prompt_is_still_to_compute(tiny_checkpoint, tiny_oracle):
    prefill, decode = (make_engine(tiny_checkpoint, transfer="auto", max_num_batched_tokens=40) for _ in range(2))
    prefill.add(make_request(PROMPT, hand_off=True, lease=True))
    for computed in (40, 80):
        assert [output.computed_tokens for output in prefill.step()] == [computed]
        run(decode, replace(make_request(PROMPT[: computed + 1], source=source_of(prefill)), load_only=True))
        assert decode.stats().prompt_tokens_loaded == computed // 16 * 16
    first = prefill.step()[0].token_ids
    tiny_oracle.check_greedy([*PROMPT, *first], *run(decode, make_request(PROMPT, first, source=source_of(prefill))))
    assert decode.stats().kv_bytes_pulled == 6 * block_bytes(decode)[0]


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("LlamaForCausalLM", {}), ("Gemma4ForCausalLM", GEMMA4_SMALL), ("Qwen3_5ForCausalLM", {})],
    ids=["attention", "windows", "states"],
)
def test_a_stream_that_is_handed_back_goes_on_elsewhere_with_its_answers_kv(tmp_path, family, sizes):
    checkpoint = open_checkpoint(str(save_tiny_model(tmp_path, family, **sizes)), weights=True)
    giver, taker = (make_engine(checkpoint, transfer="auto", async_scheduling=True) for _ in range(2))
    giver.add(request := make_request(PROMPT, lease=True, max_tokens=80))
    tokens = []
    while len(tokens) < 50:
        tokens += [token for output in giver.step() for token in output.token_ids]
    giver.hand_back(request.id)
    assert [output.finish for output in eventually(giver.step)] == [Finish.HANDED_BACK]
    [rest] = run(taker, make_request(PROMPT, tokens, source=source_of(giver), max_tokens=80))
    assert [tokens + rest] == run(make_engine(checkpoint), make_request(PROMPT, max_tokens=80))
    since_checkpoint = 16 * checkpoint.config.is_recurrent
    assert (taker.stats().prompt_tokens_computed, taker.stats().recomputed_as_missing) == (0, since_checkpoint)


def test_each_rank_pulls_its_own_slice_between_unlike_splits(tmp_path, monkeypatch):
    checkpoint = open_checkpoint(
        str(save_tiny_model(tmp_path, "Qwen3_5ForCausalLM", num_hidden_layers=4)), weights=True
    )
    splits = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
    engines, plain = [make_engine(checkpoint, transfer="tcp", **split) for split in splits], make_engine(checkpoint)
    for seed, (prefill, decode) in enumerate([engines, engines[::-1]]):
        sizes, write = [], decode._mover.blocks.write
        monkeypatch.setattr(decode._mover.blocks, "write", lambda *args, s=sizes, w=write: s.append(args) or w(*args))
        prompt = random_tokens(70, seed)
        assert [hand_off(prefill, decode, prompt)] == run(plain, make_request(prompt))
        assert decode.stats().prompt_tokens_loaded == 64
        shardings, split = decode._mover.blocks.shardings, decode._mover.blocks.split
        on_rank_0 = sum(len(w.blocks) * shardings[w.group].bytes_of(shardings[w.group].held(split)) for w, _ in sizes)
        assert on_rank_0 == decode.stats().kv_bytes_pulled / 2
