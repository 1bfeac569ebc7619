import re
import sys
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.versions.declared import DEPENDENCIES, PYPROJECT, ROOT

PACKAGES = [ROOT / path for path in PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
IMPORT = re.compile(r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?(?:  #.*)?$)", re.MULTILINE)


def test_every_package_that_the_source_imports_is_declared():
    sources = (path.read_text() for package in PACKAGES for path in package.rglob("*.py"))
    modules = {"".join(names) for source in sources for names in IMPORT.findall(source)}
    modules -= {*sys.stdlib_module_names, *(package.name for package in PACKAGES)}
    assert {"starlette", "torch"} <= modules
    requirements = DEPENDENCIES + PYPROJECT["project"]["optional-dependencies"]["lmcache"]
    declared, owners = {Requirement(each).name for each in requirements}, packages_distributions()
    undeclared = {module for module in modules if not declared & {*map(canonicalize_name, owners.get(module, []))}}
    assert undeclared == {"triton"}  # a CUDA build of torch brings its own, and no other build needs it
