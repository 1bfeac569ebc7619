"""Splits each call among the replicas, which then work on it side by side."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from baton.core.host.network import Address
from baton.stores.interface import Chain
from baton.stores.kvstore import wire
from baton.stores.kvstore.connection import Connection
from baton.stores.kvstore.replicas import Replica, Replicas
from baton.stores.kvstore.wire import Call, Op


class _Gap(Exception):
    """It ends a load, and closes the connections on which later blocks are still coming."""


class KVStoreClient:
    def __init__(self, addresses: Sequence[Address], secret: str) -> None:
        self._replicas = Replicas(addresses, secret)

    def lookup(self, chain: Chain) -> list[bool]:
        with self._call(Op.LOOKUP, chain, range(len(chain.hashes))) as route:
            answers = {connection: iter(connection.receive(route.count(connection))) for connection in set(route)}
        return [bool(next(answers[connection])) for connection in route]

    def load(self, chain: Chain, indices: Sequence[int]) -> Iterator[bytearray]:
        with suppress(_Gap), self._call(Op.LOAD, chain, indices) as route:
            for connection in route:
                if (value := connection.receive_value()) is None:
                    raise _Gap
                yield value

    def save(self, chain: Chain, indices: Sequence[int], values: Sequence[bytes]) -> None:
        if max(map(len, values), default=0) > wire.MAX_VALUE_BYTES:
            raise OSError(f"the kvstore takes blocks of up to {wire.MAX_VALUE_BYTES} bytes")
        with self._call(Op.SAVE, chain, indices) as route:
            for connection, value in zip(route, values, strict=True):
                connection.send(wire.LENGTH.pack(len(value)))
                connection.send(value)
            replies = [connection.receive(1) for connection in set(route)]
        if wire.NO in replies:
            raise OSError("the kvstore has no room for these blocks; give it a larger --memory-size")

    def delete(self, chain: Chain, indices: Sequence[int]) -> None:
        with self._call(Op.DELETE, chain, indices) as route:
            for connection in set(route):
                connection.receive(1)

    @contextmanager
    def _call(self, op: Op, chain: Chain, indices: Sequence[int]) -> Iterator[list[Connection]]:
        """Sends each replica its share, and yields the connection for each of `indices`.

        A replica's own blocks make a shorter chain, from which it learns what is head and what is tail.
        """
        owners = self._replicas.owners(chain.hashes)
        hashes: dict[Replica, list[bytes]] = defaultdict(list)
        positions = []
        for owner, block_hash in zip(owners, chain.hashes, strict=True):
            positions.append(len(hashes[owner]))
            hashes[owner].append(block_hash)
        shares: dict[Replica, list[int]] = defaultdict(list)
        for index in indices:
            shares[owners[index]].append(positions[index])

        with self._replicas.dropping_failures(), ExitStack() as borrowed:
            connections = {replica: borrowed.enter_context(replica.connections.borrow()) for replica in shares}
            for replica, share in shares.items():
                connections[replica].send(wire.encode_call(Call(op, replace(chain, hashes=hashes[replica]), share)))
            yield [connections[owners[index]] for index in indices]
