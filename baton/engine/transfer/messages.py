"""What ranks say to each other. A message is a dataclass, and travels as JSON with its type's name."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from baton.core.parallel import Split
from baton.core.request import Source
from baton.engine.transfer.sharding import Part, Shard, Shards
from baton.stores.interface import Chain

Transport = Literal["tcp", "shared memory", "nixl"]


@dataclass(frozen=True)
class Greeting:
    namespace: str
    staging: str
    process: int
    descriptor: int
    """These three let a caller on the same host map the staging memory."""
    nixl_agent: bytes
    nixl_address: int


@dataclass(frozen=True)
class Find:
    group: int
    hashes: list[bytes]


@dataclass(frozen=True)
class Found:
    places: list[list[int] | None]
    """For each hash, its block and the tick at which it got there. If both are the same later, so are its bytes."""


@dataclass(frozen=True)
class Read:
    group: int
    blocks: list[int]
    shards: Shards
    transport: Transport


@dataclass(frozen=True)
class Staged:
    """The bytes stay at `offset` until the caller has said `Done`. Over TCP they also follow."""

    offset: int
    checksum: int


@dataclass(frozen=True)
class Done:
    blocks: int = 0


@dataclass(frozen=True)
class Failed:
    problem: str


# The rest pass only between the ranks of one worker.


@dataclass(frozen=True)
class Pull:
    load: int
    source: Source
    group: int
    theirs: list[int]
    ours: list[int]


@dataclass(frozen=True)
class Fetch:
    load: int
    group: int
    chain: Chain
    indices: list[int]
    blocks: list[int]


@dataclass(frozen=True)
class Save:
    group: int
    chain: Chain
    indices: list[int]


@dataclass(frozen=True)
class Write:
    """The rank's shards follow."""

    load: int
    group: int
    blocks: list[int]


@dataclass(frozen=True)
class Stop:
    """Once it is answered, this load writes no more. Nor does any before `oldest`."""

    load: int
    oldest: int


@dataclass(frozen=True)
class PeerConfig:
    """How a worker's ranks serve their blocks to other workers, and pull theirs."""

    host: str
    port: int
    """The first rank's on each host; the others take the next ones. With 0, each takes a free one."""
    key: bytes
    transfer: str
    tls_cert: str | None = None
    tls_key: str | None = None


@dataclass(frozen=True)
class Plan:
    """What rank 0 tells the others at start."""

    namespace: str
    extra: list[Part]
    key: bytes
    peers: PeerConfig | None
    store_url: str | None


_TYPES = {
    each.__name__: each
    for each in (
        *(Greeting, Find, Found, Read, Staged, Done, Failed, Pull, Fetch, Save, Write, Stop),
        *(PeerConfig, Plan, Part, Shard, Source, Split, Chain),
    )
}


def encode(message: object) -> bytes:
    return json.dumps(message, default=_tagged).encode()


def decode(data: bytes | bytearray) -> Any:
    try:
        return json.loads(data, object_hook=_untagged)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise OSError("it sent a damaged message") from error


def _tagged(value: object) -> dict[str, Any]:
    return {"bytes": value.hex()} if isinstance(value, bytes) else {"type": type(value).__name__, **vars(value)}


def _untagged(fields: dict[str, Any]) -> object:
    if "bytes" in fields:
        return bytes.fromhex(fields["bytes"])
    kind = _TYPES[fields["type"]]
    # A later release may add fields, which this one must pass over.
    return kind(**{name: value for name, value in fields.items() if name in kind.__annotations__})
