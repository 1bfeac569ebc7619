"""The pools that go with the first cache group's, whose size is all that an engine reports and a profile records."""

from dataclasses import replace

from baton.checkpoint.model_config import ModelConfig
from baton.config.engine import EngineConfig
from baton.core.host.machine import GpuMemory
from baton.engine.kv_cache.capacity import plan_capacity, plan_gpu_capacity, pool_configs
from baton.engine.kv_cache.groups import PoolConfig

_AMPLE_BYTES = 2**60


def pools_with(num_blocks: int, config: EngineConfig, model: ModelConfig) -> tuple[PoolConfig, ...]:
    """They are taken to fit in memory. The config's device and dtype must have been settled."""
    config = replace(config, num_gpu_blocks_override=num_blocks)
    if config.device == "cuda":
        capacity = plan_gpu_capacity(config, model, GpuMemory(_AMPLE_BYTES, _AMPLE_BYTES))
    else:
        capacity = plan_capacity(config, model, _AMPLE_BYTES)
    return pool_configs(model, capacity, config.kv_dtype)
