"""Builds a rank's share of linear layers, norms and tables from the tensors under a name."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import gelu

from baton.checkpoint.model_config import AttentionConfig, ModelConfig
from baton.core.host.heap import trim_heap
from baton.core.parallel import Split
from baton.kernels.interface import Activation, Activations, AddNorm, Embedding, Linear, Ops
from baton.kernels.weight import Weight, concatenate, dequantize
from baton.layers.expert_parallel import ExpertParallel
from baton.layers.lora import LoraSlots, Projection
from baton.layers.parallel import ALONE, Collectives, VocabParallelEmbedding, VocabParallelHead
from baton.layers.rope import rotary_table
from baton.layers.weights.linear_method import LinearMethod
from baton.layers.weights.sources import ALL

Layer = TypeVar("Layer")
Rows = tuple[int, range]
"""How many a matrix has, and which are this rank's."""

_MOST_LOADERS = 8
# Each loader holds spare copies of one matrix, so this many layers for each keeps them a small share of the model.
_LAYERS_PER_LOADER = 6


@dataclass(frozen=True)
class LayerBuilder:
    """Under tensor parallelism a rank holds some of the heads, intermediate features and tokens.

    A column-parallel projection gives that rank's features, and a row-parallel one takes them, so that the ranks'
    results add up to the whole.
    """

    config: ModelConfig
    method: LinearMethod
    ops: Ops
    collectives: Collectives = ALONE
    norm_offset: float = 0.0
    """Some families store a norm's weight less 1."""
    layer_name: Callable[[int], str] = "model.layers.{}".format
    first_position: int = 0
    """As `AttentionOptions.first`."""
    expert_parallel: ExpertParallel | None = None
    fp8_kv: bool = False
    lora: LoraSlots | None = None
    _rotaries: dict[object, Activations] = field(default_factory=dict)
    _rotary_lock: Lock = field(default_factory=Lock)

    @property
    def split(self) -> Split:
        return self.collectives.split

    def unsplit(self) -> "LayerBuilder":
        return replace(self, collectives=ALONE, expert_parallel=None)

    def share(self, count: int, width: int = 1) -> Rows:
        """Of `count` things that are `width` rows each."""
        own = self.split.share(count)
        return count * width, range(own.start * width, own.stop * width)

    def layers(self, make: Callable[["LayerBuilder", int], Layer]) -> dict[int, Layer]:
        """This stage's. Several at a time and far apart, so that several shards are read at once, front to back."""
        layers = self.config.stage_layers(self.split)
        loaders = max(1, min(_MOST_LOADERS, len(layers) // _LAYERS_PER_LOADER))
        stretch = -(-len(layers) // loaders)
        order = sorted(layers, key=lambda layer: layer % stretch)

        def load(layer: int) -> Layer:
            made = make(self, layer)
            trim_heap()  # or what was read before it was packed stays resident, at up to half the weights' size
            return made

        with ThreadPoolExecutor(loaders, "load") as pool:
            made = dict(zip(order, pool.map(load, order), strict=True))
        return {layer: made[layer] for layer in layers}

    def tensor(self, name: str, *shape: int, rows: slice = ALL) -> Tensor:
        return dequantize(self.method.read(name, shape, rows))

    def column_parallel(
        self, parts: Mapping[str, Rows], *, bias: bool = False, inputs: int | None = None
    ) -> tuple[Weight, Tensor | None]:
        """The weight and bias of several projections of the hidden state, fused into one."""
        each = [(name, count, slice(own.start, own.stop)) for name, (count, own) in parts.items()]
        width = inputs or self.config.hidden_size
        fused = concatenate([self.method.read(f"{name}.weight", (count, width), own) for name, count, own in each])
        return fused, torch.cat([self.tensor(f"{name}.bias", n, rows=own) for name, n, own in each]) if bias else None

    def gathered(
        self, name: str, outputs: int, rows: Tensor, *, bias: bool = False, inputs: int | None = None
    ) -> Linear:
        """A projection that gives these of its outputs, in this order."""
        needed, places = torch.unique(rows, return_inverse=True)
        runs = needed.tensor_split((needed.diff() > 1).nonzero().flatten() + 1)
        spans = [{name: (outputs, range(int(run[0]), int(run[-1]) + 1))} for run in runs]
        weights, biases = zip(*(self.column_parallel(span, bias=bias, inputs=inputs) for span in spans), strict=True)
        weight, own_bias = concatenate([*weights])[places], torch.cat(biases)[places] if bias else None
        return self.adapted(weight, own_bias, [Projection(name, outputs, rows)], inputs)

    def adapted(
        self,
        weight: Weight,
        bias: Tensor | None,
        parts: Sequence[Projection],
        inputs: int | Rows | None = None,
        gate: Activation | None = None,
    ) -> Linear:
        """A linear layer, or with a `gate` a gated one, which LoRA adapters may change. Its rows are those parts'."""
        if not self.lora:
            return self.ops.gated_linear(weight, bias, gate) if gate else self.ops.linear(weight, bias)
        width = inputs or self.config.hidden_size
        lora = self.lora.add_layer(parts, *((width, range(width)) if isinstance(width, int) else width))
        return self.ops.lora_linear(weight, bias, lora, gate)

    def column_linear(self, parts: Mapping[str, Rows], *, bias: bool = False, gate: Activation | None = None) -> Linear:
        projections = [Projection(name, *rows) for name, rows in parts.items()]
        return self.adapted(*self.column_parallel(parts, bias=bias), projections, gate=gate)

    def activated_linear(self, name: str, rows: Rows, activation: str, *, bias: bool = False) -> Linear:
        """A column-parallel layer and then relu2, gelu, or by any other name GELU's tanh form."""
        ops, exact = self.ops, activation == "gelu"
        if not self.lora:
            read = self.column_parallel({name: rows}, bias=bias)
            return ops.relu2_linear(*read) if activation == "relu2" else ops.gelu_linear(*read, exact=exact)
        linear = self.column_linear({name: rows}, bias=bias)

        def activate(x: Tensor) -> Tensor:
            return x.relu().square() if activation == "relu2" else gelu(x, approximate="none" if exact else "tanh")

        return lambda x: ops.from_torch(activate(ops.to_torch(linear(x))))

    def row_linear(self, name: str, inputs: Rows, *, bias: bool = False) -> Linear:
        """This rank's share of the sum."""
        whole = Projection(name, self.config.hidden_size, range(self.config.hidden_size))
        return self.adapted(*self.row_parallel(name, inputs, bias=bias), [whole], inputs)

    def row_parallel(
        self, name: str, inputs: Rows, *, bias: bool = False, outputs: int | None = None
    ) -> tuple[Weight, Tensor | None]:
        """Those of a projection back to the hidden state. Only one rank adds the bias."""
        (count, own), hidden = inputs, outputs or self.config.hidden_size
        weight = self.method.read(f"{name}.weight", (hidden, count), columns=slice(own.start, own.stop))
        return weight, self.tensor(f"{name}.bias", hidden) if bias and not self.split.tp_rank else None

    def all_reduced(self, share: Linear) -> Linear:
        def whole(x: Activations) -> Activations:
            self.collectives.all_reduce(self.ops.to_torch(result := share(x)))
            return result

        return share if self.split.tensor == 1 else whole

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Linear:
        """Whole, on every rank."""
        return self.ops.linear(*self.column_parallel({name: (outputs, range(outputs))}, bias=bias, inputs=inputs))

    def embedding(self, name: str, tokens: int, width: int | None = None, columns: slice = ALL) -> Embedding:
        own, shape = self.split.share(tokens), (tokens, width or self.config.hidden_size)
        weight = self.method.read(f"{name}.weight", shape, slice(own.start, own.stop), columns)
        table = self.ops.embedding(dequantize(weight))
        return table if self.split.tensor == 1 else VocabParallelEmbedding(table, tokens, self.ops, self.collectives)

    def head(self, name: str) -> Linear:
        tokens = self.config.vocab_size
        shape, rows = (tokens, self.config.hidden_size), self.split.share(tokens)
        own = self.ops.linear(self.method.read_head(f"{name}.weight", shape, slice(rows.start, rows.stop)))
        return own if self.split.tensor == 1 else VocabParallelHead(own, tokens, self.ops, self.collectives)

    def norm_weight(self, name: str, size: int | None = None) -> Tensor:
        return self.tensor(f"{name}.weight", size or self.config.hidden_size).float() + self.norm_offset

    def rms_norm(self, name: str) -> Linear:
        return self.ops.rms_norm(self.norm_weight(name), self.config.norm_eps)

    def add_rms_norm(self, name: str) -> AddNorm:
        return self.ops.add_norm(self.norm_weight(name), self.config.norm_eps)

    def add_layer_norm(self, name: str) -> AddNorm:
        bias = self.tensor(f"{name}.bias", self.config.hidden_size)
        return self.ops.add_layer_norm(self.norm_weight(name), bias, self.config.norm_eps)

    def rotary(self, layer: AttentionConfig) -> Activations | None:
        """One table for all the layers that turn alike."""
        with self._rotary_lock:
            if layer.rope and (key := (layer.rope, layer.head_dim)) not in self._rotaries:
                self._rotaries[key] = self.ops.table(rotary_table(layer.rope, layer.head_dim, self.config.max_len))
            return self._rotaries.get((layer.rope, layer.head_dim))
