"""Kernels for x86 and Arm processors, compiled by numba. Between operations, activations are contiguous float32."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from baton.checkpoint.experts_config import ExpertActivation, SigmoidRouting
from baton.core.cache_spec import CacheSpec, LatentSpec, RecurrentSpec
from baton.kernels.cpu.activations import exact_gelu, gelu, relu2
from baton.kernels.cpu.arrays import as_array
from baton.kernels.cpu.experts import PackedExperts
from baton.kernels.cpu.experts.routing import SigmoidRouter, top_k
from baton.kernels.cpu.latent import CpuIndexer, CpuLatentAttention, CpuLatentPool
from baton.kernels.cpu.layers import fuse
from baton.kernels.cpu.linear import PackedEmbedding, PackedLinear
from baton.kernels.cpu.lora import LoraLinear
from baton.kernels.cpu.norm import FusedAddLayerNorm, FusedAddNorm, HeadNorm
from baton.kernels.cpu.packing import Packer, pack_weight
from baton.kernels.cpu.paged_kv import CpuAttention
from baton.kernels.cpu.recurrent import CpuDeltaNet, CpuMamba2, CpuShortConv
from baton.kernels.cpu.sampling import penalize_rows, sample
from baton.kernels.cpu.sharing import Share, unshared
from baton.kernels.cpu.target import HAS_DOT, Array
from baton.kernels.interface import (
    Activation,
    AddNorm,
    DeltaNet,
    DenseLayer,
    Embedding,
    Experts,
    FusedLayers,
    Indexer,
    LatentAttention,
    Linear,
    Lora,
    Mixer,
    Penalties,
    Router,
    Sampling,
    TensorPool,
)
from baton.kernels.latent import IndexerWeights, LatentWeights
from baton.kernels.recurrent import DeltaNetWeights, Mamba2Weights, ShortConvWeights, StatePool
from baton.kernels.weight import Expert, Weight

# Numba's workqueue threads, the only kind on macOS, abort the process if two callers use them at once.
_THREAD_POOL = threading.Lock()
_CALLER = threading.local()


class CpuOps:
    def __init__(
        self, threads: int, *, may_round: bool = False, integers: bool = False, share: Share = unshared
    ) -> None:
        """If it `may_round`, the factors of a product become bfloat16 where that is faster.

        With `integers`, the inputs of integer and FP4 weights are rounded to 8 bits.
        """
        self._pack, self._share = Packer(may_round and HAS_DOT, integers), share
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        self.attention = CpuAttention(self._threads, self._pack.dots)

    def to_torch(self, x: Array) -> Tensor:
        return torch.from_numpy(x)

    def from_torch(self, x: Tensor) -> Array:
        return np.ascontiguousarray((x if x.dtype is torch.float32 else x.float()).numpy())

    def zeros_like(self, x: Array) -> Array:
        return np.zeros(x.shape, x.dtype)

    def table(self, values: Tensor) -> Array:
        return as_array(values)

    def sigmoid(self, x: Array) -> Array:
        return 0.5 + 0.5 * self.tanh(0.5 * x)  # unlike exp, it cannot overflow

    def tanh(self, x: Array) -> Array:
        result: Array = np.tanh(x)
        return result

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        return self._matrix(weight, bias)

    def gated_linear(self, weight: Weight, bias: Tensor | None = None, activation: Activation = "silu") -> Linear:
        if activation == "silu":
            return self._matrix(weight, bias, parts=2)
        gate, up = ((weight[half], None if bias is None else bias[half]) for half in _halves(weight))
        activated, plain = self.gelu_linear(*gate), self.linear(*up)
        return lambda x: activated(x) * plain(x)

    def lora_linear(self, weight: Weight, bias: Tensor | None, lora: Lora, gate: Activation | None = None) -> Linear:
        return LoraLinear(self._matrix(weight, bias, 2 if gate else 1, silu=False), lora, gate, self._threads)

    def gelu_linear(self, weight: Weight, bias: Tensor | None = None, *, exact: bool = False) -> Linear:
        return partial(self._matrix(weight, bias), activate=exact_gelu if exact else gelu)

    def relu2_linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        return partial(self._matrix(weight, bias), activate=relu2)

    def sigmoid_router(self, weight: Tensor, bias: Tensor, routing: SigmoidRouting) -> Router:
        gate = PackedLinear(pack_weight(weight, None, 1, dots=False), len(weight), self._threads)
        return SigmoidRouter(gate, bias, routing)

    def top_k(self, logits: Array, count: int, normalize: bool) -> tuple[Array, Array]:
        return top_k(logits, count, normalize)

    def experts(
        self, weights: Iterable[Expert], count: int, activation: ExpertActivation = "silu", ranks: int = 1
    ) -> Experts:
        return PackedExperts(weights, count, activation, self._threads, self._pack, self._share)

    def embedding(self, weight: Tensor) -> Embedding:
        packed = pack_weight(weight, None, 1, dots=self._pack.dots)
        return PackedEmbedding(packed._replace(panels=self._share(packed.panels)), len(weight), self._threads)

    def rms_norm(self, weight: Tensor, eps: float) -> Linear:
        norm = HeadNorm(weight[None], eps)
        return lambda x: norm(x.copy())

    def add_norm(self, weight: Tensor, eps: float) -> AddNorm:
        return FusedAddNorm(weight, eps)

    def add_layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> AddNorm:
        return FusedAddLayerNorm(weight, bias, eps)

    def head_norm(self, weight: Tensor, eps: float) -> Linear:
        return HeadNorm(weight, eps)

    def delta_net(self, weights: DeltaNetWeights) -> DeltaNet:
        return CpuDeltaNet(weights, self._threads)

    def mamba2(self, weights: Mamba2Weights) -> Mixer:
        return CpuMamba2(weights, self._threads)

    def short_conv(self, weights: ShortConvWeights) -> Mixer:
        return CpuShortConv(weights)

    def latent_attention(self, weights: LatentWeights) -> LatentAttention:
        return CpuLatentAttention(weights, self._threads, self._share)

    def indexer(self, weights: IndexerWeights) -> Indexer:
        return CpuIndexer(weights, self._threads)

    def make_pool(self, spec: CacheSpec, layers: int, blocks: int, dtype: torch.dtype) -> TensorPool:
        if isinstance(spec, LatentSpec):
            return CpuLatentPool(spec, layers, blocks, dtype)
        if isinstance(spec, RecurrentSpec):
            return StatePool(spec, layers, blocks, "cpu")
        return self.attention.make_pool(spec, layers, blocks, dtype)

    def fuse(self, layers: Sequence[DenseLayer | None]) -> list[tuple[range, FusedLayers]]:
        return fuse(layers, self._threads)

    def penalize(self, logits: Tensor, penalties: Penalties) -> None:
        penalize_rows(logits.numpy(), *(each.numpy() for each in penalties))

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        return sample(logits, sampling)

    def running(self) -> AbstractContextManager[Any]:
        if getattr(_CALLER, "threads", 0) != self._threads:  # numba keeps it for each thread, and is slow to set it
            numba.set_num_threads(self._threads)
            _CALLER.threads = self._threads
        return _THREAD_POOL

    def _matrix(self, weight: Weight, bias: Tensor | None, parts: int = 1, *, silu: bool = True) -> PackedLinear:
        packed, width = self._pack(weight, bias, parts, silu=silu), len(weight) // (parts if silu else 1)
        return PackedLinear(packed._replace(panels=self._share(packed.panels)), width, self._threads)


def _halves(weight: Weight) -> tuple[slice, slice]:
    return slice(len(weight) // 2), slice(len(weight) // 2, None)
