import random
from dataclasses import replace

import pytest

from baton.core.step_cost import Shape
from baton_bench.summary import Targets
from baton_bench.workload import Item, Workload
from baton_planner.choice import choose_fleets
from baton_planner.config import FleetChoice, HardwareConfig, Tuning
from baton_planner.fleet import Fleet
from baton_planner.setup import make_setup
from baton_planner.sim.router import REFUSED, TOO_LONG
from benchmarks.plan_placement import pooled_hit_rate
from tests.plan.support import LLAMA, made_up, on_cpu, on_gpu, run

ONE, PAIR = Fleet(0, 1), Fleet(1, 1, store_gib=64)


def times(result):
    return [time for each in sorted(result.outcomes, key=lambda each: each.sent) for time in (each.ttft, each.e2el)]


def test_a_lone_request_takes_as_long_as_its_steps():
    cost = (setup := on_cpu()).kinds[1].cost
    [outcome] = run(setup, ONE, Workload((Item(0, 300, 40),))).outcomes
    assert outcome.ttft == pytest.approx(cost(Shape.of([(0, 256)], 0)) + cost(Shape.of([(256, 300)], 1)))
    assert outcome.e2el - outcome.ttft == pytest.approx(sum(cost(Shape(1, 1, 301 + n, 0)) for n in range(39)))


@pytest.mark.parametrize("block_size", [16, 512])
@pytest.mark.parametrize(("transfer", "trips"), [("auto", 1), ("store", 2)])
def test_a_handoff_takes_a_pull_or_a_save_and_a_load_and_then_the_last_partial_block(block_size, transfer, trips):
    setup, fleet = on_gpu(network_gbps=50, kv_transfer=transfer, min_handoff_tokens=0), Fleet(1, 1, store_gib=trips - 1)
    [outcome] = run(setup, fleet, Workload((Item(0, 512 + 100, 2),)), block_size=block_size).outcomes
    moved = 612 // block_size * block_size * setup.kv_bytes / setup.network_bytes_per_second + setup.network_latency
    assert outcome.tpot == pytest.approx(trips * moved + setup.kinds[1].cost(Shape.of([(608, 613)], 1)))


def test_only_a_long_prompts_last_chunk_travels_after_its_first_token():
    setup = on_gpu(network_gbps=100, min_handoff_tokens=0)
    short, long = (run(setup, Fleet(1, 1), Workload((Item(0, n, 2),))).outcomes[0].tpot for n in (1024, 32768))
    assert long == pytest.approx(short, rel=0.2)


def test_links_are_priced_by_rank_and_by_host():
    def gap(size, **hardware):
        setup = make_setup(LLAMA, HardwareConfig(gpu="h100", network_gbps=1, **hardware), Tuning(min_handoff_tokens=0))
        return run(setup, Fleet(1, 1, size, size), Workload((Item(0, 1000, 2),))).outcomes[0].tpot

    assert [gap(4), gap(4, host_gbps=2, gpus_per_host=4)] == pytest.approx([gap(1) / 4, gap(1) / 2], rel=0.02)


@pytest.mark.parametrize(
    ("setup", "fleet", "workload", "preempts"),
    [
        (on_cpu(), ONE, made_up(30, 200, 60, 1), False),
        (on_cpu(num_gpu_blocks_override=40), ONE, made_up(30, 100, 150, 1), True),
        (on_cpu(), PAIR, made_up(30, 300, 60, 0.7), False),
        (on_gpu(max_num_seqs=4), Fleet(0, 3), made_up(60, 2000, 100, 12, random_prefix_len=500), False),
        (on_gpu(num_gpu_blocks_override=60), ONE, made_up(40, 100, 300, 4), True),
        (on_gpu(), Fleet(1, 2, store_gib=64), made_up(60, 2000, 100, 8), False),
    ],
)
def test_jumping_over_steady_steps_changes_no_time(setup, fleet, workload, preempts):
    jumped, stepped = (run(setup, fleet, workload, jumps=jumps) for jumps in (True, False))
    assert times(jumped) == pytest.approx(times(stepped), rel=1e-6)
    assert (jumped.preemptions, jumped.hit_rate) == (stepped.preemptions, stepped.hit_rate)
    assert bool(jumped.preemptions) == preempts


def test_large_blocks_change_little():
    workload = made_up(150, 8000, 200, 4, random_prefix_len=1024)
    exact, coarse = (run(on_gpu(), Fleet(2, 1, store_gib=64), workload, block_size=size).summary for size in (16, 512))
    assert (coarse.ttft.mean, coarse.tpot.mean) == pytest.approx((exact.ttft.mean, exact.tpot.mean), rel=0.05)
    assert coarse.cached_tokens == exact.cached_tokens > 0


def test_requests_that_are_too_long_or_refused_are_counted():
    items = (Item(0, 990, 11), *[Item(0, 990, 10)] * 9)
    summary = run(on_gpu(max_model_len=1000, max_num_seqs=2, max_queued_requests=3), ONE, Workload(items)).summary
    assert (summary.completed, summary.errors, summary.share_met) == (5, {REFUSED: 4, TOO_LONG: 1}, 0.5)


def test_kv_that_the_store_loses_is_computed_again_and_a_slow_link_loses_none():
    workload = made_up(30, 6000, 20, 4)
    sound, small, slow = (
        run(on_gpu(network_gbps=gbps, min_handoff_tokens=0, kv_transfer=way), replace(PAIR, store_gib=gib), workload)
        for gbps, gib, way in ((200, 64, "store"), (200, 0.25, "store"), (2, 0, "auto"))
    )
    assert (sound.handoffs, sound.recomputed_tokens) == (slow.handoffs, slow.recomputed_tokens) == (30, 0)
    assert small.recomputed_tokens > sound.summary.prompt_tokens / 2
    assert small.summary.output_tokens == sound.summary.output_tokens


def test_the_router_stops_handing_off_over_a_network_that_is_slower_than_computing():
    assert run(on_gpu(network_gbps=5), PAIR, made_up(30, 2000, 20, 1)).handoffs < 10


def chats(count, turns):
    chance, items = random.Random(0), []
    for turn in range(turns):
        for chat in chance.sample(range(count), count):
            ids = (0, *(1 + chat * 100 + block for block in range(2 * turn + 2)))
            items.append(Item(len(items) / 8, 512 * len(ids) + 50, 30, prefix_ids=ids))
    return Workload(tuple(items))


def test_prefix_aware_placement_nears_a_pooled_cache_and_a_store_or_pulls_do_so_for_any_policy():
    workload, fleet = chats(60, 5), Fleet(0, 8)
    pooled = pooled_hit_rate(workload, 8 * 64_000)

    def hit_rate(policy, fleet, transfer="store"):
        setup = on_gpu(num_gpu_blocks_override=4000, routing_policy=policy, kv_transfer=transfer)
        return run(setup, fleet, workload, block_size=512).hit_rate

    assert hit_rate("round-robin", fleet, "auto") > 0.9 * pooled
    assert hit_rate("round-robin", fleet) < 0.6 * pooled < 0.9 * pooled < hit_rate("prefix-aware", fleet) <= pooled
    assert hit_rate("round-robin", replace(fleet, store_gib=64)) > 0.9 * pooled


def test_workers_on_one_machine_slow_each_other_only_while_both_are_busy():
    lone, both = Workload((Item(0, 200, 20),)), Workload((Item(0, 200, 20),) * 2)
    alone, beside_idle, beside_busy = (
        run(on_cpu(local=True), Fleet(0, workers), load).summary.duration
        for workers, load in ((1, lone), (2, lone), (2, both))
    )
    assert run(on_cpu(), Fleet(0, 2), both).summary.duration < alone == beside_idle
    assert 1.9 * alone < beside_busy < 2 * alone


def test_workers_on_one_machine_take_turns_step_by_step():
    first, second = run(on_cpu(local=True), Fleet(0, 2), Workload((Item(0, 20, 200),) * 2)).outcomes
    assert second.last_token - first.last_token == pytest.approx(first.tpot / 2, rel=0.05)


@pytest.mark.parametrize(("local", "added"), [(True, 64 * 360 * 1024 / 0.25e9), (False, 0)])
def test_saves_take_time_from_steps_only_on_a_shared_machine(local, added):
    workload = Workload((Item(0, 1024, 2),))
    without, saving = (run(on_cpu(local), Fleet(0, 1, store_gib=gib), workload).summary.duration for gib in (0, 1))
    assert saving - without == pytest.approx(added)


def test_the_autoscaler_follows_a_mix_that_shifts_and_loses_no_token():
    documents, answers = made_up(450, 8000, 20, 1.5).items, made_up(900, 200, 2500, 1.5).items
    workload = Workload((*documents, *(replace(each, arrival=300 + each.arrival) for each in answers)))
    setup, choice = on_gpu("l40s", max_num_seqs=64), FleetChoice(prefill=3, decode=3, gpu_budget=6)
    quick = replace(choice, autoscale=True, autoscale_period=5, scale_down_delay=30, start_seconds=10)
    fixed, scaled = (run(setup, choose_fleets(each, setup, Targets()), workload) for each in (choice, quick))
    counts = [tuple(each.values()) for _, each in scaled.history]
    assert (3, 1) in counts
    last = [each for time, each in scaled.history if time < workload.duration][-1]
    assert last["prefill"] == 1 < last["decode"]
    assert scaled.summary.output_tokens == sum(each.output_tokens for each in workload.items)
    assert fixed.gpu_hours == pytest.approx(6 * fixed.summary.duration / 3600)
    assert scaled.meets_targets
    assert scaled.gpu_hours < 0.8 * fixed.gpu_hours


def test_it_gives_up_only_when_the_targets_are_out_of_reach():
    workload, setup = made_up(100, 4000, 10, 7), on_gpu()
    share = run(setup, ONE, workload, Targets(target_ttft=0.5)).summary.share_met
    just, beyond = (
        run(setup, ONE, workload, Targets(target_ttft=0.5, target_share=each), gives_up=True) for each in (share, 1)
    )
    assert 0 < share < 0.95
    assert (just.meets_targets, beyond.is_whole, beyond.meets_targets) == (True, False, False)
