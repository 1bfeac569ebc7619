"""What the configs of the large families mean: their sizes, their caches, their stages, and what is refused."""

import pytest
import torch

from baton import BatonError
from baton.checkpoint.parse import parse_model_config
from baton.checkpoint.parse.mixers import parse_layers
from baton.config.engine import EngineConfig
from baton.core.cache_spec import BLOCK_SIZE
from baton.core.parallel import Split
from baton.engine.kv_cache.capacity import rank_weight_bytes
from baton.kernels.cpu import CpuOps
from baton.kernels.reference import ReferenceOps
from tests.support import shapes
from tests.support.shapes import DEEPSEEK_V3, DEEPSEEK_V32, GLM_5_2, GPT_OSS_120B, NEMOTRON_3_NANO


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("DEEPSEEK_V3", 671),
        ("KIMI_K2", 1026),
        ("GLM_5_2", 744),
        ("MINIMAX_M2", 229),
        ("GPT_OSS_120B", 116.8),
        ("NEMOTRON_3_NANO", 31.6),
        ("LFM2_1_2B", 1.17),
    ],
)
def test_sizes_are_the_published_ones(name, billions):
    assert parse_model_config(getattr(shapes, name)).num_parameters == pytest.approx(billions * 1e9, rel=2e-3)


def test_sparse_attention_has_its_older_name_too():
    """`baton gpu-check` meets the Transformers of a stock image, which may be below our lower bound."""
    config = parse_model_config(GLM_5_2)
    older = config.settings | {"layer_types": ["deepseek_sparse_attention"] * config.num_layers}
    assert parse_layers(older, config.family) == parse_layers(config.settings, config.family)


def test_mxfp4_experts_are_planned_at_four_bits_and_their_scales():
    config = parse_model_config(GPT_OSS_120B)
    wider_scales = config.expert_parameters / 32  # the files have a byte for each, and memory two
    assert config.weight_bytes("bfloat16") == pytest.approx(60.8 * 2**30 + wider_scales, rel=3e-3)


@pytest.mark.parametrize("ops", [CpuOps(1), ReferenceOps()], ids=["cpu", "torch"])
def test_deepseek_v3s_pool_holds_576_values_a_token_and_layer_on_every_rank(ops):
    model = parse_model_config(DEEPSEEK_V3)
    [group] = model.rank_groups(Split(8, rank=3))
    assert group.block_bytes("bfloat16") == 2 * 576 * 61 * BLOCK_SIZE
    pool = ops.make_pool(group.spec, 61, 3, torch.bfloat16)
    assert sum(part.nbytes for part in pool.parts) == 3 * group.block_bytes("bfloat16")


def test_only_layers_with_an_indexer_keep_its_keys_and_every_stage_starts_with_one():
    model = parse_model_config(GLM_5_2)
    indexed, others = model.cache_groups
    assert [len(indexed.layers), len(others.layers)] == [21, 57]
    assert sum(group.block_bytes("bfloat16") for group in model.cache_groups) == 2 * BLOCK_SIZE * (78 * 576 + 21 * 128)
    for stages in (2, 3, 8):
        runs = [model.stage_layers(Split(1, stages, rank)) for rank in range(stages)]
        assert [layer for run in runs for layer in run] == list(range(78))
        assert all(run[0] in indexed.layers for run in runs)
    with pytest.raises(BatonError, match="share an indexer stay together"):
        model.check_split(Split(1, 40))


def test_a_rank_is_planned_with_its_redundant_experts():
    model, whole = parse_model_config(DEEPSEEK_V3), {"tensor_parallel_size": 8, "enable_expert_parallel": True}
    more = EngineConfig(**whole, enable_eplb=True, eplb_config={"num_redundant_experts": 8})
    added = rank_weight_bytes(more, model, "bfloat16") - rank_weight_bytes(EngineConfig(**whole), model, "bfloat16")
    assert added == pytest.approx(58 * 3 * 7168 * 2048 * (1 + 4 / 128))


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (DEEPSEEK_V3 | {"scoring_func": "softmax"}, "scoring_func of 'softmax' is not supported"),
        (DEEPSEEK_V3 | {"moe_layer_freq": 2}, "moe_layer_freq of 2 is not supported"),
        (DEEPSEEK_V3 | {"n_group": 7}, "n_group must divide the 256 experts"),
        (DEEPSEEK_V3 | {"n_group": 128, "topk_group": 2}, "must hold the 8"),
        (DEEPSEEK_V3 | {"qk_rope_head_dim": 63}, "even"),
        (DEEPSEEK_V3 | {"kv_lora_rank": 0}, "kv_lora_rank must be a positive int"),
        (DEEPSEEK_V3 | {"quantization_config": {"quant_method": "mxfp4"}}, "'mxfp4' is not supported"),
        (DEEPSEEK_V32 | {"index_head_dim": 32}, "not above index_head_dim"),
        (DEEPSEEK_V32 | {"index_topk": 0}, "index_topk must be a positive int"),
        (GLM_5_2 | {"indexer_types": ["shared"] * 78}, "indexer type 'shared' is not supported"),
        (GLM_5_2 | {"indexer_types": ["full"]}, "indexer type None is not supported"),
        (GLM_5_2 | {"indexer_rope_interleave": False}, "indexer_rope_interleave of False is not supported"),
        (GLM_5_2 | {"rope_interleave": False}, "rope_interleave of False is not supported"),
        (DEEPSEEK_V32 | {"indexer_rope_interleave": True}, "indexer_rope_interleave of True is not supported"),
        (GPT_OSS_120B | {"intermediate_size": 100}, "multiples of 32"),
        (NEMOTRON_3_NANO | {"n_groups": 7}, "n_groups must divide mamba_num_heads"),
        (NEMOTRON_3_NANO | {"mlp_hidden_act": "silu"}, "'silu' is not supported"),
        (NEMOTRON_3_NANO | {"time_step_limit": [1.0]}, "time_step_limit must be"),
        (NEMOTRON_3_NANO | {"hybrid_override_pattern": "M-M-"}, "no attention layer"),
        (NEMOTRON_3_NANO | {"hybrid_override_pattern": "M*" * 4000}, "up to 4096 layers"),
        ({"model_type": "lfm2_vl", "text_config": {"model_type": "llama"}}, "'llama' is not supported inside"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused_in_one_line(raw, message):
    with pytest.raises(BatonError, match=f"^.*{message}.*$"):
        parse_model_config(raw)
