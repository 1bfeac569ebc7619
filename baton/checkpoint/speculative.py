"""The checkpoint that --speculative-config names."""

from dataclasses import dataclass, replace
from functools import partial

from baton.checkpoint.fields import Fields, get, require_supported
from baton.checkpoint.files import Checkpoint, open_checkpoint
from baton.checkpoint.model_config import ModelConfig
from baton.checkpoint.parse import parse_model_config
from baton.config.engine import EngineConfig, ModelChoice
from baton.config.speculative import SpeculativeConfig, parse_speculative_config
from baton.core.errors import BatonError


@dataclass(frozen=True)
class Speculation:
    config: SpeculativeConfig
    checkpoint: Checkpoint | None
    """A head's `config` is of its one layer, or for Medusa of none."""


def open_speculation(engine: EngineConfig, target: Checkpoint) -> Speculation | None:
    if not engine.speculative_config:
        return None
    try:
        config = parse_speculative_config(engine.speculative_config)
        if config.method == "ngram":
            return Speculation(config, None)
        if config.method == "mtp":
            _require_one_stage(engine, config)
            return Speculation(config, replace(target, config=_mtp_shape(target)))
        # Looked at before any weights are downloaded.
        find = partial(
            open_checkpoint, ModelChoice(config.model, revision=config.revision, download_dir=target.given.download_dir)
        )
        config = replace(config, method=config.method or _method_of(find(weights=False, parse=lambda _: target.config)))
        parse = partial(_shape, config.method, target.config)
        if config.method == "draft_model":
            _check_vocabulary(find(weights=False), target)
        elif target.config.family.model.startswith("transformers"):
            raise BatonError(f"{config.method} cannot draft for Transformers' code; choose ngram or draft_model.")
        else:
            _require_one_stage(engine, config)
        return Speculation(config, find(weights=not engine.dummy_weights, parse=parse))
    except BatonError as error:
        raise BatonError(f"--speculative-config: {error}") from error


def _require_one_stage(engine: EngineConfig, config: SpeculativeConfig) -> None:
    if engine.pipeline_parallel_size > 1:
        raise BatonError(f"{config.method} needs --pipeline-parallel-size 1.")


def _mtp_shape(target: Checkpoint) -> ModelConfig:
    """The model's first attention and its last MLP, which in Nemotron-H are a layer each."""
    model, text = target.config, get(target.raw_config, "text_config", dict, target.raw_config)
    if not model.family.mtp or 0 in (text.get("num_nextn_predict_layers"), text.get("mtp_num_hidden_layers")):
        raise BatonError(f"this {model.architecture} has no MTP head that Baton can use; choose another method.")
    kinds = model.settings.get("mtp_layers_block_type") or ["full_attention"]
    require_supported("MTP head", kinds, [["full_attention"], ["full_attention", "moe"]])
    attention, experts = next(iter(model.attention.values())), model.experts
    mlp_size = model.mlp_sizes[experts.layers[-1] if experts and experts.layers else -1]
    return replace(
        model,
        layers=(attention, None)[: len(kinds)],
        mlp_sizes=(0, mlp_size)[-len(kinds) :],
        experts=experts and replace(experts, layers=(len(kinds) - 1,)),
    )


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
        return replace(target, layers=(), experts=None, fp8=None, mxfp4=False, formats=None)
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
