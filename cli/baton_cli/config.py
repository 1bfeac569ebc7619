"""Settings of the local fleet, and what the command's parts agree on."""

from dataclasses import dataclass, field

from baton.config.engine import require_range
from baton.core.errors import BatonError
from baton.stores.url import parse_store_url
from baton.worker.config import KVTransfer
from baton_router.config import RouterConfig

ENV_PREFIX = "BATON_"
ERROR_PREFIX = "baton: error: "
SUPERVISED = "_BATON_SUPERVISED"
SUPERVISED_SETTINGS = "_BATON_SETTINGS"
DEFAULT_URL = f"http://{RouterConfig.host}:{RouterConfig.port}"
MAX_WORKERS = 64


@dataclass(frozen=True, kw_only=True)
class FleetConfig:
    prefill: int = 1
    """How many prefill workers to run. With 0, the decode workers compute prompts too."""
    decode: int = 1
    """How many decode workers to run. vLLM's --data-parallel-size N is --decode N, with --prefill 0 unless that is
    given."""
    kv: str | None = field(default=None, repr=False)
    """The KV store: a `baton://`, `redis://`, `lmcache://` or `file://` URL. By default there is none, or with
    `--kv-transfer store` a temporary folder."""
    kv_transfer: KVTransfer = "auto"
    """How KV passes between workers: auto is shared memory here, or else tcp, nixl, or only through the store."""

    def __post_init__(self) -> None:
        require_range(self, "prefill", 0, MAX_WORKERS)
        require_range(self, "decode", 1, MAX_WORKERS)
        if self.kv:
            parse_store_url(self.kv)


@dataclass(frozen=True, kw_only=True)
class ClientConfig:
    url: str = DEFAULT_URL
    """The router's URL."""
    api_key: str | None = field(default=None, repr=False)
    """The router's API key, if it has one."""
    tls_ca: str | None = None
    """A PEM file of the authority that signed the router's certificate. By default, the system's authorities."""
    tls_cert: str | None = None
    """A PEM certificate to present, for a router with --ssl-cert-reqs 2."""
    tls_key: str | None = None
    """Its key, unless --tls-cert holds that too."""

    def __post_init__(self) -> None:
        if self.tls_key and not self.tls_cert:
            raise BatonError("--tls-key needs --tls-cert.")
