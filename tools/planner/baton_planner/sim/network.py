"""Links, by rank and by host. Each direction carries its transfers one after another, at its full rate."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from baton_planner.setup import Setup


@dataclass(eq=False, slots=True)
class Wire:
    bytes_per_second: float
    free_at: float = 0.0


@dataclass(frozen=True)
class Port:
    """What a worker's bytes pass through in each direction: its ranks' own links together, and its host's."""

    inward: tuple[Wire, Wire]
    outward: tuple[Wire, Wire]


def carry(wires: Iterable[Wire], num_bytes: float, now: float) -> float:
    """Queue that many bytes on each, and return when the last has passed."""
    end = now
    for wire in wires:
        wire.free_at = max(wire.free_at, now) + num_bytes / wire.bytes_per_second
        end = max(end, wire.free_at)
    return end


def room(wires: Iterable[Wire], now: float, deadline: float) -> float:
    """How many bytes would pass by then."""
    return max(0, min((deadline - max(now, wire.free_at)) * wire.bytes_per_second for wire in wires))


class Network:
    """Workers fill hosts in the order in which they start. Those on one host talk through its link like any others."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._free_gpus = setup, 0
        self._host = Wire(math.inf), Wire(math.inf)

    def plug(self, gpus: int) -> Port:
        setup = self._setup
        if gpus > self._free_gpus:
            hosts = math.ceil(gpus / setup.gpus_per_host)
            self._free_gpus, rate = hosts * setup.gpus_per_host, hosts * setup.host_bytes_per_second
            self._host = Wire(rate), Wire(rate)
        self._free_gpus -= gpus
        inward, outward = ((Wire(gpus * setup.network_bytes_per_second), host) for host in self._host)
        return Port(inward, outward)
