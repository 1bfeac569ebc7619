import os

import pytest

# These tests are for the CPU, also on a machine with a GPU. `make gpu-check` is for the GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Tests run side by side, and a thread that spins while its partner has no core makes a step a hundred times slower.
os.environ["OMP_WAIT_POLICY"] = "passive"
pytest.register_assert_rewrite("tests.support")

from baton import LLM  # noqa: E402
from baton.checkpoint.files import open_checkpoint  # noqa: E402
from baton.text.tokenizer import Tokenizer  # noqa: E402
from tests.support.oracle import Oracle  # noqa: E402
from tests.support.stores import LMCacheServer  # noqa: E402
from tests.support.tiny import save_tiny_model  # noqa: E402


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_checkpoint(tiny_model):
    return open_checkpoint(str(tiny_model), weights=True)


@pytest.fixture(scope="session")
def tiny_tokenizer(tiny_checkpoint):
    return Tokenizer(tiny_checkpoint)


@pytest.fixture(scope="session")
def tiny_oracle(tiny_model):
    return Oracle(tiny_model)


@pytest.fixture(scope="session")
def tiny_llm(tiny_model):
    return LLM(tiny_model, dtype="float32")


@pytest.fixture(scope="session")
def lmcache_server():
    """Shared, since it takes many seconds to start."""
    with LMCacheServer() as server:
        yield server
