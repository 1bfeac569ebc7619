"""What a config.json means, and what is refused."""

import pytest

from baton import BatonError
from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.checkpoint.parse import parse_model_config
from baton.checkpoint.quantization import Fp8Config
from tests.support.fp8 import LAYOUTS

# Qwen3-235B-A22B's sizes.
MOE = {"architectures": ["Qwen3MoeForCausalLM"], "torch_dtype": "bfloat16", "vocab_size": 151936, "hidden_size": 4096}
MOE |= {"intermediate_size": 12288, "num_hidden_layers": 94, "num_attention_heads": 64, "head_dim": 128}
MOE |= {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
GPT2 = {"architectures": ["GPT2LMHeadModel"], "vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12}
MISTRAL = MOE | {"architectures": ["MistralForCausalLM"]}
CHANNEL = LAYOUTS["compressed-channel"]


def quantized(settings, **changes):
    return MOE | {"quantization_config": settings | changes}


def with_weights(**changes):
    return quantized(
        CHANNEL, config_groups={"a": {"weights": CHANNEL["config_groups"]["group_0"]["weights"] | changes}}
    )


def test_sizes_are_the_published_ones():
    assert parse_model_config(GPT2).num_parameters == pytest.approx(124.4e6, rel=2e-3)
    assert parse_model_config(MOE).weight_bytes("bfloat16") == pytest.approx(2 * 235e9, rel=2e-3)


def test_fp8_weights_are_planned_at_a_byte_each_and_their_scales():
    config = parse_model_config(quantized(LAYOUTS["block"], weight_block_size=[128, 128]))
    tables = 2 * 151936 * 4096
    assert config.weight_bytes("bfloat16") == pytest.approx((235e9 - tables) * (1 + 4 / 128) + 2 * tables, rel=2e-3)


def test_older_compressed_tensors_configs():
    assert parse_model_config(MOE | {"compression_config": LAYOUTS["compressed-tensor"]}).fp8 == Fp8Config(None)


def test_a_window_that_is_left_out_is_not_one_that_is_null():
    assert parse_model_config(MISTRAL).layers[0].window == 4096
    assert parse_model_config(MISTRAL | {"sliding_window": None}).layers[0].window == WHOLE_CONTEXT


LLAMA = MOE | {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rope_scaling": {"rope_type": None, "type": "linear", "factor": 2}}, ("linear", 1e4, 2)),
        ({"rope_parameters": {"rope_theta": None}, "rope_theta": 5e5}, ("default", 5e5, 1)),
        ({"rope_scaling": {"type": "yarn", "original_max_position_embeddings": 1024}}, ("yarn", 1e4, 4)),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, ("llama3", 1e4, 8)),
        ({"hidden_size": 2880, "use_cache": 1, "hidden_act": None, "rms_norm_eps": 1}, ("default", 1e4, 1)),
    ],
    ids=str,
)
def test_configs_that_people_have_edited(changes, expected):
    config = parse_model_config(raw := LLAMA | changes)
    rope = config.layers[0].rope
    assert (rope.rope_type, rope.theta, rope.factor, config.hidden_size) == (*expected, raw["hidden_size"])


def test_yarn_pasted_into_a_text_config_keeps_the_base():
    text = {"rope_parameters": {"rope_theta": 1e7}, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
    rope = parse_model_config({"model_type": "qwen3_5", "text_config": text}).layers[3].rope
    assert (rope.rope_type, rope.theta, rope.partial_rotary_factor) == ("yarn", 1e7, 0.25)


def test_yarn_lengthens_the_context():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert parse_model_config(MOE | {"max_position_embeddings": 40960, "rope_scaling": yarn}).max_len == 131072


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (MOE | {"architectures": ["MambaForCausalLM"]}, "'MambaForCausalLM' is not supported"),
        (MOE | {"architectures": [["x"]]}, "architecture .* is not supported"),
        (
            MOE | {"rope_scaling": {"type": "dynamic"}},
            "'dynamic' is not .*default or linear or llama3 or yarn",
        ),
        (MOE | {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "each kind of layer"),
        (MOE | {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        (MOE | {"rope_theta": 1}, "rope_theta must be above 1"),
        (MOE | {"rope_theta": float("inf")}, "rope_theta must be a positive float"),
        (MOE | {"hidden_act": "gelu"}, "'gelu' is not supported"),
        (MOE | {"hidden_size": None}, "no hidden_size"),
        (MOE | {"num_attention_heads": 0}, "num_attention_heads must be a positive int"),
        (MOE | {"num_key_value_heads": 5}, "must divide"),
        (MOE | {"num_experts_per_tok": 129}, "129, of only 128"),
        (MOE | {"mlp_only_layers": ["0"]}, "mlp_only_layers must be a list of int"),
        (MISTRAL | {"sliding_window": -1}, "sliding_window must be a positive int"),
        (MISTRAL | {"layer_types": ["full_attention"]}, "1 entries for 94 layers"),
        (MISTRAL | {"layer_types": ["linear_attention"] * 94}, "'linear_attention' is not supported"),
        (GPT2 | {"activation_function": "relu"}, "'relu' is not supported"),
        (GPT2 | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (GPT2 | {"n_head": 7}, "n_head must divide"),
        (GPT2 | {"quantization_config": CHANNEL}, "FP8 is not supported for GPT-2"),
        (quantized({"quant_method": "awq"}), "'awq' is not .*fp8 or compressed-tensors"),
        (quantized(LAYOUTS["block"], fmt="e5m2"), "'e5m2' is not .*e4m3"),
        (quantized(LAYOUTS["block"], weight_block_size=[128]), "two positive numbers"),
        (with_weights(type="int"), "'int8' is not .*float8"),
        (with_weights(num_bits=4), "'float4' is not .*float8"),
        (with_weights(strategy="group"), "'group' is not .*tensor or channel or block"),
        (with_weights(symmetric=False), "symmetry"),
        (quantized(CHANNEL, format="pack-quantized"), "'pack-quantized' is not .*float-quantized"),
        (quantized(CHANNEL, sparsity_config={"format": "sparse-24-bitmask"}), "'sparse-24-bitmask' is not"),
        (quantized(CHANNEL, transform_config={"config_groups": {"u": {}}}), "transforms"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused_in_one_line(raw, message):
    with pytest.raises(BatonError, match=f"^.*{message}.*$"):
        parse_model_config(raw)
