"""Nemotron-H: each layer is one of Mamba2, attention without rope, an MLP or experts. No MLP has a gate."""

from typing import ClassVar

from baton.checkpoint.experts_config import ExpertsConfig
from baton.core.cache_spec import RecurrentSpec
from baton.kernels.interface import Activations, Batch, Linear
from baton.layers.attention import Attention, Caches, TokenMixer
from baton.layers.builder import LayerBuilder
from baton.layers.experts import load_experts, router
from baton.layers.mamba2 import Mamba2
from baton.layers.mlp import relu2_mlp
from baton.models.causal_lm import AuxStates, CausalLM


class NemotronHLayer:
    """Its one part goes by the name of Llama's first, whatever it is."""

    def __init__(self, build: LayerBuilder, index: int) -> None:
        self.attention_norm = build.add_rms_norm(f"{build.layer_name(index)}.norm")
        self.attention = _make_mixer(build, f"{build.layer_name(index)}.mixer", index)

    def __call__(self, residual: Activations, update: Activations, batch: Batch, caches: Caches) -> Activations:
        return self.attention(self.attention_norm(residual, update), batch, caches)


def _make_mixer(build: LayerBuilder, name: str, index: int) -> TokenMixer:
    config, size, bias = build.config, build.config.mlp_sizes[index], build.config.settings["mlp_bias"]
    if isinstance(layer := config.layers[index], RecurrentSpec):
        return Mamba2(build, name, index, layer)
    if layer:
        return Attention(build, name, index)
    if config.experts and index in config.experts.layers:
        routed = _routed(build, name, config.experts, bias=bias)
        shared = relu2_mlp(build, f"{name}.shared_experts", size, bias=bias)
        mlp = build.all_reduced(lambda x: routed(x) + shared(x))
    else:
        mlp = build.all_reduced(relu2_mlp(build, name, size, bias=bias))
    return lambda x, *_: mlp(x)


def _routed(build: LayerBuilder, name: str, config: ExpertsConfig, *, bias: bool) -> Linear:
    """The larger models' experts work in a narrower space, which one projection enters and one leaves."""
    choose = router(build, f"{name}.gate", config, f"{name}.gate.e_score_correction_bias")
    experts = load_experts(build, f"{name}.experts", config)
    if build.config.settings.get("moe_latent_size") is None:
        return lambda x: experts(x, *choose(x))
    enter = build.linear(f"{name}.fc1_latent_proj", config.width, build.config.hidden_size, bias=bias)
    whole = config.width, range(config.width)  # a rank has all the features of its share of the sum
    leave = build.ops.linear(*build.row_parallel(f"{name}.fc2_latent_proj", whole, bias=bias))
    return lambda x: leave(experts(enter(x), *choose(x)))


class NemotronH(CausalLM):
    layer_class = NemotronHLayer
    renames: ClassVar = {"backbone": "model", "embeddings": "embed_tokens", "embedding": "embed_tokens"}

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build)
        self.norm = build.add_rms_norm("model.norm_f")
        self.layers = build.layers(NemotronHLayer)

    def forward(self, batch: Batch, caches: Caches, stream: Activations | None, aux: AuxStates) -> Activations:
        update = self.embedding.lookup(batch.token_ids) if stream is None else stream
        residual = self.ops.zeros_like(update)
        for index, layer in self.layers.items():
            aux.record(index, residual, update)
            update = layer(residual, update, batch, caches)
        return self.finish(residual, update, aux)
