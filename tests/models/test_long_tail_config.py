"""What the long tail refuses from a config alone, and what it makes of published ones."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.checkpoint.parse import parse_model_config
from baton.checkpoint.parse.long_tail_models import LONG_TAIL
from baton.checkpoint.registry import FAMILIES
from baton.core.cache_spec import AttentionSpec, SlidingWindowSpec
from baton.core.errors import BatonError

GRANITE = {"architectures": ["GraniteForCausalLM"], "model_type": "granite"}
# As XiaomiMiMo/MiMo-V2-Flash has them. Its other sizes are Transformers' defaults.
MIMO = {"architectures": ["MiMoV2FlashForCausalLM"], "model_type": "mimo_v2_flash", "torch_dtype": "bfloat16"}
MIMO |= {"sliding_window": 128, "attention_chunk_size": 128, "routed_scaling_factor": None, "n_shared_experts": None}
MIMO |= {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}


# Each runs over paged attention without an error, and gives wrong logits.
@pytest.mark.parametrize(
    ("architecture", "model_type", "reason"),
    [
        ("Qwen3_5ForCausalLM", "qwen3_5_text", "it has linear_attention layers"),
        ("Qwen3_5ForConditionalGeneration", "qwen3_5", "it has linear_attention layers"),
        ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", "it has linear_attention layers"),
        ("Qwen4ForCausalLM", "qwen4_text", "linear_attention layers"),
        ("Qwen4MoeForConditionalGeneration", "qwen4_moe", "linear_attention layers"),
        ("NemotronHForCausalLM", "nemotron_h", "it has linear_attention layers"),
        ("Lfm2ForCausalLM", "lfm2", "it has conv layers"),
        ("DeepseekV32ForCausalLM", "deepseek_v32", "it has indexed_attention layers"),
        ("GlmMoeDsaForCausalLM", "glm_moe_dsa", "it has indexed_attention layers"),
        ("Llama4ForCausalLM", "llama4_text", "it has chunked_attention layers"),
        ("Llama4ForConditionalGeneration", "llama4", "it has chunked_attention layers"),
    ],
)
def test_what_transformers_code_gets_wrong_has_a_family_or_is_refused(architecture, model_type, reason):
    raw = {"architectures": [architecture], "model_type": model_type}
    raw |= {"num_hidden_layers": 2, "full_attn_idxs": [1]} if model_type == "lfm2" else {}
    if architecture in FAMILIES:
        assert parse_model_config(raw).family is FAMILIES[architecture]
        reason += "; leave out --model-impl transformers"
    for model_impl in ["transformers"] if architecture in FAMILIES else ["auto", "transformers"]:
        with pytest.raises(BatonError, match=rf"^the architecture '{architecture}' is not supported: .*{reason}\.$"):
            parse_model_config(raw, model_impl)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"architectures": ["OwnForCausalLM"], "model_type": "own"}, "no model type 'own', and Baton runs no code"),
        ({"architectures": ["OwnForCausalLM"]}, "'OwnForCausalLM' is not supported: config.json has no model_type"),
        ({"architectures": [["x"]]}, "config.json has no model_type"),
        ({}, "config.json has no model_type or architectures"),
        ({"model_type": "mamba"}, "it has recurrent layers"),
        ({"model_type": "granitemoehybrid"}, "it has linear_attention layers"),
        ({"model_type": "recurrent_gemma"}, "it has recurrent layers"),
        ({"model_type": "t5"}, "it has an encoder"),
        ({"model_type": "bloom"}, "it has ALiBi"),
        ({"model_type": "falcon", "alibi": True}, "'FalconForCausalLM' is not supported: it has ALiBi"),
        ({"model_type": "bert"}, "has not verified Transformers' code"),
        ({"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}, "serves only LlamaForCausalLM"),
        ({"model_type": "llava", "text_config": {"model_type": "doge"}}, "its text model has the type 'doge'"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "its attention is not causal"),
        ({"model_type": "gemma2", "sliding_window": None}, "config.json has no sliding_window"),
        ({"model_type": "jetmoe", "quantization_config": {"quant_method": "fp8"}}, "FP8 is not supported"),
        (GRANITE | {"is_causal": False}, "its attention is not causal"),
        (
            GRANITE | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32}},
            "awq with int4 weights is not supported",
        ),
        (GRANITE | {"num_hidden_layers": 10**9}, "up to 4096 layers"),
        (GRANITE | {"num_key_value_heads": 5}, "num_key_value_heads must divide"),
        (GRANITE | {"hidden_size": "wide"}, "Transformers refuses config.json"),
    ],
    ids=str,
)
def test_a_refusal_is_short_and_names_what_is_missing(raw, message):
    with pytest.raises(BatonError, match=message) as refusal:
        parse_model_config(raw)
    assert len(str(refusal.value)) < 350


def test_the_manual_lists_every_model_type():
    page = (Path(__file__).parents[2] / "docs/long-tail.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (?:Text|Multimodal|With a family).*", page, re.MULTILINE)
    assert {name for row in rows for name in re.findall("`(.+?)`", row)} == LONG_TAIL.keys()


def test_a_window_that_the_model_ignores_is_ignored():
    assert {layer.window for layer in parse_model_config(GRANITE | {"sliding_window": 8}).layers} == {WHOLE_CONTEXT}


def test_a_published_shape_has_its_caches_and_its_size():
    config = parse_model_config(MIMO)
    assert [group.spec for group in config.cache_groups] == [AttentionSpec(4, 192), SlidingWindowSpec(8, 192, 128)]
    assert config.num_parameters == pytest.approx(309e9, rel=0.02)


@pytest.mark.full
def test_the_router_reads_such_a_config_without_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = """if True:
        from baton.checkpoint.auto_config import block_torch
        block_torch()
        from baton.checkpoint.parse.long_tail import LONG_TAIL, parse_long_tail
        for model_type in LONG_TAIL.keys() - {"dots1", "granitemoehybrid"}:  # whose defaults are refused
            assert parse_long_tail({"model_type": model_type}).cache_groups, model_type
    """
    subprocess.run([sys.executable, "-c", code], check=True)
