"""--speculative-config, and the checkpoint that it names."""

import json
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from baton.checkpoint.fields import Fields, get
from baton.checkpoint.files import Checkpoint, open_checkpoint
from baton.checkpoint.model_config import ModelConfig
from baton.checkpoint.parse import parse_model_config
from baton.config.engine import EngineConfig
from baton.core.errors import BatonError

MAX_DRAFT_TOKENS = 32
_METHODS = ("ngram", "draft_model", "eagle", "eagle3", "medusa")


@dataclass(frozen=True)
class SpeculativeConfig:
    """The names are vLLM's, but for `adaptive`. docs/speculation.md describes each."""

    method: str = ""
    model: str = ""
    revision: str = ""
    num_speculative_tokens: int = 5
    prompt_lookup_max: int = 4
    prompt_lookup_min: int = 2
    draft_tensor_parallel_size: int = 1
    adaptive: bool = True


@dataclass(frozen=True)
class Speculation:
    config: SpeculativeConfig
    checkpoint: Checkpoint | None
    """A head's `config` is of its one layer, or for Medusa of none."""


def open_speculation(engine: EngineConfig, target: Checkpoint) -> Speculation | None:
    if not engine.speculative_config:
        return None
    try:
        config = _parse(engine.speculative_config)
        if target.config.is_recurrent:
            raise BatonError(
                f"it is not supported for {target.config.architecture}, whose state cannot be rolled back."
            )
        if config.method == "ngram":
            return Speculation(config, None)
        # Looked at before any weights are downloaded.
        find = partial(open_checkpoint, config.model, revision=config.revision)
        config = replace(config, method=config.method or _method_of(find(weights=False, parse=lambda _: target.config)))
        parse = partial(_shape, config.method, target.config)
        if config.method == "draft_model":
            _check_vocabulary(find(weights=False), target)
        elif engine.pipeline_parallel_size > 1:
            raise BatonError(f"{config.method} needs --pipeline-parallel-size 1.")
        return Speculation(config, find(weights=not engine.dummy_weights, parse=parse))
    except BatonError as error:
        raise BatonError(f"--speculative-config: {error}") from error


def _parse(text: str) -> SpeculativeConfig:
    try:
        given: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BatonError(f"it is not JSON: {error}.") from error
    if not isinstance(given, dict):
        raise BatonError('it must be an object, like {"method": "ngram"}.')
    given = {key: value for key, value in given.items() if value is not None}
    kinds = {field.name: type(field.default) for field in fields(SpeculativeConfig)}
    for key, value in given.items():
        if key not in kinds:
            raise BatonError(f"it has no key {key!r:.40}; it takes {', '.join(kinds)}.")
        if type(value) is not kinds[key] or (type(value) is int and not 1 <= value <= MAX_DRAFT_TOKENS):
            expected = {int: f"a whole number from 1 to {MAX_DRAFT_TOKENS}", str: "text", bool: "true or false"}
            raise BatonError(f"{key} must be {expected[kinds[key]]}, not {value!r:.40}.")
    config = SpeculativeConfig(**given)
    if config.model in ("ngram", "[ngram]"):
        config = replace(config, method="ngram")
    if config.method not in ("", *_METHODS):
        raise BatonError(f"method must be one of {', '.join(_METHODS)}, not {config.method!r:.40}.")
    if config.method != "ngram" and not config.model:
        raise BatonError("it needs a model, unless its method is ngram.")
    if config.draft_tensor_parallel_size != 1:
        raise BatonError("draft_tensor_parallel_size must be 1: drafts are made on the first device.")
    if config.prompt_lookup_min > config.prompt_lookup_max:
        if given.keys() >= {"prompt_lookup_min", "prompt_lookup_max"}:
            raise BatonError("prompt_lookup_min is above prompt_lookup_max.")
        only = given.get("prompt_lookup_min", config.prompt_lookup_max)
        config = replace(config, prompt_lookup_min=only, prompt_lookup_max=only)
    return config


def _method_of(draft: Checkpoint) -> str:
    """`draft.config` is still the model's."""
    raw = draft.raw_config
    kinds = " ".join(str(raw.get(key)) for key in ("architectures", "model_type", "speculators_model_type")).lower()
    if "medusa" in kinds or "medusa_num_heads" in raw:
        return "medusa"
    if "eagle3" in kinds or raw.keys() & {"draft_vocab_size", "eagle_aux_hidden_state_layer_ids"}:
        return "eagle3"
    # The first heads call themselves Llama. They have no tokenizer, and at least two of these other marks.
    cannot_generate = not (draft.folder / "generation_config.json").exists()
    marks = cannot_generate, raw.get("num_hidden_layers") == 1, raw.get("hidden_size") == draft.config.hidden_size
    is_head = not draft.vocab and sum(marks) >= 2
    return "eagle" if "eagle" in kinds or is_head else "draft_model"


def _shape(method: str, target: ModelConfig, raw: Fields) -> ModelConfig:
    if method == "draft_model":
        if (draft := parse_model_config(raw)).is_recurrent:
            raise BatonError(f"{draft.architecture} cannot draft, since its state cannot be rolled back.")
        return draft
    if method == "medusa":  # its tensors tell the rest
        return replace(target, layers=(), experts=None, fp8=None)
    # A head's layer is Llama's, whatever its target is.
    as_llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "layer_types": None}
    head = parse_model_config(get(raw, "transformer_layer_config", dict, raw) | as_llama)
    for name in ("vocab_size", "hidden_size")[: 1 if method == "eagle3" else 2]:  # EAGLE-3 may have its own width
        if getattr(head, name) != getattr(target, name):
            raise BatonError(f"the head's {name} is {getattr(head, name)}, but the model's is {getattr(target, name)}.")
    return replace(
        head, max_len=target.max_len, layers=head.layers[:1]
    )  # some configs have the model's count of layers


def _check_vocabulary(draft: Checkpoint, target: Checkpoint) -> None:
    """Special tokens past the plain ones may differ in name, as they do between a base model and its chat model."""
    differing = sum(target.vocab.get(token) != token_id for token, token_id in draft.vocab.items())
    if draft.config.vocab_size < target.vocab_size or (target.vocab and differing > len(draft.vocab) // 100):
        raise BatonError(
            f"the draft model has another vocabulary ({draft.vocab_size} tokens, of which {differing} differ from the "
            f"model's {target.vocab_size}); choose one of the same family."
        )
