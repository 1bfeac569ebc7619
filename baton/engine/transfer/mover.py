"""Moves a run of blocks: from a peer, from the store, or to the store. Every rank has one."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np

from baton.core.errors import BatonError, first_line
from baton.core.parallel import Split
from baton.core.request import Source
from baton.engine.kv_cache.tensors import Bytes
from baton.engine.transfer.connection import Connection
from baton.engine.transfer.links import Links
from baton.engine.transfer.messages import Done, Fetch, Find, Found, Pull, Save, Stop, Write
from baton.engine.transfer.rank_blocks import LoadStopped, RankBlocks
from baton.engine.transfer.sharding import Sharding, Shards
from baton.engine.transfer.staging import Staging
from baton.stores.interface import Store
from baton.stores.value import CorruptValue, TensorPart, decode_value, encode_value

log = logging.getLogger(__name__)

_CORRUPTION_LOG_SECONDS = 60


class Mover:
    """Each rank pulls its own shards from a peer. A stored block is whole, so ranks take turns at those.

    What several ranks hold, such as a latent, crosses the network once: each pulls some of the blocks for them all.
    """

    def __init__(
        self,
        blocks: RankBlocks,
        staging: Staging,
        store: Store,
        peers: Links,
        siblings: Links,
        own: Source,
        store_ranks: int,
    ) -> None:
        """`own` is where this worker's ranks find each other. The first `store_ranks` of them reach the store."""
        self.blocks, self._shardings, self._split = blocks, blocks.shardings, blocks.split
        self._staging, self._piece_bytes = staging, staging.slot_bytes // 2
        self._store, self._peers, self._siblings, self._own = store, peers, siblings, own
        self._turns = itertools.cycle(range(store_ranks))
        self._corruption_logged_at = -math.inf

    def find(self, source: Source, group: int, hashes: Sequence[bytes]) -> list[list[int] | None]:
        message = Find(group, list(hashes))
        if source is self._own and not self._split.rank:
            return self.blocks.find(message).places
        with self._links(source).borrow(source.addresses[0], source.certificate) as link:
            link.connection.send(message)
            return link.connection.expect(Found).places

    def pull(self, load: int, source: Source, group: int, hashes: Sequence[bytes], blocks: list[int]) -> int:
        """Like the next, it returns how many of the blocks arrived, from the first on."""
        places = list(takewhile(bool, self.find(source, group, hashes)))
        with suppress(LoadStopped):
            self._on_every_rank(Pull(load, source, group, [each[0] for each in places if each], blocks[: len(places)]))
            after = self.find(source, group, hashes)
            return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(places, after, strict=False)))
        return 0

    def fetch(self, message: Fetch) -> int:
        with suppress(LoadStopped):
            return self._on_rank(next(self._turns), message)
        return 0

    def save(self, message: Save) -> int:
        """How many of the blocks were still in the pool, and went to the store."""
        return self._on_rank(next(self._turns), message)

    def stop(self, message: Stop) -> None:
        try:
            self._on_every_rank(message)
        except OSError as error:  # that rank might still write to blocks that have a new owner
            raise BatonError(f"the engine cannot go on: a rank does not answer ({first_line(error)}).") from error

    def answer_sibling(self, caller: Connection, message: object) -> None:
        if not isinstance(message, Pull | Fetch | Save | Write | Stop):
            return self.blocks.answer_peer(caller, message)
        count = 0
        with suppress(LoadStopped):  # rank 0 stopped it, so nobody counts its blocks
            if isinstance(message, Write):
                self.blocks.receive(caller, message)
            else:
                count = self._run(message)
        return caller.send(Done(count))

    def _run(self, message: Pull | Fetch | Save | Stop) -> int:
        match message:
            case Fetch():
                return self._fetch(message)
            case Save():
                return self._save(message)
            case Pull():
                self._pull(message)
            case Stop():
                self.blocks.stop(message)
        return 0

    def _on_rank(self, rank: int, message: Fetch | Save) -> int:
        return self._run(message) if rank == self._split.rank else self._call(rank, message)

    def _call(self, rank: int, message: object, payload: Bytes | None = None) -> int:
        with self._siblings.borrow(self._own.addresses[rank]) as link:
            link.connection.send(message, payload)
            return link.connection.expect(Done).blocks

    def _on_every_rank(self, message: Pull | Stop) -> None:
        with ExitStack() as stack:
            links = [stack.enter_context(self._siblings.borrow(address)) for address in self._own.addresses[1:]]
            for link in links:
                link.connection.send(message)
            self._run(message)
            for link in links:
                link.connection.expect(Done)

    def _links(self, source: Source) -> Links:
        return self._siblings if source is self._own else self._peers

    def _pieces(self, count: int, block_bytes: int) -> list[slice]:
        size = self._piece_bytes // block_bytes
        return [slice(start, start + size) for start in range(0, count, size)]

    def _pull(self, message: Pull) -> None:
        sharding, split = self._shardings[message.group], message.source.split
        replicas = sharding.replicas(self._split)
        if not sharding.bytes_of(wanted := sharding.held(replicas[0])):
            return
        share = Split(len(replicas), rank=replicas.index(self._split)).share(len(message.ours))
        ours, theirs = (blocks[share.start : share.stop] for blocks in (message.ours, message.theirs))

        def write(blocks: list[int], content: Bytes) -> None:
            for replica in replicas:  # a draft head's parts come last
                own = content[: len(blocks) * sharding.bytes_of(sharding.held(replica))]
                self._write(replica.rank, Write(message.load, message.group, blocks), own)

        # A holder copies its whole shard before it cuts out ours, so that must fit too.
        held = [
            sharding.held(replace(split, rank=rank)) for rank in sharding.holders(wanted, split, self._split.tp_rank)
        ]
        for piece in self._pieces(len(ours), max(map(sharding.bytes_of, [wanted, *held]))):
            self._gather(
                message.source, message.group, theirs[piece], wanted, partial(write, ours[piece]), len(replicas) > 1
            )

    def _write(self, rank: int, message: Write, content: Bytes) -> None:
        if rank == self._split.rank:
            self.blocks.write(message, content)
        elif len(content):
            self._call(rank, message, content)

    def _gather(
        self,
        source: Source,
        group: int,
        blocks: list[int],
        wanted: Shards,
        take: Callable[[Bytes], object],
        may_wait: bool = False,
    ) -> None:
        """Reads from whichever ranks hold the `wanted` shards, and gives their bytes to `take`.

        If that `may_wait` for another rank, the holder's memory is given back first: its worker may be pulling too.
        """
        sharding, count = self._shardings[group], len(blocks)
        with self._staging.slot() as (_, slot):
            joined, spare = slot[: self._piece_bytes], slot[self._piece_bytes :]
            for rank, shards in sharding.holders(wanted, source.split, self._split.tp_rank).items():
                with self._read(
                    source, rank, group, blocks, shards, spare[: count * sharding.bytes_of(shards)]
                ) as read:
                    if shards == wanted and not may_wait:
                        take(read)
                        return
                    views = sharding.views(joined, wanted, count), sharding.views(read, shards, count)
                    for target, content, shard, outer in zip(*views, shards, wanted, strict=True):
                        target[shard.within(outer)] = content
            take(joined)

    @contextmanager
    def _read(
        self, source: Source, rank: int, group: int, blocks: list[int], shards: Shards, target: Bytes
    ) -> Iterator[Bytes]:
        if source is self._own and rank == self._split.rank:
            self.blocks.read(group, blocks, shards, target)
            yield target
            return
        with (
            self._links(source).borrow(source.addresses[rank], source.certificate) as link,
            link.read(group, blocks, shards, target) as content,
        ):
            yield content

    def _save(self, message: Save) -> int:
        group, chain, sharding, saved = message.group, message.chain, self._shardings[message.group], 0

        def encode(indices: list[int], values: list[bytes], content: Bytes) -> None:
            views = sharding.views(content, sharding.whole, len(indices))
            for place, index in enumerate(indices):
                values.append(_encode(sharding, chain.key(index), [view[place] for view in views]))

        for piece in self._pieces(len(message.indices), sharding.block_bytes):
            before = self.find(self._own, group, [chain.hashes[index] for index in message.indices[piece]])
            places = {index: place for index, place in zip(message.indices[piece], before, strict=True) if place}
            if not places:
                continue
            values: list[bytes] = []
            blocks = [place[0] for place in places.values()]
            self._gather(self._own, group, blocks, sharding.whole, partial(encode, list(places), values))
            after = self.find(self._own, group, [chain.hashes[index] for index in places])
            if sound := {i: value for i, value, now in zip(places, values, after, strict=True) if places[i] == now}:
                self._store.save(chain, list(sound), list(sound.values()))
            saved += len(sound)
        return saved

    def _fetch(self, message: Fetch) -> int:
        chain, indices, sharding, arrived = message.chain, message.indices, self._shardings[message.group], 0
        values = zip(indices, self._store.load(chain, indices), strict=False)
        for piece in self._pieces(len(indices), sharding.block_bytes):
            decoded: list[list[Bytes]] = []
            try:
                for index, value in itertools.islice(values, len(indices[piece])):
                    decoded.append(_decode(sharding, chain.key(index), value))
            except CorruptValue as error:
                # It is not raised: the store answers, and leaving it alone would lose the sound blocks too.
                self._report_corruption(error)
                # The blocks after it go too, so that a single save repairs a chain with many bad ones.
                self._store.delete(chain, indices[arrived + len(decoded) :])
            if decoded:
                self._distribute(Write(message.load, message.group, message.blocks[piece][: len(decoded)]), decoded)
            if (arrived := arrived + len(decoded)) < piece.stop:
                break
        return arrived

    def _distribute(self, message: Write, decoded: list[list[Bytes]]) -> None:
        """Gives each rank its shards of whole blocks."""
        sharding, count = self._shardings[message.group], len(decoded)
        with self._staging.slot() as (_, slot):
            for rank in range(self._split.ranks):
                shards = sharding.held(replace(self._split, rank=rank))
                content = slot[: count * sharding.bytes_of(shards)]
                for part, target in enumerate(sharding.views(content, shards, count)):
                    place = shards[part].within(sharding.whole[part])
                    np.concatenate([block[part][place] for block in decoded], out=target)
                self._write(rank, message, content)

    def _report_corruption(self, error: CorruptValue) -> None:
        if (now := time.monotonic()) > self._corruption_logged_at + _CORRUPTION_LOG_SECONDS:
            self._corruption_logged_at = now
            log.warning("A stored block is recomputed because %s", error)


def _encode(sharding: Sharding, key: str, contents: list[Bytes]) -> bytes:
    pairs = zip(sharding.parts, contents, strict=True)
    return encode_value(key, {p.name: TensorPart(p.dtype, tuple(p.shape), each.reshape(-1).data) for p, each in pairs})


def _decode(sharding: Sharding, key: str, value: bytearray) -> list[Bytes]:
    parts, layout = decode_value(key, value), {part.name: (part.dtype, tuple(part.shape)) for part in sharding.parts}
    if {name: (part.dtype, part.shape) for name, part in parts.items()} != layout:
        raise CorruptValue("its parts do not fit this model")
    return [np.frombuffer(parts[name].data, np.uint8).reshape(1, *shape[:3], -1) for name, (_, shape) in layout.items()]
