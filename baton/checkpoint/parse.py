"""From a config.json to a `ModelConfig`. A setting that changes the logits is honoured or refused."""

from baton.checkpoint.auto_config import read_settings
from baton.checkpoint.fields import Fields, get, get_list, get_optional, require_supported
from baton.checkpoint.model_config import WHOLE_CONTEXT, AttentionConfig, ExpertsConfig, ModelConfig
from baton.checkpoint.quantization import parse_quantization
from baton.checkpoint.registry import FAMILIES, Family, find_architecture
from baton.checkpoint.rope_config import parse_rope, tidy_rope
from baton.core.cache_spec import RecurrentSpec
from baton.core.errors import BatonError

MAX_LAYERS = 4096
_SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
_SIZES += ["n_embd", "n_layer", "n_head"]
# Any other value is refused.
_USUAL: dict[str, list[object]] = {
    "is_causal": [True],
    "use_bidirectional_attention": [False, "vision"],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
}


def parse_model_config(raw: Fields) -> ModelConfig:
    architecture, text = find_architecture(raw), get(raw, "text_config", dict, raw)
    family, fp8 = FAMILIES[architecture], parse_quantization(raw) or parse_quantization(text)
    _check_first(text)
    settings = read_settings(family.model_type, tidy_rope(raw))
    for key, usual in _USUAL.items():
        require_supported(f"setting {key} of", usual[0] if settings.get(key) is None else settings[key], usual)
    activation = _first(settings, "hidden_act", "hidden_activation", "activation_function")
    require_supported("activation", get(settings, activation, str), family.activations)
    dtype = get(raw, "dtype", str, get(raw, "torch_dtype", str, get(text, "dtype", str, "float32")))
    require_supported("weight type", dtype, ("float32", "float16", "bfloat16"))
    if fp8 and "rope_parameters" not in settings:
        raise BatonError("FP8 is not supported for GPT-2; choose a bfloat16, float16 or float32 checkpoint.")

    hidden_size, layers = get(settings, "hidden_size", int), _layers(settings, family)
    attention = [layer for layer in layers if isinstance(layer, AttentionConfig)]
    if settings.get("hidden_size_per_layer_input") and settings["vocab_size_per_layer_input"] < settings["vocab_size"]:
        raise BatonError("config.json: a vocab_size_per_layer_input below vocab_size is not supported.")
    if not attention:
        raise BatonError("a model with no attention layer is not supported.")
    # Model cards say to add YaRN to the config, and leave its old limit standing.
    yarns = [each.rope for each in attention if each.rope and each.rope.rope_type == "yarn"]
    lengths = [get(settings, "max_position_embeddings", int), *(int(y.original_max_len * y.factor) for y in yarns)]
    return ModelConfig(
        architecture=architecture,
        dtype=dtype,
        vocab_size=get(settings, "vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=get(settings, "intermediate_size", int, get(settings, "n_inner", int, 4 * hidden_size)),
        num_heads=get(settings, "num_attention_heads", int),
        layers=layers,
        max_len=max(lengths),
        norm_eps=get(settings, _first(settings, "rms_norm_eps", "layer_norm_epsilon"), float),
        tied_embeddings=get(settings, "tie_word_embeddings", bool),
        fp8=fp8,
        experts=_experts(settings, len(layers)),
        settings=settings,
    )


def _first(settings: Fields, *keys: str) -> str:
    return next((key for key in keys if key in settings), keys[0])


def _check_first(text: Fields) -> None:
    """Before Transformers divides by a size, makes lists that long, or words the refusal less well."""
    sizes = {key: get(text, key, int) for key in _SIZES if key in text}
    if sizes.get("num_hidden_layers", sizes.get("n_layer", 0)) > MAX_LAYERS:
        raise BatonError(f"config.json: a model may have up to {MAX_LAYERS} layers.")
    if sizes.get("n_embd", 0) % sizes.get("n_head", 1):
        raise BatonError("config.json: n_head must divide n_embd.")
    get_list(text, "mlp_only_layers", int)
    if (kinds := get_list(text, "layer_types", str)) and len(kinds) != sizes.get("num_hidden_layers", len(kinds)):
        raise BatonError(f"config.json: layer_types has {len(kinds)} entries for {sizes['num_hidden_layers']} layers.")


def _layers(settings: Fields, family: Family) -> tuple[AttentionConfig | RecurrentSpec, ...]:
    count, window = get(settings, "num_hidden_layers", int), get_optional(settings, "sliding_window", int)
    kinds = get_list(settings, "layer_types", str) or ["sliding_attention" if window else "full_attention"] * count
    other_kind = "linear_attention" if "linear_key_head_dim" in settings else "sliding_attention"
    # The last layers may keep no KV, and read that of the last earlier layer of their kind.
    first_shared = count - (get_optional(settings, "num_kv_shared_layers", int) or 0)
    sources = {kind: index for index, kind in enumerate(kinds[: max(0, first_shared)])}
    layers: list[AttentionConfig | RecurrentSpec] = []
    for index, kind in enumerate(kinds):
        require_supported("layer type", kind, ("full_attention", other_kind))
        if kind not in sources:
            raise BatonError(f"config.json: num_kv_shared_layers leaves no {kind} layer with KV of its own.")
        if kind == "linear_attention":
            layers.append(_recurrent(settings))
        else:
            source = sources[kind] if index >= first_shared else None
            layers.append(_attention(settings, family, index, kind, source))
    return tuple(layers)


def _attention(settings: Fields, family: Family, index: int, kind: str, source: int | None) -> AttentionConfig:
    own = settings["per_layer_config"].get(str(index), {})
    for key in own:  # only Gemma 4 reads any, and only these
        if key not in ("head_dim", "num_key_value_heads") or "attention_k_eq_v" not in settings:
            raise BatonError(f"config.json: a {key} for each layer (per_layer_config) is not supported.")
    settings, heads = settings | own, get(settings, "num_attention_heads", int)
    kv_heads = get(settings, "num_key_value_heads", int, heads)
    head_dim = get(settings, "head_dim", int, settings["hidden_size"] // heads)
    if heads % kv_heads or head_dim % 2:
        raise BatonError("config.json: num_key_value_heads must divide num_attention_heads, and head_dim must be even.")
    window = get_optional(settings, "sliding_window", int) if kind == "sliding_attention" else None
    rope = parse_rope(settings, kind, partial=family.partial_rotary) if "rope_parameters" in settings else None
    if rope and (rope.width(head_dim) % 2 or not rope.width(head_dim)):
        raise BatonError("config.json: partial_rotary_factor must leave an even part of a head to turn.")
    return AttentionConfig(kv_heads, head_dim, min(window or WHOLE_CONTEXT, WHOLE_CONTEXT), rope, source)


def _recurrent(settings: Fields) -> RecurrentSpec:
    names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    spec = RecurrentSpec(*(get(settings, f"linear_{name}", int) for name in names))
    if spec.value_heads % spec.key_heads or spec.conv_width < 2:
        raise BatonError(
            "config.json: linear_num_key_heads must divide linear_num_value_heads, and linear_conv_kernel_dim must be "
            "2 or more."
        )
    return spec


def _experts(settings: Fields, num_layers: int) -> ExpertsConfig | None:
    count = get_optional(settings, "num_experts", int)
    if not count or settings.get("enable_moe_block") is False:
        return None
    step, dense = get(settings, "decoder_sparse_step", int, 1), get_list(settings, "mlp_only_layers", int)
    experts = ExpertsConfig(
        count=count,
        active=get(settings, _first(settings, "num_experts_per_tok", "top_k_experts"), int),
        intermediate_size=get(settings, "moe_intermediate_size", int),
        normalize=get(settings, "norm_topk_prob", bool, True),
        layers=tuple(layer for layer in range(step - 1, num_layers, step) if layer not in dense),
    )
    if experts.active > experts.count:
        raise BatonError(f"config.json: num_experts_per_tok is {experts.active}, of only {experts.count} experts.")
    return experts
