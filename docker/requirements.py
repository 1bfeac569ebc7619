"""Print what the `slim` or the `worker` image installs, from the pyproject.toml in this folder.

Further arguments name the worker's extras.
"""

import re
import sys
import tomllib
from pathlib import Path

# The router and the kvstore use none of these. Only `baton bench` and `baton plan` draw plots.
NOT_IN_SLIM = {"llvmlite", "matplotlib", "numba", "torch", "triton"}


def requirements(project: dict, image: str, *extras: str) -> list[str]:
    if image == "worker":
        return project["dependencies"] + [each for extra in extras for each in project["optional-dependencies"][extra]]
    return [each for each in project["dependencies"] if re.split(r"[^\w.-]", each)[0].lower() not in NOT_IN_SLIM]


if __name__ == "__main__":
    print(*requirements(tomllib.loads(Path("pyproject.toml").read_text())["project"], *sys.argv[1:]), sep="\n")
