"""Settings of a worker process."""

from dataclasses import dataclass, field

from baton.config.engine import TokenBudget, require_range
from baton.core.errors import BatonError
from baton.core.host.network import LOOPBACK
from baton.stores.url import parse_store_url

# Private variables, with which `baton serve` names the folders through which its workers share the machine.
SHARED_WEIGHTS, SHARED_CORES = "_BATON_SHARED_WEIGHTS", "_BATON_SHARED_CORES"


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    host: str = LOOPBACK
    """The address to listen on. Without --worker-secret, whoever can reach it can use the worker."""
    port: int = 50051
    """The gRPC port."""
    kv: str | None = field(default=None, repr=False)
    """The KV store: a `baton://`, `redis://`, `lmcache://` or `file://` URL. Without one, it takes no handoffs."""
    worker_id: str | None = None
    """Its name in /fleet. By default, its role, host name and port."""

    http_port: int = 0
    """The port for /metrics. By default, a free one, which the log and /fleet show."""
    max_waiting: int = 2048
    """The most requests that may queue here. Past it, new ones are turned away, but never those that have begun."""
    step_timeout: int = 300
    """After a step of this many seconds the worker fails its health check, and routers move its requests."""
    worker_secret: str | None = field(default=None, repr=False)
    """What routers must present to workers. Prefer the variable: other users can read a flag."""
    tls_cert: str | None = None
    """A PEM certificate chain. With --tls-key, the gRPC port speaks TLS."""
    tls_key: str | None = None
    """The PEM key of --tls-cert."""

    def __post_init__(self) -> None:
        require_range(self, "http_port", 0, 65535)
        require_range(self, "max_waiting", 0)
        require_range(self, "step_timeout", 1)
        if bool(self.tls_cert) != bool(self.tls_key):
            raise BatonError("--tls-cert and --tls-key go together; give both or neither.")
        require_range(self, "port", 1, 65535)
        if self.kv:
            parse_store_url(self.kv)


@dataclass(frozen=True)
class Role:
    """A tuning, not a cage: any worker can do any leg of a request."""

    name: str
    token_budget: TokenBudget
