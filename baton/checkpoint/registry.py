"""The architectures that Baton serves. It names their code without importing it, so that it needs no torch."""

from dataclasses import dataclass, replace
from typing import Literal

from baton.checkpoint.fields import Fields, get

SILU, GELU = ("silu", "swish"), ("gelu_new", "gelu_pytorch_tanh")


@dataclass(frozen=True)
class Family:
    model_type: str
    """Transformers' name for its config."""
    model: str
    """Its class, under `baton.models`."""
    activations: tuple[str, ...] = SILU
    partial_rotary: bool = False
    """Rope may cover only the first part of a head."""
    gated_attention: bool = False
    fits_float16: bool = True
    """Its activations stay within that type's range."""

    mixer: Literal["delta_net", "mamba2", "short_conv"] | None = None
    """What its recurrent layers are."""
    sigmoid_routing: bool = False
    mtp: str | None = None
    """The class of its checkpoints' MTP head, in `baton.models.heads.mtp`."""
    graphs: bool = True
    """Its forward pass can be captured in a CUDA graph."""
    splits: bool = True
    """It can be split over ranks."""
    is_encoder: bool = False
    """Its tokens attend both ways."""
    falls_back: bool = False
    """Transformers' code runs the configs that it refuses, such as those with another kind of text model."""


_QWEN3_5 = Family("", "qwen3_5.Qwen3_5", partial_rotary=True, gated_attention=True, mixer="delta_net", mtp="QwenMtp")
_DEEPSEEK = Family("", "deepseek_v3.DeepseekV3", sigmoid_routing=True, mtp="DeepseekMtp")
_LFM2 = Family("", "lfm2.Lfm2", mixer="short_conv", sigmoid_routing=True)

FAMILIES = {
    "LlamaForCausalLM": Family("llama", "llama.Llama"),
    "Idefics3ForConditionalGeneration": Family("idefics3", "idefics3.Idefics3", falls_back=True),
    "SmolVLMForConditionalGeneration": Family("smolvlm", "idefics3.Idefics3", falls_back=True),
    "MistralForCausalLM": Family("mistral", "llama.Llama"),
    "Qwen2ForCausalLM": Family("qwen2", "qwen2.Qwen2"),
    "Qwen3ForCausalLM": Family("qwen3", "qwen3.Qwen3"),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", "qwen3.Qwen3"),
    "Qwen3VLForConditionalGeneration": Family("qwen3_vl", "qwen3_vl.Qwen3VL", falls_back=True),
    "Qwen3VLMoeForConditionalGeneration": Family("qwen3_vl_moe", "qwen3_vl.Qwen3VL", falls_back=True),
    "Qwen3NextForCausalLM": replace(_QWEN3_5, model_type="qwen3_next", model="qwen3_next.Qwen3Next"),
    "Qwen3_5ForCausalLM": replace(_QWEN3_5, model_type="qwen3_5_text"),
    "Qwen3_5ForConditionalGeneration": replace(_QWEN3_5, model_type="qwen3_5"),
    "Qwen3_5MoeForCausalLM": replace(_QWEN3_5, model_type="qwen3_5_moe_text"),
    "Qwen3_5MoeForConditionalGeneration": replace(_QWEN3_5, model_type="qwen3_5_moe"),
    "Gemma3ForCausalLM": Family("gemma3_text", "gemma3.Gemma3", GELU, fits_float16=False),
    "Gemma3ForConditionalGeneration": Family("gemma3", "gemma3.Gemma3", GELU, fits_float16=False),
    "Gemma4ForCausalLM": Family("gemma4_text", "gemma4.Gemma4", GELU),
    "Gemma4ForConditionalGeneration": Family("gemma4", "gemma4.Gemma4", GELU),
    "Gemma4UnifiedForCausalLM": Family("gemma4_unified_text", "gemma4.Gemma4", GELU),
    "Gemma4UnifiedForConditionalGeneration": Family("gemma4_unified", "gemma4.Gemma4", GELU),
    "GPT2LMHeadModel": Family("gpt2", "gpt2.Gpt2", GELU),
    "DeepseekV3ForCausalLM": replace(_DEEPSEEK, model_type="deepseek_v3"),
    "Kimi_K25ForConditionalGeneration": replace(_DEEPSEEK, model_type="kimi_k25"),
    "Glm4MoeLiteForCausalLM": replace(_DEEPSEEK, model_type="glm4_moe_lite"),
    "DeepseekV32ForCausalLM": replace(_DEEPSEEK, model_type="deepseek_v32", model="deepseek_v32.DeepseekV32"),
    "GlmMoeDsaForCausalLM": replace(_DEEPSEEK, model_type="glm_moe_dsa", model="deepseek_v32.GlmMoeDsa"),
    "Glm4MoeForCausalLM": replace(_DEEPSEEK, model_type="glm4_moe", model="glm4_moe.Glm4Moe", partial_rotary=True),
    "MiniMaxM2ForCausalLM": Family("minimax_m2", "minimax_m2.MiniMaxM2", partial_rotary=True, sigmoid_routing=True),
    "MixtralForCausalLM": Family("mixtral", "mixtral.Mixtral"),
    "GptOssForCausalLM": Family("gpt_oss", "gpt_oss.GptOss", fits_float16=False),
    "NemotronHForCausalLM": Family(
        "nemotron_h", "nemotron_h.NemotronH", ("relu2",), mixer="mamba2", sigmoid_routing=True, mtp="NemotronMtp"
    ),
    "Lfm2ForCausalLM": replace(_LFM2, model_type="lfm2"),
    "Lfm2MoeForCausalLM": replace(_LFM2, model_type="lfm2_moe"),
    "Lfm2VlForConditionalGeneration": replace(_LFM2, model_type="lfm2_vl"),
}
ENCODERS = {
    name: Family(name, "bert.Bert", ("gelu", *GELU), is_encoder=True) for name in ("bert", "roberta", "xlm-roberta")
}
"""By model type."""
_HUB_NAMES = {"KimiK25ForConditionalGeneration": "Kimi_K25ForConditionalGeneration"}


def find_architecture(raw: Fields) -> str | None:
    """As in Transformers, `model_type` decides. `architectures` serves where that is missing or is not one of these."""
    by_type = next((name for name, family in FAMILIES.items() if family.model_type == raw.get("model_type")), None)
    named = str((get(raw, "architectures", list, []) or [by_type])[0])
    named = _HUB_NAMES.get(named, named)
    return (by_type or named) if named in FAMILIES else None
