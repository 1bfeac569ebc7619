import pytest

from baton.engine.connector import io_thread
from baton.stores import open_store


class FaultyStore:
    """The real store, with a hook before each kind of call."""

    def __init__(self, store):
        self.real, self.before = store, {}

    def __getattr__(self, name):
        def call(*args):
            self.before.get(name, lambda *_: None)(*args)
            return getattr(self.real, name)(*args)

        return call


@pytest.fixture
def patience(monkeypatch):
    """No call is late unless a test makes it so."""
    monkeypatch.setattr(io_thread, "BASE_SECONDS", 600)


@pytest.fixture
def store(tmp_path):
    return FaultyStore(open_store(tmp_path.as_uri()))
