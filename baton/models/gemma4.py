"""Gemma 4: Gemma 3 with wider heads on its full layers and a norm on values.

The largest use a key's projection for the value too, and may have experts beside the MLP. The smallest give each layer
an embedding of its own, and let their last layers read earlier ones' KV.
"""

from dataclasses import replace

import torch

from baton.checkpoint.experts_config import ExpertsConfig
from baton.checkpoint.fields import get_optional
from baton.kernels.interface import Activations, Batch
from baton.layers.attention import Attention, Caches
from baton.layers.builder import LayerBuilder
from baton.layers.experts import load_experts
from baton.layers.mlp import GatedMlp
from baton.models.causal_lm import AuxStates, CausalLM
from baton.models.gemma3 import soft_capped


class Gemma4Layer:
    def __init__(self, build: LayerBuilder, index: int) -> None:
        name, config, settings = f"model.layers.{index}", build.config, build.config.settings
        k_eq_v = settings["attention_k_eq_v"] and settings["layer_types"][index] == "full_attention"
        self.attention_norm = build.add_rms_norm(f"{name}.input_layernorm")
        self.attention = Attention(
            build,
            f"{name}.self_attn",
            index,
            qkv_bias=settings["attention_bias"],
            out_bias=settings["attention_bias"],
            scale=1.0,
            qk_norm=True,
            v_norm=True,
            v_from="k_proj" if k_eq_v else "v_proj",
        )
        self.post_attention_norm = build.rms_norm(f"{name}.post_attention_layernorm")
        self.mlp_norm = build.add_rms_norm(f"{name}.pre_feedforward_layernorm")
        self.mlp = build.all_reduced(GatedMlp(build, f"{name}.mlp", config.mlp_sizes[index], "gelu"))
        self.experts = _Experts(build, name, config.experts) if config.experts else None
        self.post_mlp_norm = build.rms_norm(f"{name}.post_feedforward_layernorm")
        self.input_gate = (
            _InputGate(build, name, width) if (width := config.size("hidden_size_per_layer_input")) else None
        )
        self.scalar = float(build.tensor(f"{name}.layer_scalar", 1))

    def __call__(
        self, residual: Activations, update: Activations, own_input: Activations, batch: Batch, caches: Caches
    ) -> Activations:
        update = self.post_attention_norm(self.attention(self.attention_norm(residual, update), batch, caches))
        update = self.mlp(self.mlp_norm(residual, update))
        update = self.post_mlp_norm(self.experts(residual, update) if self.experts else update)
        if self.input_gate:
            residual += update
            update = self.input_gate(residual, own_input)
        residual *= self.scalar
        return update * self.scalar


class _Experts:
    def __init__(self, build: LayerBuilder, name: str, config: ExpertsConfig) -> None:
        ops, hidden = build.ops, build.config.hidden_size
        scale = build.tensor(f"{name}.router.scale", hidden).float() * hidden**-0.5
        router_norm = ops.rms_norm(scale, build.config.norm_eps)
        router = build.linear(f"{name}.router.proj", config.count, hidden)
        expert_scales = ops.table(build.tensor(f"{name}.router.per_expert_scale", config.count).float())
        norm = build.rms_norm(f"{name}.pre_feedforward_layernorm_2")
        experts = load_experts(build, f"{name}.experts", config)

        def routed(x: Activations) -> Activations:
            chosen, shares = ops.top_k(router(router_norm(x)), config.active, normalize=True)
            return experts(norm(x), chosen, shares * expert_scales[chosen])

        self._routed = build.all_reduced(routed)
        self._dense_norm, self._routed_norm = (build.rms_norm(f"{name}.post_feedforward_layernorm_{n}") for n in (1, 2))

    def __call__(self, residual: Activations, dense: Activations) -> Activations:
        return self._dense_norm(dense) + self._routed_norm(self._routed(residual))


class _InputGate:
    """Lets as much of a layer's own input into the stream as the stream asks for."""

    def __init__(self, build: LayerBuilder, name: str, width: int) -> None:
        self._gate = build.ops.gelu_linear(
            *build.column_parallel({f"{name}.per_layer_input_gate": (width, range(width))})
        )
        self._project = build.linear(f"{name}.per_layer_projection", build.config.hidden_size, width)
        self._norm = build.rms_norm(f"{name}.post_per_layer_input_norm")

    def __call__(self, hidden: Activations, own_input: Activations) -> Activations:
        return self._norm(self._project(self._gate(hidden) * own_input))


class _LayerInputs:
    """For each of a stage's layers, a slice of a second embedding, mixed with a projection of the first."""

    def __init__(self, build: LayerBuilder, width: int) -> None:
        config, layers = build.config, build.config.stage_layers(build.split)
        total, own = config.num_layers * width, range(layers.start * width, layers.stop * width)
        tokens, columns = config.size("vocab_size_per_layer_input"), slice(own.start, own.stop)
        self._table = build.embedding("model.embed_tokens_per_layer", tokens, total, columns)
        self._project = build.ops.linear(*build.column_parallel({"model.per_layer_model_projection": (total, own)}))
        weight = build.norm_weight("model.per_layer_projection_norm", width)
        self._norm = build.ops.head_norm(weight.repeat(len(layers), 1), config.norm_eps)
        self._layers, self._width, self._hidden_size = layers, width, config.hidden_size

    def __call__(self, embedded: Activations, batch: Batch) -> dict[int, Activations]:
        width, projected = self._width, self._norm(self._project(embedded) * self._hidden_size**-0.5)
        mixed = (projected + self._table.lookup(batch.token_ids) * width**0.5) * 2**-0.5
        return {layer: mixed[:, n * width : (n + 1) * width] for n, layer in enumerate(self._layers)}


class Gemma4(CausalLM):
    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build)
        width = self.config.size("hidden_size_per_layer_input")
        self.layer_inputs = _LayerInputs(build, width) if width else None
        self.stream_width *= 2 if width else 1  # later stages need the embedding too
        self.norm = build.add_rms_norm("model.norm")
        self.layers = build.layers(Gemma4Layer)
        self._cap = get_optional(self.config.settings, "final_logit_softcapping", float)

    def forward(self, batch: Batch, caches: Caches, stream: Activations | None, aux: AuxStates) -> Activations:
        ops, hidden_size = self.ops, self.config.hidden_size
        batch, by_layer = self._batches(batch)
        if stream is None:
            update = embedded = self.with_images(self.embedding.lookup(batch.token_ids) * hidden_size**0.5, batch)
        else:
            update, embedded = stream[:, :hidden_size] * 1, stream[:, -hidden_size:] * 1  # as contiguous copies
        inputs = self.layer_inputs(embedded, batch) if self.layer_inputs else {}
        residual = ops.zeros_like(update)
        for index, layer in self.layers.items():
            aux.record(index, residual, update)
            update = layer(residual, update, inputs.get(index), by_layer.get(index, batch), caches)
        hidden = self.finish(residual, update, aux)
        if inputs and not self.split.is_last_stage:
            return ops.from_torch(torch.cat([ops.to_torch(hidden), ops.to_torch(embedded)], dim=1))
        return hidden

    def logits(self, hidden: Activations) -> Activations:
        return soft_capped(self.ops, self.head(hidden), self._cap)

    def _batches(self, batch: Batch) -> tuple[Batch, dict[int, Batch]]:
        """To the layers' own embeddings an image is padding. With a tower, only windows see it both ways."""
        if not (batch.images and (vision := self.config.vision)):
            return batch, {}
        padding = vision.config.text_config.pad_token_id or 0
        batch = replace(batch, token_ids=batch.token_ids.index_fill(0, batch.images.rows, padding))
        kinds = self.config.settings["layer_types"] if self.config.family.model_type == "gemma4" else []
        full = (index for index, kind in enumerate(kinds) if kind == "full_attention")
        return batch, dict.fromkeys(full, replace(batch, last_seen=None))
