"""Random arrivals, aborts, pools, drafts, pipelines and store faults, against a model of what each cache holds."""

import math
import random
from collections import Counter, deque
from dataclasses import replace

import pytest

from baton.core.cache_spec import AttentionSpec, RecurrentSpec, SlidingWindowSpec
from baton.engine.kv_cache.groups import PoolConfig, window_blocks
from baton.engine.sampling.verifier import accepted_rows
from baton.engine.scheduler import Scheduler, SchedulerConfig
from baton.engine.sequence import Samples
from tests.support.engines import make_request

EOS = 0


def next_token(tokens):
    return hash(tuple(tokens)) % 12


def content(sequence, tokens, position):
    return sequence.request.cache_salt, tuple(tokens[: position + 1])


def draw_pools(rng, size, blocks):
    """Down to the smallest in which one request can run."""
    full, window = PoolConfig(AttentionSpec(1, 2), blocks), rng.choice([1, 2, size + 1, 3 * size])
    interval, sliding = size * rng.choice([2, 5]), SlidingWindowSpec(1, 2, window)
    windows = PoolConfig(sliding, min(blocks, window_blocks(window, size) + rng.choice([0, 2, 9])), interval)
    states = PoolConfig(RecurrentSpec(1, 1, 2, 2, 2), rng.choice([2, 4, 9]), interval)
    return rng.choice(
        [(full,), (PoolConfig(sliding, blocks),), (full, windows), (full, states), (full, windows, states)]
    )


class World:
    """Plays the runner and a store that is slow, and that loses part of what it promised."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        size, blocks = rng.choice([1, 4, 16]), rng.randint(3, 24)
        self.config = SchedulerConfig(
            pools=draw_pools(rng, size, blocks),
            max_len=blocks * size,
            token_budget=rng.choice([1, 3, 16, 100]),
            max_num_seqs=rng.choice([1, 3, 50]),
            eos_token_ids=frozenset([EOS]),
            prefix_caching=rng.random() < 0.8,
            by_priority=rng.random() < 0.5,
            block_size=size,
            stages=rng.choice([1, 1, 1, 2, 3]),
        )
        self.scheduler = Scheduler(self.config, self.config.make_cache_manager(), self)
        self.groups = list(enumerate(self.scheduler.kv_cache.groups))
        self.paged = [index for index, group in self.groups if not isinstance(group.spec, RecurrentSpec)]
        self.recurrent = [index for index, _ in self.groups if index not in self.paged]
        self.has_store = rng.random() < 0.6
        self.scheduler.pace.target = rng.choice([math.inf, 0.02])
        self.lag = self.config.stages - 1 or rng.randint(0, 1)
        self.in_flight, self.speculates = deque(), self.config.stages == 1 and rng.random() < 0.6
        self.slots, self.loads, self.live, self.answers = {}, {}, {}, {}
        self.leases, self.moves = [], 0
        self.stems = [rng.choices(range(4), [1, 9, 9, 9], k=self.config.max_len) for _ in range(2)]

    def get_num_new_matched_tokens(self, sequence, num_local):
        if not self.has_store:
            return 0
        possible = (len(sequence.token_ids) - 1 - num_local) // self.config.block_size
        return self.random.choice([None, self.random.randint(0, possible) * self.config.block_size])

    def update_state_after_alloc(self, sequence, num_external):
        if num_external:
            self.loads[sequence] = num_external

    def request_finished(self, sequence):
        self.loads.pop(sequence, None)

    def arrive(self):
        rng = self.random
        prompt = rng.choice(self.stems)[: rng.randrange(1, self.config.max_len)]
        prompt[rng.randrange(len(prompt))] = rng.randrange(1, 3)
        options = {"priority": rng.randint(-1, 1), "cache_salt": rng.choice("aab"), "hand_off": rng.random() < 0.1}
        request = make_request(
            prompt, max_tokens=rng.choice([1, 5, 40, None]), ignore_eos=rng.random() < 0.7, **options
        )
        self.live[request.id], self.answers[request.id] = request, []
        self.scheduler.add(request)

    def abort(self):
        request_id = self.random.choice(list(self.live))
        del self.live[request_id]
        self.scheduler.abort(request_id)

    def step(self):
        size = self.config.block_size
        for sequence in [sequence for sequence in self.loads if self.random.random() < 0.4]:
            promised = self.loads.pop(sequence)
            arrived = self.random.choice([promised, self.random.randint(0, promised // size) * size])
            self.load(sequence, promised, arrived)
            self.scheduler.finish_load(sequence.request.id, arrived)

        chunks, last = self.scheduler.schedule(), Samples([], [])
        if self.in_flight and self.config.stages == 1:
            last = self.in_flight[-1]
        tokens = {chunk.sequence: list(chunk.sequence.token_ids) for chunk in chunks}
        for sequence, token_id in zip(last.sequences, last.token_ids, strict=True):
            tokens.get(sequence, []).append(token_id)
        for chunk in chunks if self.speculates else ():
            self.add_drafts(chunk, tokens, self.scheduler.room_for_drafts(sum(each.size for each in chunks)))
        # As the device has them. The scheduler's own must have come to the same once it has applied the verdicts.
        scheduled, moves = chunks, [last.accepted.get(chunk.sequence, 0) for chunk in chunks]
        chunks = [replace(c, start=c.start + move, end=c.end + move) for c, move in zip(chunks, moves, strict=True)]
        self.moves += sum(moves)
        assert sum(chunk.size for chunk in chunks) <= self.config.token_budget
        if spans := [(chunk.start, chunk.end) for chunk in chunks]:
            self.scheduler.pace.record(spans, 0.01 + 0.001 * sum(chunk.size for chunk in chunks))
        assert len({chunk.sequence for chunk in chunks}) == len(chunks)
        assert len(self.scheduler.running) <= self.config.max_num_seqs
        self.check_blocks()
        for sequence, promised in self.loads.items():  # a load in flight may scribble on its blocks at any time
            self.load(sequence, promised, 0)
        for chunk in chunks:
            assert chunk.start < chunk.end <= len(tokens[chunk.sequence])
            tokens[chunk.sequence] += chunk.drafts
            for group in self.paged:
                for position in range(chunk.start, chunk.start + chunk.size):
                    self.slots[self.slot(chunk.sequence, group, position)] = content(
                        chunk.sequence, tokens[chunk.sequence], position
                    )
        for chunk in chunks:
            for group in self.paged:
                first = self.groups[group][1].spec.first_needed(chunk.start, size)
                assert chunk.sequence.tables[group].first <= first
                for position in range(first * size, chunk.end):
                    assert self.slots[self.slot(chunk.sequence, group, position)] == content(
                        chunk.sequence, tokens[chunk.sequence], position
                    )
        for group in self.recurrent:
            self.advance_states(group, chunks, moves, tokens)

        sampled = [chunk for chunk in chunks if chunk.samples]
        rows = [(chunk.sequence, chunk.end + count) for chunk in sampled for count in range(1 + len(chunk.drafts))]
        token_ids = [next_token(tokens[sequence][:end]) for sequence, end in rows]
        accepted, verdicts = accepted_rows(sampled, token_ids)
        owners, token_ids = [rows[row][0] for row in accepted], [token_ids[row] for row in accepted]
        self.in_flight.append(Samples(owners, token_ids, accepted=verdicts))
        samples = self.in_flight.popleft() if len(self.in_flight) > self.lag else Samples([], [])
        for output in self.scheduler.apply(samples):
            self.answers[output.request_id] += output.token_ids
            assert output.request_id in self.live
            if output.finish:
                assert (self.answers[output.request_id], output.finish) == self.alone(self.live.pop(output.request_id))
        assert [(c.start, c.end) for c in scheduled] == [(c.start, c.end) for c in chunks]
        for request, finish in self.scheduler.ended:
            assert (self.answers[request.id], finish) == self.alone(self.live.pop(request.id))
            self.leases.append(request.id)
        self.scheduler.ended.clear()
        while self.leases and self.random.random() < 0.3:
            self.scheduler.abort(self.leases.pop(0))
        self.check_blocks()

    def add_drafts(self, chunk, known, room):
        if chunk.samples and chunk.size == 1:
            tokens, most = known[chunk.sequence][:], min(room, chunk.sequence.final_length - chunk.latest_end - 1, 6)
            reserved = self.scheduler.reserve(chunk, max(0, most))
            for _ in range(self.random.choice([reserved, reserved, reserved // 2])):
                tokens.append(next_token(tokens) if self.random.random() < 0.8 else 1)
            self.scheduler.attach(chunk, tokens[len(known[chunk.sequence]) :])

    def slot(self, sequence, group, position):
        index, place = divmod(position, self.config.block_size)
        return group, sequence.tables[group].ids[index], place

    def load(self, sequence, promised, arrived):
        """The blocks past those that arrived hold rubbish."""
        size, hit = self.config.block_size, sequence.num_computed
        for group, manager in self.groups:
            for index, block in manager.to_load(sequence.tables[group], (hit + promised) // size).items():
                for place in range(size) if group in self.paged else [size - 1]:
                    own = content(sequence, sequence.token_ids, position := index * size + place)
                    self.slots[group, block, place] = own if position < hit + arrived else None

    def advance_states(self, group, chunks, moves, tokens):
        """A step's sequences run side by side, so none may write a block that another uses."""
        last, tables = self.config.block_size - 1, [chunk.sequence.tables[group].ids for chunk in chunks]
        users = Counter(block for table in tables for block in set(table))
        for chunk, move, table in zip(chunks, moves, tables, strict=True):
            sequence, source = chunk.sequence, table[1 + move] if chunk.unjudged else table[0]
            if chunk.start:
                assert self.slots[group, source, last] == content(sequence, tokens[sequence], chunk.start - 1)
            for count in range(1 + len(chunk.drafts)):
                target = table[1 + count]
                assert users[target] == 1
                self.slots[group, target, last] = content(sequence, tokens[sequence], chunk.end - 1 + count)

    def check_blocks(self):
        running, waiting = self.scheduler.running, self.scheduler.waiting
        assert sorted(sequence.request.id for sequence in running + waiting) == sorted(self.live)
        assert not any(sequence.tables for sequence in waiting)
        for group, manager in self.groups:
            tables = {sequence: sequence.tables[group] for sequence in running}
            users = Counter(block for table in tables.values() for block in set(table.ids[table.first :]))
            users.update(block for lease in self.leases for block in self.scheduler._pinned[lease][group])
            assert manager.pool.num_used == len(users)
            for sequence, table in tables.items() if group in self.paged else ():
                filled = table.num_cached if sequence.loading else sequence.num_computed // self.config.block_size
                unfilled = table.ids[max(table.first, filled) :]
                assert all(users[block] == 1 for block in unfilled)

    def alone(self, request):
        tokens, params = list(request.token_ids), request.params
        while True:
            tokens.append(next_token(tokens))
            answer = tokens[request.prompt_len :]
            if answer[-1] == EOS and not params.ignore_eos:
                return answer, "stop"
            if len(answer) >= (params.max_tokens or math.inf):
                return answer, "length"
            if request.hand_off or len(tokens) >= self.config.max_len:
                return answer, "handed_off" if request.hand_off else "length"


def play(seed):
    world = World(seed)
    for _ in range(40):
        for _ in range(world.random.choice([0, 0, 1, 3])):
            world.arrive()
        if world.live and world.random.random() < 0.15:
            world.abort()
        world.step()
    for _ in range(100_000):
        if not (world.live or world.leases):
            break
        world.step()
    assert not world.live, "some request never ended"
    assert world.scheduler.kv_cache.num_used == 0
    return world.scheduler.stats(), world.moves


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 2000), marks=pytest.mark.full)], ids=str)
def test_no_block_leaks_or_is_wrongly_shared_no_budget_is_passed_and_every_request_ends(seeds):
    stats, moves = zip(*map(play, seeds), strict=True)
    assert sum(map(bool, moves)) > len(seeds) / 20
    assert sum(each.preemptions > 0 for each in stats) > len(seeds) / 10
    assert sum(each.prompt_tokens_loaded > 0 for each in stats) > len(seeds) / 10
