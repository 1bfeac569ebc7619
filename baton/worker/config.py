"""Settings of a worker process."""

import math
from dataclasses import dataclass, field
from typing import Literal

from baton.config.engine import require_range
from baton.core.errors import BatonError
from baton.core.host.network import LOOPBACK
from baton.stores.url import parse_store_url

# Private variables, with which `baton serve` names the folders through which its workers share the machine.
SHARED_WEIGHTS, SHARED_CORES = "_BATON_SHARED_WEIGHTS", "_BATON_SHARED_CORES"

KVTransfer = Literal["auto", "tcp", "nixl", "store"]
ROLES = ("prefill", "decode")


@dataclass(frozen=True, kw_only=True)
class WorkerLimits:
    """What `baton serve` takes too, and hands to each of its workers."""

    max_waiting: int = 2048
    """The most requests that may queue at a worker. Past it, new ones are turned away, but never those that have
    begun."""
    step_timeout: int = 300
    """After a step of this many seconds the worker fails its health check, and routers move its requests."""

    def __post_init__(self) -> None:
        require_range(self, "max_waiting", 0)
        require_range(self, "step_timeout", 1)


@dataclass(frozen=True, kw_only=True)
class WorkerConfig(WorkerLimits):
    host: str = LOOPBACK
    """The address to listen on. Without --worker-secret, whoever can reach it can use the worker."""
    port: int = 50051
    """The gRPC port."""
    kv: str | None = field(default=None, repr=False)
    """The KV store: a `baton://`, `redis://`, `lmcache://` or `file://` URL. It is a cache for the whole fleet."""
    kv_transfer: KVTransfer = "auto"
    """How KV passes between workers. With auto they pull it from each other, by shared memory on one host and by TCP
    between hosts. With nixl, NIXL takes the place of both. With store, it passes only through --kv."""
    kv_port: int = 0
    """The port from which other workers pull KV. Further ranks on a host take the next ones. By default, free ones."""
    target_tpot: float | None = None
    """The seconds between a stream's tokens, to which it cuts steps that also compute prompts. By default, its
    router's."""
    worker_id: str | None = None
    """Its name in /fleet. By default, its role, host name and port."""

    http_port: int = 0
    """The port for /metrics. By default, a free one, which the log and /fleet show."""
    otlp_traces_endpoint: str | None = None
    """It has no effect on a worker, whose times are in its router's traces."""
    worker_secret: str | None = field(default=None, repr=False)
    """What routers and other workers must present. Prefer the variable: other users can read a flag."""
    tls_cert: str | None = None
    """A PEM certificate chain. With --tls-key, the gRPC port and the KV port speak TLS."""
    tls_key: str | None = None
    """The PEM key of --tls-cert."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "http_port kv_port", 0, 65535)
        if self.target_tpot is not None and not 0 < self.target_tpot < math.inf:
            raise BatonError(f"--target-tpot must be a number of seconds above 0, not {self.target_tpot!r}.")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise BatonError("--tls-cert and --tls-key go together; give both or neither.")
        require_range(self, "port", 1, 65535)
        if self.kv:
            parse_store_url(self.kv)
