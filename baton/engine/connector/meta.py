"""What the scheduler's side asks of the worker's side in one step."""

from dataclasses import dataclass, field

from baton.core.request import Source
from baton.stores.interface import Chain


@dataclass(frozen=True, eq=False)
class Transfer:
    request_id: int
    group: int
    chain: Chain
    indices: list[int]
    block_ids: list[int] = field(default_factory=list)
    """Where a load puts each index of the chain. A save finds its blocks by their hashes, when its turn comes."""


@dataclass(frozen=True)
class Load:
    request_id: int
    num_tokens: int
    transfers: list[Transfer]
    """One for each cache group."""
    source: Source | None
    """None is the store."""
    waits: bool
    """Its KV was computed for this very request, so it is worth any wait on a link that moves."""

    def tokens_from(self, arrived: list[int], block_size: int) -> int:
        """How far it got, if this many blocks of each transfer arrived."""
        is_whole = arrived == [len(transfer.indices) for transfer in self.transfers]
        return self.num_tokens if is_whole else min(arrived) * block_size


@dataclass(frozen=True)
class ConnectorMeta:
    cancelled_loads: list[int] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    saves: list[Transfer] = field(default_factory=list)
