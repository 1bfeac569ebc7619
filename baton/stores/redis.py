"""`redis://` and `rediss://`: one key for each block, on Redis, Valkey or a cluster of either."""

import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from ipaddress import ip_address
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from baton.core.errors import first_line
from baton.core.host.network import join_address
from baton.stores.interface import TIMEOUT_SECONDS, Chain
from baton.stores.pool import ConnectionPool
from baton.stores.url import RedisUrl


class RedisStore:
    def __init__(self, url: RedisUrl) -> None:
        self._url = url
        # A client that has failed is replaced, so a cluster's layout is learned afresh.
        self._clients: ConnectionPool[Any] = ConnectionPool(self._connect)

    def lookup(self, chain: Chain) -> list[bool]:
        with self._client() as client, client.pipeline(transaction=False) as pipeline:
            # EXPIRE says whether a key is there and renews it. The head goes last, so that it outlives the tail.
            for index in reversed(range(len(chain.hashes))):
                pipeline.expire(_key(chain, index), self._url.ttl_seconds)
            return [bool(found) for found in reversed(pipeline.execute())]

    def load(self, chain: Chain, indices: Sequence[int]) -> Iterator[bytearray]:
        for batch in chain.batches(len(indices)):
            with self._client() as client:
                get_many = client.mget_nonatomic if isinstance(client, redis.RedisCluster) else client.mget
                values = get_many([_key(chain, index) for index in indices[batch]])
            for value in values:
                if value is None:
                    return
                yield bytearray(value)

    def save(self, chain: Chain, indices: Sequence[int], values: Sequence[bytes]) -> None:
        with self._client() as client, client.pipeline(transaction=False) as pipeline:
            for index, value in zip(indices, values, strict=True):
                pipeline.set(_key(chain, index), value, ex=self._url.ttl_seconds)
            # Left to raise, the pipeline would put a part of the value in its message.
            for reply in pipeline.execute(raise_on_error=False):
                if isinstance(reply, Exception):
                    raise reply

    def delete(self, chain: Chain, indices: Sequence[int]) -> None:
        with self._client() as client:
            client.unlink(*(_key(chain, index) for index in indices))

    @contextmanager
    def _client(self) -> Iterator[Any]:
        try:
            with self._clients.borrow() as client:
                yield client
        except (redis.RedisError, redis.exceptions.RedisClusterException) as error:
            # A server that does not know a command repeats its arguments, and AUTH's are the password.
            problem = first_line(error).partition(", with args")[0]
            raise OSError(problem.replace(self._url.password, "***") if self._url.password else problem) from None

    def _connect(self) -> Any:
        url, (host, port), has_tls = self._url, self._url.address, self._url.tls_files is not None
        settings: dict[str, Any] = {
            "username": url.user or None,
            "password": url.password or None,
            "protocol": 2,  # every proxy and hosted service speaks it
            "socket_timeout": TIMEOUT_SECONDS,
            "socket_connect_timeout": TIMEOUT_SECONDS,
            "retry": Retry(NoBackoff(), 0),  # recomputing is the retry
            **(url.tls_files or {}),
        }
        client = redis.Redis(host, port, url.db, ssl=has_tls, **settings)
        try:
            client.execute_command("CLUSTER", "SLOTS")
        except redis.ResponseError:  # only a cluster's node answers that
            return client
        client.close()
        # Older versions of redis-py take a class of connection only with a URL, and rediss:// would override it.
        connection_class = _tls_connection(host) if has_tls else redis.Connection
        return redis.RedisCluster(
            url=f"redis://{join_address(host, port)}", connection_class=connection_class, **settings
        )


@cache
def _tls_connection(cluster_name: str) -> type[redis.SSLConnection]:
    """Hosted clusters announce their nodes by address, and give each a certificate for the cluster's name."""

    class NodeConnection(redis.SSLConnection):
        host: str

        def _connect(self) -> Any:
            self._expected_name = cluster_name if _is_address(self.host) else self.host
            try:
                return super()._connect()  # type: ignore[no-untyped-call]
            except ssl.SSLCertVerificationError:
                self._expected_name = self.host  # a certificate for the node's own address is as good
                with suppress(ssl.SSLCertVerificationError):
                    return super()._connect()  # type: ignore[no-untyped-call]
                raise

        def _wrap_socket_with_ssl(self, sock: socket.socket) -> Any:
            """redis-py has no setting for the name to check: it takes `host`."""
            announced, self.host = self.host, self._expected_name
            try:
                return super()._wrap_socket_with_ssl(sock)  # type: ignore[no-untyped-call]
            finally:
                self.host = announced

    return NodeConnection


def _is_address(host: str) -> bool:
    with suppress(ValueError):
        return bool(ip_address(host))
    return False


def _key(chain: Chain, index: int) -> str:
    return f"baton:{chain.key(index)}"
