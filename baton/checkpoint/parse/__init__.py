"""From a config.json to a `ModelConfig`. A setting that changes the logits is honoured or refused."""

from contextlib import suppress

from baton.checkpoint.auto_config import read_settings
from baton.checkpoint.fields import Fields, first_key, get, get_list, require_supported, weight_dtype
from baton.checkpoint.model_config import AttentionConfig, ModelConfig
from baton.checkpoint.parse.long_tail import parse_long_tail
from baton.checkpoint.parse.mixers import parse_layers
from baton.checkpoint.parse.mlps import parse_experts, parse_mlp_sizes
from baton.checkpoint.quantization import is_mxfp4, parse_formats
from baton.checkpoint.registry import FAMILIES, find_architecture
from baton.checkpoint.rope_config import tidy_rope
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
    "mamba_hidden_act": ["silu"],
}
# The same for fields that only a checkpoint's own code reads, of families with sigmoid routing.
_USUAL_IN_OWN_CODE: dict[str, list[object]] = {
    "scoring_func": ["sigmoid"],
    "topk_method": ["noaux_tc"],
    "moe_layer_freq": [1],
    "qk_norm_type": ["per_layer"],
    "use_routing_bias": [True],
    "shared_intermediate_size": [0],
}


def parse_model_config(raw: Fields, model_impl: str = "auto") -> ModelConfig:
    architecture = find_architecture(raw)
    if model_impl == "vllm" and not architecture:
        raise BatonError("Baton has no family of its own for this architecture; leave out --model-impl vllm.")
    if model_impl == "transformers" or not architecture:
        return parse_long_tail(raw)
    try:
        return _parse_family(raw, architecture)
    except BatonError:
        if model_impl == "auto" and FAMILIES[architecture].falls_back:
            with suppress(BatonError):
                return parse_long_tail(raw)
        raise


def _parse_family(raw: Fields, architecture: str) -> ModelConfig:
    family, text = FAMILIES[architecture], get(raw, "text_config", dict, raw)
    mxfp4 = family.model_type == "gpt_oss" and is_mxfp4(raw)
    fp8, formats = (None, None) if mxfp4 else parse_formats(raw)
    _check_first(text)
    settings = read_settings(family.model_type, tidy_rope(raw))
    _require_usual(settings, _USUAL)
    _require_usual(text, _USUAL_IN_OWN_CODE if family.sigmoid_routing else {})
    if "index_topk" in settings:
        _require_usual(
            text, {"rope_interleave": [True], "indexer_rope_interleave": [family.model_type == "glm_moe_dsa"]}
        )
    activation = first_key(settings, "hidden_act", "hidden_activation", "activation_function", "mlp_hidden_act")
    require_supported("activation", get(settings, activation, str, "silu"), family.activations)
    dtype = weight_dtype(raw, get(text, "dtype", str, "bfloat16" if mxfp4 else "float32"))  # gpt-oss names none
    if (fp8 or formats) and (name := {"gpt2": "GPT-2", "gpt_oss": "gpt-oss"}.get(family.model_type)):
        what = formats.packing if formats else "FP8"
        raise BatonError(f"{what} is not supported for {name}; choose the checkpoint that its makers published.")

    hidden_size, layers = get(settings, "hidden_size", int), parse_layers(settings, family)
    attention = [layer for layer in layers if isinstance(layer, AttentionConfig)]
    if settings.get("hidden_size_per_layer_input") and settings["vocab_size_per_layer_input"] < settings["vocab_size"]:
        raise BatonError("config.json: a vocab_size_per_layer_input below vocab_size is not supported.")
    if not attention:
        raise BatonError("a model with no attention layer is not supported.")
    # Model cards say to add YaRN to the config, and leave its old limit standing.
    yarns = [each.rope for each in attention if each.rope and each.rope.rope_type == "yarn"]
    lengths = [get(settings, "max_position_embeddings", int), *(int(y.original_max_len * y.factor) for y in yarns)]
    experts = parse_experts(settings, family, len(layers), mxfp4=mxfp4)
    intermediate_size = get(settings, "intermediate_size", int, get(settings, "n_inner", int, 4 * hidden_size))
    return ModelConfig(
        architecture=architecture,
        family=family,
        dtype=dtype,
        vocab_size=get(settings, "vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_heads=get(settings, "num_attention_heads", int),
        layers=layers,
        mlp_sizes=parse_mlp_sizes(settings, family, layers, experts, intermediate_size),
        max_len=max(lengths),
        norm_eps=get(settings, first_key(settings, "rms_norm_eps", "layer_norm_epsilon", "norm_eps"), float),
        tied_embeddings=get(settings, "tie_word_embeddings", bool),
        fp8=fp8,
        experts=experts,
        settings=settings,
        mxfp4=mxfp4,
        formats=formats,
    )


def _require_usual(fields: Fields, usual_values: dict[str, list[object]]) -> None:
    for key, usual in usual_values.items():
        require_supported(f"setting {key} of", usual[0] if fields.get(key) is None else fields[key], usual)


def _check_first(text: Fields) -> None:
    """Before Transformers divides by a size, makes lists that long, or words the refusal less well."""
    sizes = {key: get(text, key, int) for key in _SIZES if key in text}
    if (
        max(sizes.get("num_hidden_layers", sizes.get("n_layer", 0)), len(get(text, "hybrid_override_pattern", str, "")))
        > MAX_LAYERS
    ):
        raise BatonError(f"config.json: a model may have up to {MAX_LAYERS} layers.")
    if sizes.get("n_embd", 0) % sizes.get("n_head", 1):
        raise BatonError("config.json: n_head must divide n_embd.")
    get_list(text, "mlp_only_layers", int)
    if (kinds := get_list(text, "layer_types", str)) and len(kinds) != sizes.get("num_hidden_layers", len(kinds)):
        raise BatonError(f"config.json: layer_types has {len(kinds)} entries for {sizes['num_hidden_layers']} layers.")
