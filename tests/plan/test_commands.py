"""`baton plan` and `baton bench latency`, from their flags to their files."""

import json
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import jsonschema
import pytest
import torch
import yaml
from transformers import BertConfig

from baton import BatonError
from baton.kernels.reference import ReferenceOps
from baton_bench.latency import roofline
from baton_bench.latency import run as latency
from baton_bench.latency.steps import Case, time_cases
from tests.cluster.support.programs import CHART, find, render
from tests.plan.support import FROZEN_PROFILE, LLAMA_CONFIG, SMOL_CONFIG
from tests.support.command import parse_command, run_command
from tests.support.engines import make_engine
from tests.support.gpus import InterpretedGpu

SMALL = "--num-prompts 30 --request-rate 2"
H100 = f"plan {shlex.quote(str(LLAMA_CONFIG))} --gpu h100 {SMALL}"
CPU = f"plan smol --profile {shlex.quote(str(FROZEN_PROFILE))} {SMALL}"


@pytest.fixture
def baton(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "smol").mkdir()
    (tmp_path / "smol/config.json").write_text(json.dumps(SMOL_CONFIG))

    def baton(line):
        run_command(*shlex.split(line), "--output-json", "out.json")
        return capsys.readouterr().out, json.loads((tmp_path / "out.json").read_text())

    return baton


def merged(base, changes):
    both = {key: merged(base[key], changes[key]) for key in changes if isinstance(base.get(key), dict)}
    return base | changes | both


def test_a_search_names_the_winner_and_keeps_the_users_text(baton, tmp_path):
    name = "[bold]$x^$: #1"
    text, result = baton(f"{H100} --gpu-budget 4 --served-model-name '{name}' --plot p.svg --helm-values v.yaml")
    assert text.startswith(f"{name} on H100 SXM (an ESTIMATE")
    assert "Colocated wins: 1 colocated meets" in text
    assert (result["best"], result["is_estimate"], result["disaggregated"]["fleet"]["gpus"]) == ("colocated", True, 2)
    assert yaml.safe_load((tmp_path / "v.yaml").read_text()) == result["helm_values"]
    assert result["helm_values"]["servedModelName"] == name
    assert name in (tmp_path / "p.svg").read_text()
    check_documented(result, result["colocated"], result["colocated"]["fleet"], *result["trials"])


def test_targets_out_of_reach_come_with_the_nearest(baton):
    text, result = baton(f"{H100} --gpu-budget 2 --target-tpot 0.001")
    assert "No fleet that was tried within the budget meets the targets" in text
    nearest = text.partition("The nearest that are met: ")[2].splitlines()[0]
    assert not result[result["best"]]["summary"]["targets_met"]
    assert " wins: " in baton(f"{H100} --gpu-budget 2 {nearest}")[0]


def test_when_every_request_fails_the_cause_is_shown(baton):
    text, result = baton(f"{H100} --gpu-budget 2 --max-model-len 100 --plot p.png")
    assert "30 failed: longer than the context" in text
    assert result["colocated"]["summary"]["failed"] == 30


def test_steady_traffic_is_planned_for_a_minute_and_a_blip_comes_with_a_warning(baton):
    line = f"{H100.removesuffix(SMALL)} --decode 1 --request-rate 4 --random-output-len 2"
    steady, (text, blip) = baton(line)[1], baton(f"{line} --num-prompts 9")
    assert (steady["replay"]["summary"]["requests"], steady["notes"]) == (240, [])
    assert "came over 2.00 s" in blip["notes"][0]
    assert blip["notes"][0] in text


def test_the_store_that_is_shown_is_the_one_in_the_values_and_grows_only_for_kv_that_is_loaded(baton):
    load = "--num-prompts 40 --request-rate 20 --random-input-len 4000"
    line = (
        f"{H100.removesuffix(SMALL)} {load} --network-gbps 8 --store-gib 3 --min-handoff-tokens 0 --kv-transfer store"
    )
    text, result = baton(f"{line} --prefill 4 --decode 2")
    store = result["helm_values"]["kvstore"]
    assert store["replicas"] > 1
    assert "{replicas} x {memoryGiB} GiB".format(**store) in text
    assert baton(f"{line} --decode 6")[1]["helm_values"]["kvstore"] == {"replicas": 1, "memoryGiB": 3}


def test_each_prompt_that_is_not_handed_off_has_its_true_reason(baton):
    line = f"{H100} --prefill 1 --decode 1 --random-input-len"
    for flags, reason, words in [
        ("100", "few_tokens", "--min-handoff"),
        ("2000 --network-gbps 1", "slow_link", "trip"),
    ]:
        text, result = baton(f"{line} {flags}")
        assert next(iter(result["replay"]["not_handed_off"])) == reason
        assert re.search(f"prompts were not handed off: .*{words}", text)
    assert "not handed off" not in baton(f"{line} 2000 --min-handoff-tokens 0")[0]


def test_a_split_that_was_not_asked_for_is_explained(baton):
    text, result = baton(f"{H100} --decode 1 --num-gpu-blocks-override 30000")
    assert result["replay"]["fleet"]["decode_gpus"] == 2
    assert re.search("A worker takes 2 GPUs or more. On 1, .*does not fit", text)


def check_documented(result, *parts):
    """Whatever is saved is a promise."""
    page = (Path(__file__).parents[2] / "docs/plan.md").read_text().partition("## Saved results")[2]
    assert {key for part in (result, *parts) for key in part} <= {*re.findall(r"`(\w+)`", page)}


VALUES = {
    "colocated": f"{H100} --decode 2 --max-model-len 4096 --routing-policy least-loaded",
    "autoscaled": f"{H100} --autoscale --gpu-budget 8 --decode-gpus 2 --store-gib 300 --plot p.png",
    "no prefill pool yet": f"{H100} --autoscale --gpu-budget 8 --decode 1 --min-prefill 0",
    "autoscaled and colocated": f"{H100} --autoscale --gpu-budget 8 --decode 1",
    "quantized": f"{H100} --decode 1 --quantization int4 --kv-cache-dtype fp8",
    "cpu": f"{CPU} --prefill 2 --decode 1 --gpu-memory-utilization 0.5 --target-tpot 1e-5",
}


@pytest.mark.parametrize("line", VALUES.values(), ids=VALUES)
def test_the_values_fit_the_charts_schema(baton, line):
    values = merged(yaml.safe_load((CHART / "values.yaml").read_text()), baton(line)[1]["helm_values"])
    jsonschema.validate(values, json.loads((CHART / "values.schema.json").read_text()))


def test_the_chart_runs_the_fleet_that_was_simulated(baton):
    baton(f"{VALUES['autoscaled'].partition(' --plot')[0]} --helm-values v.yaml")
    objects = render({}, "--values", "v.yaml")
    prefill, decode = (find(objects, "Deployment", role)["spec"]["template"]["spec"] for role in ("prefill", "decode"))
    assert "--tensor-parallel-size=2" not in prefill["containers"][0]["args"]
    assert "--tensor-parallel-size=2" in decode["containers"][0]["args"]
    assert find(objects, "StatefulSet")["spec"]["replicas"] == 3


def test_a_large_worker_gets_its_hosts_and_its_requests_and_no_empty_pool_is_rendered(baton):
    values = baton(f"{H100} --decode 3 --decode-gpus 8 --gpus-per-host 4 --helm-values v.yaml")[1]["helm_values"]
    objects = render({"gitops": True, "existingSecret": "keys"}, "--values", "v.yaml")
    assert [each["metadata"]["name"] for each in objects if each["kind"] == "Deployment"] == ["baton-router"]
    planned = find(objects, "StatefulSet", "decode-x2")["spec"]
    requests = {"cpu": "8", "memory": "32Gi", "ephemeral-storage": "20Gi"}
    assert planned["replicas"] == 6
    assert planned["template"]["spec"]["containers"][0]["resources"]["requests"] == requests
    # The chart's own rule, given the model's size, is the same.
    alone = {"decode": values["decode"] | {"resources": {}}, "modelSizeGiB": 15}
    derived = find(render(alone), "StatefulSet", "decode-x2")["spec"]["template"]["spec"]
    assert derived["containers"][0]["resources"]["requests"] == requests
    assert derived["volumes"] == planned["template"]["spec"]["volumes"]


def test_a_local_plan_ends_with_a_command_that_serve_takes(baton):
    text, result = baton(f"{CPU} --local --prefill 1 --decode 1 --max-num-seqs 8 --store-gib 2")
    given = parse_command(*shlex.split(text.splitlines()[-1])[1:]).arguments
    assert (given["fleet"].prefill, given["engine"].max_num_seqs) == (1, 8)
    assert given["fleet"].kv.endswith("max_size=2048MiB")
    assert (result["is_estimate"], result["helm_values"]) == (False, None)


def test_an_encoder_is_refused(baton):
    BertConfig(architectures=["BertModel"]).save_pretrained("bert")
    with pytest.raises(BatonError, match="for models that generate text"):
        baton("plan bert --gpu l4 --decode 1")


def test_a_plan_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from baton_cli.main import main; main()"
    command = [sys.executable, "-c", code, *shlex.split(f"{H100} --decode 1")]
    assert "The targets are met" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (H100, "give --gpu-budget to search"),
        (f"{H100} --prefill 1", "needs --decode"),
        (f"{H100} --autoscale", "--autoscale needs --gpu-budget"),
        (f"{H100} --gpu-budget 2 --prefill 2 --decode 1", r"2 prefill \+ 1 decode takes 3"),
        (f"{H100} --gpu-budget 1 --tensor-parallel-size 2", "one worker takes 2"),
        (f"{H100} --decode 1 --decode-gpus 3", "does not divide"),
        (f"{H100} --decode 1 --decode-gpus 1 --num-gpu-blocks-override 99999", "on 1 x H100 SXM.*does not fit"),
        (f"{H100} --prefill 1 --decode 1 --store-gib 0 --kv-transfer store", "--store-gib must be above 0"),
        (f"{H100} --decode 1 --network-gbps nan", "--network-gbps must be"),
        (f"{H100} --decode 1 --local", "--local is for"),
        (f"{H100} --decode 1 --helm-values no/such/v.yaml", "--helm-values: cannot write"),
        (f"{CPU} --gpu h100", "not both"),
        (f"{CPU} --decode 1 --decode-gpus 2", "no --profile was fitted with --tensor-parallel-size 2"),
        (f"{CPU} --decode 1 --local --helm-values v.yaml", "the chart does not run --local"),
        (f"{CPU} --local --autoscale", "not simulated with --local"),
        ("plan smol --decode 1", "the hardware is not given"),
        ("plan smol --decode 1 --gpu h1000", "'h1000' is not known.*h100"),
        ("plan smol --decode 1 --profile none.json", "none.json is not a file"),
        ("plan smol --decode 1 --profile out.json", "--output-json and --profile name the same file"),
        ("plan none.json --decode 1 --gpu l4", "none.json is missing"),
        ("bench latency smol --load-format dummy --batch-sizes 0", "--batch-sizes must be 1 or more"),
        ("bench latency smol --load-format dummy --batch-sizes 8 --max-num-seqs 4", "holds 4 streams at most"),
    ],
    ids=lambda text: text[-25:],
)
def test_a_wrong_question_is_named(baton, line, cause):
    with pytest.raises(BatonError, match=cause):
        baton(line)


def test_text_is_counted_by_the_models_tokenizer(baton, tmp_path, tiny_model, tiny_tokenizer):
    (tmp_path / "prompts.txt").write_text(prompt := "the runner passes the baton")
    line = "--gpu l4 --decode 1 --dataset-path prompts.txt"
    tokens = baton(f"plan {tiny_model} {line}")[1]["replay"]["summary"]["prompt_tokens"]
    assert tokens == pytest.approx(len(tiny_tokenizer.encode(prompt, 99)), abs=1)
    with pytest.raises(BatonError, match=r"tokenizer\.json is missing"):
        baton(f"plan smol {line}")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_sweep_stays_under_its_roofline_and_its_profile_makes_a_plan(baton, tiny_model, monkeypatch, device):
    monkeypatch.setattr(roofline, "STREAM_BYTES", 2**20)
    monkeypatch.setattr(roofline, "PROBE_SECONDS", 0)
    monkeypatch.setitem(roofline.LARGEST_MATRIX, "cpu", 256)
    monkeypatch.setattr(latency, "worst_error", lambda *_: 0.5 if device == "cpu" else 0.1)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    flags = "--max-num-batched-tokens 32 --max-model-len 256 --num-gpu-blocks-override 64 --input-len 16 --num-iters 1"
    if device == "cuda":
        monkeypatch.setattr(latency, "open_device", lambda _: InterpretedGpu())
        monkeypatch.setattr(latency, "start_engine", partial(latency.start_engine, ops=ReferenceOps()))
        flags += " --enforce-eager --dtype float32"
    text, result = baton(f"bench latency {tiny_model} {flags} --batch-sizes 4 1 --save-profile p.json --plot p.png")
    steps = [(row["phase"], row["tokens"]) for row in result["steps"]]
    assert steps == [("decode", 1), ("decode", 4), ("prefill", 16), ("prefill", 32)]
    assert all(0 < row["roofline_share"] <= 1 for row in result["steps"])
    assert "of roofline" in text
    assert ("too far to plan with" in text) == (device == "cpu")
    check_documented(result, result["roofline"], result["roofline"]["flops"], *result["steps"])
    plan = baton(f"plan {tiny_model} --profile p.json --decode 1 {SMALL}")[1]
    assert (plan["helm_values"]["device"], plan["replay"]["summary"]["completed"]) == (device, 30)


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_timed_steps_have_the_shapes_that_they_are_filed_under(tiny_checkpoint, monkeypatch, overlaps):
    engine, seen = make_engine(tiny_checkpoint, ops=ReferenceOps(), async_scheduling=overlaps), []
    launch = engine._launch
    monkeypatch.setattr(
        engine, "_launch", lambda chunks: (seen.append([(c.start, c.end) for c in chunks]), launch(chunks))
    )
    streams, prompt = Case((64, 16)), Case((32,), 20)
    assert [*time_cases(engine, [streams, prompt], 1, lambda: None)] == [streams.shape, prompt.shape]
    assert seen[1:6] + seen[7:] == [*([(64 + n, 65 + n), (16 + n, 17 + n)] for n in range(5)), [(32, 52)]]
    assert (streams.shape[:4], prompt.shape[:4]) == ((2, 2, 88, 0), (20, 1, 52, sum(range(33, 53))))
