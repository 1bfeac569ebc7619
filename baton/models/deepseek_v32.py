"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with an indexer that picks the positions which each token attends to.

From GLM-5.2 on, most layers have no indexer, and keep to the last one's choice.
"""

from baton.kernels.interface import Activations, Batch
from baton.layers.attention import Caches, TokenMixer
from baton.layers.builder import LayerBuilder
from baton.layers.latent_attention import MultiHeadLatentAttention
from baton.models.causal_lm import AuxStates, CausalLM
from baton.models.deepseek_v3 import DeepseekV3Layer


class DeepseekV32Layer(DeepseekV3Layer):
    attention: MultiHeadLatentAttention
    indexer_interleaved = False

    def make_attention(self, build: LayerBuilder, name: str, index: int) -> TokenMixer:
        return MultiHeadLatentAttention(
            build, name, index, interleaved=True, indexer_interleaved=self.indexer_interleaved
        )


class DeepseekV32(CausalLM):
    layer_class = DeepseekV32Layer

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build)
        self.norm = build.add_rms_norm("model.norm")
        self.layers = build.layers(self.layer_class)

    def forward(self, batch: Batch, caches: Caches, stream: Activations | None, aux: AuxStates) -> Activations:
        update = self.embedding.lookup(batch.token_ids) if stream is None else stream
        residual, selection = self.ops.zeros_like(update), None
        for index, layer in self.layers.items():
            aux.record(index, residual, update)
            x = layer.attention_norm(residual, update)
            update, selection = layer.attention.with_selection(x, selection, batch, caches)
            update = layer.mlp(layer.mlp_norm(residual, update))
        return self.finish(residual, update, aux)


class GlmMoeDsaLayer(DeepseekV32Layer):
    indexer_interleaved = True


class GlmMoeDsa(DeepseekV32):
    layer_class = GlmMoeDsaLayer
