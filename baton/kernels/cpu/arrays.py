"""Between torch tensors and the numpy arrays that kernels take."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cpu.target import BFLOAT16_BITS, FLOAT16_BITS, FP8_BITS, Array
from baton.kernels.interface import Batch
from baton.kernels.weight import FP8

STORAGE: dict[torch.dtype, type[np.generic]] = {
    torch.float32: np.float32,
    torch.float16: FLOAT16_BITS,
    torch.bfloat16: BFLOAT16_BITS,
    FP8: FP8_BITS,
    torch.uint8: np.uint8,
}
CACHE_LINE = 64


def as_array(tensor: Tensor) -> Array:
    """The same memory, with narrow floats as the integer type that stands for them."""
    raw: Array = tensor.contiguous().view({4: torch.float32, 2: torch.int16, 1: torch.int8}[tensor.itemsize]).numpy()
    return raw.view(STORAGE[tensor.dtype])


@functools.lru_cache(maxsize=1)
def tokens_of(batch: Batch) -> list[tuple[Array, ...]]:
    """For each table: positions, slots, starts, its blocks and its starts. Converted once for a whole step."""
    positions, starts = batch.positions.numpy(), batch.starts.numpy()
    return [(positions, t.slots.numpy(), starts, t.blocks.numpy(), t.starts.numpy()) for t in batch.tables]


def aligned_zeros(shape: tuple[int, ...], dtype: type[np.generic]) -> Array:
    """Starts on a cache line, so that no vector straddles two. Pages cost nothing until they are written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
