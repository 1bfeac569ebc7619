"""The architectures that Baton serves. It names their code without importing it, so that it needs no torch."""

from dataclasses import dataclass

from baton.checkpoint.fields import Fields, get, require_supported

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


FAMILIES = {
    "LlamaForCausalLM": Family("llama", "llama.Llama"),
    "MistralForCausalLM": Family("mistral", "llama.Llama"),
    "Qwen2ForCausalLM": Family("qwen2", "qwen2.Qwen2"),
    "Qwen3ForCausalLM": Family("qwen3", "qwen3.Qwen3"),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", "qwen3.Qwen3"),
    "Qwen3NextForCausalLM": Family("qwen3_next", "qwen3_next.Qwen3Next", SILU, True, True),
    "Qwen3_5ForCausalLM": Family("qwen3_5_text", "qwen3_5.Qwen3_5", SILU, True, True),
    "Qwen3_5ForConditionalGeneration": Family("qwen3_5", "qwen3_5.Qwen3_5", SILU, True, True),
    "Qwen3_5MoeForCausalLM": Family("qwen3_5_moe_text", "qwen3_5.Qwen3_5", SILU, True, True),
    "Qwen3_5MoeForConditionalGeneration": Family("qwen3_5_moe", "qwen3_5.Qwen3_5", SILU, True, True),
    "Gemma3ForCausalLM": Family("gemma3_text", "gemma3.Gemma3", GELU, fits_float16=False),
    "Gemma3ForConditionalGeneration": Family("gemma3", "gemma3.Gemma3", GELU, fits_float16=False),
    "Gemma4ForCausalLM": Family("gemma4_text", "gemma4.Gemma4", GELU),
    "Gemma4ForConditionalGeneration": Family("gemma4", "gemma4.Gemma4", GELU),
    "Gemma4UnifiedForCausalLM": Family("gemma4_unified_text", "gemma4.Gemma4", GELU),
    "Gemma4UnifiedForConditionalGeneration": Family("gemma4_unified", "gemma4.Gemma4", GELU),
    "GPT2LMHeadModel": Family("gpt2", "gpt2.Gpt2", GELU),
}


def find_architecture(raw: Fields) -> str:
    """As in Transformers, `model_type` decides. `architectures` serves where that is missing or is not one of these."""
    by_type = next((name for name, family in FAMILIES.items() if family.model_type == raw.get("model_type")), None)
    named = (get(raw, "architectures", list, []) or [by_type])[0]
    require_supported("architecture", named, FAMILIES)
    return str(by_type or named)
