"""Gives a rank its staging memory, its ports and its mover."""

import hashlib
import socket
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from baton.checkpoint.files import read_text
from baton.checkpoint.model_config import ModelConfig
from baton.config.engine import EngineConfig
from baton.core.host.network import join_address, listen
from baton.core.request import Source
from baton.engine.executor.parallel_groups import ParallelGroups
from baton.engine.executor.rendezvous import own_address
from baton.engine.kv_cache.capacity import staging_slots
from baton.engine.kv_cache.tensors import GroupTensors
from baton.engine.transfer import messages
from baton.engine.transfer.links import Links
from baton.engine.transfer.messages import Greeting, PeerConfig, Plan
from baton.engine.transfer.mover import Mover
from baton.engine.transfer.nixl import Nixl
from baton.engine.transfer.rank_blocks import RankBlocks
from baton.engine.transfer.server import Server
from baton.engine.transfer.sharding import Sharding
from baton.engine.transfer.staging import Staging
from baton.kernels.device import Device
from baton.stores import open_store
from baton.stores.interface import NO_STORE, Store


@dataclass(frozen=True)
class Transfers:
    mover: Mover
    source: Source | None
    """Where other workers find its blocks, if it serves them. The first host is left for the router to name."""
    servers: list[Server]


def start_transfers(
    model: ModelConfig,
    config: EngineConfig,
    pools: Sequence[Sequence[GroupTensors]],
    device: Device,
    parallel: ParallelGroups | None,
    plan: Plan | None = None,
    store: Store = NO_STORE,
) -> Transfers:
    """Every rank calls it. Rank 0 brings the `plan`, and its `store`."""
    split, ranks_here = replace(config.split, rank=parallel.split.rank if parallel else 0), config.ranks_per_host
    if parallel and plan:
        # Another host may not have the store's folder, and its password should not cross the network.
        for rank in range(1, split.ranks):
            parallel.send_bytes(rank, messages.encode(plan if rank < ranks_here else replace(plan, store_url=None)))
    elif parallel:
        plan = messages.decode(parallel.receive_bytes(0))
        store = open_store(plan.store_url) if plan and plan.store_url else NO_STORE
    assert plan
    peers, groups = plan.peers, range(len(model.cache_groups))
    shardings = [Sharding(model, group, config.kv_dtype, () if group else plan.extra) for group in groups]
    slot_bytes, slots = staging_slots(max(each.block_bytes for each in shardings))
    outgoing, incoming = Staging(slot_bytes, slots), Staging(2 * slot_bytes, slots)
    for staging in (outgoing, incoming):
        device.pin(staging.memory)
    nixl = Nixl([outgoing.memory, incoming.memory]) if peers and peers.transfer == "nixl" else None
    blocks = RankBlocks(pools, shardings, split, outgoing, nixl)
    blocks.warm_up()

    inner = listen(own_address(config), 0) if parallel else None
    outer = _listen_for_peers(peers, config, split.rank) if peers else None
    own = [_address(inner), _address(outer) if config.node_rank or not outer else f":{outer.getsockname()[1]}"]
    siblings, public = zip(*_all_gather(parallel, own), strict=True)
    mover = Mover(
        blocks,
        incoming,
        store,
        Links(plan.namespace, peers.key if peers else b"", peers.transfer if peers else "", nixl, is_patient=False),
        Links(plan.namespace, plan.key, "auto", None, is_patient=True),
        Source(siblings, config.split),
        ranks_here if plan.store_url else 1,
    )
    agent = nixl.metadata if nixl else b""
    greeting = Greeting(plan.namespace, outgoing.name, *outgoing.location, agent, outgoing.memory.ctypes.data)
    servers = [Server(inner, plan.key, greeting, mover.answer_sibling)] if inner else []
    if not (peers and outer):
        return Transfers(mover, None, servers)
    servers.append(Server(outer, peers.key, greeting, blocks.answer_peer, _tls_context(peers)))
    return Transfers(mover, Source(public, config.split, _fingerprint(peers.tls_cert)), servers)


def _listen_for_peers(peers: PeerConfig, config: EngineConfig, rank: int) -> socket.socket:
    host = own_address(config) if config.node_rank else peers.host
    return listen(host, peers.port and peers.port + rank % config.ranks_per_host, "--kv-port")


def _address(listener: socket.socket | None) -> str:
    return join_address(*listener.getsockname()[:2]) if listener else ""


def _all_gather(parallel: ParallelGroups | None, own: list[str]) -> list[list[str]]:
    if not parallel:
        return [own]
    if parallel.split.rank:
        parallel.send_bytes(0, messages.encode(own))
        return list(messages.decode(parallel.receive_bytes(0)))
    others = range(1, parallel.split.ranks)
    every = [own, *(messages.decode(parallel.receive_bytes(rank)) for rank in others)]
    for rank in others:
        parallel.send_bytes(rank, messages.encode(every))
    return every


def _tls_context(peers: PeerConfig) -> ssl.SSLContext | None:
    if not peers.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(peers.tls_cert, peers.tls_key, password="")
    return context


def _fingerprint(chain: str | None) -> bytes:
    """Of the chain's first certificate."""
    if not chain:
        return b""
    first = read_text(Path(chain)).partition(ssl.PEM_HEADER)[2].partition(ssl.PEM_FOOTER)[0]
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(ssl.PEM_HEADER + first + ssl.PEM_FOOTER)).digest()
