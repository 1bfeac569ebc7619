"""Tiny random checkpoints, saved by Transformers, with a real byte-level tokenizer."""

import copy
import functools
import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

BOS, EOS = 0, 1
VOCAB_SIZE = 300
MAX_LEN = 32768
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}assistant:"
)
_CORPUS = "the runner passes the baton to the next runner, and then the other runners stop and wait there by a gate"

_HEADS = {"head_dim": 24, "num_key_value_heads": 2, "intermediate_size": 100}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "norm_topk_prob": True}
_WINDOWS = {"sliding_window": 13, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA3 = _HEADS | _WINDOWS | {"query_pre_attn_scalar": 40, "final_logit_softcapping": 4.0}
_GEMMA4 = _HEADS | _WINDOWS | {"global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
_GEMMA4 |= {"final_logit_softcapping": 4.0, "hidden_size_per_layer_input": 0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40}
# As in the smallest ones: an embedding for each layer, and last layers that read earlier ones' KV.
GEMMA4_SMALL = {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 320, "attention_k_eq_v": False}
GEMMA4_SMALL |= {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SMALL |= {"layer_types": ["sliding_attention", *_WINDOWS["layer_types"] * 2]}
_DELTA = _HEADS | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12}
_DELTA |= {"linear_value_head_dim": 10, "layer_types": ["linear_attention", "full_attention"]}
_DELTA_EXPERTS = _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 36}
_ROUTED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_ROUTED |= {"routed_scaling_factor": 1.5, "intermediate_size": 100}
_LATENT = _ROUTED | {"num_key_value_heads": 6, "q_lora_rank": 28, "kv_lora_rank": 20, "qk_rope_head_dim": 8}
_LATENT |= {"qk_nope_head_dim": 12, "v_head_dim": 10, "first_k_dense_replace": 1}
# With few heads, scores of exactly 0 would tie, and Transformers breaks ties as it likes.
_INDEXED = _LATENT | {"index_topk": 12, "index_n_heads": 24, "index_head_dim": 12}
_MIXTRAL = _HEADS | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40}
_MAMBA2 = _HEADS | _ROUTED | {"mamba_num_heads": 4, "mamba_head_dim": 10, "n_groups": 2, "ssm_state_size": 12}
_MAMBA2 |= {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "num_hidden_layers": 4}
_MAMBA2 |= {"moe_shared_expert_intermediate_size": 36, "chunk_size": 16}
_CONV = {"num_key_value_heads": 2, "intermediate_size": 100, "layer_types": ["conv", "full_attention"]}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 60}
_VISION = {
    "Gemma3": _TOWER | {"image_size": 224},
    "Gemma4": _TOWER | {"num_key_value_heads": 2, "head_dim": 8},
    "Gemma4Unified": None,
    "Qwen3_5": _QWEN_TOWER,
    "Qwen3_5Moe": _QWEN_TOWER,
    "Qwen3VL": _QWEN_TOWER,
    "Qwen3VLMoe": _QWEN_TOWER,
    "Idefics3": _TOWER,
    "SmolVLM": _TOWER,
    "Lfm2Vl": _TOWER,
    "Kimi_K25": _TOWER,
}
TINY_FAMILIES = {
    "LlamaForCausalLM": _HEADS,
    "MistralForCausalLM": _HEADS | {"sliding_window": 13},
    "Qwen2ForCausalLM": _HEADS,
    "Qwen3ForCausalLM": _HEADS,
    "Qwen3MoeForCausalLM": _HEADS | _EXPERTS,
    "GPT2LMHeadModel": {"n_inner": 100, "max_position_embeddings": 256},
    "Qwen3NextForCausalLM": _DELTA_EXPERTS,
    "Qwen3_5ForCausalLM": _DELTA,
    "Qwen3_5MoeForCausalLM": _DELTA_EXPERTS,
    "Gemma3ForCausalLM": _GEMMA3,
    "Gemma4ForCausalLM": _GEMMA4 | GEMMA4_EXPERTS,
    "Gemma4UnifiedForCausalLM": _GEMMA4,
    "DeepseekV3ForCausalLM": _LATENT,
    "Glm4MoeLiteForCausalLM": _LATENT,
    "DeepseekV32ForCausalLM": _INDEXED,
    "GlmMoeDsaForCausalLM": _INDEXED | {"num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"]},
    "Glm4MoeForCausalLM": _HEADS | _ROUTED | {"attention_bias": True, "use_qk_norm": True},
    "MiniMaxM2ForCausalLM": _MIXTRAL | {"rotary_dim": 12},
    "MixtralForCausalLM": _MIXTRAL,
    "GptOssForCausalLM": _MIXTRAL | _WINDOWS | {"swiglu_limit": 2.0},
    "NemotronHForCausalLM": _MAMBA2,
    "Lfm2ForCausalLM": _CONV | {"block_multiple_of": 10},
    "Lfm2MoeForCausalLM": _CONV | _EXPERTS | {"num_dense_layers": 1},
}
_TEXT_MODELS = {"Lfm2Vl": "Lfm2", "Kimi_K25": "DeepseekV3", "Qwen3VL": "Qwen3", "Qwen3VLMoe": "Qwen3Moe"}
_TEXT_MODELS |= {"Idefics3": "Llama", "SmolVLM": "Llama"}
MULTIMODAL = [f"{name}ForConditionalGeneration" for name in _VISION]


def save_tiny_model(
    folder, architecture="LlamaForCausalLM", *, seed=0, dtype=torch.float32, shard_size="1GB", outer=None, **overrides
):
    """Sizes that are no multiple of a vector, and weights large enough that a wrong position changes the answer.

    `outer` has fields of a multimodal model's own config.
    """
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 60,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "max_position_embeddings": MAX_LEN,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "initializer_range": 0.2,
    }
    name = architecture.removesuffix("ForConditionalGeneration")
    settings |= TINY_FAMILIES[f"{_TEXT_MODELS.get(name, name)}ForCausalLM" if name in _VISION else name] | overrides
    if (kinds := settings.get("layer_types")) and len(kinds) != (count := settings["num_hidden_layers"]):
        settings["layer_types"] = (kinds * count)[-count:]
    for key in settings.keys() & {"layers_block_type", "indexer_types"}:
        settings[key] = (settings[key] * (count := settings["num_hidden_layers"]))[:count]
    if name in _VISION:
        settings = {"text_config": settings, "vision_config": _VISION[name], "initializer_range": 0.2}
        settings = copy.deepcopy(settings | (outer or {}))
    torch.manual_seed(seed)
    family = getattr(transformers, architecture)
    model = family(family.config_class(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start as ones and biases as zeros, which would hide mistakes
                parameter += 0.2 * torch.randn_like(parameter)
        for key, tensor in model.state_dict().items():
            if key.endswith("layer_scalar"):
                tensor.uniform_(0.7, 1.3)
            if key.endswith(("e_score_correction_bias", "expert_bias", "proj_bias")):
                tensor.normal_(0, 0.2)
            if key.endswith("A_log"):  # so that a state remembers tokens from blocks ago
                tensor.uniform_(-5, -1)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    _tokenizer().save_pretrained(folder)
    return folder


@functools.cache
def _tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    assert tokenizer.get_vocab_size() == VOCAB_SIZE
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def edit_json(path, **changes):
    """A value of `...` removes the key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def random_tokens(length, seed):
    return random.Random(seed).choices(range(2, VOCAB_SIZE), k=length)


def byte_tokens(tokenizer, text):
    """One token for each byte."""
    by_bytes = {tokenizer.token_bytes(token): token for token in range(VOCAB_SIZE)}
    return [by_bytes[bytes([byte])] for byte in text.encode()]


def forcing(tokens):
    """Parameters under which the model says up to five distinct tokens in order, if the prompt has none of them."""
    bias = {token: 100 - 17 * index for index, token in enumerate(tokens)}
    return {"logit_bias": bias, "repetition_penalty": 1000, "temperature": 0, "max_tokens": len(tokens)}
