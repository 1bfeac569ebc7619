"""Ranks that hold whole experts, and move them."""

import numpy as np
import pytest

from baton import BatonError
from baton.checkpoint.files import open_checkpoint
from baton.config.engine import EngineConfig
from baton.core.expert_placement import first_placement, rebalance, slot_loads
from tests.support.engines import make_engine, make_request
from tests.support.fp8 import quantize
from tests.support.mxfp4 import MXFP4_SIZES, to_mxfp4
from tests.support.tiny import random_tokens, save_tiny_model

TWO = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
MOVING = TWO | {"enable_eplb": True, "eplb_config": {"num_redundant_experts": 2, "step_interval": 3, "window_size": 2}}


def answers(engine, after_step=lambda: None):
    requests = [make_request(random_tokens(n, n), max_tokens=30, logprobs=0) for n in (5, 40)]
    found = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.has_requests:
        for output in engine.step():
            found[output.request_id] += zip(output.token_ids, [each.logprob for each in output.logprobs], strict=True)
        after_step()
    return np.array([*found.values()])


@pytest.mark.parametrize(
    ("architecture", "storage", "settings"),
    [
        ("DeepseekV3ForCausalLM", "fp8", MOVING),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("MixtralForCausalLM", None, TWO),
                ("GptOssForCausalLM", "mxfp4", {"tensor_parallel_size": 2}),
                ("GptOssForCausalLM", "mxfp4", MOVING),
                ("Gemma4ForCausalLM", None, MOVING),
                ("NemotronHForCausalLM", None, MOVING),
                ("Qwen3MoeForCausalLM", None, MOVING | {"pipeline_parallel_size": 2}),
            ]
        ),
    ],
    ids=str,
)
def test_two_ranks_answer_as_one_also_while_experts_move(tmp_path, architecture, storage, settings):
    folder = save_tiny_model(tmp_path / "model", architecture, **MXFP4_SIZES if storage == "mxfp4" else {})
    if storage:
        to_mxfp4(folder) if storage == "mxfp4" else quantize(folder, "block")
    checkpoint, placements = open_checkpoint(str(folder), weights=True), set()
    engine = make_engine(checkpoint, **settings)
    parallel = engine._executor.runner._model.expert_parallel
    layers = list(parallel.layers.values()) if parallel else []
    found = answers(engine, lambda: placements.add(tuple(layer.placement.tobytes() for layer in layers)))
    np.testing.assert_allclose(found, answers(make_engine(checkpoint)), atol=1e-4, rtol=0)
    assert (len(placements) > 2) == ("enable_eplb" in settings)
    assert all(
        len(layer._own.stacks()[0]) < checkpoint.config.experts.count + ("enable_eplb" in settings) for layer in layers
    )


@pytest.mark.parametrize("seed", range(20))
def test_moves_lead_to_the_new_placement_keep_every_expert_and_never_make_the_balance_worse(seed):
    rng = np.random.default_rng(seed)
    experts, ranks = int(rng.choice([3, 8, 64])), int(rng.choice([2, 3, 8]))
    placement = first_placement(experts, int(rng.choice([0, 5, 100])), ranks)
    for _ in range(4):
        loads = (rng.pareto(1, experts) * rng.choice([0, 3, 1000])).astype(int)
        (after, moves), replayed = rebalance(placement, loads), placement.copy()
        for move in moves:
            before = replayed.copy()
            for target, source in move.items():
                replayed[target] = before[source]
        assert (replayed == after).all()
        assert set(after.flatten()) == set(range(experts))
        busiest = [slot_loads(each, loads).sum(1).max() for each in (placement, after)]
        assert busiest[1] < busiest[0] if moves else busiest[1] == busiest[0]
        placement = after


def test_a_busy_expert_gets_replicas_and_an_even_load_moves_nothing():
    loads, placement = np.full(256, 100), first_placement(256, 16, 8)
    assert rebalance(first_placement(256, 0, 8), loads)[1] == []
    loads[[40, 41, 42]] = 6000
    after, _ = rebalance(rebalance(placement, loads)[0], loads)  # one time makes only so many moves
    before, totals = (slot_loads(each, loads).sum(1) for each in (placement, after))
    assert before.mean() / before.max() < 0.3
    assert totals.mean() / totals.max() > 0.9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"enable_eplb": True, "tensor_parallel_size": 2}, "needs --enable-expert-parallel"),
        (TWO | {"eplb_config": {"num_redundant_experts": 2}}, "needs --enable-eplb"),
        (MOVING | {"eplb_config": {"step_interval": 0}}, "step_interval must be a whole number, 1 or more"),
        (MOVING | {"eplb_config": {"policy": 1}}, "has no key 'policy'"),
        (MOVING | {"eplb_config": []}, "must be an object"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(BatonError, match=message):
        EngineConfig(**settings)


def test_a_model_without_experts_is_refused(tiny_model):
    with pytest.raises(BatonError, match=r"has no experts; leave out --enable-expert-parallel\.$"):
        make_engine(open_checkpoint(str(tiny_model), weights=True), **TWO)
