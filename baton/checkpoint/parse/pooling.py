"""The configs of models that give embeddings or scores: encoders, and language models that pool."""

from dataclasses import replace

from baton.checkpoint.auto_config import read_settings
from baton.checkpoint.fields import Fields, get, get_count, require_supported, weight_dtype
from baton.checkpoint.model_config import WHOLE_CONTEXT, AttentionConfig, ModelConfig
from baton.checkpoint.parse import MAX_LAYERS, parse_model_config
from baton.checkpoint.pooling import FILES, PoolingConfig, Read, parse_pooling
from baton.checkpoint.registry import ENCODERS, FAMILIES
from baton.config.engine import ModelChoice
from baton.core.errors import BatonError

_ENCODER_HEADS = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")


def parse_with_pooling(raw: Fields, read: Read, choice: ModelChoice) -> ModelConfig:
    """Any model's config, with its pooling if it has any."""
    architecture, model_type = str((get(raw, "architectures", list, []) or [""])[0]), str(raw.get("model_type"))
    if model_type in ENCODERS and not raw.get("is_decoder"):
        if choice.runner == "generate" or choice.model_impl == "transformers":
            raise BatonError("an encoder generates no text, and runs in Baton's own code; leave out the flag for that.")
        config = _parse_encoder(raw, architecture or "BertModel")
        plain = PoolingConfig(task="embed", mode="cls", width=config.hidden_size)
        if architecture.endswith("ForSequenceClassification"):
            if len(get(raw, "id2label", dict, {})) != 1 and raw.get("num_labels") != 1:
                raise BatonError("a classifier with several labels is not supported; choose a reranker, which has one.")
            plain = replace(plain, task="score", width=1)
        pooling = parse_pooling(read, raw, plain, choice.pooler_config or {})
        return replace(config, pooling=pooling, max_len=min(config.max_len, pooling.max_len or config.max_len))

    is_asked = choice.runner == "pooling" or choice.convert == "embed" or bool(choice.pooler_config)
    # A checkpoint that was saved with no head names the bare model's class.
    is_bare = architecture.endswith("Model") and architecture not in FAMILIES
    if choice.runner == "generate" or not (is_asked or read(FILES[0], list)):
        return parse_model_config(raw, choice.model_impl)
    config = parse_model_config(raw | {"architectures": []} if is_bare else raw, choice.model_impl)
    generates = not (is_bare or choice.runner == "pooling")
    try:
        if not config.has_own_family:
            raise BatonError(f"{config.architecture} runs through Transformers' code, which gives no embeddings.")
        plain = PoolingConfig(task="embed", mode="lasttoken", width=config.hidden_size)
        pooling = parse_pooling(read, raw, plain, choice.pooler_config or {})
    except BatonError:
        if is_asked or not generates:
            raise
        return config
    return replace(config, pooling=pooling, generates=generates)


def _parse_encoder(raw: Fields, architecture: str) -> ModelConfig:
    family = ENCODERS[raw["model_type"]]
    if not architecture.endswith(_ENCODER_HEADS) or raw.get("quantization_config") or raw.get("auto_map"):
        raise BatonError(f"this {architecture:.60} is not supported; choose a plain embedding model or reranker.")
    require_supported("position_embedding_type", get(raw, "position_embedding_type", str, "absolute"), ["absolute"])
    settings = read_settings(family.model_type, raw)
    require_supported("activation", get(settings, "hidden_act", str), family.activations)
    hidden, heads, layers, inner, positions = (
        get(settings, key, int)
        for key in [
            "hidden_size",
            "num_attention_heads",
            "num_hidden_layers",
            "intermediate_size",
            "max_position_embeddings",
        ]
    )
    # RoBERTa counts positions from the one after its padding token's id.
    first = 0 if family.model_type == "bert" else get_count({"pad_token_id": 1} | raw, "pad_token_id") + 1
    if hidden % (2 * heads) or layers > MAX_LAYERS or positions <= first:
        raise BatonError("config.json: its heads, layers or positions do not make an encoder.")
    return ModelConfig(
        architecture=architecture,
        family=family,
        dtype=weight_dtype(raw, "float32"),
        vocab_size=get(settings, "vocab_size", int),
        hidden_size=hidden,
        intermediate_size=inner,
        num_heads=heads,
        layers=(AttentionConfig(heads, hidden // heads, WHOLE_CONTEXT, None),) * layers,
        mlp_sizes=(inner,) * layers,
        max_len=positions - first,
        norm_eps=get(settings, "layer_norm_eps", float),
        tied_embeddings=True,
        fp8=None,
        experts=None,
        settings=settings | {"first_position": first},
        generates=False,
    )
