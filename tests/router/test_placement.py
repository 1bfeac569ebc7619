from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from baton.core.parallel import Split
from baton.core.request import Source
from baton_router.placement.index import BlockIndex, Popularity
from baton_router.placement.moves import donors, would_help
from baton_router.placement.policy import context_limit, place, stranded
from baton_router.placement.snapshot import Demand, Kept, Model, Policy, Worker

KEYS = list(range(62))
FIRST = Demand(keys=KEYS, length=1000, total_len=1200, is_first_leg=True)
LATER = replace(FIRST, is_first_leg=False, visited={"p"})
DEFAULT, ALWAYS = Policy(), Policy(min_handoff_tokens=0)


def worker(name, cached=0, **state):
    """It computes 1,000 tokens a second."""
    state = {
        "namespace": "ns",
        "max_len": 2000,
        "max_num_seqs": 8,
        "free_blocks": 500,
        "seconds_per_token": 1e-3,
    } | state
    result = Worker(address=name, role="prefill" if name.startswith("p") else "decode", **state)
    result.blocks.update(KEYS[:cached])
    return result


def route(workers, demand=FIRST, policy=DEFAULT):
    """The worker's name, with a star for a handoff."""
    names = {
        chosen and chosen.worker.address + "*" * chosen.hand_off
        for chosen in (place(workers, demand, policy, Random(seed)) for seed in range(10))
    }
    assert len(names) == 1, "there was a tie"
    return names.pop()


def peer(name, cached=0, **state):
    """It has no store, and serves its blocks."""
    source = Source((name,), Split())
    return worker(name, cached, **{"namespace": "", "source": source, "model": Model("weights", "ns")} | state)


p, d = worker("p"), worker("d")


class TestPrefill:
    def test_goes_to_the_longest_prefix_even_past_a_short_queue(self):
        unstored = replace(ALWAYS, store_hit_rate=0)
        assert route([p, worker("p2", cached=40, queued_tokens=900), d], policy=unstored) == "p2*"
        assert route([p, worker("p2", cached=40, queued_tokens=4000), d], policy=unstored) == "p*"

    def test_prices_a_load_from_the_store(self):
        holder = worker("p2", cached=40, queued_tokens=900)
        assert route([p, holder, d], policy=ALWAYS) == "p*"
        assert route([worker("p", seconds_per_loaded_token=9e-4), holder, d], policy=ALWAYS) == "p2*"

    def test_weighs_a_queue_by_the_workers_own_rate(self):
        fast = worker("p2", queued_tokens=900, seconds_per_token=1e-4)
        assert route([worker("p", queued_tokens=600), fast, d], policy=ALWAYS) == "p2*"

    def test_shares_a_burst_evenly_among_equals(self):
        workers, random = [worker("p"), worker("p2"), d], Random(0)
        for _ in range(8):
            place(workers, FIRST, ALWAYS, random).worker.queued_tokens += FIRST.length
        assert [each.queued_tokens for each in workers] == [4000, 4000, 0]

    def test_takes_a_common_prefix_as_cached_everywhere_and_gives_ties_to_the_least_given(self):
        workers = [worker("p", cached=40, given=5), worker("p2", given=4, seconds_per_token=2e-3), d]
        assert route(workers) == "p*"
        assert route(workers, replace(FIRST, common_blocks=40)) == "p2*"

    def test_a_choice_follows_its_sibling(self):
        workers, sibling = (
            [worker("p", queued_tokens=200, load=1, given=1), worker("p2"), d],
            replace(FIRST, visited={"p"}),
        )
        for name in ("prefix-aware", "least-loaded", "round-robin"):
            assert route(workers, sibling, Policy(name=name)) == "p*"

    def test_equals_are_chosen_at_random(self):
        chosen = {place([p, worker("p2"), d], FIRST, DEFAULT, Random(seed)).worker.address for seed in range(20)}
        assert chosen == {"p", "p2"}


class TestDecode:
    def test_goes_by_load_free_blocks_and_prefix(self):
        assert route([p, worker("d", load=2), worker("d2", load=1)], LATER) == "d2"
        assert route([worker("p", load=1), worker("d", free_blocks=60), worker("d2", load=5)], LATER) == "d2"
        assert route([p, d, worker("d2", cached=60, load=1)], LATER) == "d2"

    def test_stays_in_the_namespace_and_in_a_pool_that_fits_the_answer(self):
        assert route([p, worker("d", load=5), worker("d2", namespace="other")], LATER) == "d"
        assert route([p, worker("d", load=5), worker("d2", max_len=1199)], LATER) == "d"


@pytest.mark.parametrize(
    ("workers", "demand", "by_default", "at_zero"),
    [
        ([p, d], FIRST, "p*", "p*"),
        ([p, d], replace(FIRST, keys=KEYS[:15], length=255), "d", "p*"),
        ([p, d], replace(FIRST, keys=KEYS[:15], length=256), "p*", "p*"),
        ([p, worker("d", cached=55)], FIRST, "d", "p*"),
        ([p, d], replace(FIRST, common_blocks=62), "p*", "p*"),
        ([worker("p", store_failing=True), d], FIRST, "d", "p*"),
        ([p, worker("d", store_failing=True)], FIRST, "d", "p*"),
        ([p, worker("d", seconds_per_loaded_token=2e-3)], FIRST, "d", "p*"),
        ([worker("p", queued_tokens=2000), d], FIRST, "d", "p*"),
        ([worker("p", queued_tokens=2000), worker("d", load=7, stream_seconds=0.07)], FIRST, "p*", "p*"),
        ([worker("p", queued_tokens=2000), worker("d", shares_cores=True)], FIRST, "p*", "p*"),
        ([p, worker("d", load=8)], LATER, "p", "d"),
        ([worker("p", load=1, queued_tokens=9), worker("d", load=8)], LATER, "d", "d"),
        ([d], FIRST, "d", "d"),
        ([p], FIRST, "p", "p"),
        ([worker("p", namespace="other"), d], FIRST, "d", "d"),
        ([worker("p", namespace=""), worker("d", namespace="")], FIRST, "d", "d"),
        ([worker("p", max_len=1000), d], FIRST, "d", "d"),
        ([worker("p", max_len=1001), d], FIRST, "p*", "p*"),
        ([], FIRST, None, None),
    ],
    ids=[
        "an idle fleet",
        "a short prompt",
        "just long enough",
        "mostly cached on decode",
        "common, but not on decode yet",
        "saves fail",
        "loads fail",
        "loading is slower than computing",
        "an idle decode worker is lent",
        "a busy one is not",
        "nor one on the same cores",
        "an idle prefill worker is lent",
        "nor is a busy one",
        "no prefill pool",
        "no decode pool",
        "namespaces differ",
        "no store",
        "the prompt fits no prefill pool",
        "only the prompt must fit it",
        "nobody",
    ],
)
def test_when_a_prompt_is_handed_off(workers, demand, by_default, at_zero):
    assert (route(workers, demand), route(workers, demand, ALWAYS)) == (by_default, at_zero)


@pytest.mark.parametrize(
    ("workers", "policy", "reason"),
    [
        ([peer("p"), peer("d")], DEFAULT, None),
        ([peer("p"), peer("d", load=4, seconds_per_pulled_token=1.5e-3)], DEFAULT, None),
        ([peer("p"), peer("d", load=4, seconds_per_pulled_token=1.5e-3, loading_tokens=9000)], DEFAULT, Kept.SLOW_LINK),
        ([peer("p", queued_tokens=1000), peer("d", load=4)], DEFAULT, Kept.PREFILL_BUSY),
        ([peer("p", queued_tokens=1000), peer("d", load=4)], Policy(target_ttft=5, target_tpot=0.02), None),
        ([peer("p"), peer("d", unreachable=["p"])], DEFAULT, Kept.NO_PATH),
        ([peer("p"), peer("d", cached=60)], DEFAULT, Kept.FEW_TOKENS),
        ([peer("p"), peer("d", load=1, shares_cores=True)], DEFAULT, Kept.SHARED_CORES),
        ([peer("d")], DEFAULT, Kept.NO_PREFILL_POOL),
    ],
    ids=[
        "no store is needed",
        "a pull that is slower than computing still spares the streams",
        "but not behind a backlog",
        "a queue",
        "which the targets make worth waiting in",
        "a broken link",
        "cached",
        "streams on the same cores",
        "colocated",
    ],
)
def test_a_handoff_is_priced_and_a_prompt_that_is_kept_has_the_reason(workers, policy, reason):
    chosen = place(workers, FIRST, policy, Random(0))
    assert (chosen.hand_off, chosen.kept) == (reason is None, reason)


def test_a_prefix_is_pulled_from_whoever_has_most_of_it():
    workers = [peer("d"), peer("d2", cached=20, load=8), holder := peer("d3", cached=40, load=8)]
    chosen = place(workers, FIRST, DEFAULT, Random(0))
    assert (chosen.worker.address, chosen.holder, chosen.stored_tokens) == ("d", holder, 640)


def test_a_prompt_that_was_handed_back_half_done_is_still_handed_off():
    drained = replace(FIRST, holder=peer("p0", cached=10))
    chosen = place([peer("p"), peer("d", load=1)], drained, DEFAULT, Random(0))
    assert (chosen.hand_off, chosen.holder, chosen.stored_tokens) == (True, drained.holder, 160)


def test_a_handoff_waits_for_the_store_only_while_some_worker_cannot_pull():
    new = [peer(name, namespace="ns") for name in ("p", "d")]
    assert [place(each, FIRST, ALWAYS, Random(0)).lease for each in (new, [*new, worker("d2")])] == [True, False]


def test_an_answer_goes_on_only_with_the_weights_that_began_it():
    same, other = peer("d", load=7), peer("d2", model=Model("other", "ns2"))
    assert route([same, other], replace(LATER, model=same.model)) == "d"
    assert route([other], replace(LATER, model=same.model)) is None
    assert route([other], replace(FIRST, model=same.model)) == "d2"
    assert route([peer("p"), other], policy=ALWAYS) == "d2"


@pytest.mark.parametrize(
    ("giver", "taker", "gives"),
    [
        (peer("d", load=4, streams=4), peer("d2", is_newcomer=True, load=2), True),
        (peer("d", load=4, streams=4), peer("d2", is_newcomer=True, load=3), False),
        (peer("d", load=4, streams=4), peer("d2"), False),
        (peer("d", load=4, streams=4), peer("d2", is_newcomer=True, loading_tokens=1), False),
        (peer("d", load=4, streams=4, used_blocks=2000), peer("d2", is_newcomer=True), False),
        (peer("p", load=1, streams=1), peer("d", load=7), True),
        (peer("p", load=1, streams=1), peer("d", load=8), False),
        (worker("p", load=1, streams=1), worker("d"), False),
    ],
    ids=["a newcomer", "its share", "settled", "still pulling", "no room", "a prefill worker", "full", "no pulls"],
)
def test_who_gives_up_a_stream(giver, taker, gives):
    assert donors([giver, taker]) == [giver] * gives


def test_a_stream_moves_only_if_it_would_land_on_the_newcomer():
    giver, others = peer("d", load=6), [peer("p"), peer("d2", load=5)]
    newcomers = [peer("d3", is_newcomer=True, max_len=length) for length in (1200, 1199)]
    assert [would_help([giver, *others, each], giver, LATER, DEFAULT) for each in newcomers] == [True, False]


def test_under_any_policy_a_second_leg_goes_where_its_kv_can_follow():
    holder, cut_off = peer("p"), peer("d", unreachable=["p"])
    workers, demand = [holder, cut_off, peer("d2", given=9)], replace(LATER, holder=holder)
    assert route(workers, demand, Policy(name="round-robin")) == "d2"


def test_the_simple_policies_ignore_the_cache():
    workers = [worker("d", cached=62, load=2, given=5), worker("d2", load=1, given=9), worker("d3", load=7, given=1)]
    assert [route(workers, policy=Policy(name=name)) for name in ("least-loaded", "round-robin")] == ["d2", "d3"]


def test_nothing_is_lent_while_a_decode_worker_has_room():
    workers = [p, worker("d", load=8), worker("d2", given=1)]
    assert route(workers, LATER, Policy(name="round-robin")) == "d"


def test_one_system_prompt_for_all_still_spreads():
    workers, popularity, random, counts = (
        [worker(f"d{index}") for index in range(4)],
        Popularity(),
        Random(0),
        Counter(),
    )
    for request in range(100):
        keys = [*KEYS[:60], 1000 + request]
        demand = replace(FIRST, keys=keys, common_blocks=popularity.count(keys, now=request))
        chosen = place(workers, demand, DEFAULT, random).worker
        chosen.blocks.update(keys)
        chosen.given += 1
        counts[chosen] += 1
    assert list(counts.values()) == [25] * 4


def test_a_prefix_is_common_after_eight_uses_and_for_about_a_minute():
    popularity = Popularity()
    assert [popularity.count([1, 2, 100 + use], now=use) for use in range(10)] == [0] * 8 + [2, 2]
    assert [popularity.count([1, 2], now) for now in (35, 100)] == [2, 0]


def test_the_index_follows_stores_and_evictions():
    index = BlockIndex()
    for start in range(0, 50000, 100):
        index.update(range(start, start + 100), range(start - 5000, start - 4900))
    assert (len(index), index.match(range(44999, 45100)), index.match(range(49000, 51000))) == (5000, 0, 1000)
    assert {index.match(range(49000, 51000), guess=guess) for guess in (1, 999, 1000, 1001, 2000)} == {1000}
    assert index.match(range(44990, 45100), at_least=10) == 110


def test_the_context_limit_is_the_largest_decode_pools():
    assert context_limit([worker("p", max_len=900), worker("d", max_len=300), worker("d2", max_len=500)]) == 500


def test_a_prefill_worker_is_stranded_only_by_a_decode_pool_in_other_namespaces():
    odd = worker("p2", namespace="other")
    assert stranded([p, odd, d]) == [odd]
    assert stranded([p, odd]) == []


def test_a_hit_that_ends_inside_an_image_leaves_the_tower_to_a_prefill_worker():
    workers = [worker("p", cached=61), worker("d", cached=61, load=4)]
    assert route(workers, replace(FIRST, images=[(5, 970)])) == "d"
    assert route(workers, replace(FIRST, images=[(5, 980)])) == "p*"
