"""The sizes of large published models. What is left out is the default of the family in Transformers."""

_FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}
_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}

DEEPSEEK_V3 = {"model_type": "deepseek_v3", "dtype": "bfloat16", "rope_scaling": _YARN} | _FP8
DEEPSEEK_V32 = DEEPSEEK_V3 | {"model_type": "deepseek_v32"}
KIMI_K2 = DEEPSEEK_V3 | {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "kimi_k2", "vocab_size": 163840}
KIMI_K2 |= {
    "num_attention_heads": 64,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
GLM_5_2 = {"model_type": "glm_moe_dsa", "dtype": "bfloat16", "index_topk_freq": 4, "index_skip_topk_offset": 3} | _FP8
MINIMAX_M2 = {"model_type": "minimax_m2", "rotary_dim": 64} | _FP8
GPT_OSS_120B = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
NEMOTRON_3_NANO = {
    "model_type": "nemotron_h",
    "dtype": "bfloat16",
    "hybrid_override_pattern": "MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*" + "EMEMEMEME",
    "hidden_size": 2688,
    "mamba_num_heads": 64,
    "num_key_value_heads": 2,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
LFM2_1_2B = {
    "model_type": "lfm2",
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
}
