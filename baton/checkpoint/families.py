"""How each family spells its config.json. What a file leaves out has Transformers' default for that family."""

from collections.abc import Callable
from dataclasses import replace

from baton.checkpoint.fields import Fields, get, get_list, get_optional, require_supported
from baton.checkpoint.model_config import WHOLE_CONTEXT, ExpertsConfig, ModelConfig
from baton.checkpoint.quantization import parse_quantization
from baton.checkpoint.rope_config import parse_rope
from baton.core.cache_spec import DTYPE_BYTES
from baton.core.errors import BatonError


def parse_model_config(raw: Fields) -> ModelConfig:
    architecture = (get(raw, "architectures", list, []) or [None])[0]
    require_supported("architecture", architecture, FAMILIES)
    config = FAMILIES[architecture](raw)
    require_supported("weight type", config.dtype, DTYPE_BYTES)
    if config.num_heads % config.num_kv_heads or config.head_dim % 2:
        raise BatonError("config.json: num_key_value_heads must divide num_attention_heads, and head_dim must be even.")
    return config


def _llama(raw: Fields) -> ModelConfig:
    require_supported("activation", get(raw, "hidden_act", str, "silu"), ["silu"])
    hidden_size, num_heads = get(raw, "hidden_size", int), get(raw, "num_attention_heads", int)
    max_len = get(raw, "max_position_embeddings", int, 2048)
    rope = parse_rope(raw, max_len)
    if rope.rope_type == "yarn":  # model cards say to add YaRN to the config, and leave its old limit standing
        max_len = max(max_len, int(rope.original_max_len * rope.factor))
    return ModelConfig(
        architecture=raw["architectures"][0],
        dtype=_dtype(raw),
        vocab_size=get(raw, "vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=get(raw, "intermediate_size", int),
        num_layers=get(raw, "num_hidden_layers", int),
        num_heads=num_heads,
        num_kv_heads=get(raw, "num_key_value_heads", int, num_heads),
        head_dim=get(raw, "head_dim", int, hidden_size // num_heads),
        max_len=max_len,
        norm_eps=get(raw, "rms_norm_eps", float, 1e-6),
        rope=rope,
        attention_bias=get(raw, "attention_bias", bool, False),
        mlp_bias=get(raw, "mlp_bias", bool, False),
        tied_embeddings=get(raw, "tie_word_embeddings", bool, False),
        fp8=parse_quantization(raw),
    )


def _mistral(raw: Fields) -> ModelConfig:
    raw = {"num_key_value_heads": 8, "max_position_embeddings": 131072} | raw
    return _with_window(_llama(raw), raw, first_layer=0)


def _qwen2(raw: Fields) -> ModelConfig:
    raw = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "max_window_layers": 28} | raw
    if not get(raw, "use_sliding_window", bool, False):
        return _llama(raw)
    return _with_window(_llama(raw), raw, first_layer=get_optional(raw, "max_window_layers", int) or 0)


def _qwen3(raw: Fields) -> ModelConfig:
    return _qwen2({"head_dim": 128} | raw)


def _qwen3_moe(raw: Fields) -> ModelConfig:
    # Here a window covers every layer, whatever these two fields say.
    config = _qwen2({"num_key_value_heads": 4} | raw | {"max_window_layers": 0, "layer_types": None})
    step, dense = get(raw, "decoder_sparse_step", int, 1), get_list(raw, "mlp_only_layers", int)
    experts = ExpertsConfig(
        count=get(raw, "num_experts", int, get(raw, "num_local_experts", int, 128)),
        active=get(raw, "num_experts_per_tok", int, 8),
        intermediate_size=get(raw, "moe_intermediate_size", int, 768),
        normalize=get(raw, "norm_topk_prob", bool, False),
        layers=tuple(layer for layer in range(step - 1, config.num_layers, step) if layer not in dense),
    )
    if experts.active > experts.count:
        raise BatonError(f"config.json: num_experts_per_tok is {experts.active}, of only {experts.count} experts.")
    return replace(config, experts=experts)


def _gpt2(raw: Fields) -> ModelConfig:
    activation = get(raw, "activation_function", str, "gelu_new")
    require_supported("activation", activation, ("gelu_new", "gelu_pytorch_tanh"))
    for key, usual in {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}.items():
        require_supported(f"setting {key} of", get(raw, key, bool, usual), [usual])
    hidden_size, num_heads = get(raw, "n_embd", int), get(raw, "n_head", int)
    if hidden_size % num_heads:
        raise BatonError("config.json: n_head must divide n_embd.")
    if parse_quantization(raw):
        raise BatonError("FP8 is not supported for GPT-2; choose a bfloat16, float16 or float32 checkpoint.")
    return ModelConfig(
        architecture=raw["architectures"][0],
        dtype=_dtype(raw),
        vocab_size=get(raw, "vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=get(raw, "n_inner", int, 4 * hidden_size),
        num_layers=get(raw, "n_layer", int),
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_dim=hidden_size // num_heads,
        max_len=get(raw, "n_positions", int, 1024),
        norm_eps=get(raw, "layer_norm_epsilon", float, 1e-5),
        rope=None,
        attention_bias=True,
        mlp_bias=True,
        tied_embeddings=get(raw, "tie_word_embeddings", bool, True),
        fp8=None,
        gated_mlp=False,
    )


def _dtype(raw: Fields) -> str:
    return str(get(raw, "dtype", str, get(raw, "torch_dtype", str, "float32")))


def _with_window(config: ModelConfig, raw: Fields, first_layer: int) -> ModelConfig:
    window = get_optional({"sliding_window": 4096} | raw, "sliding_window", int)
    layers = tuple(range(first_layer, config.num_layers))
    if kinds := get_list(raw, "layer_types", str):
        if len(kinds) != config.num_layers:
            raise BatonError(f"config.json: layer_types has {len(kinds)} entries for {config.num_layers} layers.")
        for kind in kinds:
            require_supported("layer type", kind, ("full_attention", "sliding_attention"))
        layers = tuple(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")
    return replace(config, sliding_window=min(window, WHOLE_CONTEXT), sliding_layers=layers) if window else config


FAMILIES: dict[str, Callable[[Fields], ModelConfig]] = {
    "LlamaForCausalLM": _llama,
    "MistralForCausalLM": _mistral,
    "Qwen2ForCausalLM": _qwen2,
    "Qwen3ForCausalLM": _qwen3,
    "Qwen3MoeForCausalLM": _qwen3_moe,
    "GPT2LMHeadModel": _gpt2,
}
