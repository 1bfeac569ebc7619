"""What mixes tokens in each layer: attention, latent attention or a recurrent state."""

import math

from baton.checkpoint.fields import Fields, get, get_count, get_list, get_optional, require_supported
from baton.checkpoint.model_config import WHOLE_CONTEXT, AttentionConfig, LatentConfig, LayerConfig
from baton.checkpoint.registry import Family
from baton.checkpoint.rope_config import parse_rope
from baton.core.cache_spec import LatentSpec, RecurrentSpec
from baton.core.errors import BatonError

_LAYER_TYPES = {
    None: ("full_attention", "sliding_attention"),
    "delta_net": ("full_attention", "linear_attention"),
    "mamba2": ("full_attention", "linear_attention", "mlp", "moe"),
    "short_conv": ("full_attention", "conv"),
}


def parse_layers(settings: Fields, family: Family) -> tuple[LayerConfig, ...]:
    kinds, window = get_list(settings, "layer_types", str), get_optional(settings, "sliding_window", int)
    kinds = kinds or ["sliding_attention" if window else "full_attention"] * get(settings, "num_hidden_layers", int)
    if "kv_lora_rank" in settings:
        return tuple(_latent(settings, index, kind) for index, kind in enumerate(kinds))
    # The last layers may keep no KV, and read that of the last earlier layer of their kind.
    first_shared = len(kinds) - get_count(settings, "num_kv_shared_layers")
    sources = {kind: index for index, kind in enumerate(kinds[: max(0, first_shared)])}
    layers: list[LayerConfig] = []
    for index, kind in enumerate(kinds):
        require_supported("layer type", kind, _LAYER_TYPES[family.mixer])
        if kind not in sources:
            raise BatonError(f"config.json: num_kv_shared_layers leaves no {kind} layer with KV of its own.")
        if kind in _LAYER_TYPES[None]:
            layers.append(_attention(settings, family, index, kind, sources[kind] if index >= first_shared else None))
        else:
            layers.append(None if kind in ("mlp", "moe") else _recurrent(settings, family))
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


def _latent(settings: Fields, index: int, kind: str) -> AttentionConfig:
    top_k = get(settings, "index_topk", int) if "index_topk" in settings else 0
    kind = "indexed_attention" if kind == "deepseek_sparse_attention" else kind  # as an older Transformers calls it
    require_supported("layer type", kind, ["indexed_attention" if top_k else "full_attention"])
    if settings["per_layer_config"]:
        raise BatonError("config.json: sizes for each layer (per_layer_config) are not supported.")
    indexers = get_list(settings, "indexer_types", str) or ["full"] * (index + 1)
    require_supported("indexer type", (indexers[index:] or [None])[0], ["full", "shared"] if index else ["full"])
    has_indexer = bool(top_k) and indexers[index] == "full"
    index_dim, index_heads = (
        get(settings, f"index_{key}", int) if has_indexer else 0 for key in ("head_dim", "n_heads")
    )
    spec = LatentSpec(get(settings, "kv_lora_rank", int), get(settings, "qk_rope_head_dim", int), index_dim)
    if spec.rope_dim % 2 or 0 < index_dim < spec.rope_dim:
        raise BatonError("config.json: qk_rope_head_dim must be even, and not above index_head_dim.")
    q_rank = (get if top_k else get_optional)(settings, "q_lora_rank", int)
    sizes = get(settings, "qk_nope_head_dim", int), get(settings, "v_head_dim", int)
    latent, rope = LatentConfig(spec, q_rank, *sizes, top_k, index_heads), parse_rope(settings, kind, partial=False)
    return AttentionConfig(1, spec.rope_dim, WHOLE_CONTEXT, rope, latent=latent)


def _recurrent(settings: Fields, family: Family) -> RecurrentSpec:
    if family.mixer == "short_conv":  # its channels are independent, and have heads only so that ranks can split them
        channels, width = settings["hidden_size"], get(settings, "conv_L_cache", int)
        heads = math.gcd(channels, get(settings, "num_attention_heads", int))
        if width < 2:
            raise BatonError("config.json: conv_L_cache must be 2 or more.")
        return RecurrentSpec(heads, heads, 0, channels // heads, width)
    names = ["n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim", "conv_kernel"]
    if family.mixer == "delta_net":
        names = ["num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"]
        names = [f"linear_{name}" for name in names]
    elif len(limit := get(settings, "time_step_limit", list)) != 2 or not 0 <= limit[0] <= limit[1]:
        raise BatonError(f"config.json: time_step_limit must be a low and a high bound, not {limit!r:.60}.")
    spec = RecurrentSpec(*(get(settings, name, int) for name in names))
    if spec.value_heads % spec.key_heads or spec.conv_width < 2:
        raise BatonError(f"config.json: {names[0]} must divide {names[1]}, and {names[4]} must be 2 or more.")
    return spec
