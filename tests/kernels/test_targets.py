"""The kernels as other machines compile and run them. `make test-arm` covers Arm's instructions."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

IS_X86 = platform.machine() == "x86_64"


def python(*args, **env):
    result = subprocess.run([sys.executable, *args], env=os.environ | env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.mark.full
@pytest.mark.parametrize("file", sorted(path.name for path in Path(__file__).parent.glob("test_cpu*.py")))
def test_with_narrow_vectors_and_without_openmp(file):
    """AVX2 where this is an x86, and the workqueue threads that are all that numba has on macOS."""
    env = {"NUMBA_THREADING_LAYER": "workqueue"}
    if IS_X86:
        env |= {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    assert python("-c", "from baton.kernels.cpu.target import WIDTH; print(WIDTH)", **env).stdout == "16\n"
    python("-m", "pytest", "-q", "--noconftest", Path(__file__).with_name(file), **env)


@pytest.mark.skipif(not IS_X86, reason="every Arm processor converts float16")
def test_a_processor_without_f16c_gets_the_reference():
    code = "from baton.kernels.backends import create_cpu_ops; print(type(create_cpu_ops(1)).__name__)"
    result = python("-c", code, NUMBA_CPU_NAME="nehalem", NUMBA_CPU_FEATURES="")
    assert result.stdout == "ReferenceOps\n"
    assert "F16C" in result.stderr
