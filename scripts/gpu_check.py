"""`make gpu-check`: the GPU's own tests, and then `baton gpu-check` whatever they said. Arguments go to pytest."""

import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
GPU_TESTS = ROOT / "tests" / "gpu"


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(
            f"gpu-check needs a GPU, and torch {torch.__version__} finds none; `make test` runs all that needs none."
        )
    tests = ["pytest", "-q", "-m", "", "--continue-on-collection-errors"]
    tests += [f"--confcutdir={GPU_TESTS}", str(GPU_TESTS), *sys.argv[1:]]
    if torch.cuda.device_count() > 1:
        tests += ["--override-ini", "python_files=test_*.py two_gpus.py"]
    else:
        print("There is one GPU, so NCCL is not checked.")
    paths = [str(ROOT), str(ROOT / "tools" / "bench"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    codes = [subprocess.call([sys.executable, "-m", *words], env=env) for words in (tests, ["baton_bench.gpu_check"])]
    sys.exit(any(codes))


if __name__ == "__main__":
    main()
