"""`lmcache://`: each block is one opaque chunk on an LMCache server, by way of LMCache's own client.

LMCache names a chunk by its tokens. Each block's hash stands in for those, so the name covers `cache_salt`, and the
server may have any chunk size. It finds a chunk only with all those before it, so a window's block or a state
that follows a gap is saved as a chain by itself.
"""

import os
import secrets
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from itertools import groupby
from typing import Any

# It reads these as it is imported. Otherwise it would report usage to its makers, and log every detail.
os.environ.setdefault("LMCACHE_TRACK_USAGE", "false")
os.environ.setdefault("LMCACHE_LOG_LEVEL", "ERROR")

import torch
import zmq
from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey, RegisterEngineDrivenContextPayload
from lmcache.v1.multiprocess.transfer_context.tensor_wire import decode_tensors, encode_tensors
from lmcache.v1.multiprocess.transport.factory import RequestClientFactory

from baton.core.host.network import Address, join_address
from baton.stores.interface import TIMEOUT_SECONDS, Chain
from baton.stores.pool import ConnectionPool

# Chunks all have one size, so each holds its value's length, the value and padding.
_LENGTH = struct.Struct("<Q")
_TOKEN_BYTES = 4
# Each block by itself takes a lookup of its own, so a window's end is sought only among the last this many.
_SEARCHED_BLOCKS = 32


class LMCacheStore:
    def __init__(self, address: Address) -> None:
        context = zmq.Context()
        context.setsockopt(zmq.LINGER, 0)  # what was meant for a dead server is dropped with its client
        context.setsockopt(zmq.IPV6, ":" in address[0])
        url = f"tcp://{join_address(*address)}"
        self._clients: ConnectionPool[Any] = ConnectionPool(lambda: RequestClientFactory.create(url, context=context))
        self._instance_ids: dict[str, int] = {}

    def lookup(self, chain: Chain) -> list[bool]:
        with self._session(chain) as session:
            prefix = session.count()
            found = [index < prefix for index in range(len(chain.hashes))]
            run = 0
            for index in reversed(range(prefix, len(found))) if chain.window and len(found) > chain.window else ():
                with session.only(index) as single:
                    found[index] = bool(single.count())
                run = run + 1 if found[index] else 0
                if run == chain.window or (not run and index < len(found) - _SEARCHED_BLOCKS):
                    break
        return found

    def load(self, chain: Chain, indices: Sequence[int]) -> Iterator[bytearray]:
        for batch in chain.batches(len(indices)):
            start, end = indices[batch][0], indices[batch][-1] + 1
            # A session for each batch, so that no lock is held while the caller has the turn.
            with self._session(chain) as session:
                values = session.retrieve(start, session.lock(start, end))
                if chain.window:
                    values += session.retrieve_singles(start + len(values), end)
            yield from values
            if len(values) < end - start:
                return

    def save(self, chain: Chain, indices: Sequence[int], values: Sequence[bytes]) -> None:
        with self._session(chain) as session:
            for _, consecutive in groupby(range(len(indices)), lambda position: indices[position] - position):
                run = list(consecutive)
                if not chain.window or session.count() >= indices[run[0]]:
                    session.store(indices[run[0]], [values[position] for position in run])
                    continue
                for position in run:
                    with session.only(indices[position]) as single:
                        single.store(0, [values[position]])

    def delete(self, chain: Chain, indices: Sequence[int]) -> None:
        """LMCache's client can neither delete a chunk nor replace it. A bad one stays until it is evicted."""

    @contextmanager
    def _session(self, chain: Chain) -> Iterator["_Session"]:
        instance_id = self._instance_ids.setdefault(chain.namespace, secrets.randbits(62))
        with self._clients.borrow() as client:
            session = _Session(client, instance_id, chain)
            yield session
            session.end()


class _Session:
    """Calls about one chain. Ranges are in blocks."""

    def __init__(self, client: Any, instance_id: int, chain: Chain) -> None:
        self._client, self._instance_id = client, instance_id
        self._shape = torch.Size([1, 1, _LENGTH.size + chain.max_value_bytes])
        name = f"baton-{chain.namespace}-{self._shape[-1]}"
        # Each time, since a server that has restarted, or has forgotten an idle client, gives no sign of it.
        registration = client.register_kv_cache_engine_driven_context(
            RegisterEngineDrivenContextPayload(
                instance_id=instance_id,
                model_name=name,
                world_size=1,
                block_size=1,
                num_layers=1,
                hidden_dim_size=self._shape[-1],
                dtype_str="uint8",
                use_mla=True,  # one plane, not two
                num_physical_slots=1,
            )
        )
        self._chunk_tokens: int = _answer(client.get_chunk_size())
        if _answer(registration).shm_name or self._chunk_tokens < 8:
            raise OSError("the LMCache server needs a --chunk-size of 8 or more, and no --shm-name")
        size, self._name = self._chunk_tokens * _TOKEN_BYTES, name
        self._tokens = b"".join(block_hash.ljust(size, b"\0") for block_hash in chain.hashes)
        self._key = self._new_key(self._tokens)

    @contextmanager
    def only(self, index: int) -> Iterator["_Session"]:
        """A session about that block as a chain by itself."""
        single, size = copy(self), self._chunk_tokens * _TOKEN_BYTES
        single._key, single._tokens = self._new_key(tokens := self._tokens[index * size : (index + 1) * size]), tokens
        yield single
        single.end()

    def count(self) -> int:
        """How many blocks are stored, from the first on."""
        found = self.lock(0, len(self._tokens) // (self._chunk_tokens * _TOKEN_BYTES))
        self.unlock(0, found)
        return found

    def retrieve_singles(self, start: int, end: int) -> list[bytearray]:
        values: list[bytearray] = []
        for index in range(start, end):
            with self.only(index) as single:
                values += single.retrieve(0, single.lock(0, 1))
            if len(values) <= index - start:
                break
        return values

    def lock(self, start: int, end: int) -> int:
        """Where the stored blocks from `start` end. They cannot be evicted until they are retrieved or unlocked."""
        _answer(self._client.lookup(self._range(start, end).no_worker_id_version(), 1))
        found = _answer(self._client.wait_prefetch_status(self._key.request_id, float(TIMEOUT_SECONDS)))
        return max(start, found or 0)

    def unlock(self, start: int, end: int) -> None:
        _answer(self._client.free_lookup_locks(self._range(start, end).no_worker_id_version(), 1))

    def retrieve(self, start: int, end: int) -> list[bytearray]:
        if start == end:
            return []
        key = self._range(start, end)
        reply = _answer(self._client.prepare_retrieve(key, self._instance_id))
        _answer(self._client.commit_retrieve(key, self._instance_id))
        if not reply.success:
            return []
        chunks = decode_tensors(
            reply.data, expected_shape=self._shape, expected_dtype=torch.uint8, expected_count=end - start
        )
        views = (chunk.view(-1).numpy().data for chunk in chunks)
        return [bytearray(view[_LENGTH.size : _LENGTH.size + _LENGTH.unpack_from(view)[0]]) for view in views]

    def store(self, start: int, values: Sequence[bytes]) -> None:
        chunks = []
        for value in values:
            chunk = bytearray(self._shape[-1])
            _LENGTH.pack_into(chunk, 0, len(value))
            memoryview(chunk)[_LENGTH.size : _LENGTH.size + len(value)] = value
            chunks.append(torch.frombuffer(chunk, dtype=torch.uint8).view(self._shape))
        key = self._range(start, start + len(values))
        _answer(self._client.prepare_store(key, self._instance_id))
        if not _answer(self._client.commit_store(key, self._instance_id, encode_tensors(chunks))):
            raise OSError("the LMCache server refused the blocks")

    def end(self) -> None:
        _answer(self._client.end_session(self._key.request_id))

    def _new_key(self, tokens: bytes) -> Any:
        return IPCCacheServerKey(self._name, 1, 0, tokens, 0, 0, request_id=secrets.token_hex(16), num_kv_readers=1)

    def _range(self, start: int, end: int) -> Any:
        return replace(self._key, start=start * self._chunk_tokens, end=end * self._chunk_tokens)


def _answer(future: Any) -> Any:
    if not future.wait(TIMEOUT_SECONDS):
        raise TimeoutError("the LMCache server does not answer")
    return future.result()
