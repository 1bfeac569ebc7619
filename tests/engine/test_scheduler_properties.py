"""Random arrivals, aborts, pools, drafts, pipelines and store faults, against a model of what each KV slot holds."""

import math
import random
from collections import Counter, deque

import pytest

from baton.engine.scheduler import Scheduler, SchedulerConfig
from baton.engine.sequence import Samples
from baton.engine.speculation.verifier import accepted_rows
from tests.support.engines import make_request

EOS = 0


def next_token(tokens):
    return hash(tuple(tokens)) % 12


def content(sequence, tokens, position):
    return sequence.request.cache_salt, tuple(tokens[: position + 1])


class World:
    """Plays the runner and a store that is slow, and that loses part of what it promised."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        size, blocks = rng.choice([1, 4, 16]), rng.randint(3, 24)
        self.config = SchedulerConfig(
            num_blocks=blocks,
            max_len=blocks * size,
            token_budget=rng.choice([1, 3, 16, 100]),
            max_num_seqs=rng.choice([1, 3, 50]),
            eos_token_ids=frozenset([EOS]),
            prefix_caching=rng.random() < 0.8,
            by_priority=rng.random() < 0.5,
            block_size=size,
            stages=rng.choice([1, 1, 1, 2, 3]),
        )
        self.scheduler = Scheduler(self.config, self)
        self.has_store = rng.random() < 0.6
        self.lag = self.config.stages - 1 or rng.randint(0, 1)
        self.in_flight, self.speculates = deque(), not self.lag and rng.random() < 0.6
        self.slots, self.loads, self.live, self.answers = {}, {}, {}, {}
        self.stems = [rng.choices(range(1, 4), k=self.config.max_len) for _ in range(2)]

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
            self.write(sequence, sequence.token_ids, range(sequence.num_computed, sequence.num_computed + arrived))
            self.scheduler.finish_load(sequence.request.id, arrived)

        chunks = self.scheduler.schedule()
        for chunk in chunks if self.speculates else ():
            self.add_drafts(chunk, self.scheduler.room_for_drafts(sum(each.size for each in chunks)))
        assert sum(chunk.size for chunk in chunks) <= self.config.token_budget
        assert len({chunk.sequence for chunk in chunks}) == len(chunks)
        assert len(self.scheduler.running) <= self.config.max_num_seqs
        self.check_blocks()
        for sequence, promised in self.loads.items():  # a load in flight may scribble on its blocks at any time
            for position in range(sequence.num_computed, sequence.num_computed + promised):
                self.slots[self.tp_rank(sequence, position)] = None
        last = self.in_flight[-1] if self.in_flight and self.config.stages == 1 else Samples([], [])
        unread = dict(zip(last.sequences, last.token_ids, strict=True))
        tokens = {chunk.sequence: list(chunk.sequence.token_ids) for chunk in chunks}
        for sequence in tokens.keys() & unread.keys():
            tokens[sequence].append(unread[sequence])
        for chunk in chunks:
            assert chunk.start < chunk.end <= len(tokens[chunk.sequence])
            tokens[chunk.sequence] += chunk.drafts
            self.write(chunk.sequence, tokens[chunk.sequence], range(chunk.start, chunk.start + chunk.size))
        for sequence, end in ((chunk.sequence, chunk.end) for chunk in chunks):
            for position in range(end):
                assert self.slots[self.tp_rank(sequence, position)] == content(sequence, tokens[sequence], position)

        sampled = [chunk for chunk in chunks if chunk.samples]
        rows = [(chunk.sequence, chunk.end + count) for chunk in sampled for count in range(1 + len(chunk.drafts))]
        token_ids = [next_token(tokens[sequence][:end]) for sequence, end in rows]
        standing = accepted_rows(sampled, token_ids)
        self.in_flight.append(Samples([rows[row][0] for row in standing], [token_ids[row] for row in standing]))
        samples = self.in_flight.popleft() if len(self.in_flight) > self.lag else Samples([], [])
        for output in self.scheduler.apply(samples):
            self.answers[output.request_id] += output.token_ids
            assert output.request_id in self.live
            if output.finish:
                assert (self.answers[output.request_id], output.finish) == self.alone(self.live.pop(output.request_id))
        self.check_blocks()

    def add_drafts(self, chunk, room):
        if chunk.samples and chunk.size == 1:
            tokens, most = list(chunk.sequence.token_ids), min(room, chunk.sequence.final_length - chunk.end - 1, 6)
            for _ in range(self.scheduler.reserve(chunk, most)):
                tokens.append(next_token(tokens) if self.random.random() < 0.8 else 1)
            chunk.drafts = tokens[chunk.end :]

    def tp_rank(self, sequence, position):
        index, place = divmod(position, self.config.block_size)
        return sequence.block_ids[index], place

    def write(self, sequence, tokens, positions):
        for position in positions:
            self.slots[self.tp_rank(sequence, position)] = content(sequence, tokens, position)

    def check_blocks(self):
        running, waiting = self.scheduler.running, self.scheduler.waiting
        assert sorted(sequence.request.id for sequence in running + waiting) == sorted(self.live)
        assert not any(sequence.block_ids for sequence in waiting)
        users = Counter(block for sequence in running for block in sequence.block_ids)
        assert self.scheduler.pool.num_used == len(users)
        for sequence in running:
            unfilled = sequence.block_ids[sequence.num_computed // self.config.block_size :]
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
        if not world.live:
            break
        world.step()
    assert not world.live, "some request never ended"
    assert world.scheduler.pool.num_used == 0
    return world.scheduler.stats()


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 2000), marks=pytest.mark.full)], ids=str)
def test_no_block_leaks_or_is_wrongly_shared_no_budget_is_passed_and_every_request_ends(seeds):
    stats = [play(seed) for seed in seeds]
    assert sum(each.preemptions > 0 for each in stats) > len(seeds) / 10
    assert sum(each.prompt_tokens_loaded > 0 for each in stats) > len(seeds) / 10
