"""What the workers of one replay share."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from baton.core.cache_spec import BLOCK_SIZE, RecurrentSpec
from baton.engine.kv_cache.groups import PoolConfig
from baton_planner.setup import Setup
from baton_planner.sim.clock import Clock
from baton_planner.sim.machine import Machine
from baton_planner.sim.network import Network
from baton_planner.sim.store import SimStore


@dataclass(frozen=True)
class World:
    setup: Setup
    clock: Clock
    store: SimStore
    machine: Machine
    block_size: int
    most_blocks: int
    """A larger pool would never fill, and would only take memory here."""
    jumps: bool
    target_tpot: float
    peers: dict[str, Any] = field(default_factory=dict)
    """Each worker's `SimTransfers`, by its name."""

    @cached_property
    def network(self) -> Network:
        return Network(self.setup)

    @cached_property
    def block_bytes(self) -> list[int]:
        return self.setup.block_bytes(self.block_size)

    def pools(self, gpus: int) -> tuple[PoolConfig, ...]:
        """A real worker's, in this replay's blocks."""

        def resized(pool: PoolConfig) -> PoolConfig:
            if isinstance(pool.spec, RecurrentSpec):
                return pool
            blocks = pool.num_blocks * BLOCK_SIZE // self.block_size
            return replace(pool, num_blocks=max(1, min(blocks, self.most_blocks)))

        return tuple(map(resized, self.setup.kinds[gpus].pools))
