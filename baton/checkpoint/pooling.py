"""How a model's hidden states become an embedding or a score, as its sentence-transformers files say."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from baton.checkpoint.fields import Fields, require_supported
from baton.core.errors import BatonError

FILES = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "*_Pooling/config.json"]
MODES = ("cls", "mean", "max", "lasttoken")
_OLDER_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_ACTIVATIONS = {"Sigmoid": True, "Identity": False}

Read = Callable[[str, type], Any]
"""One of the checkpoint's JSON files, which holds this type. It is empty if there is no such file."""


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    task: Literal["embed", "score"]
    mode: str
    width: int
    """Of the result."""
    use_activation: bool = True
    """An embedding is scaled to a length of 1, and a score goes through a sigmoid."""
    max_len: int | None = None
    lower_case: bool = False
    prompt: str = ""
    """What goes before each text."""
    message_format: str | None = None
    """If a text goes through the chat template, as a user's message: whether its content is flat or structured."""


def parse_pooling(read: Read, raw: Fields, plain: PoolingConfig, overrides: Fields) -> PoolingConfig:
    """`plain` holds where the files are silent. `overrides` are --pooler-config."""
    text, whole = (read(name, dict) for name in FILES[1:3])
    limit = text.get("max_seq_length") or read("tokenizer_config.json", dict).get("model_max_length")
    if not (limit is None or (type(limit) in (int, float) and limit >= 1)):
        raise BatonError(f"{FILES[1]}: max_seq_length must be a positive number, not {limit!r:.40}.")
    config = replace(plain, max_len=limit and int(min(limit, 2**31)), lower_case=text.get("do_lower_case") is True)
    if text.get("processing_kwargs"):
        raise BatonError(f"{FILES[1]}: processing_kwargs are not supported.")
    if isinstance(modalities := text.get("modality_config"), dict) and "message" in modalities:
        form = modalities["message"].get("format") if isinstance(modalities["message"], dict) else None
        require_supported("message format", form, ("flat", "structured") if plain.task == "embed" else ["none"])
        config = replace(config, message_format=form)
    modules = _modules(read(FILES[0], list))
    if whole.get("truncate_dim") or (plain.task == "score" and _default_prompt(whole)):
        what = "truncate_dim" if whole.get("truncate_dim") else "a reranker's default_prompt_name"
        raise BatonError(f"{FILES[2]}: {what} is not supported; remove it, and let requests say it.")
    if plain.task == "score":
        config = replace(config, use_activation=_has_sigmoid(raw, whole))
    elif modules:
        if "Pooling" not in modules:
            raise BatonError(f"{FILES[0]} has no Pooling module; download the model again.")
        if not (pooling := read(name := f"{modules['Pooling']}/config.json", dict)):
            raise BatonError(f"the model has no {name}, which {FILES[0]} names; download it again.")
        prompt = _default_prompt(whole)
        if prompt and pooling.get("include_prompt") is False:
            raise BatonError(f"{name}: include_prompt false is not supported with a default prompt.")
        config = replace(config, mode=_mode(pooling), use_activation="Normalize" in modules, prompt=prompt)
    return _override(config, overrides)


def _modules(entries: list[Any]) -> dict[str, str]:
    """Each one's folder, by its kind."""
    if not all(isinstance(each, dict) and isinstance(each.get("path"), str) for each in entries):
        raise BatonError(f"{FILES[0]} must list modules, each with a type and a path.")
    modules = {str(each.get("type")).rpartition(".")[2]: each["path"] for each in entries}
    for kind, folder in modules.items():
        require_supported("sentence-transformers module", kind, ("Transformer", "Pooling", "Normalize"))
        if "/" in folder or folder == ".." or (kind == "Transformer" and folder):
            raise BatonError(f"{FILES[0]}: the path {folder!r:.60} is not supported for a {kind} module.")
    return modules


def _mode(pooling: Fields) -> str:
    older = (key.removeprefix("pooling_mode_") for key, on in pooling.items() if "pooling_mode_" in key and on)
    modes = pooling.get("pooling_mode") or [_OLDER_MODES.get(name, name) for name in older] or "mean"
    mode = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
    require_supported("pooling", mode, MODES)
    return str(mode)


def _default_prompt(whole: Fields) -> str:
    if not (name := whole.get("default_prompt_name")):
        return ""
    prompts = whole.get("prompts")
    if not (isinstance(prompts, dict) and isinstance(prompt := prompts.get(str(name)), str)):
        raise BatonError(f"{FILES[2]}: default_prompt_name is {name!r:.40}, and prompts has no such text.")
    return prompt


def _has_sigmoid(raw: Fields, whole: Fields) -> bool:
    own = raw.get("sentence_transformers")
    named = [whole.get("activation_fn"), own.get("activation_fn") if isinstance(own, dict) else None]
    name = next(filter(None, [*named, raw.get("sbert_ce_default_activation_function")]), "Sigmoid")
    require_supported("score activation", kind := str(name).rpartition(".")[2], _ACTIVATIONS)
    return _ACTIVATIONS[kind]


def _override(config: PoolingConfig, overrides: Fields) -> PoolingConfig:
    for key, value in overrides.items():
        if key in ("use_activation", "normalize") and isinstance(value, bool):
            config = replace(config, use_activation=value)
        elif key in ("pooling_type", "seq_pooling_type") and str(value).upper() in ("CLS", "MEAN", "MAX", "LAST"):
            config = replace(config, mode=value.lower().replace("last", "lasttoken"))
        elif value is not None:
            raise BatonError(
                f"--pooler-config: {key!r:.40} of {value!r:.40} is not supported; it takes pooling_type (CLS, MEAN, "
                "MAX or LAST) and use_activation (true or false)."
            )
    return config
