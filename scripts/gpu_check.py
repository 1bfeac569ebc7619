"""`make gpu-check`: prove the GPU path on a real GPU, and then measure it. Arguments go to pytest."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from baton.core.errors import BatonError
from baton.kernels.device import Gpu
from benchmarks import gpu_speed

GPU_TESTS = Path(__file__).parents[1] / "tests" / "gpu"


def main() -> None:
    started = time.monotonic()
    if not torch.cuda.is_available():
        sys.exit(
            f"gpu-check needs a GPU, and torch {torch.__version__} finds none; `make test` runs all that needs none."
        )
    # In a process of its own, which gives all its memory back.
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", f"--confcutdir={GPU_TESTS}", str(GPU_TESTS)]
    if torch.cuda.device_count() > 1:
        command += ["--override-ini", "python_files=test_*.py two_gpus.py"]
    else:
        print("There is one GPU, so NCCL is not checked.")
    if subprocess.run([*command, *sys.argv[1:]], env=os.environ | {"TRITON_INTERPRET": "0"}, check=False).returncode:
        sys.exit("The GPU path is wrong on this GPU, so its speed was not measured.")
    try:
        gpu_speed.report(Gpu())
    except BatonError as error:
        sys.exit(f"The checks passed, but the speed was not measured: {error}")
    print(f"Done in {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
