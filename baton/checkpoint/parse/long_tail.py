"""An architecture with no family of its own: whether Transformers' code gets it right over paged attention."""

import logging
from importlib.metadata import version

from baton.checkpoint.auto_config import read_any_settings
from baton.checkpoint.fields import Fields, first_key, get, weight_dtype
from baton.checkpoint.model_config import ModelConfig
from baton.checkpoint.parse.long_tail_models import LONG_TAIL, TEXT_MODELS, refusal
from baton.checkpoint.parse.long_tail_shapes import attention_layers, count_heads, dense_size, experts_of, mlp_sizes
from baton.checkpoint.quantization import parse_quantization
from baton.checkpoint.registry import Family, find_architecture
from baton.core.errors import BatonError

log = logging.getLogger(__name__)

_MAX_LAYERS = 4096
_NOT_TESTED = "Baton has no family for it, and has not verified Transformers' code for it over paged attention"
_PLAIN_LAYERS = ("full_attention", "sliding_attention")
# What a setting tells of a model, where its layer types tell nothing.
_OBSTACLES = {
    "is_encoder_decoder": "it has an encoder",
    "alibi": "it has ALiBi",
    "index_topk": "it has a sparse indexer",
    "state_size": "it has recurrent layers",
    "lru_width": "it has recurrent layers",
    "add_cross_attention": "it has cross-attention",
    "attn_temperature_tuning": "it scales queries by their place in a step",
}
_WITH_ALIBI = ("bloom", "mpt")
# Text models that exist only inside their multimodal model, and have its type with `_text` unless they are here.
_INNER_TYPES = {"step3p7": "step3p5", "glm46v": "glm4v_text", "glmga": "glm4v_text"}
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3_text", "glm4", "glm4v_text", "gpt_oss", "vaultgemma")
# Their large matrices are stored transposed, or are not in modules that kernels replace.
_WITHOUT_FP8 = ("aria_text", "dbrx", "gpt2", "gpt_oss", "jetmoe", "qwen3_vl_moe_text")
_WITHOUT_GATES = {"arcee", "apertus", "biogpt", "codegen", "falcon", "gpt_bigcode", "gpt_neox", "gptj", "jais2"}
_WITHOUT_GATES |= {"nanochat", "nemotron", "opt", "persimmon", "phi", "starcoder2"}


def parse_long_tail(raw: Fields) -> ModelConfig:
    architecture, model_type = _identify(raw)
    text = get(raw, "text_config", dict, raw)
    if get(text, first_key(text, "num_hidden_layers", "n_layer", "n_layers"), int, 1) > _MAX_LAYERS:
        raise BatonError(f"config.json: a model may have up to {_MAX_LAYERS} layers.")
    if get(raw, "use_long_rope", bool, False):
        raw = _with_long_rope(raw)
    try:
        settings = read_any_settings(model_type, raw)
    except BatonError as error:
        if model_type in LONG_TAIL:
            raise
        raise refusal(architecture, _NOT_TESTED) from error
    if reason := _obstacle(architecture, model_type, settings):
        advice = "; leave out --model-impl transformers" if find_architecture(raw) else ""
        raise refusal(architecture, reason + advice)

    text_type, fp8 = settings["text_type"], parse_quantization(raw) or parse_quantization(text)
    if fp8 and text_type in _WITHOUT_FP8:
        raise BatonError(f"FP8 is not supported for {architecture}; choose a checkpoint in 16 bits.")
    dtype = weight_dtype(raw, get(text, "dtype", str, "float32"))
    layers, experts = attention_layers(settings), experts_of(settings)
    code = "transformers_backend.model.TransformersModel"
    return ModelConfig(
        architecture=LONG_TAIL[model_type],
        # Transformers' code may read values on the host, which a graph cannot.
        family=Family(model_type, code, fits_float16=text_type not in _OVERFLOW_FLOAT16, graphs=False, splits=False),
        dtype=dtype,
        vocab_size=get(settings, "vocab_size", int),
        hidden_size=get(settings, "hidden_size", int),
        intermediate_size=dense_size(settings),
        num_heads=count_heads(settings),
        layers=layers,
        mlp_sizes=mlp_sizes(settings, experts, gated=text_type not in _WITHOUT_GATES),
        max_len=_max_len(settings),
        norm_eps=1e-5,  # only for the trial of a GPU's kernels, since the norms are Transformers'
        tied_embeddings=get(settings, "tie_word_embeddings", bool),
        fp8=fp8,
        experts=experts,
        settings=settings | {"transformers_config": raw},
    )


def _identify(raw: Fields) -> tuple[str, str]:
    """As in Transformers, `model_type` decides. `architectures` serves where that is missing."""
    named = next(iter(get(raw, "architectures", list, [])), None)
    model_type = get(raw, "model_type", str, next((key for key, name in LONG_TAIL.items() if name == named), ""))
    if not (named or model_type):
        raise BatonError("config.json has no model_type or architectures; download the model again.")
    if model_type == "mistral" and raw.get("layer_types"):  # as AutoConfig does
        model_type = "ministral"
    return str(named or LONG_TAIL.get(model_type, model_type)), model_type


def _obstacle(architecture: str, model_type: str, settings: Fields) -> str | None:
    if not model_type:
        return "config.json has no model_type"
    if not settings:
        release = ".".join(version("transformers").split(".")[:2])
        return f"Transformers {release} has no model type {model_type!r:.60}, and Baton runs no code from a checkpoint"
    kinds, text_type = settings.get("layer_types") or [], settings["text_type"]
    if others := sorted({str(kind) for kind in kinds} - {*_PLAIN_LAYERS, "mlp", "moe"}):
        return f"it has {' and '.join(others)} layers"
    given = settings | {"alibi": settings.get("alibi") or model_type in _WITH_ALIBI}
    if reason := next((reason for key, reason in _OBSTACLES.items() if given.get(key)), None):
        return reason
    if settings.get("is_causal") is False or settings.get("use_bidirectional_attention"):
        return "its attention is not causal"
    if model_type not in LONG_TAIL or not set(kinds) <= set(_PLAIN_LAYERS):
        return _NOT_TESTED
    if architecture not in LONG_TAIL.values():
        return f"of the model type {model_type!r}, Baton serves only {LONG_TAIL[model_type]}"
    if text_type not in (*TEXT_MODELS, _INNER_TYPES.get(model_type, f"{model_type}_text")):
        return f"its text model has the type {text_type!r}"
    return None


def _ropes(settings: Fields) -> list[Fields]:
    """One for the model, or one for each kind of layer."""
    rope = get(settings, "rope_parameters", dict, {})
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]


def _max_len(settings: Fields) -> int:
    """Past it, dynamic rope and longrope would follow a step's longest sequence, and change keys that are cached."""
    stated = int(get(settings, "max_position_embeddings", int))
    limits, stretched = [], [stated]
    for rope in _ropes(settings):
        kind, original = rope.get("rope_type"), get(rope, "original_max_position_embeddings", int, stated)
        if kind == "yarn":  # model cards say to add it, and leave the old limit standing
            stretched.append(int(original * get(rope, "factor", float, 1.0)))
        elif kind == "dynamic":
            limits.append(stated)
        elif kind == "longrope" and original < stated and rope != _always_long(rope):
            limits.append(original)
            log.warning(
                "This model changes its rope past %d tokens, so that is its limit. For up to %d, with the long rope at "
                """every length as in vLLM, pass --hf-overrides '{"use_long_rope": true}'.""",
                original,
                stated,
            )
    return min([max(stretched), *limits])


def _always_long(rope: Fields) -> Fields:
    return rope | {key.replace("long", "short"): rope[key] for key in ("long_factor", "long_mscale") if key in rope}


def _with_long_rope(raw: Fields) -> Fields:
    ropes = {
        key: _always_long(rope) for key in ("rope_scaling", "rope_parameters") if (rope := get(raw, key, dict, {}))
    }
    return raw | ropes | ({"text_config": _with_long_rope(text)} if (text := get(raw, "text_config", dict, {})) else {})
