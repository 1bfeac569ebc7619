"""Llama 2 and 3, and the models that share their layout, such as SmolLM2 and Mistral."""

from collections.abc import Sequence

from baton.kernels.interface import Activations, Batch, Linear
from baton.layers.attention import Attention, Caches, TokenMixer
from baton.layers.builder import LayerBuilder
from baton.layers.fusion import Layer, fuse_layers
from baton.layers.mlp import GatedMlp
from baton.models.causal_lm import AuxStates, CausalLM


class LlamaLayer:
    def __init__(self, build: LayerBuilder, index: int) -> None:
        name = build.layer_name(index)
        self.attention_norm = build.add_rms_norm(f"{name}.input_layernorm")
        self.attention = self.make_attention(build, f"{name}.self_attn", index)
        self.mlp_norm = build.add_rms_norm(f"{name}.post_attention_layernorm")
        self.mlp = build.all_reduced(self.make_mlp(build, f"{name}.mlp", index))

    def make_attention(self, build: LayerBuilder, name: str, index: int) -> TokenMixer:
        bias = bool(build.config.settings.get("attention_bias"))
        return Attention(build, name, index, qkv_bias=bias, out_bias=bias)

    def make_mlp(self, build: LayerBuilder, name: str, index: int) -> Linear:
        return GatedMlp(build, name, build.config.mlp_sizes[index], bias=bool(build.config.settings.get("mlp_bias")))

    def __call__(self, residual: Activations, update: Activations, batch: Batch, caches: Caches) -> Activations:
        update = self.attention(self.attention_norm(residual, update), batch, caches)
        return self.mlp(self.mlp_norm(residual, update))


class Llama(CausalLM):
    layer_class = LlamaLayer

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build)
        self.norm = build.add_rms_norm("model.norm")
        self.layers = build.layers(self.layer_class)
        self._fused: dict[Sequence[int], dict[int, Layer]] = {}

    def forward(self, batch: Batch, caches: Caches, stream: Activations | None, aux: AuxStates) -> Activations:
        update = self.with_images(self.embedding.lookup(batch.token_ids), batch) if stream is None else stream
        residual = self.ops.zeros_like(update)
        for index, layer in self._layers_to_run(aux.layers).items():
            aux.record(index, residual, update)
            update = layer(residual, update, batch, caches)
        return self.finish(residual, update, aux)

    def _layers_to_run(self, aux_layers: Sequence[int]) -> dict[int, Layer]:
        if aux_layers not in self._fused:
            # A rank shows its progress layer by layer, so that a long step is not taken for a hung one.
            breaks = aux_layers if self.split.ranks == 1 else self.layers.keys()
            self._fused[aux_layers] = fuse_layers(self.ops, self.layers, breaks)
        return self._fused[aux_layers]
