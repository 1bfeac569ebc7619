"""The scheduler's one view of every cache group: find a hit, allocate, commit, free. It holds no tensors."""

from collections.abc import Collection, Iterable
from collections.abc import Sequence as Items

from baton.core.cache_spec import CacheSpec, keeps_every_token
from baton.core.hashing import extend_block_hashes
from baton.engine.kv_cache.block_pool import Ticks
from baton.engine.kv_cache.groups import PoolConfig, StateManager, make_manager
from baton.engine.sequence import Sequence

# An earlier checkpoint saves too little to be worth a step and a state.
_SHORTEST_SHARED_BLOCKS = 4


def longest_hit(specs: Items[CacheSpec], present: Items[bytes], least: int, most: int, block_size: int) -> int:
    """The most blocks after which every group has what the next token needs, given that it has that after `least`.

    `present` has, for each group, a 1 for each of the first `most` blocks that is there and a 0 for each that is not.
    """
    while most > least:
        for spec, flags in zip(specs, present, strict=True):
            if (gap := flags.find(0, max(least, spec.first_needed(most * block_size, block_size)), most)) >= 0:
                most = flags.rfind(1, least, gap) + 1
                break
        else:
            return most
    return least


class KVCacheManager:
    def __init__(
        self, pools: Items[PoolConfig], block_size: int, *, caching: bool = True, turn_ends: Collection[int] = ()
    ) -> None:
        """`turn_ends` end a chat's message. Without `caching` nothing is a hit here, but peers can still pull."""
        self.ticks = Ticks()
        self.groups = [make_manager(pool, block_size, self.ticks, caching=caching) for pool in pools]
        self.specs, self.block_size = [pool.spec for pool in pools], block_size
        self._caching, self._turn_ends = caching, turn_ends
        self._has_checkpoints = not all(map(keeps_every_token, self.specs))
        self._states = {index: group for index, group in enumerate(self.groups) if isinstance(group, StateManager)}
        self.has_states = bool(self._states)

    @property
    def num_blocks(self) -> int:
        return self.groups[0].pool.num_blocks

    @property
    def num_used(self) -> int:
        """Out of `num_blocks`, by the share of whichever pool is the fullest."""
        return max(-(-group.pool.num_used * self.num_blocks // group.pool.num_blocks) for group in self.groups)

    def take_changes(self) -> dict[bytes, bool]:
        """The first group's hashes that have come (True) and gone (False) since the last call."""
        changes = self.groups[0].pool.take_changes()
        return changes if self._caching else {}

    def find_hit(self, sequence: Sequence, most: int) -> int:
        """How many of its first `most` tokens it need not compute."""
        return self.block_size * self._cached_blocks(sequence, most) if self._caching else 0

    def pin(self, sequence: Sequence) -> list[list[int]]:
        """Keep, in each group, the cached blocks from which another engine could go on with it."""
        end, pinned = self._cached_blocks(sequence, len(sequence.token_ids) - 1), []
        for group in self.groups:
            hashes = sequence.block_hashes[group.spec.first_needed(end * self.block_size, self.block_size) : end]
            pinned.append(group.pool.allocate(0, [group.pool.block_by_hash[each] for each in hashes]))
        return pinned

    def unpin(self, pinned: list[list[int]]) -> None:
        for group, blocks in zip(self.groups, pinned, strict=True):
            group.pool.release(blocks)

    def has_landed(self, pinned: list[list[int]]) -> bool:
        pairs = zip(self.groups, pinned, strict=True)
        return all(group.pool.cached_at[block] <= self.ticks.landed for group, blocks in pairs for block in blocks)

    def is_worth_waiting(self, sequence: Sequence, hit: int, most: int, running: Iterable[Sequence]) -> bool:
        """Whether a running sequence is about to make the hit longer, by a load or by a checkpoint."""
        size, hashes = self.block_size, sequence.block_hashes
        if hit + size > most:
            return False

        def shares(other: Sequence, end: int) -> bool:
            return hit < end <= most and other.block_hashes[end // size - 1 : end // size] == [hashes[end // size - 1]]

        next_end = self._first_groups_hit(sequence, most) + size if len(self.groups) > 1 else hit + size
        for other in running:
            if other.loading and shares(other, next_end):
                return True
            for state in self._states if self._caching else ():
                if any(end > other.tables[state].position and shares(other, end) for end in other.checkpoints):
                    return True
        return False

    def admit(self, sequence: Sequence, start: int) -> bool:
        """Give it the blocks to go on from `start`, if they are free. What a pool lacks before there must be loaded."""
        size = self.block_size
        needs = [group.needs(sequence, start // size) for group in self.groups]
        if not all(group.pool.has_room(*need) for group, need in zip(self.groups, needs, strict=True)):
            return False
        sequence.checkpoints = self._plan_checkpoints(sequence, start) if self._has_checkpoints else []
        for group, (fresh, cached) in zip(self.groups, needs, strict=True):
            sequence.tables.append(group.open(group.pool.allocate(fresh, cached), len(cached), start // size))
        self._note_room(sequence)
        return True

    def allocate(self, sequence: Sequence, start: int, end: int) -> int:
        """Get ready for a step that computes these positions. Returns where it must end, which may be `start`.

        Call it before any chunk of the sequence is in that step: it frees what only earlier steps needed.
        """
        for group, table in zip(self.groups, sequence.tables, strict=True):
            end = group.allocate(sequence, table, start, end)
        self._note_room(sequence)
        return end

    def reserve(self, sequence: Sequence, start: int, end: int, drafts: int) -> int:
        """How many drafts have room after a token that is scheduled, and lies somewhere from `start` up to `end`."""
        for group, table in zip(self.groups, sequence.tables, strict=True):
            drafts = group.reserve(sequence, table, start, end, drafts)
        self._note_room(sequence)
        return drafts

    def keep_drafts(self, sequence: Sequence, accepted: int, room: int) -> None:
        """Go on from after the `accepted` drafts, with room for that many more. Other KV will just be overwritten."""
        for index, group in self._states.items() if sequence.tables else ():
            group.keep_drafts(sequence.tables[index], accepted, room)

    def commit(self, sequence: Sequence) -> None:
        """Hash each whole block whose tokens are known, and cache what is computed."""
        salt, extras = sequence.request.cache_salt, sequence.request.hash_extras
        extend_block_hashes(sequence.block_hashes, sequence.token_ids, salt, self.block_size, extras)
        for group, table in zip(self.groups, sequence.tables, strict=False):
            group.commit(sequence, table)

    def free(self, sequence: Sequence) -> None:
        for group, table in zip(self.groups, sequence.tables, strict=False):
            group.free(sequence, table)
        sequence.tables, sequence.room = [], 0

    def can_resume(self, sequence: Sequence, position: int) -> bool:
        """Whether a load that got only this far is of use."""
        return all(group.can_resume(table, position) for group, table in zip(self.groups, sequence.tables, strict=True))

    def _cached_blocks(self, sequence: Sequence, most: int) -> int:
        hashes = sequence.block_hashes[: most // self.block_size]
        present = [group.pool.holds(hashes) for group in self.groups]
        return longest_hit(self.specs, present, 0, len(hashes), self.block_size)

    def _first_groups_hit(self, sequence: Sequence, most: int) -> int:
        held = self.groups[0].pool.holds(sequence.block_hashes[: most // self.block_size])
        return self.block_size * longest_hit(self.specs[:1], [held], 0, len(held), self.block_size)

    def _note_room(self, sequence: Sequence) -> None:
        tables = zip(self.groups, sequence.tables, strict=True)
        sequence.room = min([group.room(sequence, table) for group, table in tables])

    def _plan_checkpoints(self, sequence: Sequence, start: int) -> list[int]:
        """Where later requests are likely to part from this one, each at the last whole block before."""
        request, size, tokens = sequence.request, self.block_size, sequence.token_ids
        # Its twin, a retry or its next leg has all the prompt. That leg has one more token, too.
        ends = {request.prompt_len - 1, request.prompt_len - 1 + request.hand_off}
        if request.hand_off and request.images:  # it may go on to the end of a block
            ends.add(sequence.final_length - 1)
        if self._caching:
            # Another chat has the same system prompt, and the next turn the same messages.
            turns = [index + 1 for index in range(request.prompt_len) if tokens[index] in self._turn_ends]
            # The prompt that left this much attention cached parted from this one here, and others may too.
            shared = [*turns[:1], self._first_groups_hit(sequence, sequence.num_tokens - 1)]
            ends |= {*turns[-1:], *(end for end in shared if end >= start + _SHORTEST_SHARED_BLOCKS * size)}
        elif not request.hand_off:
            ends.clear()
        return sorted({start, *(end // size * size for end in ends if end >= start)} - {0})
