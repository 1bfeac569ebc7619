"""A config.json as Transformers reads it, with each family's defaults filled in."""

import dataclasses
import hashlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from baton.checkpoint.fields import Fields, get
from baton.core.errors import BatonError
from baton.core.host.machine import cache_folder

# Transformers' models read these wherever they are given, though not every config class declares them.
_UNDECLARED = ("head_dim", "is_causal")
# Baton reads these itself, or they do not touch the logits. Transformers' checks of them would only refuse more.
_LEFT_OUT = {"model_type", "architectures", "dtype", "torch_dtype", "quantization_config", "auto_map", "num_labels"}
_LEFT_OUT |= {"vision_config", "audio_config", "bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id"}
_LEFT_OUT |= {"use_cache", "pretraining_tp", "initializer_range", "attention_dropout", "generator", "decoder"}
# A model cannot be built with a default token that its vocabulary lacks, and Transformers warns of the others.
_BUILT_WITH = {"bos_token_id", "eos_token_id", "pad_token_id"}
# These choose other code than the model's plain one, or more results.
_NOT_BUILT_WITH = {"attn_implementation", "experts_implementation", "fusion_config", "compression_config"}
_NOT_BUILT_WITH |= {"return_dict", "output_attentions", "output_hidden_states", "output_router_logits"}


def block_torch() -> None:
    """Transformers imports torch wherever it is installed, which costs seconds and hundreds of MiB."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def read_settings(model_type: str, raw: Fields) -> Fields:
    """The text model's fields. A key that the family does not have is left out, since Transformers ignores it."""
    return _remembered(_ask_transformers, model_type, raw)


def read_any_settings(model_type: str, raw: Fields) -> Fields:
    """The same for a model that runs Transformers' code, with its `text_type`. Empty for a type that it lacks."""
    return _remembered(_ask_about_any, model_type, raw)


def build_config(model_type: str, raw: Fields, *, with_tower: bool = False) -> Any:
    """Transformers' own config, from which it builds the model."""
    from transformers import CONFIG_MAPPING, AutoConfig

    def own_fields(fields: Fields, config_class: Any) -> Fields:
        accepted = _accepted(
            fields, config_class, _LEFT_OUT - _BUILT_WITH - ({"vision_config"} if with_tower else set())
        )
        return {key: value for key, value in accepted.items() if key not in _NOT_BUILT_WITH and key[:1] != "_"}

    with _refusing():
        fields = own_fields(json.loads(json.dumps(raw), object_hook=_untag_float), CONFIG_MAPPING[model_type])
        if text := fields.get("text_config"):
            named = text.get("model_type") if text.get("model_type") in CONFIG_MAPPING else model_type
            fields["text_config"] = own_fields(text, CONFIG_MAPPING[named])
            fields["text_config"] |= {"model_type": text["model_type"]} if "model_type" in text else {}
        return AutoConfig.for_model(model_type, **fields)


def _remembered(ask: Callable[[str, Fields], Fields], model_type: str, raw: Fields) -> Fields:
    """The answer is kept on disk, which spares every later worker the seconds that importing Transformers takes."""
    source = Path(__file__).read_text(encoding="utf-8")
    question = json.dumps([version("transformers"), source, ask.__name__, model_type, raw])
    memo = cache_folder("configs") / hashlib.sha256(question.encode()).hexdigest()
    with suppress(OSError, ValueError):
        return dict(json.loads(memo.read_bytes()))
    settings = json.dumps(ask(model_type, json.loads(json.dumps(raw), object_hook=_untag_float)))
    with suppress(OSError):
        memo.write_text(settings, encoding="utf-8")
    return dict(json.loads(settings))


def _untag_float(fields: Fields) -> Fields | float:
    """JSON has no infinity, so Transformers saves an object for it."""
    return math.inf if fields == {"__float__": "Infinity"} else fields


def _ask_transformers(model_type: str, raw: Fields) -> Fields:
    from transformers import CONFIG_MAPPING, AutoConfig

    if model_type == "mistral" and (raw.get("layer_types") or raw.get("model_type") == "ministral"):
        model_type = "ministral"  # as AutoConfig does
    elif (named := get(raw, "model_type", str, model_type)) != model_type and named in CONFIG_MAPPING:
        raise BatonError(f"the model type {named!r} is not supported, though its architecture has a supported name.")
    if text := get(raw, "text_config", dict, {}):
        usual = type(AutoConfig.for_model(model_type).get_text_config())
        if (named := get(text, "model_type", str, model_type)) not in (
            model_type,
            usual.model_type,
        ) and named in CONFIG_MAPPING:
            raise BatonError(f"a text model of the type {named!r} is not supported inside one of {model_type!r}.")
        raw["text_config"] = _accepted(text, usual)
        if raw.get("rope_scaling") or raw.get("rope_parameters"):
            raise BatonError("config.json: a multimodal model's rope settings belong in its text_config.")
    hidden_size, heads = raw.get("hidden_size", 0), raw.get("num_attention_heads", 1)
    if is_uneven := model_type == "llama" and hidden_size % heads:
        raw["hidden_size"] = hidden_size // heads * heads  # Transformers refuses it, though nothing needs it even
    with _refusing():
        settings = _text_settings(AutoConfig.for_model(model_type, **_accepted(raw, CONFIG_MAPPING[model_type])))
    return settings | {"hidden_size": hidden_size} if is_uneven else settings


def _ask_about_any(model_type: str, raw: Fields) -> Fields:
    from transformers import CONFIG_MAPPING

    if model_type not in CONFIG_MAPPING:
        return {}
    whole = build_config(model_type, raw)
    with _refusing():
        config, settings = whole.get_text_config(), _text_settings(whole)
        # Some configs work these out, and do not declare them.
        derived = ["num_hidden_layers", "num_key_value_heads", *["sliding_window"] * ("layer_types" in settings)]
        settings |= {name: getattr(config, name, None) for name in derived if name not in settings}
    return settings | {"text_type": config.model_type, "is_encoder_decoder": whole.is_encoder_decoder}


def _text_settings(whole: Any) -> Fields:
    config = whole.get_text_config()
    if hasattr(config, "rope_parameters"):  # as building a model does, which takes in rope fields that lie outside
        config.standardize_rope_params()
    given = config.to_dict()
    # Some families name the same size otherwise, and say so in `attribute_map`.
    names = [*(field.name for field in dataclasses.fields(config)), *config.attribute_map, *_UNDECLARED]
    return {name: given.get(name, given.get(config.attribute_map.get(name, name))) for name in names} | {
        "tie_word_embeddings": any(getattr(each, "tie_word_embeddings", False) for each in (config, whole)),
        "per_layer_config": {int(layer): fields for layer, fields in given.get("per_layer_config", {}).items()},
        "is_multimodal": whole is not config,
    }


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each config class raises what it likes
        raise BatonError(f"Transformers refuses config.json: {' '.join(str(error).split()):.300}") from error


def _accepted(raw: Fields, config_class: Any, left_out: set[str] = _LEFT_OUT) -> Fields:
    """Transformers checks types strictly, but files that people edit have 1 for 1.0, and null for a default."""
    fields = {key: value for key, value in raw.items() if key not in left_out}
    for field in dataclasses.fields(config_class):
        if field.name in fields and fields[field.name] is None and "None" not in str(field.type):
            del fields[field.name]
        elif type(fields.get(field.name)) is int and field.type in (float, "float"):
            fields[field.name] = get(fields, field.name, float) if fields[field.name] else 0.0
    return fields
