"""BERT, RoBERTa and XLM-R: encoders, whose norms come after each sum. With a classifier, they are rerankers."""

from types import MappingProxyType

from torch import Tensor
from torch.nn import functional

from baton.kernels.interface import Activations, AttentionOptions, Batch
from baton.layers.attention import Caches
from baton.layers.builder import LayerBuilder
from baton.models.causal_lm import AuxStates, CausalLM


class BertLayer:
    def __init__(self, build: LayerBuilder, index: int) -> None:
        config, name, self._index = build.config, f"model.encoder.layer.{index}", index
        dim, inner = config.attention[index].head_dim, build.share(config.intermediate_size)
        heads = build.share(config.num_heads, dim)
        self._backend, self._options = build.ops.attention, AttentionOptions(len(heads[1]) // dim, dim**-0.5)
        parts = {f"{name}.attention.self.{part}": heads for part in ("query", "key", "value")}
        self.qkv = build.column_linear(parts, bias=True)
        self.out = build.all_reduced(build.row_linear(f"{name}.attention.output.dense", heads, bias=True))
        self.attention_norm = build.add_layer_norm(f"{name}.attention.output.LayerNorm")
        self.up = build.activated_linear(f"{name}.intermediate.dense", inner, config.settings["hidden_act"], bias=True)
        self.down = build.all_reduced(build.row_linear(f"{name}.output.dense", inner, bias=True))
        self.mlp_norm = build.add_layer_norm(f"{name}.output.LayerNorm")

    def __call__(self, x: Activations, batch: Batch, caches: Caches) -> Activations:
        qkv = self.qkv(x)
        q, k, v = (qkv[:, part * qkv.shape[1] // 3 : (part + 1) * qkv.shape[1] // 3] for part in range(3))
        x = self.attention_norm(x, self.out(self._backend.forward(q, k, v, caches[self._index], batch, self._options)))
        return self.mlp_norm(x, self.down(self.up(x)))


class Bert(CausalLM):
    renames = MappingProxyType({"bert": "model", "roberta": "model", "gamma": "weight", "beta": "bias"})

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build, "model.embeddings.word_embeddings")
        config, whole, hidden = self.config, build.unsplit(), self.config.hidden_size
        self._first_position, self._last_type = config.size("first_position"), config.size("type_vocab_size") - 1
        self.positions = whole.embedding("model.embeddings.position_embeddings", config.size("max_position_embeddings"))
        self.types = whole.embedding("model.embeddings.token_type_embeddings", self._last_type + 1)
        self.norm = build.add_layer_norm("model.embeddings.LayerNorm")
        self.layers = build.layers(BertLayer)
        self._classifier: list[tuple[Tensor, Tensor]] = []
        if config.pooling and config.pooling.task == "score":
            is_bert = config.family.model_type == "bert"
            names = ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
            for name, outputs in zip(names, (hidden, 1), strict=True):
                read = (
                    build.tensor(f"model.{name}.weight", outputs, hidden),
                    build.tensor(f"model.{name}.bias", outputs),
                )
                weight, bias = (self.ops.to_torch(self.ops.table(each.float())) for each in read)
                self._classifier.append((weight, bias))

    def forward(self, batch: Batch, caches: Caches, stream: Activations | None, aux: AuxStates) -> Activations:
        assert batch.token_types is not None
        x = self.embedding.lookup(batch.token_ids) + self.types.lookup(batch.token_types.clamp(max=self._last_type))
        x = self.norm(x, self.positions.lookup(batch.positions + self._first_position))
        for layer in self.layers.values():
            x = layer(x, batch, caches)
        return x

    def classify(self, pooled: Tensor) -> Tensor:
        if not self._classifier:
            return pooled
        dense, out = self._classifier
        return functional.linear(functional.linear(pooled, *dense).tanh(), *out)
