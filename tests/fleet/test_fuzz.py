"""Schemathesis, over the router's own OpenAPI document."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.fleet import serve
from tests.support.turns import HERMES_TEMPLATE

HOOKS = str(Path(__file__).parents[1] / "support" / "fuzz_hooks.py")


@pytest.mark.full
@pytest.mark.parametrize("examples", [25, 300])
def test_no_request_gets_a_5xx(tiny_model, tmp_path, examples):
    phases = "fuzzing" if examples < 100 else "coverage,fuzzing"
    with serve(tiny_model, "--prefill", 0, "--max-model-len", 300, "--chat-template", HERMES_TEMPLATE) as fleet:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{fleet.url}/openapi.json", "--seed", "1"]
        command += ["--checks", "not_a_server_error", "--phases", phases, "--max-examples", str(examples)]
        command += ["--suppress-health-check", "all", "--report", "har", "--report-har-path", "calls.har"]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"SCHEMATHESIS_HOOKS": HOOKS}, check=True)
        assert "Traceback" not in fleet.log
    calls = json.loads((tmp_path / "calls.har").read_text())["log"]["entries"]
    posts = [
        (call["request"]["url"], call["response"]["status"]) for call in calls if call["request"]["method"] == "POST"
    ]
    print(len(calls), Counter(posts))
    assert len({url for url, status in posts if status == 200}) == 7
    assert 400 in {status for _, status in posts}
