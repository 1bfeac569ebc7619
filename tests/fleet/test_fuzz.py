"""Schemathesis, over the router's own OpenAPI document."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.encoders import save_encoder
from tests.support.fleet import serve
from tests.support.turns import HERMES_TEMPLATE

pytestmark = pytest.mark.full

HOOKS = str(Path(__file__).parents[1] / "support" / "fuzz_hooks.py")
TEXT = {"/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/responses/input_tokens", "/v1/messages"}
TEXT |= {"/v1/messages/count_tokens", "/tokenize", "/detokenize"}
POOLING = {"/v1/embeddings", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"}


def fuzz(fleet, folder, examples, *options):
    """The routes that both served a request and refused one."""
    phases = "fuzzing" if examples < 100 else "coverage,fuzzing"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{fleet.url}/openapi.json", "--seed", "1"]
    command += ["--checks", "not_a_server_error", "--phases", phases, "--max-examples", str(examples)]
    command += ["--suppress-health-check", "all", "--report", "har", "--report-har-path", "calls.har", *options]
    subprocess.run(command, cwd=folder, env=os.environ | {"SCHEMATHESIS_HOOKS": HOOKS}, check=True)
    assert "Traceback" not in fleet.log
    calls = json.loads((folder / "calls.har").read_text())["log"]["entries"]
    posts = {
        (call["request"]["url"].removeprefix(fleet.url), call["response"]["status"])
        for call in calls
        if call["request"]["method"] == "POST"
    }
    return {path for path, status in posts if status == 200 and (path, 400) in posts}


@pytest.mark.parametrize("examples", [25, 300])
def test_no_request_gets_a_5xx(tiny_model, tmp_path, examples):
    with serve(tiny_model, "--prefill", 0, "--max-model-len", 300, "--chat-template", HERMES_TEMPLATE) as fleet:
        assert fuzz(fleet, tmp_path, examples) == TEXT


def test_nor_does_one_to_an_embedder_or_a_reranker(tmp_path_factory, tmp_path):
    names = "BertModel", "BertForSequenceClassification"
    with serve(*(save_encoder(tmp_path_factory.mktemp(name), name) for name in names)) as fleet:
        assert fuzz(fleet, tmp_path, 100, *(f"--include-path={path}" for path in POOLING)) == POOLING
