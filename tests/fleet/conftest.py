import pytest

from baton import SamplingParams
from tests.support.fleet import serve


@pytest.fixture(scope="package")
def kv_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kv")


@pytest.fixture(scope="package")
def shared_fleet(tiny_model, kv_folder, tmp_path_factory):
    flags = "--dtype", "float32", "--served-model-name", "tiny", "--kv", kv_folder.as_uri()
    with serve(tiny_model, *flags, env={"TMPDIR": str(tmp_path_factory.mktemp("fleet"))}) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared_fleet):
    """After each test, every worker must be back at zero, and no service may have restarted or raised."""
    processes = set(shared_fleet.children())
    yield shared_fleet
    shared_fleet.wait_until_idle()
    assert set(shared_fleet.children()) == processes
    assert "Traceback" not in shared_fleet.log


@pytest.fixture
def colocated(tiny_llm):
    """The answers of one engine with no handoff."""
    return lambda prompt, **params: tiny_llm.generate(prompt, SamplingParams(**params), use_tqdm=False)[0].outputs
