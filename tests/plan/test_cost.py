import json
from dataclasses import astuple, replace

import pytest

from baton import BatonError
from baton.checkpoint.experts_config import ExpertsConfig
from baton.core.step_cost import Shape, StepCost
from baton_bench.latency.arithmetic import Arithmetic
from baton_bench.latency.fit import fit_cost, worst_error
from baton_bench.latency.profile import read_profile
from baton_planner.config import HardwareConfig, Tuning
from baton_planner.gpus import GPUS, estimate_cost
from baton_planner.setup import make_setup
from tests.plan.support import FROZEN_PROFILE, LLAMA, SMOL

STREAM, PROMPT = Shape.of([(99, 100)], 1), Shape.of([(0, 8192)], 1)
SHAPES = [Shape.of([(context, context + 1)] * rows, rows) for rows in (1, 4, 16) for context in (0, 500)]
SHAPES += [Shape.of([(context, context + size)], 1) for size in (16, 256) for context in (0, 2000)]


def test_the_arithmetic_of_a_dense_model_and_of_experts():
    dense, table = Arithmetic(LLAMA, "bfloat16", "bfloat16"), 128256 * 4096
    assert dense.bytes_read(STREAM) == pytest.approx(2 * (8.03e9 - table) + 100 * 2**17, rel=1e-3)
    assert dense.flops(STREAM) == pytest.approx(2 * (8.03e9 - table) + 100 * 4 * 32 * 4096, rel=1e-3)
    experts = ExpertsConfig(8, 2, 4096, 14336 // 2, "silu", normalize=True, sigmoid_routing=None, layers=(*range(32),))
    sparse = Arithmetic(model := replace(LLAMA, experts=experts, mlp_sizes=(0,) * 32), "bfloat16", "bfloat16")
    assert (sparse.bytes_read(STREAM), sparse.flops(PROMPT)) == pytest.approx(
        (dense.bytes_read(STREAM), dense.flops(PROMPT)), rel=1e-3
    )
    assert sparse.weight_bytes(8192) == model.weight_bytes("bfloat16") - 2 * table


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_an_estimate_stays_within_the_data_sheet_and_a_split_gains_less_than_its_gpus(gpu):
    work, one, two = (
        Arithmetic(LLAMA, "bfloat16", "bfloat16"),
        estimate_cost(gpu, LLAMA, 1),
        estimate_cost(gpu, LLAMA, 2),
    )
    assert 0.4 < work.bytes_read(STREAM) / one(STREAM) / (gpu.bandwidth * 1e9) < 0.8
    assert 0.4 < work.flops(PROMPT) / one(PROMPT) / (gpu.tflops * 1e12) < 0.65
    assert all(one(shape) / 2 < two(shape) < one(shape) for shape in (STREAM, PROMPT))


def test_only_splits_that_fit_are_offered():
    large = replace(LLAMA, hidden_size=8192, mlp_sizes=(28672,) * 80, layers=LLAMA.layers[:1] * 80, num_heads=64)
    setup = make_setup(large, HardwareConfig(gpu="H100"), Tuning())
    assert [*setup.kinds][-2:] == [4, 8]
    assert 1 not in setup.kinds
    with pytest.raises(BatonError, match="on 8 x GPU, the model does not fit"):
        make_setup(large, HardwareConfig(gpu_memory_gib=8, gpu_tflops=50, gpu_bandwidth=300), Tuning())


def test_a_fit_finds_the_cost_that_made_its_timings():
    true = StepCost(
        tokens=(1, 4, 16, 256), seconds=(0.01, 0.01, 0.02, 0.2), per_row=3e-4, per_context_token=1e-6, per_pair=4e-7
    )
    fitted = fit_cost({shape: true(shape) for shape in SHAPES})
    unseen = [Shape.of([(700, 701)] * 9 + [(300, 400)], 9), Shape.of([(0, 1000)], 1)]
    assert [*map(fitted, unseen)] == pytest.approx([*map(true, unseen)])


def test_noise_never_makes_more_work_cheaper():
    timings = {shape: 0.01 / (1 + shape.tokens / 999 + shape.context / 99999) for shape in SHAPES}
    _, seconds, *slopes = astuple(fitted := fit_cost(timings))
    assert min(slopes) >= 0
    assert [*seconds] == sorted(seconds)
    assert 0.01 < worst_error(fitted, timings) < 0.3


def test_the_frozen_profile_gives_the_same_times():
    profile = read_profile(FROZEN_PROFILE, SMOL)
    shape = Shape.of([(99, 100), (99, 100), (32, 54)], 2)
    assert (profile.cost(shape), profile.threads) == pytest.approx((0.034498, 2), rel=1e-4)


GOOD = json.loads(FROZEN_PROFILE.read_text())


def with_fit(**changes):
    return json.dumps(GOOD | {"fit": GOOD["fit"] | changes})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (FROZEN_PROFILE.read_text()[:200], "not valid JSON.*line"),
        ("[]", "must hold a JSON object"),
        ('{"format_version": 1}', "is not a profile"),
        (json.dumps(GOOD | {"format": 2}), "has format 2.*upgrade"),
        (json.dumps(GOOD | {"fit": []}), "broken at fit"),
        (
            json.dumps(GOOD | {"shape": GOOD["shape"] | {"layers": 32}}),
            "SmolLM2.*layers is 32 where this model's is 30",
        ),
        (with_fit(per_row=-1), r"fit\.per_row"),
        (with_fit(per_pair=float("nan")), r"fit\.per_pair"),
        (with_fit(tokens=[2, 1], seconds=[1, 1]), "tokens must rise"),
        (with_fit(tokens=[1], seconds=[0]), r"fit\.seconds\.0"),
    ],
    ids=lambda text: text[:20],
)
def test_a_broken_profile_is_refused_with_its_cause(tmp_path, content, cause):
    (path := tmp_path / "profile.json").write_text(content)
    with pytest.raises(BatonError, match=cause):
        read_profile(path, SMOL)


def test_a_profile_may_come_from_windows_and_have_fields_of_a_later_release(tmp_path):
    (path := tmp_path / "profile.json").write_text(
        json.dumps(GOOD | {"new": 1, "format": 1.0}, indent=1), "utf-16", newline="\r\n"
    )
    assert read_profile(path, SMOL) == read_profile(FROZEN_PROFILE, SMOL)
