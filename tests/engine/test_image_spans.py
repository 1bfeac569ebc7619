"""The scheduler's properties, among prompts whose images attend both ways."""

import math
from dataclasses import replace

import pytest

from baton.core.cache_spec import RecurrentSpec, SlidingWindowSpec
from baton.core.request import Image
from baton.engine.kv_cache.groups import window_blocks
from baton.engine.scheduler import Scheduler
from tests.engine import test_scheduler_properties as properties


class WorldWithImages(properties.World):
    """A stem's images lie where they do in every prompt of it, so that hits and loads can end inside one."""

    def __init__(self, seed):
        super().__init__(seed)
        rng, config = self.random, self.config
        longest, size = rng.choice([2, 5, 23]), config.block_size
        pools = [pool for pool in config.pools if not isinstance(pool.spec, RecurrentSpec)]
        for index, pool in enumerate(pools):
            if index and isinstance(pool.spec, SlidingWindowSpec):
                least = window_blocks(pool.spec.window, size) + math.ceil(longest / size)
                pools[index] = replace(pool, num_blocks=max(pool.num_blocks, least))
        budget = max(config.token_budget, longest + config.max_num_seqs)
        threshold = rng.choice([0, 0, 3])
        self.config = replace(
            config, pools=tuple(pools), token_budget=budget, long_prefill_token_threshold=threshold, both_ways="images"
        )
        self.scheduler = scheduler = Scheduler(self.config, self.config.make_cache_manager(), self)
        self.groups = list(enumerate(scheduler.kv_cache.groups))
        self.paged, self.recurrent = [index for index, _ in self.groups], []
        scheduler.pace.target = rng.choice([math.inf, 0.02])
        starts = range(rng.randrange(9), config.max_len, longest + rng.randrange(9))
        self.spans, self.whole_images = [(start, start + rng.randint(1, longest)) for start in starts], 0
        self._add, self._schedule = scheduler.add, scheduler.schedule
        scheduler.add, scheduler.schedule = self.add, self.schedule

    def add(self, request):
        spans = [span for span in self.spans if span[1] <= request.prompt_len]
        return self._add(replace(request, images=tuple(Image(b"", b"picture", (span,)) for span in spans)))

    def alone(self, request):
        """A handoff waits until the last block with an image's tokens is whole."""
        answer, finish = super().alone(replace(request, hand_off=False))
        size, end = self.config.block_size, max((e for _, e in self.spans if e <= request.prompt_len), default=0)
        count = max(1, min(math.ceil(end / size) * size + 1, self.config.max_len) - request.prompt_len)
        goes_on = len(answer) > count or (finish == "length" and len(answer) < (request.params.max_tokens or math.inf))
        if (
            request.hand_off
            and count <= len(answer)
            and goes_on
            and (request.params.max_tokens or self.config.max_len) > count
        ):
            return answer[:count], "handed_off"
        return answer, finish

    def schedule(self):
        for chunk in (chunks := self._schedule()):
            for start, end in chunk.sequence.both_ways:
                assert not start < chunk.end < end
                self.whole_images += chunk.start < end == chunk.end < chunk.sequence.request.prompt_len
        return chunks


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 600), marks=pytest.mark.full)], ids=str)
def test_no_chunk_ends_inside_an_image_and_every_request_ends(monkeypatch, seeds):
    worlds = []
    monkeypatch.setattr(properties, "World", lambda seed: worlds.append(WorldWithImages(seed)) or worlds[-1])
    stats = [properties.play(seed)[0] for seed in seeds]
    assert sum(world.whole_images > 0 for world in worlds) > len(seeds) / 10
    assert sum(each.preemptions > 0 for each in stats) > len(seeds) / 20
