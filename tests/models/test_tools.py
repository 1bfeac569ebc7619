"""Checkpoints that the formats' own tools write from the real SmolLM2. They and their environment are kept."""

import fcntl
import hashlib
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from baton.kernels.reference import ReferenceOps
from baton.layers.weights.shards import list_tensors
from tests.support import tools_recipes
from tests.support.formats import ALL_OPS, ENDS, last_logits, load, resident_bytes
from tests.support.logits import TOKENS
from tests.versions.test_environments import CACHE

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOLS = ["llmcompressor==0.15.0", "auto-round==0.16.1", "nvidia-modelopt==0.49.0"]
HOME = CACHE / "quantizers"


def run(*command):
    subprocess.run(command, env={key: value for key, value in os.environ.items() if key != "PYTHONPATH"}, check=True)


def tools_python():
    """It sees this environment's packages behind its own, which spares a second torch."""
    python, done, wanted = HOME / "venv/bin/python", HOME / "venv/installed", json.dumps([TOOLS, sys.version])
    if not (python.exists() and done.exists() and done.read_text() == wanted):
        run(sys.executable, "-m", "venv", "--clear", "--without-pip", HOME / "venv")
    packages = next(HOME.glob("venv/lib/*/site-packages"))
    (packages / "project.pth").write_text(sysconfig.get_path("purelib"))
    if not done.exists():
        run(python, "-m", "pip", "install", "--no-compile", "--no-warn-conflicts", *TOOLS)
        done.write_text(wanted)
    return python


def written_by(recipe):
    script = Path(tools_recipes.__file__)
    version = hashlib.sha256(json.dumps([TOOLS, MODEL, TOKENS, script.read_text()]).encode()).hexdigest()
    folder = HOME / "checkpoints" / recipe
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests run side by side
        if not ((stamp := folder / "version").exists() and stamp.read_text() == version):
            run(tools_python(), "-P", script, MODEL, json.dumps(TOKENS), folder.parent, recipe)
            stamp.write_text(version)
    return folder


@pytest.mark.parametrize("ops", ALL_OPS)
@pytest.mark.parametrize("recipe", tools_recipes.RECIPES)
def test_logits_are_those_of_the_tools_own_dequantized_weights_which_stay_packed(recipe, ops, record_property):
    folder = written_by(recipe)
    model = load(folder, ALL_OPS[ops]())
    logits, expected = last_logits(model), load_file(folder / "logits")["logits"][[end - 1 for end in ENDS]]
    record_property("largest difference", float((logits - expected).abs().max()))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)

    files = list(folder.glob("*.safetensors"))
    if ops == "reference":  # it holds what is not quantized in the type that it computes in
        model = load(folder, ReferenceOps(dtype=list_tensors(files)["model.embed_tokens.weight"].read(slice(1)).dtype))
    ratio = resident_bytes(model) / sum(path.stat().st_size for path in files)
    record_property("resident over stored", ratio)
    assert ratio == pytest.approx(1, abs=0.15)
