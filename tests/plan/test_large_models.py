"""Plans for models with latents, an indexer, Mamba2 or MXFP4."""

import json

import pytest

from baton.checkpoint.parse import parse_model_config
from baton.core.step_cost import Shape
from baton_bench.latency.arithmetic import Arithmetic
from tests.support import shapes
from tests.support.command import run_command


def kv_read(raw, context, ranks=1):
    work = Arithmetic(parse_model_config(raw), "bfloat16", "bfloat16", ranks)
    return work.bytes_read(Shape.of([(context - 1, context)], 1, work.windows)) - work.weight_bytes(1)


def test_every_rank_reads_the_latent_and_with_an_indexer_only_its_choice():
    assert kv_read(shapes.DEEPSEEK_V3, 100_000, ranks=8) == pytest.approx(8 * 100_000 * 61 * 576 * 2)
    assert kv_read(shapes.DEEPSEEK_V32, 100_000) == pytest.approx(61 * 2 * (2048 * 576 + 100_000 * 128))
    assert kv_read(shapes.GLM_5_2, 100_000) == pytest.approx(2 * (78 * 2048 * 576 + 21 * 100_000 * 128))


@pytest.mark.parametrize(("raw", "active"), [(shapes.DEEPSEEK_V3, 36.6e9), (shapes.GPT_OSS_120B, 5.13e9)])
def test_a_token_multiplies_the_active_parameters(raw, active):
    work = Arithmetic(parse_model_config(raw), "bfloat16", "bfloat16")
    assert (work.token_flops + work.row_flops) / 2 == pytest.approx(active, rel=0.01)


@pytest.mark.parametrize(
    ("name", "gpus", "kinds"),
    [
        ("GLM_5_2", 8, ["latent", "latent"]),
        ("GPT_OSS_120B", 1, ["full_attention", "sliding_window"]),
        ("NEMOTRON_3_NANO", 1, ["full_attention", "recurrent"]),
    ],
)
def test_a_fleet_of_two_pools_is_replayed(tmp_path, name, gpus, kinds):
    (tmp_path / "config.json").write_text(json.dumps(getattr(shapes, name)))
    fleet = f"--gpu h200 --prefill 1 --decode 1 --prefill-gpus {gpus} --decode-gpus {gpus} --network-gbps 200"
    load = "--request-rate 1 --num-prompts 10 --random-input-len 3000 --random-output-len 20"
    run_command("plan", tmp_path, *fleet.split(), *load.split(), "--output-json", tmp_path / "plan.json")
    result = json.loads((tmp_path / "plan.json").read_text())["replay"]
    assert [pool["kind"] for pool in result["kv_pools"]["decode"]] == kinds
    assert (result["summary"]["share_met"], result["not_handed_off"]) == (1, {})
