"""The search, on a queue whose speed depends on the limits."""

import pytest

from baton_bench.summary import Outcome, Targets, summarize
from baton_bench.sweep.search import SearchOver
from baton_bench.tune.run import conclusion
from baton_bench.tune.search import Limits, best_trial, search
from baton_bench.workload import WorkloadConfig, load_workload

START = Limits(None, 256)


def queue(targets, service_seconds, tpot=lambda limits: 0.01):
    def measure(limits, rate):
        outcomes, free_at = [], 0.0
        for item in load_workload(WorkloadConfig(num_prompts=200, request_rate=rate), len).items:
            free_at = max(free_at, item.arrival) + service_seconds(limits)
            outcomes.append(
                Outcome(sent=item.arrival, first_token=free_at, last_token=free_at + tpot(limits), output_tokens=2)
            )
        return summarize(outcomes, targets)

    return measure


def run(measure, targets, max_trials=14):
    trials = search(measure, targets, START, 256, max_trials)
    assert len(trials) <= max_trials
    assert len({(trial.limits, trial.rate) for trial in trials}) == len(trials)
    return best_trial(trials, targets)


@pytest.mark.parametrize("fastest", [64, None, 1024])
def test_it_finds_the_fastest_budget_and_nearly_its_highest_rate(fastest):
    def service_seconds(limits):
        ratio = (limits.max_num_batched_tokens or 256) / (fastest or 256)
        return 0.1 * max(ratio, 1 / ratio) ** 0.5

    best = run(measure := queue(targets := Targets(target_ttft=0.4), service_seconds), targets)
    assert best.limits == Limits(fastest, 256)
    assert best.summary.targets_met
    assert not measure(best.limits, 1.25 * best.rate).targets_met


def test_it_lowers_max_num_seqs_when_only_that_meets_the_targets():
    measure = queue(targets := Targets(), lambda _: 0.1, tpot=lambda limits: 0.05 if limits.max_num_seqs <= 8 else 0.2)
    best = run(measure, targets)
    assert best.summary.targets_met
    assert conclusion(best, targets)[-1].strip() == f"--max-num-seqs {best.limits.max_num_seqs}"


def test_targets_that_cannot_be_met_are_told_with_the_nearest_that_can():
    best = run(queue(targets := Targets(target_ttft=0.05), lambda _: 0.1), targets)
    text = "\n".join(conclusion(best, targets))
    assert "No trial met --target-ttft 0.05" in text
    assert "The nearest that are met: --target-ttft 0.1" in text


def test_a_search_that_is_ended_keeps_its_trials():
    measure = queue(targets := Targets(), lambda _: 0.1)

    def until_the_first_restart(limits, rate):
        if limits != START:
            raise SearchOver
        return measure(limits, rate)

    assert run(until_the_first_restart, targets).summary.targets_met
