"""The autoscaler's pure part, run against a model of a fleet in which loads are fluids."""

import itertools
import random
from dataclasses import replace

import pytest

from baton import BatonError
from baton_router.scaling.config import ROLES, ScalingConfig
from baton_router.scaling.memory import Memory, observe
from baton_router.scaling.need import decode_need, extend_curve, prefill_need, return_loans
from baton_router.scaling.policy import decide
from baton_router.scaling.roles import Member, choose_replicas, choose_roles, present_counts
from baton_router.scaling.snapshot import Pool, Reason, Work

PERIOD, START_SECONDS = 15, 180
PROMPT, SECONDS_PER_TOKEN = 1000, 1e-4
# One worker's load: prompt tokens a second at 85% busy, and streams whose step of 20 ms + 2 ms each meets the target.
PREFILL_UNIT, DECODE_UNIT = 8500, 40


def prefill_work(tokens, **more):
    counts = {"prompt_tokens": tokens, "generated_tokens": tokens / PROMPT}
    return Work(**{"seconds": PERIOD, "seconds_per_token": SECONDS_PER_TOKEN} | counts | more)


def decode_work(streams, floor=0.02, **more):
    busy = {"seconds": PERIOD, "busy_seconds": PERIOD * bool(streams), "running_seconds": PERIOD * streams}
    return Work(**busy | {"generated_tokens": PERIOD * streams / (floor + 0.002 * streams), "max_num_seqs": 256} | more)


class Model:
    def __init__(self, prefill, decode, gpus=(1, 1), can_swap=False, **settings):
        self.can_swap = can_swap
        self.config, self.gpus = ScalingConfig(**{"gpu_budget": 16} | settings), dict(zip(ROLES, gpus, strict=True))
        self.ready_at = {"prefill": [0] * prefill, "decode": [0] * decode}
        self.memory, self.now, self.backlog, self.changes, self.last = Memory(), 0, 0, [], None

    @property
    def counts(self):
        return tuple(len(self.ready_at[role]) for role in ROLES)

    def run(self, minutes, load, noise=0.0, seed=0):
        """`load` is in workers' worth, or a function of the time that gives that."""
        chance = random.Random(seed)
        for _ in range(minutes * 60 // PERIOD):
            self.now += PERIOD
            self._step(
                *(max(0, each * chance.gauss(1, noise)) for each in (load(self.now) if callable(load) else load))
            )
        return self

    def _step(self, prefill_load, decode_load):
        ready = {role: sum(at <= self.now for at in times) for role, times in self.ready_at.items()}
        n, m, before = ready["prefill"], ready["decode"], self.backlog
        offered = before + prefill_load * PREFILL_UNIT * PERIOD
        computed = min(offered, n * PERIOD / SECONDS_PER_TOKEN)
        self.backlog = min(offered - computed, 256 * PROMPT)  # the router turns the rest away
        queues = {"queued_tokens": self.backlog / max(1, n), "queue_growth": (self.backlog - before) / max(1, n)}
        work = {
            "prefill": [prefill_work(computed / n, **queues) for _ in range(n)],
            "decode": [decode_work(decode_load * DECODE_UNIT / m) for _ in range(m)],
        }
        pools = {
            role: Pool(
                replicas=len(times),
                ready=ready[role],
                gpus_per_worker=self.gpus[role],
                can_swap=self.can_swap,
                work=work[role],
            )
            for role, times in self.ready_at.items()
        }
        self.memory = observe(self.memory, pools, self.config, self.now)
        self.last, old = decide(self.memory, pools, self.config), self.counts
        spare = [at for role, count in self.last.counts.items() for at in self.ready_at[role][count:]] * self.can_swap
        for role, count in self.last.counts.items():
            self.ready_at[role] = (self.ready_at[role] + spare + [self.now + START_SECONDS] * count)[:count]
        if self.counts != old:
            self.changes.append((self.now, self.counts, self.last.reason))


@pytest.mark.parametrize("can_swap", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_a_steady_load_changes_nothing(seed, can_swap):
    assert Model(3, 4, can_swap=can_swap).run(120, (2.5, 3.5), noise=0.1, seed=seed).changes == []


@pytest.mark.parametrize(("tokens_a_second", "workers"), [(600, 2), (1000, 3), (1400, 4), (2300, 6)])
def test_nor_do_steady_arrivals_whose_streams_would_last_longer_on_fewer_workers(tokens_a_second, workers):
    model, streams = Model(1, workers), 1.0

    def load(_):
        nonlocal streams
        ready = sum(at <= model.now for at in model.ready_at["decode"])
        for _ in range(PERIOD):  # answers have 300 tokens
            streams += (tokens_a_second - streams / (0.02 + 0.002 * streams / ready)) / 300
        return 0.5, streams / DECODE_UNIT

    assert model.run(120, load).changes == []


def test_a_pool_grows_to_its_load_and_does_not_ask_again_while_workers_start():
    model = Model(2, 2).run(10, (1.5, 1.5)).run(30, (1.5, 3.5))
    assert [(counts, reason) for _, counts, reason in model.changes] == [((2, 4), Reason.GROWN)]


def test_a_brief_spike_starts_nothing():
    assert Model(2, 2).run(20, lambda now: (1.5, 6 if 600 <= now < 630 else 1.5)).changes == []


def test_a_need_that_climbs_steeply_counts_at_once():
    model = Model(1, 2).run(10, (0.5, 1)).run(1, lambda now: (0.5, 1.3 ** ((now - 600) / PERIOD)))
    assert model.changes[0] == (600 + 3 * PERIOD, (1, 3), Reason.GROWN)


def test_on_a_ramp_a_worker_is_ready_by_the_time_that_it_is_needed():
    def load(now):
        return 2 + now / 600, 0.5

    model = Model(3, 1).run(40, load)
    assert len(model.changes) >= 3
    for at, (prefill, _), _ in model.changes:
        assert prefill - 1.3 < load(at + START_SECONDS)[0] < 1.05 * (prefill - 1) + 0.2


def test_a_pool_shrinks_late_and_a_quarter_at_a_time():
    model = Model(1, 8, min_decode=2).run(60, (0, 0))
    assert [counts[1] for _, counts, _ in model.changes] == [6, 4, 3, 2]
    times = [0, *(at for at, _, _ in model.changes)]
    assert min(later - earlier for earlier, later in itertools.pairwise(times)) >= model.config.scale_down_delay


def test_with_the_budget_spent_gpus_move_to_the_pool_that_is_worse_off_and_back():
    model = Model(2, 2, gpu_budget=4, scale_down_delay=3600).run(20, (3.5, 0.8))
    assert (model.counts, model.last.reason) == ((3, 1), Reason.CAPPED)
    assert model.run(20, (0.5, 3)).counts == (1, 3)
    assert [reason for *_, reason in model.changes] == [Reason.MOVED] * 3


def test_like_workers_change_their_role_before_any_is_started():
    model = Model(4, 2, can_swap=True).run(10, (3.6, 1.8)).run(30, (1.8, 3.6))
    assert [(counts, reason) for _, counts, reason in model.changes] == [((2, 4), Reason.MOVED)]


def test_the_prefill_pool_goes_only_if_min_prefill_allows_and_the_decision_says_why():
    assert Model(2, 2, can_swap=True).run(30, (0.3, 0.3)).counts == (1, 1)
    model = Model(2, 2, can_swap=True, min_prefill=0).run(1, (0.3, 0.3))
    assert model.counts == (0, 4)
    assert "that do both" in model.last.detail


def test_only_a_change_of_the_total_starts_or_stops_a_worker():
    def counts(prefill, decode):
        return {"prefill": prefill, "decode": decode}

    members = [Member(f"{role[0]}{index}", role, role) for index in range(3) for role in ROLES]
    assert choose_replicas(counts(1, 5), counts(3, 3)) == counts(3, 3)
    assert [choose_replicas(counts(1, n), counts(3, 3)) for n in (4, 6)] == [counts(2, 3), counts(3, 4)]
    roles = choose_roles(counts(1, 5), counts(3, 3), members)
    assert [name for name, role in roles.items() if role == "prefill"] == ["p2"]
    members = [replace(each, role=roles[each.name]) for each in members]
    assert present_counts(counts(3, 4), members) == counts(1, 6)
    assert choose_roles(counts(1, 5), counts(3, 3), members[::-1]) == roles  # whoever is emptiest now
    while_one_starts = [Member("p0", "prefill", "prefill"), Member("d0", "decode", "decode")]
    assert choose_roles(counts(1, 2), counts(2, 1), while_one_starts) == {"p0": "prefill", "d0": "decode"}


def test_a_large_worker_takes_the_gpus_of_several_small_ones():
    model = Model(6, 1, gpus=(1, 4), gpu_budget=10, scale_down_delay=3600).run(10, (1.5, 1.8))
    assert [(counts, reason) for _, counts, reason in model.changes] == [((2, 2), Reason.MOVED)]


@pytest.mark.parametrize("seed", range(40))
def test_any_fleet_keeps_its_limits_and_comes_to_rest(seed):
    chance = random.Random(seed)
    gpus, budget, most = (chance.randint(1, 2), chance.randint(1, 2)), chance.randint(4, 12), chance.randint(2, 9)
    can_swap = gpus[0] == gpus[1] and seed % 4 > 0
    model = Model(chance.randint(0, 8), chance.randint(0, 8), gpus, can_swap, gpu_budget=budget, max_decode=most)
    model.run(120, (chance.uniform(0, 6), chance.uniform(0, 6)))
    for prefill, decode in [model.counts, *(counts for _, counts, _ in model.changes)]:
        assert prefill >= 1 <= decode <= most
        assert prefill * gpus[0] + decode * gpus[1] <= budget
    assert [change for change in model.changes if change[0] > 3600] == []


def test_after_a_change_by_hand_not_even_the_limits_apply_until_the_hold_ends():
    model = Model(9, 0, gpu_budget=4)
    model.memory = replace(model.memory, held_until=600)
    assert (model.run(9, (1, 1)).changes, model.last.reason) == ([], Reason.MANUAL)
    assert model.run(1, (1, 1)).changes == [(600, (3, 1), Reason.LIMITS)]


def test_a_tighter_target_for_the_first_token_needs_more_workers_up_to_a_point():
    needs = [prefill_need([prefill_work(5000 * PERIOD)], target) for target in (10, 0.5, 0.05, 0.001)]
    assert needs == pytest.approx([0.5 / 0.85, 0.5 / (1 - 0.2303 / 0.5), 0.5 / 0.4, 0.5 / 0.4], rel=1e-3)


def test_a_larger_prefill_pool_may_be_busier():
    needs = [prefill_need([prefill_work(5000 * PERIOD)] * workers, 0.5) for workers in (2, 8, 200)]
    spare = 0.2303 / (0.5 - 0.2303)
    assert needs == pytest.approx([1 + spare, 4 + 2 * spare, 100 / 0.85], rel=1e-3)


def test_prompts_that_decode_workers_take_from_a_saturated_pool_are_that_pools_load():
    full = round(PERIOD / SECONDS_PER_TOKEN)
    lent = decode_work(1, prompt_tokens=full, seconds_per_token=SECONDS_PER_TOKEN, generated_tokens=300)
    prefill, decode = return_loans([prefill_work(full)], [lent, lent])
    assert (prefill_need(prefill, 10), decode_need(decode, {}, 0.01)) == pytest.approx((3 / 0.85, 0))
    assert return_loans([prefill_work(full / 2)], [lent]) == ([prefill_work(full / 2)], [lent])


def test_a_gap_in_the_measurements_is_no_proof_that_a_pool_was_too_large():
    model = Model(1, 4).run(10, (0.5, 3.5))
    model.now += 600
    assert model.run(4, (0.5, 0.5)).changes == []


def test_decode_is_bounded_by_its_step_or_max_num_seqs_or_its_blocks():
    curve = extend_curve({}, [decode_work(10), decode_work(30)])
    assert decode_need([decode_work(30)], curve, 0.1) == pytest.approx(
        (30 / 0.08) / (DECODE_UNIT / 0.1)
    )  # by tokens a second
    assert decode_need([decode_work(30, max_num_seqs=30, waiting_seconds=4 * PERIOD)], curve, 0.1) == pytest.approx(
        34 / 25.5
    )
    assert decode_need([decode_work(30, blocks=100, block_seconds=100 * PERIOD)], curve, 0.1) == pytest.approx(1 / 0.7)


def test_a_target_that_no_worker_could_meet_does_not_take_the_whole_budget():
    curve = extend_curve({}, [decode_work(10, floor=0.2), decode_work(30, floor=0.2)])
    assert decode_need([decode_work(30, floor=0.2)], curve, 0.1) == pytest.approx(30 / 25)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"target_ttft": 0}, "--target-ttft"),
        ({"target_tpot": float("nan")}, "--target-tpot"),
        ({"min_decode": 3, "max_decode": 2}, "--max-decode"),
        ({}, "needs --gpu-budget"),
        ({"gpu_budget": 4}, "--gpu-budget is 4, but --min-prefill and --min-decode take 5"),
    ],
)
def test_impossible_settings_are_named(settings, named):
    with pytest.raises(BatonError, match=named):
        ScalingConfig(**settings).check_budget({"prefill": 1, "decode": 4})
