"""The scheduler's steps under --target-tpot, on a made-up device whose costs it has to learn."""

from statistics import fmean, median

import pytest

from baton.engine.pace import FEWEST_TOKENS
from baton.engine.sequence import Samples
from tests.engine.test_scheduler import make_scheduler
from tests.support.engines import make_request
from tests.support.tiny import random_tokens

STEP, TOKEN, PAIR = 0.01, 1e-4, 2e-8


def run_prompts(target, streams=4, skipped=1 / 3, **config):
    """The prompt tokens and the seconds of each step over long prompts, less those from which it first learns."""
    config = {"token_budget": 2048, "max_len": 10**5, "num_blocks": 4000} | config
    scheduler, steps = make_scheduler(*(make_request([5], max_tokens=10**4) for _ in range(streams)), **config), []
    scheduler.pace.target = target
    for seed in range(6):
        scheduler.add(make_request(random_tokens(8000, seed), max_tokens=1))
    while len(scheduler.running + scheduler.waiting) > streams:
        chunks = scheduler.schedule()
        spans = [(chunk.start, chunk.end) for chunk in chunks]
        seconds = STEP + sum((end - start) * (TOKEN + PAIR * (start + end) / 2) for start, end in spans)
        scheduler.pace.record(spans, seconds)
        scheduler.pace.record_gaps(seconds)
        sampled = [chunk.sequence for chunk in chunks if chunk.samples]
        scheduler.apply(Samples(sampled, [5] * len(sampled)))
        steps.append((sum(end - start for start, end in spans) - streams, seconds))
    return steps[round(skipped * len(steps)) : -1]


@pytest.mark.parametrize("target", [0.02, 0.05, 0.1])
def test_steps_fill_the_target_and_do_not_pass_it_although_later_tokens_cost_more(target):
    seconds = [each for _, each in run_prompts(target)]
    assert 0.9 * target < fmean(seconds) <= target
    assert max(seconds) < 1.15 * target


def test_streams_that_have_just_begun_fall_behind_by_only_part_of_a_token():
    late = [seconds / 0.1 - 1 for _, seconds in run_prompts(0.1, skipped=0)]
    assert max(sum(late[start : start + 20]) for start in range(2, 20)) < 0.3


def test_a_prompt_gets_on_however_little_time_the_streams_leave():
    assert median(tokens for tokens, _ in run_prompts(0.0107, streams=7)) == FEWEST_TOKENS + 1  # its own


def test_a_target_that_no_step_could_meet_does_not_starve_prompts():
    assert fmean(seconds for _, seconds in run_prompts(0.001)) == pytest.approx(2 * STEP, rel=0.15)


def test_the_token_budget_still_caps_a_step():
    assert max(tokens for tokens, _ in run_prompts(1, token_budget=100)) == 96


def test_with_no_streams_time_does_not_count():
    assert {tokens for tokens, _ in run_prompts(0.02, streams=0)} == {2048}
