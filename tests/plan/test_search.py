import itertools
from types import SimpleNamespace

import pytest

from baton_bench.summary import Targets
from baton_planner.fleet import Fleet
from baton_planner.search import Space, _fewest, search
from baton_planner.sim.replay import replay
from baton_planner.sim.traffic import make_traffic
from tests.plan.support import made_up, on_cpu, on_gpu, run

SETUP = on_gpu("a100")


def plan_for(workload, targets, budget, sizes=(1,), store_gib=None, setup=SETUP, **more):
    traffic = make_traffic(workload)

    def simulate(fleet, *, gives_up, prompts_only=False, slowdown=1, targets=targets):
        own = traffic.without_answers() if prompts_only else traffic
        return replay(setup, fleet, own.slowed(slowdown), targets, gives_up=gives_up)

    return search(
        simulate, Space(budget=budget, prefill_sizes=sizes, decode_sizes=sizes, store_gib=store_gib, **more), targets
    )


@pytest.mark.parametrize("is_near", [False, True])
def test_the_fewest_workers_are_found_in_few_trials(is_near):
    for most, needed in itertools.product((0, 1, 2, 7, 64), range(1, 67)):
        tried = set()

        def trial(count, needed=needed, tried=tried):
            tried.add(count)
            return SimpleNamespace(meets_targets=count >= needed, count=count, peak_requests=99)

        found = _fewest(trial, most, is_near=is_near)
        assert (found and found.count) == (needed if needed <= most else None)
        assert len(tried) <= 12
        assert tried <= {*range(1, most + 1)}


def test_two_pools_win_under_a_tight_token_target_and_no_smaller_fleet_would_do():
    setup, workload, targets = on_cpu(), made_up(30, 512, 30, 1.5), Targets(target_tpot=0.025)
    plan = plan_for(workload, targets, 16, store_gib=0, setup=setup)
    gpus = plan.best.fleet.gpus
    assert plan.best is plan.disaggregated
    assert plan.best.meets_targets
    assert gpus < plan.colocated.fleet.gpus
    smaller = [Fleet(prefill, gpus - 1 - prefill) for prefill in range(gpus - 1)]
    assert not any(run(setup, fleet, workload, targets, gives_up=True).meets_targets for fleet in smaller)


def test_a_colocated_fleet_is_tried_with_each_fixed_chunk():
    plan = plan_for(made_up(40, 4000, 50, 7), Targets(target_tpot=0.03), 8, chunks=(256, 512))
    assert {each.fleet.chunk for each in plan.trials if not each.fleet.prefill} == {None, 256, 512}
    assert all(each.missed for each in plan.trials if not each.meets_targets)


def test_a_target_for_the_longest_gap_shortens_the_steps():
    workload, loose, tight = made_up(40, 4000, 50, 1), Targets(), Targets(target_max_itl=0.04)
    free, held = (run(SETUP, Fleet(0, 1), workload, each).summary for each in (loose, tight))
    assert held.max_itl.p90 < 0.04 < free.max_itl.p90


def test_colocated_wins_a_light_load():
    plan = plan_for(made_up(30, 500, 20, 1), Targets(), 8)
    assert (plan.best.fleet, plan.disaggregated.fleet.gpus) == (Fleet(0, 1, store_gib=1), 2)


def test_a_target_that_one_gpu_cannot_reach_takes_a_split():
    plan = plan_for(
        made_up(20, 500, 20, 1), Targets(target_tpot=0.009), 8, sizes=(1, 2, 4), store_gib=0, needs_store=True
    )
    assert (plan.best.fleet, plan.disaggregated) == (Fleet(0, 1, decode_gpus=2), None)


def test_a_target_that_no_fleet_can_reach_does_not_spend_the_budget():
    plan = plan_for(made_up(10, 500, 20, 1), Targets(target_ttft=0.001), 64)
    assert not plan.best.meets_targets
    assert all(each.fleet.gpus <= 8 and each.fleet.store_gib == 1 for each in (plan.colocated, plan.disaggregated))


def test_what_the_budget_cannot_carry_comes_with_targets_and_a_load_that_it_can():
    workload = made_up(60, 4000, 20, 20)
    plan = plan_for(workload, Targets(), 2)
    assert not (plan.colocated.meets_targets or plan.disaggregated.meets_targets)
    assert run(SETUP, plan.best.fleet, workload, plan.best.summary.nearest_targets).meets_targets
    assert run(SETUP, plan.best.fleet, made_up(60, 4000, 20, 20 * plan.load_share)).meets_targets
    assert not run(SETUP, plan.best.fleet, made_up(60, 4000, 20, 30 * plan.load_share)).meets_targets
