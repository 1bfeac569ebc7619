import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.core.errors import BatonError
from baton_bench.measurement import client_lag
from baton_bench.summary import Outcome, Targets, summarize


def answered(ttft, tpot, sent=0.0):
    last = sent + ttft + 2 * tpot
    return Outcome(
        sent=sent, first_token=sent + ttft, last_token=last, prompt_tokens=10, output_tokens=3, gaps=[tpot] * 2
    )


def test_failed_requests_count_against_goodput_and_are_grouped_by_cause():
    errors = ["HTTP 400: it has 900 tokens", "HTTP 500: it has 5 tokens", "HTTP 400: it has 1234 tokens"]
    failed = [Outcome(sent=1, last_token=10, error=error) for error in errors]
    summary = summarize([answered(1, 0.05), answered(3, 0.05, sent=2), *failed], Targets())
    assert (summary.completed, summary.failed, summary.duration) == (2, 3, 10)
    assert summary.errors == {errors[0]: 2, errors[1]: 1}
    assert (summary.request_throughput, summary.goodput, summary.share_met) == (0.2, 0.1, 0.2)
    assert summary.output_throughput == pytest.approx(0.6)
    assert (summary.ttft.p50, summary.ttft.max, summary.itl.p99) == (2, 3, 0.05)
    assert (summary.targets_met, summary.nearest_targets) == (False, None)


def test_the_nearest_targets_loosen_only_what_was_missed():
    outcomes = [answered(ttft, 0.05) for ttft in (1, 2, 3.001, 50)]
    summary = summarize(outcomes, Targets(target_share=0.75))
    assert summary.nearest_targets == Targets(target_ttft=3.01, target_share=0.75)


@settings(deadline=None)
@given(st.lists(st.tuples(st.floats(1e-3, 1e3), st.floats(1e-3, 10)), min_size=1, max_size=20), st.floats(0.01, 1))
def test_the_nearest_targets_are_met(times, share):
    outcomes, targets = [answered(*each) for each in times], Targets(target_e2el=5, target_share=share)
    summary = summarize(outcomes, targets)
    assert summarize(outcomes, summary.nearest_targets).targets_met
    assert summary.targets_met == (summary.nearest_targets == targets)


def test_vllms_goodput_is_in_milliseconds():
    assert Targets().with_goodput(["ttft:500", "e2el:4000"]) == Targets(target_ttft=0.5, target_e2el=4)
    with pytest.raises(BatonError, match="--goodput takes"):
        Targets().with_goodput(["itl:5"])


def test_a_client_has_not_kept_up_if_it_sent_or_read_late():
    assert client_lag([0.001], [0.002], median_ttft=0.1).kept_up
    assert not client_lag([0.2], [0.002], median_ttft=0.1).kept_up
    assert not client_lag([0.001], [0.2], median_ttft=0.1).kept_up
    assert client_lag([0.2], [0.002], median_ttft=30).kept_up
