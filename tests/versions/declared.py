"""What pyproject.toml declares."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DEPENDENCIES = PYPROJECT["project"]["dependencies"]


def at_lower_bounds(requirements):
    pins = []
    for requirement in map(Requirement, requirements):
        bounds = [each.version for each in requirement.specifier if each.operator == ">="]
        assert bounds, f"{requirement} has no lower bound"
        pins.append(f"{requirement.name}=={bounds[0]}")
    return pins
