"""Streams, events, graphs and pinned memory. Nothing else needs a GPU to run, so tests fake only its `cuda`."""

import gc
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from baton.core.errors import BatonError
from baton.core.host.machine import GpuMemory


@dataclass(frozen=True)
class GpuInfo:
    name: str
    capability: tuple[int, int]
    processors: int

    @property
    def shared_memory(self) -> int:
        """The most that one program may have, from the CUDA programming guide."""
        kib = {(8, 0): 163, (9, 0): 227, (10, 0): 227}.get(self.capability, 99 if self.capability > (8, 0) else 64)
        return kib * 1024

    @property
    def has_pdl(self) -> bool:
        """Programmatic dependent launch: a kernel can start before the one ahead of it ends."""
        return self.capability >= (9, 0)


class Event(Protocol):
    def synchronize(self) -> None:
        """Block until the work that was queued before the event is done."""


class Device:
    """The CPU, where work is done by the time that it is queued."""

    torch_device = torch.device("cpu")

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Host memory that the device can copy to and from without the host waiting."""
        return torch.empty(shape, dtype=dtype)

    def record(self) -> Event:
        return _Done()

    def pin(self, memory: np.ndarray[Any, Any]) -> None:
        """Make that memory pinned, for as long as it lives."""

    def side_stream(self) -> AbstractContextManager[None]:
        """Work queued inside runs beside the steps."""
        return nullcontext()

    def nvtx_range(self, name: str) -> AbstractContextManager[None]:
        """Names a stretch of the host's work for Nsight Systems."""
        return nullcontext()

    def upload(self, array: np.ndarray[Any, Any]) -> Tensor:
        host = self.pinned(array.shape, getattr(torch, array.dtype.name))
        host.numpy()[...] = array
        return host.to(self.torch_device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """A tensor on the host, which holds the values once a later event has passed."""
        return tensor

    def copy_to_host(self, tensor: Tensor, target: np.ndarray[Any, Any]) -> None:
        """Like the next, it is done once a later event has passed."""
        target[...] = tensor.numpy()  # a torch copy from an I/O thread would start a second thread pool

    def copy_from_host(self, source: np.ndarray[Any, Any]) -> Tensor:
        return torch.from_numpy(source).to(self.torch_device, non_blocking=True)

    def release_graphs(self) -> None:
        """None may be replayed after this."""


class _Done:
    def synchronize(self) -> None:
        pass


class Gpu(Device):
    """The first visible CUDA GPU."""

    torch_device = torch.device("cuda", 0)
    cuda = torch.cuda

    def __init__(self) -> None:
        facts = self.cuda.get_device_properties(0)
        self.info = GpuInfo(facts.name, (facts.major, facts.minor), facts.multi_processor_count)
        # Its kernels are short, and a load waits for each.
        self._side_stream = self.cuda.Stream(priority=-1)  # type: ignore[no-untyped-call]
        # cuBLAS keeps a workspace for each stream. On a shared one, freeing another engine's graph would free it.
        self._capture_stream = self.cuda.Stream()  # type: ignore[no-untyped-call]
        # Graphs run one at a time and keep no results, so they can all work in the same memory.
        self._graph_pool = self.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # kept, since a pool cannot be used again after its last graph
        torch.set_float32_matmul_precision("highest")  # no TF32

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # Torch reuses freed pinned memory, but only after the copies that use it are done.
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def record(self) -> Event:
        return self.cuda.current_stream().record_event()  # type: ignore[no-any-return]

    def pin(self, memory: np.ndarray[Any, Any]) -> None:
        runtime, address = self.cuda.cudart(), memory.ctypes.data  # type: ignore[no-untyped-call]
        if error := int(runtime.cudaHostRegister(address, memory.nbytes, 0)):
            raise BatonError(f"CUDA cannot pin {memory.nbytes >> 20} MiB of host memory (error {error}).")
        weakref.finalize(memory, runtime.cudaHostUnregister, address).atexit = False

    def side_stream(self) -> AbstractContextManager[None]:
        return self.cuda.stream(self._side_stream)

    def nvtx_range(self, name: str) -> AbstractContextManager[None]:
        return self.cuda.nvtx.range(name)

    def download(self, tensor: Tensor) -> Tensor:
        return self.pinned(tuple(tensor.shape), tensor.dtype).copy_(tensor, non_blocking=True)

    def copy_to_host(self, tensor: Tensor, target: np.ndarray[Any, Any]) -> None:
        torch.from_numpy(target).copy_(tensor.contiguous(), non_blocking=True)

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """A call that queues the same kernels again, on the same addresses. `work` first runs once to warm up."""
        graph, collects = self.cuda.CUDAGraph(), gc.isenabled()
        self.cuda.synchronize()
        with self.cuda.stream(self._capture_stream):
            work()
        gc.disable()  # freeing some other graph in the middle would spoil the capture
        try:
            with self.cuda.graph(graph, self._graph_pool, self._capture_stream, capture_error_mode="thread_local"):
                work()
        finally:
            if collects:
                gc.enable()
        self._graphs.append(graph)
        return graph.replay

    def release_graphs(self) -> None:
        for graph in self._graphs:
            graph.reset()

    def memory(self) -> GpuMemory:
        self.cuda.empty_cache()
        free, total = self.cuda.mem_get_info()
        return GpuMemory(total, free)

    def held_bytes(self) -> int:
        """By this process's tensors."""
        return self.cuda.memory_allocated()

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """The most memory that `work` holds at once."""
        self.cuda.empty_cache()
        self.cuda.reset_peak_memory_stats()
        before = self.cuda.memory_reserved()
        work()
        self.cuda.synchronize()
        peak = self.cuda.max_memory_reserved() - before
        self.cuda.empty_cache()
        return peak


def open_device(choice: str) -> Device:
    if choice != "cpu" and torch.cuda.is_available():
        return Gpu()
    if choice == "cuda":
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is a CPU build"
        advice = "check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install a CUDA build"
        raise BatonError(
            f"--device cuda finds 0 GPUs, and torch {torch.__version__} {build}; {advice}, or pass --device cpu."
        )
    return Device()
