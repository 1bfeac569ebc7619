"""The best bandwidth and FLOP/s that plain torch and numpy reach on a device."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from baton.core.host.machine import free_memory, usable_cores
from baton.kernels.device import Device, Gpu

# Far more than a cache holds.
STREAM_BYTES = 2**29
LARGEST_MATRIX = {"cpu": 2048, "cuda": 8192}
PROBE_SECONDS = 0.25
_LONGEST_PRODUCT_SECONDS = 0.02


class Peak(NamedTuple):
    rate: float
    source: str


@dataclass(frozen=True)
class Roofline:
    bandwidth: Peak
    flops: Peak

    def raised_to(self, bandwidth: float, flops: float, source: str) -> "Roofline":
        return Roofline(max(self.bandwidth, Peak(bandwidth, source)), max(self.flops, Peak(flops, source)))


def measure_roofline(device: Device, threads: int, gpus: int = 1) -> Roofline:
    """With several GPUs, the first stands for each."""
    torch.set_num_threads(threads)
    # Numpy's threads cannot be limited from here, and it must not have more than the engine.
    with_numpy = not isinstance(device, Gpu) and threads >= usable_cores()
    bandwidth, flops = max(_bandwidths(device, with_numpy)), max(_products(device, with_numpy))
    return Roofline(bandwidth._replace(rate=gpus * bandwidth.rate), flops._replace(rate=gpus * flops.rate))


def _bandwidths(device: Device, with_numpy: bool) -> Iterator[Peak]:
    width, size = 1024, min(STREAM_BYTES, free_memory() // 4)
    matrix = torch.ones(size // (4 * width), width, device=device.torch_device)
    half = len(matrix) // 2
    probes: dict[str, Callable[[], object]] = {
        "torch sum": matrix.sum,
        "torch matrix-vector product": partial(torch.mv, matrix, matrix[0]),
        "torch copy": partial(matrix[:half].copy_, matrix[-half:]),  # it reads one half and writes the other
    }
    if with_numpy:
        probes["numpy matrix-vector product"] = partial(np.dot, matrix.numpy(), matrix[0].numpy())
    for source, call in probes.items():
        yield Peak(matrix.nbytes / _best_seconds(device, call), source)


def _products(device: Device, with_numpy: bool) -> Iterator[Peak]:
    plain = "float16" if isinstance(device, Gpu) else "float32"
    for library, dtype in [("torch", plain), ("torch", "bfloat16"), *[("numpy", plain)] * with_numpy]:
        # Sizes grow only while they are quick: a type that the processor lacks can be a hundred times slower.
        size, seconds = 128, 0.0
        while size < LARGEST_MATRIX[device.torch_device.type] and seconds < _LONGEST_PRODUCT_SECONDS:
            size *= 2
            a, b, out = torch.randn(3, size, size, device=device.torch_device).to(getattr(torch, dtype))
            call: Callable[[], object] = partial(torch.mm, a, b.T, out=out)
            if library == "numpy":
                call = partial(np.matmul, a.numpy(), b.numpy().T, out=out.numpy())
            seconds = _best_seconds(device, call)
            yield Peak(2 * size**3 / seconds, f"{library} {dtype} product")


def _best_seconds(device: Device, call: Callable[[], object]) -> float:
    repeats = 10 if isinstance(device, Gpu) else 1  # so that the wait for the GPU is a small part
    times: list[float] = []
    while len(times) < 3 or sum(times) < PROBE_SECONDS:
        device.record().synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        device.record().synchronize()
        times.append(time.perf_counter() - start)
    return min(times) / repeats
