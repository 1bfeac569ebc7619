"""A pytest plugin for `--dist loadgroup`: which tests share a process, and which go first."""

import gc

import pytest

# Tests that use one of these run in one process, so that it starts once.
SHARED = ("control_plane", "shared_fleet")
# First comes one file that compiles the CPU kernels, beside files that need none, or else each process would compile
# them. Then come the long groups, so that no core idles at the end. The rest follow by name.
ORDER = (
    "tests/engine/test_connector.py",
    "tests/router/test_faults.py",
    "tests/kernels/test_interpreted.py",
    "tests/kernels/",
    "control_plane",
    "shared_fleet",
    "tests/fleet/",
    "tests/engine/",
    "tests/plan/",
    "tests/stores/",
    "tests/models/",
)


def _group(item):
    shared = next((name for name in SHARED if name in item.fixturenames), None)
    return shared or ("tests/stores/" if item.nodeid.startswith("tests/stores/") else item.nodeid.partition("::")[0])


def _place(item):
    return next((index for index, start in enumerate(ORDER) if _group(item).startswith(start)), len(ORDER))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    yield
    items.sort(key=_place)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the imports made, for half a second
