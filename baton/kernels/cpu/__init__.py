"""Kernels for x86 and Arm processors, compiled by numba. Between operations, activations are contiguous float32."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numba
import torch
from torch import Tensor

from baton.checkpoint.model_config import ExpertsConfig
from baton.kernels.cpu.arrays import as_array
from baton.kernels.cpu.experts import PackedExperts
from baton.kernels.cpu.layers import fuse
from baton.kernels.cpu.linear import PackedLinear, gelu
from baton.kernels.cpu.norm import FusedAddLayerNorm, FusedAddNorm, HeadNorm
from baton.kernels.cpu.packing import pack_weight
from baton.kernels.cpu.paged_kv import CpuKV
from baton.kernels.cpu.sampling import sample
from baton.kernels.cpu.sharing import Share, unshared
from baton.kernels.cpu.target import HAS_DOT, Array
from baton.kernels.fp8 import Weight
from baton.kernels.interface import AddNorm, Embedding, Experts, KVShape, Layer, Linear, PagedKV, Sampling, Stack

# Numba's workqueue threads, the only kind on macOS, abort the process if two callers use them at once.
_THREAD_POOL = threading.Lock()


class CpuOps:
    def __init__(self, threads: int, *, may_round: bool = False, share: Share = unshared) -> None:
        """If it `may_round`, the factors of a product become bfloat16 where that is faster."""
        self._dots, self._share = may_round and HAS_DOT, share
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)

    def to_torch(self, x: Array) -> Tensor:
        return torch.from_numpy(x)

    def from_torch(self, x: Tensor) -> Array:
        return as_array(x.float())

    def table(self, values: Tensor) -> Array:
        return as_array(values)

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        return self._matrix(weight, bias)

    def gated_linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        return self._matrix(weight, bias, parts=2)

    def gelu_linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        return partial(self._matrix(weight, bias), activate=gelu)

    def experts(self, weights: Iterable[tuple[Weight, Weight]], config: ExpertsConfig) -> Experts:
        pack = partial(pack_weight, bias=None, dots=self._dots)
        packed = ((pack(gate_up, parts=2), pack(down, parts=1)) for gate_up, down in weights)
        return PackedExperts(packed, config, self._threads, self._share)

    def embedding(self, weight: Tensor) -> Embedding:
        return self._matrix(weight, None)

    def add_norm(self, weight: Tensor, eps: float) -> AddNorm:
        return FusedAddNorm(weight, eps)

    def add_layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> AddNorm:
        return FusedAddLayerNorm(weight, bias, eps)

    def head_norm(self, weight: Tensor, eps: float) -> Linear:
        return HeadNorm(weight, eps)

    def paged_kv(self, shape: KVShape, layers: int, blocks: int, dtype: torch.dtype) -> PagedKV:
        return CpuKV(shape, layers, blocks, dtype, self._threads, self._dots)

    def fuse(self, layers: Sequence[Layer]) -> Stack:
        return fuse(layers, self._threads)

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        return sample(logits, sampling)

    @contextmanager
    def running(self) -> Iterator[None]:
        with _THREAD_POOL:
            numba.set_num_threads(self._threads)  # numba keeps this for each calling thread
            yield

    def _matrix(self, weight: Weight, bias: Tensor | None, parts: int = 1) -> PackedLinear:
        packed = pack_weight(weight, bias, parts, dots=self._dots)
        return PackedLinear(packed._replace(panels=self._share(packed.panels)), len(weight) // parts, self._threads)
