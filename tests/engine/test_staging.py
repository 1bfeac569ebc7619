"""The shared memory through which blocks pass between the workers of one host."""

import os
import sys

import pytest

from baton.engine.transfer.staging import Staging, map_staging


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares it")
def test_it_is_shared_even_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    staging = Staging(slot_bytes=64, slots=2)
    mapped = map_staging(staging.name, *staging.location)
    with staging.slot() as (offset, memory):
        memory[:] = 7
    assert mapped[offset : offset + 64].tolist() == [7] * 64
    assert not os.get_inheritable(staging.location[1])
