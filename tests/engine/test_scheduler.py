from dataclasses import replace

import pytest

from baton.core.cache_spec import AttentionSpec, SlidingWindowSpec
from baton.core.request import Image
from baton.engine.kv_cache.block_pool import BlockPool, Ticks
from baton.engine.kv_cache.groups import PoolConfig
from baton.engine.scheduler import Scheduler, SchedulerConfig
from baton.engine.sequence import Samples
from tests.support.engines import make_request
from tests.support.tiny import random_tokens


class NothingStored:
    def get_num_new_matched_tokens(self, sequence, num_local):
        return 0

    def update_state_after_alloc(self, sequence, num_external):
        pass

    def request_finished(self, sequence):
        pass


def make_scheduler(*requests, num_blocks=100, **config):
    pools = (PoolConfig(AttentionSpec(1, 2), num_blocks),)
    config = SchedulerConfig(**{"pools": pools, "max_len": 1600, "token_budget": 64, "max_num_seqs": 8} | config)
    scheduler = Scheduler(config, config.make_cache_manager(), NothingStored())
    for request in requests:
        scheduler.add(request)
    return scheduler


def step(scheduler):
    chunks = scheduler.schedule()
    sampled = [chunk.sequence for chunk in chunks if chunk.samples]
    scheduler.apply(Samples(sampled, [5] * len(sampled)))
    return [(chunk.sequence.request, chunk.start, chunk.end) for chunk in chunks]


def test_a_long_prompt_goes_in_chunks_beside_running_streams_even_if_it_outranks_them():
    stream, long = make_request(random_tokens(4, 0)), make_request(random_tokens(150, 1), priority=-1)
    scheduler = make_scheduler(stream)
    step(scheduler)
    scheduler.add(long)
    assert step(scheduler) == [(stream, 4, 5), (long, 0, 63)]
    assert step(scheduler) == [(long, 63, 126), (stream, 5, 6)]
    assert step(scheduler) == [(long, 126, 150), (stream, 6, 7)]


def test_a_handoffs_halving_steps_still_fit_an_image_that_attends_both_ways():
    request = replace(make_request([5] * 1200, hand_off=True, lease=True), images=(Image(b"", b"", ((10, 1130),)),))
    scheduler = make_scheduler(request, token_budget=2048, both_ways="images")
    assert [step(scheduler)[0][1:] for _ in range(3)] == [(0, 10), (10, 1131), (1131, 1200)]


def test_a_handoffs_last_chunk_is_not_reported_as_a_stream():
    scheduler = make_scheduler(make_request([5] * 9, hand_off=True), make_request([6] * 9))
    scheduler.schedule()
    assert (scheduler.stats().running, scheduler.stats().streams) == (2, 1)


def test_an_urgent_request_does_not_wait_for_a_long_prompt_that_has_begun():
    long, urgent, later = make_request(random_tokens(500, 0)), make_request([7] * 8, priority=-1), make_request([8] * 8)
    scheduler = make_scheduler(long)
    step(scheduler)
    scheduler.add(later)
    scheduler.add(urgent)
    assert step(scheduler) == [(urgent, 0, 8), (long, 64, 120)]


@pytest.mark.parametrize(("by_priority", "order"), [(True, [1, 3, 2, 0]), (False, [3, 0, 1, 2])])
def test_queue_order(by_priority, order):
    requests = [make_request([7], priority=priority, max_tokens=1) for priority in (1, -1, 0)]
    requests.append(make_request([7], generated=[8], max_tokens=2))
    scheduler = make_scheduler(*requests, max_num_seqs=1, by_priority=by_priority)
    assert [step(scheduler)[0][0] for _ in requests] == [requests[index] for index in order]


def test_a_stream_that_began_here_is_not_preempted_for_later_ones_that_began_elsewhere():
    stream = make_request(random_tokens(16, 0), max_tokens=30)
    scheduler = make_scheduler(stream, num_blocks=4, max_len=64)
    step(scheduler)
    for seed in range(1, 30):
        scheduler.add(make_request(random_tokens(14, seed), generated=[5], max_tokens=30))
        assert (stream, 15 + seed, 16 + seed) in step(scheduler)
    assert scheduler.stats().preemptions


def test_a_stream_that_is_preempted_or_resumed_goes_on_ahead_of_requests_with_no_token():
    first, second = (make_request(random_tokens(16, seed), max_tokens=3) for seed in range(2))
    new, resumed = make_request([7], max_tokens=1), make_request([8], generated=[5], max_tokens=2)
    scheduler = make_scheduler(first, second, num_blocks=2, max_len=32)
    step(scheduler)
    scheduler.add(new)
    scheduler.add(resumed)
    order = [[request for request, *_ in step(scheduler)] for _ in range(5)]
    assert order == [[first], [first], [second], [second], [resumed, new]]


@pytest.mark.parametrize(("threshold", "ends"), [(0, [64]), (20, [20, 20, 8]), (99, [64])])
def test_the_long_prefill_threshold_lets_short_prompts_start_beside_long_ones(threshold, ends):
    requests = [make_request(random_tokens(length, seed)) for seed, length in enumerate((500, 500, 8))]
    scheduler = make_scheduler(*requests, long_prefill_token_threshold=threshold)
    assert step(scheduler) == [(request, 0, end) for request, end in zip(requests, ends, strict=False)]
    assert (requests[0], ends[0], 2 * ends[0]) in step(scheduler)


def test_the_lowest_priority_is_preempted_and_starts_again_from_its_tokens():
    low, high = (make_request(random_tokens(16, seed), priority=-seed, max_tokens=2) for seed in range(2))
    scheduler = make_scheduler(low, high, num_blocks=2, max_len=32)
    step(scheduler)
    assert step(scheduler) == [(high, 16, 17)]
    assert step(scheduler) == [(low, 0, 17)]
    assert (scheduler.stats().preemptions, scheduler.stats().recomputed_after_preemption) == (1, 16)


@pytest.mark.parametrize(
    ("length", "salt", "caching", "start"),
    [(33, "", True, 32), (32, "", True, 16), (33, "x", True, 0), (33, "", False, 0)],
)
def test_a_twin_hits_whole_blocks_short_of_its_last_token(length, salt, caching, start):
    first, twin = make_request(random_tokens(length, 0)), make_request(random_tokens(length, 0), cache_salt=salt)
    scheduler = make_scheduler(first, twin, prefix_caching=caching, token_budget=99)
    assert step(scheduler) == [(first, 0, length), (twin, start, length)]


def test_the_pool_evicts_uncached_blocks_and_then_the_least_recently_used_tail():
    pool, chains = BlockPool(5, Ticks()), {"old": [b"a", b"b"], "new": [b"c", b"d"]}
    for hashes in chains.values():
        blocks = pool.allocate(3)
        for block, block_hash in zip(blocks, hashes, strict=False):
            pool.cache(block, block_hash)
        pool.release(blocks)
    survivors = []
    for _ in range(4):
        pool.allocate(1)
        survivors.append([len(pool.holds(hashes).partition(b"\0")[0]) for hashes in chains.values()])
    assert survivors == [[2, 2], [1, 2], [0, 2], [0, 1]]


def test_the_pools_changes_add_up_to_what_it_has_cached():
    scheduler, known = make_scheduler(num_blocks=6, max_len=96), set()
    for seed in range(20):
        scheduler.add(make_request(random_tokens(40, seed % 7), max_tokens=1))
        step(scheduler)
        for block_hash, cached in scheduler.kv_cache.take_changes().items() if seed % 3 == 1 else ():
            assert (block_hash in known) != cached
            known ^= {block_hash}
    assert known == set(scheduler.kv_cache.groups[0].pool.block_by_hash)


def test_blocks_that_a_resumed_request_finds_nowhere_are_counted():
    scheduler = make_scheduler(make_request(random_tokens(40, 0), generated=[5]), make_request(random_tokens(20, 1)))
    assert scheduler.stats().queued_tokens == 61
    step(scheduler)
    assert (scheduler.stats().recomputed_as_missing, scheduler.stats().queued_tokens) == (32, 0)


def test_a_long_prompt_waits_for_room_for_its_window_and_a_chunk():
    pools = PoolConfig(AttentionSpec(1, 2), 100), PoolConfig(SlidingWindowSpec(1, 2, 113), 10)
    stream, long = make_request([5], max_tokens=3), make_request(random_tokens(400, 0))
    scheduler = make_scheduler(stream, long, pools=pools)
    assert [[request for request, *_ in step(scheduler)] for _ in range(4)] == [[stream]] * 3 + [[long]]
