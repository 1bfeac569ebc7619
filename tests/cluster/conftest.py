import os
import sys
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("tests.cluster.support")

from tests.cluster.support.programs import unavailable  # noqa: E402

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(scope="package")
def network():
    from tests.cluster.support.network import Network, new_namespace

    if os.geteuid():
        unavailable("only root can make the cluster's namespaces and run pods as another user")
    with ExitStack() as stack:
        try:
            outer = stack.enter_context(new_namespace())
        except OSError as error:
            unavailable(f"this machine allows no network namespace ({error})")
        yield Network(outer)


@pytest.fixture(scope="package")
def control_plane(network, tmp_path_factory):
    from tests.cluster.support.control_plane import ControlPlane

    plane = ControlPlane(tmp_path_factory.mktemp("control-plane"))
    try:
        plane.start()
        yield plane
    finally:
        plane.stop()
