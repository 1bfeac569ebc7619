"""The shapes that are checked and timed. Their weights are random, so nothing is downloaded."""

from typing import Any

Config = dict[str, Any]

LLAMA_8B: Config = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
}
# With 8 of its 40 layers, which are 15 GB.
QWEN_35B_A3B: Config = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "max_position_embeddings": 32768,
}
# Only their kernels are checked. What is left out is the family's default in Transformers.
OTHER_FAMILIES: dict[str, Config] = {
    "latent": {"model_type": "deepseek_v3", "num_attention_heads": 16, "num_key_value_heads": 16},  # of one rank in 8
    "indexer": {"model_type": "glm_moe_dsa"},
    "mxfp4": {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
    "mamba2": {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*-", "n_routed_experts": 128},
    "conv": {"model_type": "lfm2", "num_hidden_layers": 2, "full_attn_idxs": [1]},
    "narrow-heads": {"model_type": "gpt2", "n_embd": 384},  # MiniLM's, of 32 elements
}
FP8_BY_ROW: Config = {"quantization_config": {"quant_method": "fp8"}}
FP8_BY_BLOCK: Config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def _compressed(layout: str, **weights: Any) -> Config:
    group = {"targets": ["Linear"], "weights": {"strategy": "group", "symmetric": True} | weights}
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}
    return {"quantization_config": settings | {"ignore": ["lm_head"]}}


PACKED: dict[str, Config] = {
    "int4": _compressed("pack-quantized", type="int", num_bits=4, group_size=128, symmetric=False),
    "int8": _compressed("pack-quantized", type="int", num_bits=8, group_size=32),
    "nvfp4": _compressed("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16),
}
