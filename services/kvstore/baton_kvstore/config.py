"""Settings of the kvstore."""

from dataclasses import dataclass, field

from baton.config.engine import flag, require_range
from baton.core.errors import BatonError
from baton.core.host.network import LOOPBACK
from baton.stores.url import KVSTORE_PORT, SIZE_UNITS, parse_size


@dataclass(frozen=True, kw_only=True)
class KVStoreConfig:
    host: str = LOOPBACK
    """The address to listen on. Without --secret, whoever can reach it can read and write KV."""
    port: int = KVSTORE_PORT
    """The port for `--kv baton://HOST:PORT`."""
    http_port: int | None = None
    """The port for /health and /metrics. By default, the one after --port."""
    memory_size: str = "1GiB"
    """The most memory that blocks may take, in bytes, KiB, MiB, GiB or TiB."""
    disk_path: str | None = None
    """A folder that every block is also written to, so that it outlasts eviction from memory and a restart."""
    disk_size: str = "16GiB"
    """The most that blocks may take in --disk-path."""
    secret: str | None = field(default=None, repr=False)
    """What clients must know, as in `baton://:SECRET@HOST`. Prefer the variable: other users can read a flag."""

    def __post_init__(self) -> None:
        require_range(self, "port", 1, 65535 if self.http_port else 65534)
        require_range(self, "http_port", 1, 65535)
        for name in ("memory_size", "disk_size"):
            self.bytes_in(name)

    def bytes_in(self, name: str) -> int:
        if not (size := parse_size(text := getattr(self, name))):
            raise BatonError(f"{flag(name)} must be a whole number of {SIZE_UNITS}, such as 4GiB, not {text!r}.")
        return size
