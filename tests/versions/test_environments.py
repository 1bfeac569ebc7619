"""Baton at the lowest and the newest versions that it allows. The environments are kept between runs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from baton.config.engine import ModelChoice
from tests.support.fleet import serve
from tests.versions.declared import DEPENDENCIES, PYPROJECT, ROOT, at_lower_bounds

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]  # a first run downloads a CUDA build of torch

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "baton-tests")
OLDEST_PYTHON, NEWEST_PYTHON = "python3.11", "python3.15"
TEST_TOOLS = [
    "anthropic",
    "cryptography",
    "hypothesis",
    "jsonschema",
    "openai",
    "psutil",
    "pyroute2",
    "pytest",
    "pytest-timeout",
    "tiktoken",
]
# The main job, and the one test of the HTTP exporter.
FULL = ["tests/versions/test_main_job.py", "tests/router/test_telemetry.py"]
# These use what the main job hardly does, or lean on a library's details.
TESTS = [
    "tests/versions/test_spaces.py",
    "tests/router/test_http.py",
    "tests/router/test_preprocessing.py",
    "tests/router/test_bodies.py",
    "tests/router/test_images.py",
    "tests/router/test_telemetry.py",
    "tests/core/test_pictures.py",
    "tests/text",
    "tests/bench/test_readers.py",
    "tests/cli/test_flags.py",
    "tests/cluster/test_api_server.py",
    "tests/engine/test_guides.py",
    "tests/fleet/test_api.py",
    "tests/fleet/test_clients.py",
    "tests/fleet/test_schemas.py",
    "tests/kernels/test_library_calls.py",
    "tests/models/test_families.py",
    "tests/models/test_vision.py",
    "tests/stores/test_contract.py",
]
REAL_WIDTHS = "real_widths and (llama-8b or 35b or 20b or deepseek-v3-)"
LEFT_OUT = "not lmcache"  # it has one allowed version, and caps many of the others


@pytest.fixture(autouse=True)
def nothing_from_this_environment(monkeypatch):
    for name in ("PYTHONPATH", "PYTEST_ADDOPTS", "MAKEFLAGS", "MAKELEVEL", "ARGS"):
        monkeypatch.delenv(name, raising=False)


def program(name):
    folders = [Path(sys.prefix, "bin"), *Path(sys.prefix).glob("servers/*-python/bin"), os.environ["PATH"]]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    assert found, f"{name} is missing; `make test-full` installs it"
    return found


def check_environment(folder, python, *pins):
    """What is not pinned is the newest that fits."""
    uv, environment = program("uv"), folder / "venv"
    if not (environment / "bin" / python).exists():
        subprocess.run([uv, "venv", "--clear", "--python", program(python), environment], check=True)
    install = [uv, "pip", "install", "--python", environment, "--exact", "--upgrade", "--only-binary", ":all:"]
    subprocess.run([*install, "--editable", ROOT, *TEST_TOOLS, *pins], check=True)
    (environment / "servers").unlink(missing_ok=True)
    (environment / "servers").symlink_to(Path(sys.prefix, "servers"))
    command = [environment / "bin/python", "-m", "pytest", "-p", "no:cacheprovider", "-k", LEFT_OUT]
    # Each version of Numba would overwrite the kernels that another has compiled.
    variables = os.environ | {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    for tests in (["-m", "full", *FULL], TESTS, ["-m", "full", "tests/kernels/test_compiled.py", "-k", REAL_WIDTHS]):
        subprocess.run([*command, *tests], cwd=ROOT, env=variables, check=True)


def test_the_lowest_versions_on_the_oldest_python(tmp_path):
    (builder := tmp_path / "builder.txt").write_text("\n".join(at_lower_bounds(PYPROJECT["build-system"]["requires"])))
    pins = [*at_lower_bounds(DEPENDENCIES), "--build-constraints", builder]
    check_environment(CACHE / "lowest", OLDEST_PYTHON, *pins)


def test_the_newest_versions_on_the_newest_python():
    check_environment(CACHE / "newest", NEWEST_PYTHON)


def test_make_run_on_the_newest_python():
    clone = CACHE / f"make-run-{NEWEST_PYTHON}"
    clone.mkdir(parents=True, exist_ok=True)
    for path in {*clone.iterdir()} - {clone / ".venv"}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, clone / name)  # with its time, by which make knows whether to install again
    make = ["make", f"PYTHON={program(NEWEST_PYTHON)}", "PIP_ARGS=--no-compile"]
    subprocess.run([*make, ".venv/.installed"], cwd=clone, check=True)
    # On a busy machine, two workers that both compile the kernels outlast the fixture's patience.
    subprocess.run([".venv/bin/python", "-c", f"import baton; baton.LLM({ModelChoice.model!r})"], cwd=clone, check=True)
    # The shell hands the fixture's `--port N` to make as ARGS.
    with serve(command=["sh", "-c", 'exec make run ARGS="$*"'], cwd=clone) as fleet:
        assert (
            fleet.complete("Monday, Tuesday, Wednesday,", max_tokens=2, temperature=0).choices[0].text == " Thursday,"
        )
        assert fleet.total("generated_tokens", "decode") == 1
        assert {Path(child.exe()).name for child in fleet.children()} == {NEWEST_PYTHON}
