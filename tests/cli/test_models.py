"""--models, and how several models share a machine."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from baton.config.engine import EngineConfig
from baton.config.logs import LogConfig
from baton.core.errors import BatonError
from baton_cli import serve
from baton_cli.flags.parse import UsageError
from baton_cli.sharing import Share, share_machine
from tests.support.command import parse_command

OWN = {"model": "org/b", "served-model-name": ["1.10", "b"], "decode": 2, "hf_overrides": {"a": 1}, "revision": None}
OUTSIDE = "--dtype", "float32", "--max-model-len", "99", "--tool-call-parser", "hermes", "--port", "9"
CONFIG = """
models:
  - org/a
  - model: org/b
    served-model-name: [1.10, b]
    decode: 2
    hf-overrides: {a: 1}
  - org/c
"""


def test_a_further_model_has_its_own_flags_and_inherits_only_what_fits_any(tmp_path):
    first = parse_command("serve", "org/a", json.dumps(OWN), "org/c", *OUTSIDE).arguments
    second, third = first["models"]
    assert [each["model"].names for each in (first, second, third)] == [("org/a",), ("1.10", "b"), ("org/c",)]
    assert (second["fleet"].decode, second["model"].hf_overrides, third["fleet"].decode) == (2, {"a": 1}, 1)
    assert (third["engine"], third["http"].tool_call_parser) == (EngineConfig(dtype="float32"), None)
    assert (first["engine"].max_model_len, first["http"].tool_call_parser) == (99, "hermes")

    (tmp_path / "config").write_text(CONFIG)
    assert parse_command("serve", "--config", tmp_path / "config", *OUTSIDE).arguments == first
    assert (
        parse_command("serve", *OUTSIDE, "org/a", "--models", json.dumps(OWN), "--models", "org/c").arguments == first
    )


@pytest.mark.parametrize(
    ("further", "problem"),
    [
        ("org/a", "two models are named 'org/a'"),
        ("{", "--models, number 1 must be a JSON object"),
        ('{"decode": 2}', 'needs the key "model"'),
        ('{"model": "b", "port": 9}', "--port is for the whole server"),
        ('{"model": "b", "decod": 9}', "--decod is not a flag"),
        ('{"model": "b", "decode": "many"}', "--models, number 1: --decode must be a whole number"),
        ('{"model": ["b"]}', "--models, number 1: --model takes one value"),
    ],
)
def test_a_mistake_in_a_further_model_is_named(further, problem):
    with pytest.raises(UsageError, match=problem):
        parse_command("serve", "org/a", further)


def test_every_worker_gets_the_limits_of_its_model(tmp_path, monkeypatch):
    launches, started = [], {}
    monkeypatch.setattr(serve, "serve_fleet", lambda given, _: launches.extend(given))
    own = json.dumps({"model": "org/b", "max-waiting": 7, "prefill": 0})
    call = parse_command("serve", "org/a", own, "--step-timeout", "900", "--max-waiting", "0")
    call.function(**call.arguments)
    supervisor = SimpleNamespace(names=(), start=lambda name, _, settings, __: started.update({name: settings}))
    serve._start_workers(supervisor, launches, [Share(EngineConfig(), {})] * 3, None, LogConfig(), tmp_path)
    limits = {name: (each["step_timeout"], each["max_waiting"]) for name, each in started.items()}
    assert limits == {"prefill-0": (900, 0), "decode-0": (900, 0), "b-decode-0": (900, 7)}


def test_a_small_model_takes_a_small_part_of_the_emptiest_gpu():
    first, small = EngineConfig(gpu_memory_utilization=1), EngineConfig(gpu_memory_utilization=1, max_num_seqs=1)
    shares = share_machine(first, 2, 8, ["0", "1"], Path(), others=[(small, 0.25)])
    placed = [(each.environment["CUDA_VISIBLE_DEVICES"], each.engine.gpu_memory_utilization) for each in shares]
    assert (placed, shares[2].engine.max_num_seqs) == ([("0", 0.8), ("1", 1), ("0", 0.2)], 1)


def test_models_that_fit_one_at_a_time_are_refused_together(tiny_model, monkeypatch):
    first = parse_command(
        "serve", tiny_model, json.dumps({"model": str(tiny_model), "served-model-name": "b"})
    ).arguments
    keys = "model", "fleet", "http", "engine", "limits", "scaling"
    launches = [serve.Launch(*map(each.get, keys)) for each in (first, *first["models"])]
    monkeypatch.setattr(serve, "free_memory", lambda: 3 * 2**30)
    for name in ("block_torch", "reserve_port"):
        monkeypatch.setattr(serve, name, lambda *_: None)
    assert serve._check_and_fetch(launches[1:], [])
    with pytest.raises(BatonError, match=r"^b: too little memory"):
        serve._check_and_fetch(launches, [])
