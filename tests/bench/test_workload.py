import math
import statistics
from itertools import pairwise

import pytest

from baton.core.errors import BatonError
from baton_bench.prompts import Lexicon, Prompts, load_tokenizer
from baton_bench.workload import Item, WorkloadConfig, load_workload
from tests.bench.test_readers import MOONCAKE


def load(**settings):
    return load_workload(WorkloadConfig(**settings), len)


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2), (math.inf, 0)])
def test_arrivals_have_the_rate_and_the_burstiness_asked_for(burstiness, variation):
    workload = load(num_prompts=3000, request_rate=5, burstiness=burstiness)
    gaps = [after.arrival - before.arrival for before, after in pairwise(workload.items)]
    assert workload.request_rate == pytest.approx(5)
    assert statistics.stdev(gaps) / statistics.mean(gaps) == pytest.approx(variation, abs=0.15)


def test_bursts_arrive_together():
    workload = load(num_prompts=5, request_rate=4, burst_size=2, burstiness=math.inf)
    assert [item.arrival for item in workload.items] == [0, 0, 0.5, 0.5, 1]


def test_the_seed_fixes_lengths_and_arrivals():
    settings = {"request_rate": 2, "random_input_len": 100, "random_range_ratio": 0.1, "random_prefix_len": 7}
    assert load(**settings) == load(**settings) != load(**settings, seed=1)
    assert {item.prompt_tokens for item in load(**settings, num_prompts=500).items} == set(range(97, 118))


def test_a_replay_can_be_sped_up_and_cut(tmp_path):
    (trace := tmp_path / "m.jsonl").write_text(MOONCAKE)
    items = load(dataset_path=str(trace), time_scale=0.5, max_input_len=700, max_output_len=10).items
    assert items == (Item(0, 700, 10, prefix_ids=(0, 1)), Item(0.75, 600, 7, prefix_ids=(0, 3)))
    with pytest.raises(BatonError, match="holds only 2 requests"):
        load(dataset_path=str(trace), num_prompts=3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"request_rate": math.nan}, "--request-rate must be"),
        ({"burst_size": 4}, "need --request-rate"),
        ({"time_scale": 2}, "--time-scale is for a file that has times"),
        ({"dataset_name": "azure"}, "needs --dataset-path"),
        ({"dataset_path": "a.csv", "random_input_len": 5}, "not both"),
        ({"dataset_path": "~nobody-here/a.csv"}, "No such file"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(settings, message):
    with pytest.raises(BatonError, match=message):
        load(**settings)


def test_prompts_share_just_the_blocks_that_their_ids_say_and_only_within_a_run():
    prompts, tokens = Prompts(16), range(10**9)
    first = prompts.ids(item := Item(0, 40, 1, prefix_ids=(0, 1, 2)), tokens)
    second = prompts.ids(Item(0, 50, 1, prefix_ids=(0, 1)), tokens)
    assert (len(first), len(second)) == (40, 50)
    assert first[:32] == second[:32]
    assert first[32:] != second[32:40]
    assert Prompts(16).ids(item, tokens)[:16] != first[:16]


def test_a_made_up_text_has_its_length_in_tokens(tiny_model):
    lexicon = Lexicon(load_tokenizer(str(tiny_model), download=False))
    assert lexicon.count(Prompts(16).text(Item(0, 77, 1), lexicon.words)) == 77
