"""tests/gpu under Triton's interpreter, which must be chosen before Triton is imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")
GPU_TESTS = Path(__file__).parents[1] / "gpu"

# Of Baton's dependencies.
NOT_IN_A_STOCK_IMAGE = ["cyclopts", "fastapi", "grpc_health", "httptools", "kubernetes", "llguidance", "opentelemetry"]
NOT_IN_A_STOCK_IMAGE += ["pydantic", "pydantic_core", "redis", "starlette", "uvicorn"]


def run_pytest(path, marks, hidden=()):
    code = f"import sys, pytest; sys.modules.update(dict.fromkeys({hidden})); sys.exit(pytest.main())"
    command = [sys.executable, "-c", code, "-q", "-p", "pytest_timeout", "-m", marks, f"--confcutdir={GPU_TESTS}", path]
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, env=env, check=False).returncode


@pytest.mark.timeout(3600)  # each test inside has its own limit
def test_in_the_interpreter_with_only_what_a_stock_pytorch_image_has(request):
    assert run_pytest(GPU_TESTS, request.config.getoption("markexpr"), NOT_IN_A_STOCK_IMAGE) == 0


@pytest.mark.full
def test_and_those_that_are_skipped_there():
    assert run_pytest(GPU_TESTS / "test_images.py", "") == 0
