"""For where Baton is not installed: python -m baton_bench.gpu_check [SECTION ...]"""

import sys
from pathlib import Path

from baton.core.errors import BatonError
from baton_bench.gpu_check.run import gpu_check

if __name__ == "__main__":
    try:
        gpu_check(sys.argv[1:], Path("gpu-check"))
    except BatonError as error:
        sys.exit(str(error))
