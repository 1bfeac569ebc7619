"""The caches and sizes of a model that runs Transformers' code. Each step checks the caches against that code."""

from baton.checkpoint.experts_config import ExpertsConfig
from baton.checkpoint.fields import Fields, get, get_count, get_list, get_optional
from baton.checkpoint.model_config import WHOLE_CONTEXT, AttentionConfig
from baton.core.errors import BatonError


def attention_layers(settings: Fields) -> tuple[AttentionConfig, ...]:
    """One for each time that the model attends."""
    count, window = get(settings, "num_hidden_layers", int), get_optional(settings, "sliding_window", int)
    kinds = get_list(settings, "layer_types", str) or ["sliding_attention" if window else "full_attention"] * count
    if len(kinds) != count:
        raise BatonError(f"config.json: layer_types has {len(kinds)} entries for {count} layers.")
    layers = [_attention(settings | settings["per_layer_config"].get(str(n), {}), kind) for n, kind in enumerate(kinds)]
    return tuple(layer for layer in layers for _ in range(2 if settings["text_type"] == "diffllama" else 1))


def _attention(settings: Fields, kind: str) -> AttentionConfig:
    text_type, slides = settings["text_type"], kind == "sliding_attention"
    heads = count_heads(settings)
    kv_heads = get(settings, "num_key_value_heads", int, heads)
    head_dim = get(settings, "head_dim", int, get(settings, "hidden_size", int) // heads)
    if "kv_lora_rank" in settings:  # Transformers expands the latent before it attends
        kv_heads, head_dim = heads, get(settings, "qk_nope_head_dim", int) + get(settings, "qk_rope_head_dim", int)
    elif text_type == "jetmoe":
        kv_heads = heads
    elif text_type == "mimo_v2_flash" and slides:
        kv_heads *= 2
    head_dim = max(head_dim, get_count(settings, "v_head_dim"))  # the narrower of keys and values is padded
    if heads % kv_heads or head_dim % 2:
        raise BatonError("config.json: num_key_value_heads must divide num_attention_heads, and head_dim must be even.")
    window = get(settings, "sliding_window", int) if slides else WHOLE_CONTEXT
    return AttentionConfig(kv_heads, head_dim, min(window, WHOLE_CONTEXT), rope=None)


def count_heads(settings: Fields) -> int:
    if settings["text_type"] == "jetmoe":  # each of a token's experts has its own
        return int(get(settings, "num_key_value_heads", int) * get(settings, "num_experts_per_tok", int))
    return int(get(settings, "num_attention_heads", int))


def dense_size(settings: Fields) -> int:
    """Of an MLP. It and the rest of this file only plan memory, and never touch the logits."""
    return _size(settings, "intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner") or 4 * settings["hidden_size"]


def experts_of(settings: Fields) -> ExpertsConfig | None:
    settings = settings | (settings.get("ffn_config") or {})
    count = _size(settings, "n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
    active = _size(settings, "num_experts_per_tok", "moe_topk", "moe_top_k")
    size = _size(settings, "moe_intermediate_size") or dense_size(settings)
    layers = _layers_with_experts(settings)
    if not (count and active and layers):
        return None
    if active > count:
        raise BatonError(f"config.json: num_experts_per_tok is {active}, of only {count} experts.")
    return ExpertsConfig(count, active, settings["hidden_size"], size, "silu", True, None, layers)


def mlp_sizes(settings: Fields, experts: ExpertsConfig | None, gated: bool) -> tuple[int, ...]:
    """An MLP without a gate counts as a smaller one with a gate."""
    dense, layers = dense_size(settings) * (2 + gated) // 3, range(settings["num_hidden_layers"])
    if not experts:
        return (dense,) * len(layers)
    shared = _size(settings, "shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim")
    count = _size(settings, "n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    count = count or settings["text_type"] == "hunyuan_v1_moe"
    return tuple((shared or count * experts.intermediate_size) if n in experts.layers else dense for n in layers)


def _layers_with_experts(settings: Fields) -> tuple[int, ...]:
    if kinds := get_list(settings, "mlp_layer_types", str):
        return tuple(layer for layer, kind in enumerate(kinds) if kind != "dense")
    first = _size(settings, "first_k_dense_replace", "num_dense_layers", "num_dense_blocks", "moe_layer_start_index")
    step, dense = _size(settings, "decoder_sparse_step") or 1, get_list(settings, "mlp_only_layers", int)
    return tuple(n for n in range(first + step - 1, settings["num_hidden_layers"], step) if n not in dense)


def _size(settings: Fields, *keys: str) -> int:
    """Under the first of these names that has one. Of a list, the first is a text token's, or a typical layer's."""
    given = (each[0] if isinstance(each := settings.get(key), list) and each else each for key in keys)
    return next((each for each in given if type(each) is int and each > 0), 0)
