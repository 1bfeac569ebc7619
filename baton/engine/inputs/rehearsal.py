"""Steps that belong to no request, for warming up, capturing graphs and timing."""

import math
from array import array

from baton.core.cache_spec import BLOCK_SIZE, RecurrentSpec
from baton.core.request import Request
from baton.core.sampling_params import SamplingParams
from baton.engine.inputs.buffer import StepLimits
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.sequence import BlockTable, Chunk, Sequence

# Kernels change their tiles with a step's size, but never more often than this.
_WARM_UP_SIZES = [2**power for power in range(5, 20)]


def filler(length: int, cache: KVCache, params: SamplingParams | None = None, drafts: int = 0) -> Chunk:
    """It writes only to spare blocks. With `params` it samples."""
    request = Request(id=0, token_ids=[0] * length, prompt_len=length, params=params or SamplingParams(temperature=0))
    sequence, blocks = Sequence(request, [0] * length), math.ceil((length + drafts) / BLOCK_SIZE)
    for spec, spare in zip(cache.table_specs, cache.spare_blocks, strict=True):
        count = 2 + drafts if isinstance(spec, RecurrentSpec) else blocks
        sequence.tables.append(BlockTable(array("i", [spare] * count)))
    return Chunk(sequence, 0, length, samples=params is not None, drafts=[0] * drafts)


def warm_up_steps(limits: StepLimits) -> list[list[int]]:
    """The lengths of the chunks of steps that between them launch every GPU kernel, short of the largest step."""
    return [spread(size, -(-size // limits.max_len)) for size in _WARM_UP_SIZES if size < limits.most_tokens]


def spread(tokens: int, sequences: int) -> list[int]:
    return [(tokens + row) // sequences for row in range(sequences)]
