"""The search for a rate, on a queue that takes 0.1 s for a request."""

import math

import pytest

from baton_bench.summary import Outcome, Targets, summarize
from baton_bench.sweep.run import conclusion, doubts, trial_workload
from baton_bench.sweep.search import bracket, sweep
from baton_bench.workload import WorkloadConfig, load_workload

TARGETS = Targets(target_ttft=0.4)
EVEN = WorkloadConfig(request_rate=1, burstiness=math.inf)
REQUESTS = load_workload(EVEN, len, 20_000)


def queue(targets=TARGETS, seconds=30, longest_wait=math.inf):
    def measure(rate):
        outcomes, free_at = [], 0.0
        for item in trial_workload(REQUESTS, rate, EVEN, seconds).items:
            if free_at - item.arrival > longest_wait:
                outcomes.append(Outcome(sent=item.arrival, error="HTTP 429"))
            else:
                free_at = max(free_at, item.arrival) + 0.1
                outcomes.append(Outcome(sent=item.arrival, first_token=free_at, last_token=free_at, output_tokens=1))
        return summarize(outcomes, targets)

    return measure


@pytest.mark.parametrize("seconds", [30, 0.01], ids=["long", "100 requests"])
@pytest.mark.parametrize("start", [None, 0.5, 400])
def test_it_finds_the_capacity_from_any_start(start, seconds):
    trials = sweep(queue(seconds=seconds), TARGETS, 14, start)
    met, missed = bracket(trials)
    assert 9.6 < met.rate < 10.4
    assert missed.rate <= 1.05 * met.rate
    assert min(trial.rate for trial in trials) <= 0.7 * met.rate or len(trials) == 14
    assert len({trial.rate for trial in trials}) == len(trials)
    assert f"is {met.rate:g} requests/s" in conclusion(trials, TARGETS)[0]
    assert not doubts(trials)


def test_a_server_that_refuses_what_it_cannot_take_is_followed_down():
    trials = sweep(queue(longest_wait=0.2), TARGETS, 14, 100)
    assert 10.5 < bracket(trials)[0].rate < 11.3  # a tenth may fail
    assert "failed: HTTP 429" in "\n".join(conclusion(trials, TARGETS))


def test_it_goes_on_down_while_more_requests_meet_the_targets_though_the_slowest_are_no_faster():
    def measure(rate):
        ends = [(index / rate, index / rate + (0.8 if index < 10 * rate else 0.1)) for index in range(100)]
        return summarize([Outcome(sent=sent, first_token=end, last_token=end) for sent, end in ends], TARGETS)

    assert 0.95 <= bracket(sweep(measure, TARGETS, 14, 8))[0].rate <= 1


def test_it_gives_up_soon_on_targets_that_no_rate_meets():
    trials = sweep(queue(targets := Targets(target_ttft=0.05)), targets, 14)
    assert len(trials) == 3
    text = "\n".join(conclusion(trials, targets))
    assert "No rate that was tried met" in text
    assert "The nearest that are met: --target-ttft 0.1" in text


def test_trials_too_short_to_miss_the_targets_are_doubted():
    trials = sweep(queue(targets := Targets(target_ttft=60), seconds=0.01), targets, 14)
    assert "No rate that was tried missed" in conclusion(trials, targets)[1]
    assert "completed only 10.0 a second" in doubts(trials)[0]


def test_it_keeps_to_its_number_of_trials():
    assert len(sweep(queue(), TARGETS, 3)) == 3


def test_it_ends_when_the_server_has_gone():
    servers = iter([queue(), queue(longest_wait=-math.inf)])
    trials = sweep(lambda rate: next(servers)(rate), TARGETS, 14, 5)
    assert bracket(trials)[0].rate == 5
    assert "every request failed" in doubts(trials)[0]


@pytest.mark.parametrize(
    ("rate", "num_prompts", "count"),
    [(math.inf, None, 100), (1, None, 100), (20, None, 600), (900, None, 10_000), (20, 7, 7)],
)
def test_a_trials_requests(rate, num_prompts, count):
    workload = trial_workload(REQUESTS, rate, WorkloadConfig(num_prompts=num_prompts), 30)
    assert (len(workload.items), workload.request_rate) == (count, pytest.approx(rate))
