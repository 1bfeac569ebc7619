"""Qwen3.5: most layers are gated delta nets, and the rest gated attention. With experts, one more is always on."""

from dataclasses import replace

from baton.core.cache_spec import RecurrentSpec
from baton.kernels.interface import Activations, Batch, Linear
from baton.kernels.weight import Weight, concatenate
from baton.layers.attention import Attention, Caches
from baton.layers.builder import LayerBuilder
from baton.layers.delta_net import GatedDeltaNet, by_key_head, qkv_rows
from baton.layers.mlp import GatedMlp, softmax_routed
from baton.models.causal_lm import AuxStates, CausalLM


class Qwen3_5Layer:
    def __init__(self, build: LayerBuilder, index: int) -> None:
        name, spec = f"model.layers.{index}", build.config.layers[index]
        self.mixer_norm = build.add_rms_norm(f"{name}.input_layernorm")
        self.mixer: GatedDeltaNet | Attention
        if isinstance(spec, RecurrentSpec):
            own = f"{name}.linear_attn"
            self.mixer = GatedDeltaNet(build, own, index, spec, *self.read_projections(build, own, spec))
        else:
            bias, own = build.config.settings["attention_bias"], f"{name}.self_attn"
            self.mixer = Attention(build, own, index, qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True)
        self.mlp_norm = build.add_rms_norm(f"{name}.post_attention_layernorm")
        self.mlp = build.all_reduced(_make_mlp(build, f"{name}.mlp", index))

    def read_projections(self, build: LayerBuilder, name: str, spec: RecurrentSpec) -> tuple[Weight, Weight]:
        count, heads = spec.key_heads * spec.conv_channels, build.share(spec.value_heads)
        qkv = [build.column_parallel({f"{name}.in_proj_qkv": (count, rows)})[0] for rows in qkv_rows(build, spec)]
        z, _ = build.column_parallel({f"{name}.in_proj_z": build.share(spec.value_heads, spec.value_dim)})
        ba, _ = build.column_parallel({f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads})
        return concatenate([concatenate(qkv)[by_key_head(spec.for_rank(build.split))], z]), ba

    def __call__(self, residual: Activations, update: Activations, batch: Batch, caches: Caches) -> Activations:
        update = self.mixer(self.mixer_norm(residual, update), batch, caches)
        return self.mlp(self.mlp_norm(residual, update))


def _make_mlp(build: LayerBuilder, name: str, index: int) -> Linear:
    experts, size = build.config.experts, build.config.mlp_sizes[index]
    if not (experts and index in experts.layers):
        return GatedMlp(build, name, size)
    routed = softmax_routed(build, name, experts)
    if not size:
        return routed
    shared, sigmoid = GatedMlp(build, f"{name}.shared_expert", size), build.ops.sigmoid
    gate = build.linear(f"{name}.shared_expert_gate", 1, build.config.hidden_size)
    return lambda x: routed(x) + sigmoid(gate(x)) * shared(x)


class Qwen3_5(CausalLM):
    layer_class = Qwen3_5Layer

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build := replace(build, norm_offset=1))
        self.norm = build.add_rms_norm("model.norm")
        self.layers = build.layers(self.layer_class)

    def forward(self, batch: Batch, caches: Caches, stream: Activations | None, aux: AuxStates) -> Activations:
        update = self.embedding.lookup(batch.token_ids) if stream is None else stream
        residual = self.ops.zeros_like(update)
        for index, layer in self.layers.items():
            aux.record(index, residual, update)
            update = layer(residual, update, batch, caches)
        return self.finish(residual, update, aux)
