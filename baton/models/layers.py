"""The parts that families are built from. Only these read weights, and only these know how ranks split them."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from baton.checkpoint.model_config import WHOLE_CONTEXT, ExpertsConfig, ModelConfig
from baton.core.errors import BatonError
from baton.kernels.fp8 import Weight, concatenate, dequantize, storage_of
from baton.kernels.interface import Activations, AddNorm, Attention, Chain, Embedding, KVShape, Linear, Ops
from baton.models.peers import ALONE, Peers, SplitEmbedding, SplitHead
from baton.models.rope import rotary_table
from baton.models.weights import Weights


class Parts:
    """Builds layers from the tensors under a name. The names are Llama's.

    Under tensor parallelism a rank holds some of the heads, intermediate features and tokens. Its projections from the
    hidden state have those rows, and those back to it have those columns, so that the ranks' results add up.
    """

    def __init__(self, config: ModelConfig, weights: Weights, ops: Ops, peers: Peers = ALONE) -> None:
        self._config, self._weights, self._ops, self._hidden = config, weights, ops, config.hidden_size
        self._peers, self._split = peers, peers.split
        self._rotary = ops.table(rotary_table(config.rope, config.head_dim, config.max_len))

    def unsplit(self) -> "Parts":
        parts = copy(self)
        parts._peers, parts._split = ALONE, ALONE.split
        return parts

    def embedding(self, name: str, rows: int) -> Embedding:
        own = self._ops.embedding(dequantize(self._from_hidden({name: (rows, self._split.share(rows))}, bias=False)[0]))
        return own if self._split.tensor == 1 else SplitEmbedding(own, rows, self._ops, self._peers)

    def head(self, name: str) -> Linear:
        rows = self._config.vocab_size
        own = self._ops.linear(*self._from_hidden({name: (rows, self._split.share(rows))}, bias=False))
        return own if self._split.tensor == 1 else SplitHead(own, rows, self._ops, self._peers)

    def linear(self, name: str, rows: int, columns: int, *, bias: bool = False) -> Linear:
        """Whole, on every rank."""
        return self._ops.linear(*self._from_hidden({name: (rows, range(rows))}, bias=bias, inputs=columns))

    def rms_norm(self, name: str) -> AddNorm:
        return self._ops.add_norm(self._tensor(f"{name}.weight", self._hidden), self._config.norm_eps)

    def layer_norm(self, name: str) -> AddNorm:
        weight, bias = (self._tensor(f"{name}.{kind}", self._hidden) for kind in ("weight", "bias"))
        return self._ops.add_layer_norm(weight, bias, self._config.norm_eps)

    def attention(
        self,
        name: str,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
        window: int = WHOLE_CONTEXT,
        inputs: int | None = None,
    ) -> Attention:
        ops, config, dim = self._ops, self._config, self._config.head_dim
        heads = {"q": (config.num_heads, self._split.share(config.num_heads))}
        heads |= dict.fromkeys("kv", (config.num_kv_heads, self._split.kv_heads(config.num_kv_heads)))
        rows = {part: (count * dim, range(own.start * dim, own.stop * dim)) for part, (count, own) in heads.items()}
        named = {f"{name}.{part}_proj": each for part, each in rows.items()}
        qkv = ops.linear(*self._from_hidden(named, bias=qkv_bias, inputs=inputs))
        if qk_norm:
            scales = [self._tensor(f"{name}.{p}_norm.weight", dim).expand(len(heads[p][1]), dim) for p in "qk"]
            qkv = Chain(qkv, ops.head_norm(torch.cat(scales), config.norm_eps))
        out = self._added_up(ops.linear(*self._to_hidden(f"{name}.o_proj", *rows["q"], bias=out_bias)))
        return Attention(qkv, out, self._rotary, window, KVShape(len(heads["k"][1]), dim))

    def gated_mlp(self, name: str, *, bias: bool = False) -> Linear:
        gate_up = self._ops.gated_linear(*self._gate_and_up(name, self._config.intermediate_size, bias=bias))
        return Chain(gate_up, self._down(name, bias=bias))

    def gelu_mlp(self, name: str, *, bias: bool = False) -> Linear:
        inner = self._config.intermediate_size
        up = self._from_hidden({f"{name}.up_proj": (inner, self._split.share(inner))}, bias=bias)
        return Chain(self._ops.gelu_linear(*up), self._down(name, bias=bias))

    def experts(self, name: str, config: ExpertsConfig) -> Linear:
        router = self._ops.linear(self._tensor(f"{name}.gate.weight", config.count, self._hidden))
        own = replace(config, intermediate_size=len(self._split.share(config.intermediate_size)))
        experts = self._ops.experts(self._each_expert(f"{name}.experts", config), own)
        return self._added_up(lambda x: experts(x, router(x)))

    def _down(self, name: str, *, bias: bool) -> Linear:
        inner = self._config.intermediate_size
        down = self._to_hidden(f"{name}.down_proj", inner, self._split.share(inner), bias=bias)
        return self._added_up(self._ops.linear(*down))

    def _added_up(self, share: Linear) -> Linear:
        def whole(x: Activations) -> Activations:
            self._peers.all_reduce(self._ops.to_torch(result := share(x)))
            return result

        return share if self._split.tensor == 1 else whole

    def _each_expert(self, name: str, config: ExpertsConfig) -> Iterator[tuple[Weight, Weight]]:
        inner, storages = config.intermediate_size, set()
        for expert in (f"{name}.{index}" for index in range(config.count)):
            gate_up, _ = self._gate_and_up(expert, inner, bias=False)
            down, _ = self._to_hidden(f"{expert}.down_proj", inner, self._split.share(inner), bias=False)
            storages.add((storage_of(gate_up), storage_of(down)))
            if len(storages) > 1:
                raise BatonError(f"{expert} is stored unlike {name}.0; a layer's experts must share types and scaling.")
            yield gate_up, down

    def _gate_and_up(self, name: str, inner: int, *, bias: bool) -> tuple[Weight, Tensor | None]:
        rows = inner, self._split.share(inner)
        return self._from_hidden({f"{name}.gate_proj": rows, f"{name}.up_proj": rows}, bias=bias)

    def _from_hidden(
        self, rows: dict[str, tuple[int, range]], *, bias: bool, inputs: int | None = None
    ) -> tuple[Weight, Tensor | None]:
        """Projections of the hidden state, fused into one. Each comes with its count of rows, and this rank's."""
        get, width = self._weights.get, inputs or self._hidden
        each = [(name, count, slice(own.start, own.stop)) for name, (count, own) in rows.items()]
        fused = concatenate([get(f"{name}.weight", (count, width), own) for name, count, own in each])
        return fused, torch.cat([dequantize(get(f"{name}.bias", (n,), own)) for name, n, own in each]) if bias else None

    def _to_hidden(self, name: str, width: int, own: range, *, bias: bool) -> tuple[Weight, Tensor | None]:
        """A projection back to the hidden state, with this rank's columns. Only one rank adds its bias."""
        weight = self._weights.get(f"{name}.weight", (self._hidden, width), columns=slice(own.start, own.stop))
        return weight, self._tensor(f"{name}.bias", self._hidden) if bias and not self._split.tp_rank else None

    def _tensor(self, name: str, *shape: int) -> Tensor:
        return dequantize(self._weights.get(name, shape))
