"""EAGLE 1 and 3: one decoder layer that guesses the next token from a token and the model's state before it."""

from abc import abstractmethod

import torch
from torch import Tensor

from baton.checkpoint.fields import Fields, get, get_list
from baton.checkpoint.files import Checkpoint
from baton.core.errors import BatonError
from baton.kernels.interface import Activations, Batch
from baton.layers.attention import Attention, Caches
from baton.layers.builder import LayerBuilder
from baton.layers.mlp import GatedMlp
from baton.layers.weights.sources import StoredWeights
from baton.models.causal_lm import CausalLM
from baton.models.heads.interface import DraftHead


class Eagle(DraftHead):
    def __init__(self, build: LayerBuilder, name: str, *, inputs: int, bias: bool) -> None:
        if _is_stored(build, "layers.1.self_attn.q_proj.weight"):
            raise BatonError("an EAGLE head has one layer, and this checkpoint has more.")
        super().__init__(build)
        self._attention = Attention(build, f"{name}.self_attn", 0, qkv_bias=bias, inputs=inputs)
        self._mlp_norm = build.add_rms_norm(f"{name}.post_attention_layernorm")
        self._mlp = GatedMlp(build, f"{name}.mlp", build.config.intermediate_size)

    def store(self, states: Tensor, batch: Batch, caches: Caches) -> None:
        self._attention.attend(self._enter(batch.token_ids, states)[1], batch, caches)

    def forward(self, states: Tensor, batch: Batch, caches: Caches) -> tuple[Tensor, Tensor]:
        residual, x = self._enter(batch.token_ids, states)
        update = self._mlp(self._mlp_norm(residual, self._attention(x, batch, caches)))
        logits = self._leave(residual, update)
        return self._ops.to_torch(residual), logits

    @abstractmethod
    def _enter(self, token_ids: Tensor, states: Tensor) -> tuple[Activations, Activations]:
        """The residual stream, and attention's input."""

    @abstractmethod
    def _leave(self, residual: Activations, update: Activations) -> Tensor:
        """Add the update in place, and give logits."""


class Eagle1(Eagle):
    """It has no norm before attention or after the layer, and uses the model's own embedding and head."""

    def __init__(self, build: LayerBuilder, target: CausalLM) -> None:
        weights, hidden = build.method.weights, build.config.hidden_size
        super().__init__(build, "layers.0", inputs=hidden, bias="layers.0.self_attn.q_proj.bias" in weights)
        self._join = build.linear("fc", hidden, 2 * hidden, bias="fc.bias" in weights)
        self._embedding = target.whole_embedding()
        self._head = self._embedding if target.is_tied else target.whole_head()

    def _enter(self, token_ids: Tensor, states: Tensor) -> tuple[Activations, Activations]:
        x = self._join(self._side_by_side(self._embedding.lookup(token_ids), states))
        return x, x

    def _leave(self, residual: Activations, update: Activations) -> Tensor:
        residual += update
        return self._ops.to_torch(self._head(residual))


class Eagle3(Eagle):
    """It reads three of the model's layers, and has its own head over the commonest tokens."""

    def __init__(self, checkpoint: Checkpoint, build: LayerBuilder, target: CausalLM) -> None:
        config, raw, layers = checkpoint.config, checkpoint.raw_config, target.config.num_layers
        weights, ops, hidden = build.method.weights, build.ops, config.hidden_size
        name = "midlayer" if "midlayer.hidden_norm.weight" in weights else "layers.0"
        super().__init__(build, name, inputs=2 * hidden, bias=config.settings["attention_bias"])
        if _is_stored(build, "input_norm.weight") or get(raw, "norm_before_fc", bool, False):
            raise BatonError("an EAGLE head with norm_before_fc is not supported.")
        self.aux_layers, width = _aux_layers(raw, layers), target.config.hidden_size
        self.feature_size = len(self.aux_layers) * width
        self._fuse = build.linear("fc", hidden, self.feature_size)
        has_own = "embed_tokens.weight" in weights or hidden != width
        self._embedding = build.embedding("embed_tokens", config.vocab_size) if has_own else target.whole_embedding()
        self._token_norm, self._state_norm = (
            build.add_rms_norm(f"{name}.{n}") for n in ("input_layernorm", "hidden_norm")
        )
        self._keeps_normed = get(raw, "norm_before_residual", bool, False)
        self._norm, known = build.add_rms_norm("norm"), get(raw, "draft_vocab_size", int, config.vocab_size)
        self._head, self._vocab_size = build.linear("lm_head", known, hidden), config.vocab_size
        tokens = torch.arange(known) + (weights.get("d2t", (known,)).long() if "d2t" in weights else 0)
        if not 0 <= tokens.min() <= tokens.max() < config.vocab_size:
            raise BatonError("the EAGLE head's tensor d2t leads outside the model's vocabulary.")
        self._tokens = ops.to_torch(ops.table(tokens.float())).long()

    def state_from(self, features: Tensor) -> Tensor:
        return self._ops.to_torch(self._fuse(self._ops.from_torch(features)))

    def _enter(self, token_ids: Tensor, states: Tensor) -> tuple[Activations, Activations]:
        ops = self._ops
        residual, nothing = ops.from_torch(torch.zeros_like(states)), ops.from_torch(torch.zeros_like(states))
        tokens = self._token_norm(self._embedding.lookup(token_ids), nothing)
        normed = self._state_norm(residual, ops.from_torch(states))
        return normed if self._keeps_normed else residual, self._side_by_side(tokens, ops.to_torch(normed))

    def _leave(self, residual: Activations, update: Activations) -> Tensor:
        own = self._ops.to_torch(self._head(self._norm(residual, update)))
        return own.new_full((len(own), self._vocab_size), -torch.inf).index_copy_(1, self._tokens, own)


def _is_stored(build: LayerBuilder, name: str) -> bool:
    """Dummy weights have every name, also those that are a reason to refuse a head."""
    return isinstance(weights := build.method.weights, StoredWeights) and name in weights


def _aux_layers(raw: Fields, layers: int) -> tuple[int, ...]:
    key = "eagle_aux_hidden_state_layer_ids"
    nested = get_list(get(raw, "eagle_config", dict, {}), key, int)
    # SpecForge names the layers whose outputs are read, and so begins with 1 where others begin with 2.
    nested = [layer + (nested[0] == 1) for layer in nested]
    aux_layers = sorted(get_list(raw, key, int) or nested or (2, layers // 2, layers - 3))
    if not 0 <= aux_layers[0] <= aux_layers[-1] <= layers:
        raise BatonError(f"the EAGLE head reads the layers {aux_layers}, but the model has only {layers}.")
    return tuple(aux_layers)
