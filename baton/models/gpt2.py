"""GPT-2: learned positions, LayerNorm, a GELU MLP, and biases throughout."""

from dataclasses import replace

from baton.kernels.interface import Activations, Batch
from baton.kernels.weight import Weight, dequantize
from baton.layers.attention import Attention, Caches
from baton.layers.builder import LayerBuilder
from baton.layers.weights.linear_method import LinearMethod
from baton.layers.weights.sources import ALL
from baton.models.causal_lm import AuxStates, CausalLM

_QKV = ("q_proj", "k_proj", "v_proj")


class Gpt2Layer:
    def __init__(self, build: LayerBuilder, name: str, index: int) -> None:
        ops, inner = build.ops, build.share(build.config.intermediate_size)
        self.attention_norm = build.add_layer_norm(f"{name}.ln_1")
        self.attention = Attention(build, f"{name}.attn", index, qkv_bias=True, out_bias=True)
        self.mlp_norm = build.add_layer_norm(f"{name}.ln_2")
        self.up = ops.gelu_linear(*build.column_parallel({f"{name}.mlp.c_fc": inner}, bias=True))
        self.down = build.all_reduced(ops.linear(*build.row_parallel(f"{name}.mlp.c_proj", inner, bias=True)))

    def __call__(self, residual: Activations, update: Activations, batch: Batch, caches: Caches) -> Activations:
        update = self.attention(self.attention_norm(residual, update), batch, caches)
        return self.down(self.up(self.mlp_norm(residual, update)))


class Gpt2(CausalLM):
    def __init__(self, build: LayerBuilder) -> None:
        weights = build.method.weights
        prefix = "" if "wpe.weight" in weights else "transformer."  # the first checkpoints have none
        super().__init__(build := replace(build, method=_Conv1dMethod(weights)), f"{prefix}wte")
        if self.split.is_first_stage:
            self.positions = build.unsplit().embedding(f"{prefix}wpe", self.config.max_len)
        self.norm = build.add_layer_norm(f"{prefix}ln_f")
        self.layers = build.layers(lambda build, index: Gpt2Layer(build, f"{prefix}h.{index}", index))

    def forward(self, batch: Batch, caches: Caches, stream: Activations | None, aux: AuxStates) -> Activations:
        update = stream
        if update is None:
            update = self.embedding.lookup(batch.token_ids) + self.positions.lookup(batch.positions)
        residual = self.ops.zeros_like(update)
        for index, layer in self.layers.items():
            aux.record(index, residual, update)
            update = layer(residual, update, batch, caches)
        return self.finish(residual, update, aux)


class _Conv1dMethod(LinearMethod):
    """GPT-2 stores a projection as [inputs, outputs], and the query, key and value side by side as one."""

    def read(self, name: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL) -> Weight:
        name = name.replace("o_proj", "c_proj")
        for index, part in enumerate(_QKV):
            if part in name:
                start, end, _ = rows.indices(width := shape[0])
                shape, rows = (3 * width, *shape[1:]), slice(index * width + start, index * width + end)
                name = name.replace(part, "c_attn")
        if ".c_" in name and name.endswith(".weight"):
            return dequantize(super().read(name, shape[::-1], columns, rows)).T
        return super().read(name, shape, rows, columns)
