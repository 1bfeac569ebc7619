"""What a config.json means, and what is refused."""

import pytest

from baton import BatonError
from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.checkpoint.parse import parse_model_config
from baton.checkpoint.quantization import Fp8Config, parse_quantization
from baton.config.engine import EngineConfig
from baton.engine.kv_cache.capacity import rank_weight_bytes
from tests.support.formats import AUTO_ROUND, AWQ, GPTQ, NVFP4, PACK, compressed, group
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


_TABLE, _EXPERTS = 151936 * 4096, 94 * 128 * 3 * 1536 * 4096
_ATTENTION, _ROUTERS = 94 * 2 * (64 + 4) * 128 * 4096, 94 * 128 * 4096
_INT4, _NVFP4 = 0.5 + 2 / 32, 0.5 + 2 / 16 + 4 / 4096
# Kimi K2.5's.
_ONLY_EXPERTS = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
_BY_LAYER = {f"model.language_model.layers.{n}.mlp.experts": {"quant_algo": "W4A16_NVFP4"} for n in range(47)}


@pytest.mark.parametrize(
    ("settings", "experts", "attention", "head"),
    [
        (compressed(group(PACK)), _INT4, _INT4, _INT4),
        (compressed(group(PACK)) | {"ignore": _ONLY_EXPERTS}, _INT4, 2, 2),
        (AWQ | {"modules_to_not_convert": ["mlp.gate", "self_attn"]}, _INT4 + 1 / 32, 2, 2),
        (GPTQ | {"dynamic": {"+:.*attn.*": {"bits": 8}}}, _INT4, _INT4 + 0.5, _INT4),
        (AUTO_ROUND | {"sym": True, "extra_config": {".*self_attn.*": {"bits": 16}}}, _INT4, 2, 2),
        (NVFP4 | {"ignore": ["lm_head", "model.language_model.layers.*.self_attn*"]}, _NVFP4, 2, 2),
        (NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": _BY_LAYER}, (_NVFP4 + 2) / 2, 2, 2),
    ],
)
def test_only_the_matrices_that_a_config_names_are_planned_as_quantized(settings, experts, attention, head):
    config = parse_model_config(quantized(settings))
    expected = experts * _EXPERTS + attention * _ATTENTION + (head + 2) * _TABLE + 2 * _ROUTERS
    assert config.weight_bytes("bfloat16") == pytest.approx(expected)
    assert config.bytes_per_weight("bfloat16") == pytest.approx(experts)


def test_a_multimodal_model_may_keep_its_quantization_in_its_text_config():
    raw = {"model_type": "kimi_k25", "text_config": {"quantization_config": compressed(group(PACK))}}
    assert parse_model_config(raw).weight_bits == 4


def test_a_model_that_can_only_be_fp8_takes_modelopts_and_refuses_other_formats():
    assert parse_quantization(quantized(NVFP4, quant_algo="FP8")) == Fp8Config(None)
    with pytest.raises(BatonError, match="awq with int4 weights is not supported"):
        parse_quantization(quantized(AWQ))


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
        (GPT2 | {"quantization_config": GPTQ}, "gptq is not supported for GPT-2"),
        (quantized({"quant_method": "bitsandbytes"}), "'bitsandbytes' is not .*fp8 or compressed-tensors"),
        (quantized(AWQ, version="gemv"), "AWQ packing 'gemv' is not"),
        (quantized(AWQ, backend="llm-awq"), "'llm-awq' is not"),
        (quantized(AWQ, bits=8), "AWQ bit width 8 is not"),
        (quantized(GPTQ, bits=3), "GPTQ bit width 3 is not"),
        (quantized(GPTQ, dynamic={"+:.*mlp": {"bits": 2}}), "GPTQ bit width 2 is not"),
        (quantized(GPTQ, dynamic={"-:(": {}}), "not a regular expression"),
        (quantized(GPTQ, group_size=8), "group size 8 is not"),
        (quantized(GPTQ, checkpoint_format="marlin"), "'marlin' is not"),
        (quantized(GPTQ, is_marlin_format=True), "is_marlin_format is not"),
        (quantized(GPTQ, pack_dtype="int16"), "'int16' is not"),
        (quantized(AUTO_ROUND, packing_format="auto_round:llm_compressor"), "'auto_round:llm_compressor' is not"),
        (quantized(AUTO_ROUND, extra_config={"lm_head": {"data_type": "mx_fp"}}), "'mx_fp' is not"),
        (quantized(AUTO_ROUND, rotation_config={"block_size": 32}), "rotation_config is not"),
        (quantized(NVFP4, quant_algo="NVFP4_AWQ"), "'NVFP4_AWQ' is not"),
        (quantized(NVFP4, pre_quant_scale=True), "pre_quant_scale is not"),
        (quantized(NVFP4, quant_algo="MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "MXFP8"}}), "'MXFP8'"),
        (quantized(LAYOUTS["block"], fmt="e5m2"), "'e5m2' is not .*e4m3"),
        (quantized(LAYOUTS["block"], weight_block_size=[128]), "two positive numbers"),
        (with_weights(type="int", num_bits=2), "'int2' is not .*int8 or int4"),
        (with_weights(type="int", strategy="block"), "integer strategy 'block' is not"),
        (with_weights(num_bits=4, group_size=64), "FP4 group size 64 is not"),
        (with_weights(strategy="group"), "'group' is not .*tensor or channel or block"),
        (with_weights(symmetric=False), "symmetry"),
        (quantized(CHANNEL, format="marlin-24"), "'marlin-24' is not .*float-quantized"),
        (quantized(CHANNEL, sparsity_config={"format": "sparse-24-bitmask"}), "'sparse-24-bitmask' is not"),
        (quantized(CHANNEL, transform_config={"config_groups": {"u": {}}}), "transforms"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused_in_one_line(raw, message):
    with pytest.raises(BatonError, match=f"^.*{message}.*$"):
        parse_model_config(raw)


GPTQ_IN_ANY_ORDER = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}


def test_a_pattern_that_would_never_finish_is_refused():
    model = parse_model_config(
        LLAMA | {"quantization_config": GPTQ_IN_ANY_ORDER | {"dynamic": {"-:(.|..|...)*(?<=x)y": {}}}}
    )
    with pytest.raises(BatonError, match="takes too long to match"):
        model.weight_bytes("bfloat16")


def test_ranks_are_planned_with_the_matrices_that_they_hold_dequantized():
    models = (
        parse_model_config(LLAMA | {"quantization_config": GPTQ_IN_ANY_ORDER | {"desc_act": on}})
        for on in (True, False)
    )
    scattered, plain = (rank_weight_bytes(EngineConfig(tensor_parallel_size=2), each, "bfloat16") for each in models)
    assert scattered - plain == pytest.approx(94 * 4096 * (12288 + 64 * 128) * (2 - 0.5 - 2 / 128) / 2)
