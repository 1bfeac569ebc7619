"""Reads another rank's staging memory through NIXL, which takes RDMA where the hosts have it."""

import importlib
import importlib.util
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from baton.core.errors import BatonError, first_line
from baton.engine.kv_cache.tensors import Bytes

# NIXL has a package for each version of CUDA.
_PACKAGES = ("nixl_cu13", "nixl_cu12")
POLL_SECONDS = 0.0001


class Nixl:
    """Any thread may call it. It has no progress thread, since that would spin while the worker is idle."""

    def __init__(self, memories: Sequence[Bytes]) -> None:
        if not (package := next(filter(importlib.util.find_spec, _PACKAGES), None)):
            raise BatonError("--kv-transfer nixl needs NIXL; run `pip install 'baton-serve[nixl]'`.")
        self._lock, self._peers = threading.Lock(), dict[bytes, Any]()
        try:
            api = importlib.import_module(f"{package}._api")
            config = api.nixl_agent_config(enable_prog_thread=False, backends=["UCX"])
            self._agent = api.nixl_agent(secrets.token_hex(16), config)
            self._agent.register_memory([(each.ctypes.data, len(each), 0, "") for each in memories], "DRAM")
            self.metadata: bytes = self._agent.get_agent_metadata()
        except Exception as error:
            raise BatonError(f"NIXL cannot start ({first_line(error)}); pass --kv-transfer auto.") from error

    def read(self, peer: bytes, address: int, target: Bytes, seconds: float) -> None:
        """`peer` is the other agent's metadata."""
        agent, deadline, size = self._agent, time.monotonic() + seconds, len(target)
        with self._calling(peer):
            if peer not in self._peers:
                self._peers[peer] = agent.add_remote_agent(peer)
            own, theirs = (agent.get_xfer_descs([(start, size, 0)], "DRAM") for start in (target.ctypes.data, address))
            state = agent.transfer(handle := agent.initialize_xfer("READ", own, theirs, self._peers[peer]))
        while state == "PROC" and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            with self._calling(peer):
                state = agent.check_xfer_state(handle)
        with self._calling(peer):
            agent.release_xfer_handle(handle)
            if state != "DONE":
                raise OSError("no answer in time" if state == "PROC" else "the read failed")

    def progress(self) -> None:
        """Without RDMA, a peer's read moves only while this side calls NIXL too."""
        with self._calling(b""):
            self._agent.get_new_notifs()

    @contextmanager
    def _calling(self, peer: bytes) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Exception as error:  # NIXL's have no base class of their own
                with suppress(Exception):  # this ends any read that could still write to the staging memory
                    self._agent.remove_remote_agent(self._peers.pop(peer))
                raise OSError(f"NIXL: {first_line(error)}") from error
