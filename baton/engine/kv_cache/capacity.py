"""How large each cache group's pool is, and whether an engine fits in memory."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace

from baton.checkpoint.model_config import ModelConfig
from baton.config.engine import EngineConfig
from baton.core.cache_spec import BLOCK_SIZE, CacheGroup, RecurrentSpec, SlidingWindowSpec
from baton.core.errors import BatonError
from baton.core.expert_placement import slots_per_rank
from baton.core.host.machine import GpuMemory
from baton.engine.kv_cache.groups import PoolConfig, window_blocks

MIB = 2**20
DEFAULT_POOL_BYTES = 512 * MIB
# Torch, the kernel compiler and one step's activations.
RUNTIME_BYTES = 400 * MIB
# What a profiling pass does not see: the CUDA context, compiled kernels and graphs.
GPU_RUNTIME_BYTES = 1024 * MIB
# Blocks move in pieces that are large enough to hide a round trip and the Python around it.
PIECE_BYTES = 8 * MIB
_MOST_SLOTS, _FEWEST_SLOTS, _ROOMY_STAGING_BYTES = 8, 2, 128 * MIB
# A request's own, the checkpoint that it starts from, and two that it leaves.
_FEWEST_STATES = 4
_SHORTEST_INTERVAL = 128


@dataclass(frozen=True)
class Capacity:
    num_blocks: int
    """Of the first cache group, which is full attention's if the model has any."""
    max_len: int
    """The longest request, which a small pool can cut below the model's limit."""
    other_blocks: tuple[int, ...] = ()

    @property
    def pool_sizes(self) -> tuple[int, ...]:
        return self.num_blocks, *self.other_blocks


class _Pools:
    """The pools that go with a number of blocks in the first.

    The others together get as much memory as it does. Long requests need more of the first and short ones more of the
    others, and with this no load gets under half of what the best division would give it. But if even the longest
    request needs more of another pool, that pool gets its proportion.
    """

    def __init__(
        self, config: EngineConfig, model: ModelConfig, draft: ModelConfig | None, most_for_others: float
    ) -> None:
        self._groups, self._most_for_others = model.cache_groups, most_for_others
        stages = [replace(config.split, rank=rank) for rank in range(0, config.split.ranks, config.split.tensor)]
        self._by_stage = [[group.block_bytes(config.kv_dtype) for group in model.rank_groups(each)] for each in stages]
        self._block_bytes = [max(sizes) for sizes in zip(*self._by_stage, strict=True)]
        self._by_stage[0][0] += sum(group.block_bytes(config.kv_dtype) for group in draft.cache_groups) if draft else 0
        self.first_block_bytes = max(sizes[0] for sizes in self._by_stage)
        self.max_len, self._span = longest_request(config, model), model.longest_image_span

    def capacity(self, num_blocks: int) -> Capacity:
        longest, sizes = math.ceil(self.max_len / BLOCK_SIZE), []
        for group, size in zip(self._groups[1:], self._block_bytes[1:], strict=True):
            fewest, others = _fewest_blocks(group, num_blocks, self._span), len(self._groups) - 1
            share = max(num_blocks * self._block_bytes[0] / others, num_blocks * fewest * size / 2 / longest)
            sizes.append(max(fewest, min(num_blocks, int(min(share, self._most_for_others / others) // size))))
        return Capacity(num_blocks, min(self.max_len, num_blocks * BLOCK_SIZE), tuple(sizes))

    def bytes(self, num_blocks: int) -> int:
        """On the rank that holds the most."""
        sizes = self.capacity(num_blocks).pool_sizes
        return max(sum(count * size for count, size in zip(sizes, stage, strict=True)) for stage in self._by_stage)

    def most_in(self, free_bytes: int) -> int:
        return bisect_right(range(1, free_bytes // self.first_block_bytes + 1), free_bytes, key=self.bytes)


def plan_capacity(
    config: EngineConfig, model: ModelConfig, free_bytes: int, engines: int = 1, draft: ModelConfig | None = None
) -> Capacity:
    """For engines on the CPU. Those that are not split hold one copy of the weights between them."""
    default_bytes = DEFAULT_POOL_BYTES // config.split.ranks
    scaled = _Pools(config, model, draft, math.inf)
    pools = scaled if config.num_gpu_blocks_override else _Pools(config, model, draft, default_bytes)
    weight_bytes = rank_weight_bytes(config, model, model.dtype)
    weight_bytes += draft.weight_bytes(draft.dtype) if draft else 0
    engines *= config.ranks_per_host
    all_weights = weight_bytes * (engines if config.split.ranks > 1 else 1)
    if model.vision:  # each engine has its own tower, in float32
        all_weights += 4 * model.vision.num_parameters * (engines // config.ranks_per_host)
    default_blocks = max(default_bytes // pools.first_block_bytes, math.ceil(pools.max_len / BLOCK_SIZE))
    num_blocks = config.num_gpu_blocks_override or default_blocks

    room = (free_bytes - all_weights) // engines - RUNTIME_BYTES
    if pools.bytes(num_blocks) > room:
        need = all_weights + engines * (RUNTIME_BYTES + pools.bytes(num_blocks))
        raise BatonError(
            f"too little memory: {need // MIB} MiB is needed for {all_weights // MIB} MiB of weights and "
            f"{engines} x ({pools.bytes(num_blocks) // MIB} of KV and {RUNTIME_BYTES // MIB} of runtime), and "
            f"{free_bytes // MIB} MiB is free; {_smaller_pool(scaled.most_in(room)) or 'choose a smaller model'}"
            f"{', or run fewer workers' if engines > 1 else ''}."
        )
    return pools.capacity(num_blocks)


def plan_gpu_capacity(
    config: EngineConfig,
    model: ModelConfig,
    memory: GpuMemory,
    working_bytes: int = 0,
    draft: ModelConfig | None = None,
) -> Capacity:
    """The pools take what the weights and `working_bytes` leave. `config.dtype` must have been settled."""
    pools = _Pools(config, model, draft, math.inf)
    weight_bytes, working_bytes = rank_weight_bytes(config, model, config.dtype), working_bytes + GPU_RUNTIME_BYTES
    share = int(config.gpu_memory_utilization * memory.total)
    blocks_that_fit = pools.most_in(min(share, memory.available) - weight_bytes - working_bytes)

    # A length that was asked for is a promise, while the model's own limit may be cut to what fits.
    wanted = config.num_gpu_blocks_override or math.ceil((config.max_model_len or 1) / BLOCK_SIZE)
    if wanted > blocks_that_fit:
        remedies = ["raise --gpu-memory-utilization" if share < memory.available else "free the GPU of other processes"]
        if blocks_that_fit > 0 and not config.num_gpu_blocks_override:
            remedies.append(f"pass --max-model-len {blocks_that_fit * BLOCK_SIZE} or less")
        else:
            remedies.append(_smaller_pool(blocks_that_fit) or "choose a smaller model or --dtype")
        raise BatonError(
            f"the model does not fit the GPU: it needs {weight_bytes // MIB} MiB of weights, {working_bytes // MIB} to "
            f"work in and {math.ceil(pools.bytes(wanted) / MIB)} of KV, but --gpu-memory-utilization "
            f"{config.gpu_memory_utilization:g} allows {share // MIB} of {memory.total // MIB} MiB, and "
            f"{memory.available // MIB} is free; {', or '.join(remedies)}."
        )
    num_blocks = config.num_gpu_blocks_override or blocks_that_fit
    return pools.capacity(num_blocks)


def rank_weight_bytes(config: EngineConfig, model: ModelConfig, dtype: str) -> int:
    """With the replicas of experts, and the projections into a latent, which every rank has whole."""
    tensor, copies = config.tensor_parallel_size, 0.0
    if config.enable_expert_parallel and (experts := model.experts):
        slots = tensor * slots_per_rank(experts.count, config.eplb.num_redundant_experts if config.eplb else 0, tensor)
        copies += model.expert_parameters * (slots / experts.count - 1)
    latents = [layer.latent for layer in model.attention.values() if layer.latent]
    copies += (tensor - 1) * sum(latent.parameters(model.hidden_size, heads=0) for latent in latents)
    dequantized = model.bytes_if_dequantized(dtype if config.device != "cpu" else "float32") if tensor > 1 else 0
    return int(model.weight_bytes(dtype) + dequantized + copies * model.bytes_per_weight(dtype)) // config.split.ranks


def staging_slots(block_bytes: int) -> tuple[int, int]:
    """The size of a piece, and how many a rank can move at once in each direction, for its largest whole block."""
    size = max(PIECE_BYTES, -(-block_bytes // MIB) * MIB)
    return size, min(_MOST_SLOTS, max(_FEWEST_SLOTS, _ROOMY_STAGING_BYTES // size))


def transfer_bytes(model: ModelConfig, kv_dtype: str) -> int:
    """What a GPU holds of the pieces that are on their way."""
    return 2 * math.prod(staging_slots(max(group.block_bytes(kv_dtype) for group in model.cache_groups)))


def fit_to_model(config: EngineConfig, model: ModelConfig) -> EngineConfig:
    """A step must hold all the tokens that attend to each other both ways. An encoder needs no more KV than that."""
    if config.enable_lora and not model.has_own_family:
        raise BatonError(f"{model.architecture} runs through Transformers' code, which takes no --enable-lora.")
    if not model.generates and config.speculative_config:
        raise BatonError("this model generates no text; leave out --speculative-config.")
    tokens = config.max_num_batched_tokens or 0
    if span := model.longest_image_span:  # beside a token for each stream
        return replace(config, max_num_batched_tokens=max(tokens, span + config.max_num_seqs))
    if not model.family.is_encoder:
        return config
    tokens = max(tokens, longest_request(config, model))
    blocks = 2 * (math.ceil(tokens / BLOCK_SIZE) + config.max_num_seqs)
    return replace(config, max_num_batched_tokens=tokens, num_gpu_blocks_override=blocks, enable_prefix_caching=False)


def longest_request(config: EngineConfig, model: ModelConfig) -> int:
    max_len = config.max_model_len or model.max_len
    if max_len > model.max_len:
        raise BatonError(f"--max-model-len {max_len} is past this model's limit; give {model.max_len} or less.")
    return max_len


def pool_configs(model: ModelConfig, capacity: Capacity, kv_dtype: str) -> tuple[PoolConfig, ...]:
    """Checkpoints are so far apart that they take about as much memory as the first group's KV between them."""
    first, *others = model.cache_groups
    pools = [PoolConfig(first.spec, capacity.num_blocks)]
    for group, num_blocks in zip(others, capacity.other_blocks, strict=True):
        blocks = window_blocks(group.spec.window, BLOCK_SIZE) if isinstance(group.spec, SlidingWindowSpec) else 1
        tokens = BLOCK_SIZE * blocks * group.block_bytes(kv_dtype) // first.block_bytes(kv_dtype)
        pools.append(PoolConfig(group.spec, num_blocks, 1 << max(tokens, _SHORTEST_INTERVAL).bit_length() - 1))
    return tuple(pools)


def _fewest_blocks(group: CacheGroup, num_blocks: int, span: int) -> int:
    """For one request of any length that the first pool can hold."""
    if isinstance(group.spec, RecurrentSpec):
        return _FEWEST_STATES
    if isinstance(group.spec, SlidingWindowSpec):  # a window, and as much again for a chunk, or an image's whole span
        window = group.spec.window
        return min(num_blocks, window_blocks(window, BLOCK_SIZE) + window_blocks(max(window, span), BLOCK_SIZE))
    return num_blocks


def _smaller_pool(blocks_that_fit: int) -> str | None:
    return f"pass --num-gpu-blocks-override {blocks_that_fit} or less" if blocks_that_fit > 0 else None
