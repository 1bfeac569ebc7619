"""Plans for models with sliding windows or recurrent state."""

import json
from dataclasses import replace

import pytest

from baton import BatonError
from baton.checkpoint.files import open_checkpoint
from baton.checkpoint.parse import parse_model_config
from baton.core.cache_spec import RecurrentSpec, SlidingWindowSpec
from baton.core.step_cost import Shape, Window
from baton.engine.kv_cache.groups import PoolConfig
from baton.kernels.reference import ReferenceOps
from baton_bench.latency.arithmetic import Arithmetic
from baton_bench.latency.profile import read_profile
from baton_bench.latency.profile_format import shape_of
from baton_bench.latency.steps import Case, time_cases
from baton_bench.workload import Item, Workload
from baton_planner.config import HardwareConfig, Tuning
from baton_planner.fleet import Fleet
from baton_planner.setup import make_setup
from tests.plan.support import FROZEN_PROFILE, GEMMA_CONFIG, QWEN_CONFIG, SMOL_CONFIG, made_up, run
from tests.plan.test_replay import ONE, PAIR, times
from tests.support.command import run_command
from tests.support.engines import make_engine

GEMMA, QWEN = map(parse_model_config, (GEMMA_CONFIG, QWEN_CONFIG))
KIB, MIB, GIB = 2**10, 2**20, 2**30
# Of Qwen: 144 MiB, and the convolution's last three inputs.
STATE = 144 * MIB + 48 * 3 * 10240 * 4


def on_h200(model, **tuning):
    return make_setup(model, HardwareConfig(gpu="h200", network_gbps=200), Tuning(**tuning))


@pytest.mark.parametrize("span", [(0, 5), (3, 20), (7, 8), (8, 9), (30, 31), (30, 50)])
def test_a_shape_counts_what_each_query_sees(span):
    seen = [range(max(0, query - 7), query + 1) for query in range(*span)]
    shape, whole = Shape.of([span], 1, [Window(8, 0.75, 0.5)]), Shape.of([span], 1)
    assert shape.context == 0.75 * len({key for keys in seen for key in keys}) + 0.25 * span[1]
    assert shape.pairs + shape.stream_pairs == (sum(map(len, seen)) + whole.pairs + whole.stream_pairs) / 2


def test_sliding_layers_read_only_their_window():
    work = Arithmetic(GEMMA, "bfloat16", "bfloat16")
    stream = Shape.of([(32767, 32768)], 1, work.windows)
    assert work.kv_bytes * 32768 == 27.5 * GIB
    assert (work.bytes_read(stream) - work.weight_bytes(1)) / GIB == pytest.approx(3.28, abs=0.005)
    attention = 4 * 32 * (10 * 512 * 32768 + 50 * 256 * 1024)
    assert work.flops(stream) == pytest.approx(2 * GEMMA.num_parameters + attention)
    assert GEMMA.num_parameters == pytest.approx(30.7e9, rel=0.005)


def test_shared_kv_is_read_but_not_kept_and_a_table_is_not_read():
    model = parse_model_config(GEMMA_CONFIG | {"num_kv_shared_layers": 30, "hidden_size_per_layer_input": 256})
    work = Arithmetic(model, "bfloat16", "bfloat16")
    assert (work.kv_bytes, on_h200(model).kv_bytes) == (880 * KIB, 440 * KIB)
    assert work.weight_bytes(1) == model.weight_bytes("bfloat16") - 2 * 262144 * 256 * 60


def test_a_state_is_read_and_written_once_for_each_sequence():
    work, shape = Arithmetic(QWEN, "bfloat16", "bfloat16"), Shape.of([(0, 500), (99, 100)], 1)
    assert work.bytes_read(shape) - work.weight_bytes(501) == 600 * 64 * KIB + 2 * 2 * STATE
    products = 2 * (QWEN.num_parameters - 2 * 248320 * 5120)
    assert work.token_flops - products == 48 * (7 * 48 * 128 * 128 + 8 * 10240)
    assert QWEN.num_parameters == pytest.approx(26.9e9, rel=0.001)
    # Eight ranks hold each of the four KV heads twice, and each part of a state once.
    split = Arithmetic(QWEN, "bfloat16", "bfloat16", 8)
    assert (split.kv_bytes, split.state_bytes) == (128 * KIB, STATE)


@pytest.mark.parametrize(
    ("model", "moved"),
    [(GEMMA, 4096 * 80 * KIB + 1024 * 800 * KIB), (QWEN, 4096 * 64 * KIB + STATE)],
    ids=["gemma", "qwen"],
)
def test_a_handoff_moves_only_the_last_window_or_state(model, moved):
    result = run(on_h200(model, kv_transfer="store", min_handoff_tokens=0), PAIR, Workload((Item(0, 4100, 2),)))
    assert (result.loaded_tokens, result.recomputed_tokens) == (4096, 0)
    # A state is also saved at each interval, for other prompts that begin alike.
    assert result.store_used_gib * GIB == moved + STATE * model.is_recurrent


@pytest.mark.parametrize("model", [GEMMA, QWEN], ids=["gemma", "qwen"])
@pytest.mark.parametrize(("fleet", "blocks"), [(PAIR, None), (ONE, 1500)], ids=["handed off", "short of room"])
def test_jumping_changes_no_time(model, fleet, blocks):
    setup, workload = on_h200(model, num_gpu_blocks_override=blocks), made_up(14, 1000, 200, 4)
    jumped, stepped = (run(setup, fleet, workload, jumps=jumps) for jumps in (True, False))
    assert times(jumped) == pytest.approx(times(stepped), rel=1e-6)
    assert (jumped.preemptions, jumped.summary.failed) == (stepped.preemptions, 0)


def test_the_pool_of_states_limits_the_streams():
    setup = on_h200(QWEN, num_gpu_blocks_override=900)
    outcomes = run(setup, Fleet(0, 1), Workload((Item(0, 10, 50),) * 9)).outcomes
    first_end = min(each.last_token for each in outcomes)
    assert sum(each.first_token < first_end for each in outcomes) == 900 * MIB // STATE


@pytest.mark.parametrize(
    ("config", "words"),
    [(GEMMA_CONFIG, "200 blocks of 16 tokens for windows of 1,024"), (QWEN_CONFIG, "13 recurrent states")],
    ids=["gemma", "qwen"],
)
def test_the_report_shows_the_pools(tmp_path, capsys, config, words):
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = "--gpu h200 --decode 1 --num-prompts 2 --num-gpu-blocks-override 2000"
    run_command("plan", tmp_path, *flags.split(), "--output-json", tmp_path / "out.json")
    assert f"A worker holds 32,000 tokens of full attention and {words}." in capsys.readouterr().out
    first, other = json.loads((tmp_path / "out.json").read_text())["replay"]["kv_pools"]["decode"]
    assert (first["kind"], first["blocks"], other["blocks"]) == ("full_attention", 2000, int(words.split()[0]))


def test_a_profile_is_refused_for_a_model_that_differs_only_in_its_caches(tmp_path):
    (path := tmp_path / "p.json").write_text(
        json.dumps(json.loads(FROZEN_PROFILE.read_text()) | {"shape": shape_of(GEMMA)})
    )
    assert make_setup(GEMMA, HardwareConfig(profile=(str(path),)), Tuning()).kinds[1].windows[0].size == 1024
    with pytest.raises(BatonError, match="window is 1024 where this model's is 512"):
        read_profile(path, parse_model_config(GEMMA_CONFIG | {"sliding_window": 512}))
    twin = SMOL_CONFIG | {"architectures": ["Gemma3ForCausalLM"], "head_dim": 64}
    with pytest.raises(BatonError, match="cache_groups is 1 where this model's is 2"):
        read_profile(FROZEN_PROFILE, parse_model_config(twin))


def test_an_old_profile_of_a_model_with_a_window_keeps_its_times():
    model = parse_model_config(SMOL_CONFIG | {"architectures": ["MistralForCausalLM"], "sliding_window": 64})
    kind = (setup := make_setup(model, HardwareConfig(profile=(str(FROZEN_PROFILE),)), Tuning())).kinds[1]
    [outcome] = run(setup, ONE, Workload((Item(0, 200, 2),))).outcomes
    assert outcome.ttft == pytest.approx(kind.cost(Shape.of([(0, 200)], 1)))


def test_a_sweep_leaves_out_what_the_pools_cannot_run_at_once():
    states, window = PoolConfig(RecurrentSpec(1, 1, 8, 8, 4), 8), PoolConfig(SlidingWindowSpec(1, 8, 32), 12)
    for pool in (states, window):
        assert [Case((160,) * rows).fits([pool]) for rows in (4, 5)] == [True, False]
    assert not Case((0,), 256).fits([window])
    assert Case((0,), 256).fits([replace(window, num_blocks=16)])


def test_a_recurrent_models_prompt_is_timed_as_one_step(tmp_path, monkeypatch):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 1}
    sizes |= {"linear_num_value_heads": 1, "layer_types": ["linear_attention", "full_attention"]}
    (tmp_path / "config.json").write_text(json.dumps(QWEN_CONFIG | sizes))
    engine = make_engine(open_checkpoint(str(tmp_path), weights=False), ops=ReferenceOps(), load_format="dummy")
    seen, launch = [], engine._launch
    monkeypatch.setattr(
        engine, "_launch", lambda chunks: (seen.append([(c.start, c.end) for c in chunks]), launch(chunks))
    )
    time_cases(engine, [Case((32,), 48)], 1, lambda: None, is_recurrent=True)
    assert seen[-3:] == [[(32, 80)], [(80, 81)], [(80, 81)]]
