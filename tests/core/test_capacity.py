import re
from dataclasses import replace

import pytest

from baton import BatonError
from baton.checkpoint.parse import parse_model_config
from baton.config.engine import EngineConfig
from baton.engine.kv_cache.capacity import MIB, Capacity, plan_capacity

PLENTY = 2**40
# 16 KiB of float16 KV a token, so a block is 256 KiB.
MODEL = parse_model_config(
    {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 1000,
        "hidden_size": 512,
        "intermediate_size": 1024,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "max_position_embeddings": 4096,
    }
)


def test_the_pool_is_512_mib_or_one_longest_request():
    assert plan_capacity(EngineConfig(), MODEL, PLENTY) == Capacity(2048, 4096)
    assert plan_capacity(EngineConfig(dtype="float32"), MODEL, PLENTY) == Capacity(1024, 4096)
    assert plan_capacity(EngineConfig(), replace(MODEL, max_len=65537), PLENTY) == Capacity(4097, 65537)


def test_a_small_pool_shortens_the_longest_request():
    assert plan_capacity(EngineConfig(num_gpu_blocks_override=10), MODEL, PLENTY) == Capacity(10, 160)


def test_engines_hold_one_copy_of_the_weights():
    needed = MODEL.weight_bytes(MODEL.dtype) + 3 * (400 + 512) * MIB
    assert plan_capacity(EngineConfig(), MODEL, needed, engines=3)
    with pytest.raises(BatonError, match="too little memory"):
        plan_capacity(EngineConfig(), MODEL, needed - 1, engines=3)


def test_too_little_memory_names_a_pool_that_does_fit():
    assert plan_capacity(EngineConfig(), MODEL, 1500 * MIB)
    with pytest.raises(BatonError, match="1500 MiB is free") as refusal:
        plan_capacity(EngineConfig(), MODEL, 1500 * MIB, engines=2)
    blocks = int(re.search(r"--num-gpu-blocks-override (\d+)", str(refusal.value))[1])
    assert plan_capacity(EngineConfig(num_gpu_blocks_override=blocks), MODEL, 1500 * MIB, engines=2)
    with pytest.raises(BatonError, match="too little memory"):
        plan_capacity(EngineConfig(num_gpu_blocks_override=blocks + 1), MODEL, 1500 * MIB, engines=2)
    with pytest.raises(BatonError, match="smaller model"):
        plan_capacity(EngineConfig(), MODEL, 100 * MIB)


# Qwen3.5-27B's layers: 1 MiB of KV a block, and 149.6 MiB a state.
HYBRID = {"architectures": ["Qwen3_5ForCausalLM"], "num_hidden_layers": 64, "linear_num_value_heads": 48}
HYBRID = parse_model_config(HYBRID | {"max_position_embeddings": 262144})


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"num_gpu_blocks_override": 15000}, (15000, 100)),
        ({"num_gpu_blocks_override": 15000, "max_model_len": 1600}, (15000, 300)),
        ({"num_gpu_blocks_override": 3}, (3, 4)),
        ({}, (16384, 4)),
    ],
    ids=["as much memory", "two for each longest request", "enough for one", "within 512 MiB"],
)
def test_the_pool_of_states_follows_the_first(settings, sizes):
    assert plan_capacity(EngineConfig(**settings), HYBRID, PLENTY).pool_sizes == sizes
