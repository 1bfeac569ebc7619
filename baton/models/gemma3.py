"""Gemma 3: most layers attend within a window, and each block's result is normed before it joins the stream."""

from dataclasses import replace

from baton.checkpoint.fields import get, get_optional
from baton.kernels.interface import Activations, Batch, Ops
from baton.layers.attention import Attention, Caches
from baton.layers.builder import LayerBuilder
from baton.layers.mlp import GatedMlp
from baton.models.causal_lm import AuxStates, CausalLM


class Gemma3Layer:
    def __init__(self, build: LayerBuilder, index: int) -> None:
        name, settings = f"model.layers.{index}", build.config.settings
        bias, scale = settings["attention_bias"], get(settings, "query_pre_attn_scalar", float) ** -0.5
        self.attention_norm = build.add_rms_norm(f"{name}.input_layernorm")
        self.attention = Attention(
            build, f"{name}.self_attn", index, qkv_bias=bias, out_bias=bias, scale=scale, qk_norm=True
        )
        self.post_attention_norm = build.rms_norm(f"{name}.post_attention_layernorm")
        self.mlp_norm = build.add_rms_norm(f"{name}.pre_feedforward_layernorm")
        self.mlp = build.all_reduced(GatedMlp(build, f"{name}.mlp", build.config.intermediate_size, "gelu"))
        self.post_mlp_norm = build.rms_norm(f"{name}.post_feedforward_layernorm")

    def __call__(self, residual: Activations, update: Activations, batch: Batch, caches: Caches) -> Activations:
        update = self.post_attention_norm(self.attention(self.attention_norm(residual, update), batch, caches))
        return self.post_mlp_norm(self.mlp(self.mlp_norm(residual, update)))


class Gemma3(CausalLM):
    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build := replace(build, norm_offset=1))
        self.norm = build.add_rms_norm("model.norm")
        self.layers = build.layers(Gemma3Layer)
        settings = self.config.settings  # Transformers caps the logits of the text-only class alone
        self._cap = None if settings["is_multimodal"] else get_optional(settings, "final_logit_softcapping", float)

    def forward(self, batch: Batch, caches: Caches, stream: Activations | None, aux: AuxStates) -> Activations:
        update = stream
        if update is None:
            update = self.with_images(self.embedding.lookup(batch.token_ids) * self.config.hidden_size**0.5, batch)
        residual = self.ops.zeros_like(update)
        for index, layer in self.layers.items():
            aux.record(index, residual, update)
            update = layer(residual, update, batch, caches)
        return self.finish(residual, update, aux)

    def logits(self, hidden: Activations) -> Activations:
        return soft_capped(self.ops, self.head(hidden), self._cap)


def soft_capped(ops: Ops, logits: Activations, cap: float | None) -> Activations:
    return ops.tanh(logits / cap) * cap if cap else logits
