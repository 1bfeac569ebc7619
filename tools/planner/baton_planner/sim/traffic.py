"""A workload as a router and a scheduler see it: prompts that are chains of block hashes."""

import math
from dataclasses import dataclass, replace

from xxhash import xxh3_64_digest

from baton.core.cache_spec import BLOCK_SIZE
from baton.core.hashing import short_key
from baton.core.sampling_params import SamplingParams
from baton_bench.workload import Item, Workload

_LARGEST_BLOCK, _FEWEST_BLOCKS_A_REQUEST, _QUICK_BLOCKS = 512, 16, 100_000
_FEWEST_BLOCKS_A_WINDOW = 8


@dataclass(frozen=True, slots=True)
class Prompt:
    arrival: float
    length: int
    answer_length: int
    params: SamplingParams
    hashes: list[bytes]
    keys: list[int]


@dataclass(frozen=True)
class Traffic:
    prompts: list[Prompt]
    block_size: int

    @property
    def blocks(self) -> int:
        return sum((each.length + each.answer_length) // self.block_size + 1 for each in self.prompts)

    def slowed(self, times: float) -> "Traffic":
        return replace(self, prompts=[replace(each, arrival=times * each.arrival) for each in self.prompts])

    def without_answers(self) -> "Traffic":
        first_token = SamplingParams(max_tokens=1)
        return replace(self, prompts=[replace(each, answer_length=1, params=first_token) for each in self.prompts])


def make_traffic(workload: Workload, block_size: int | None = None, window: float = math.inf) -> Traffic:
    """`window` is the model's shortest."""
    size, prompts = block_size or _choose_block_size(workload, window), []
    prefixes: dict[tuple[int, int], int] = {}
    for number, item in enumerate(workload.items):
        owners = [-1]
        for name in item.prefix_ids:  # an id means the same only after the same ids
            owners.append(prefixes.setdefault((owners[-1], name), len(prefixes)))
        hashes = _hashes(item, number, owners[1:], workload.prefix_block, size)
        params = SamplingParams(max_tokens=item.output_tokens)
        prompts.append(
            Prompt(item.arrival, item.prompt_tokens, item.output_tokens, params, hashes, [*map(short_key, hashes)])
        )
    return Traffic(prompts, size)


def _hashes(item: Item, number: int, owners: list[int], prefix_block: int, size: int) -> list[bytes]:
    hashes = []
    for last in range(size - 1, item.prompt_tokens, size):
        owner = owners[last // prefix_block] if last // prefix_block < len(owners) else -1 - number
        hashes.append(xxh3_64_digest(b"%d %d" % (owner, last)))
    return hashes


def _choose_block_size(workload: Workload, window: float) -> int:
    """The real one, unless there would be many. A larger one is quicker, and rounds hits and the pool's use."""
    tokens, size = sum(item.prompt_tokens + item.output_tokens for item in workload.items), BLOCK_SIZE
    largest = min(
        _LARGEST_BLOCK, tokens / len(workload.items) / _FEWEST_BLOCKS_A_REQUEST, window / _FEWEST_BLOCKS_A_WINDOW
    )
    while tokens / size > _QUICK_BLOCKS and 2 * size <= largest:
        size *= 2
    return size
