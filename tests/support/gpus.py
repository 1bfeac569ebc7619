"""Stand-ins for a GPU, under which the GPU path's own code runs on a machine that has none."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from baton.core.host.machine import GpuMemory
from baton.kernels.device import Device, Gpu, GpuInfo

GIB = 2**30
H100 = GpuInfo("H100", (9, 0), 132)
GPUS = [GpuInfo("A100", (8, 0), 108), H100, GpuInfo("L4", (8, 9), 58)]


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


@contextmanager
def intercept_launches(handler):
    """Calls `handler(kernel, grid, args, options)` in place of each Triton launch."""
    from triton.runtime.jit import KernelInterface

    def launcher(kernel, grid):
        return lambda *args, **options: handler(kernel, grid, args, options)

    with mock.patch.object(KernelInterface, "__getitem__", launcher):
        yield


@contextmanager
def compile_launches(gpu_info):
    """Each launch is compiled for that GPU instead, into the set that this yields."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    def compile_launch(kernel, grid, args, options):
        compiled.add(kernel.run(*args, grid=grid, warmup=True, **options))

    # With a driver that only names its target, a warm-up compiles just what the same launch would.
    compiled, target = set(), GPUTarget("cuda", 10 * gpu_info.capability[0] + gpu_info.capability[1], 32)
    named = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: gpu_info)
    with mock.patch.object(driver, "_active", named), intercept_launches(compile_launch):
        yield compiled


def spilled_bytes(kernel):
    import triton

    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


class FakeGpu(Gpu):
    pinned, record, side_stream = Device.pinned, Device.record, Device.side_stream

    def __init__(self, gpu_info=H100, total=80 * GIB, available=None, working=GIB):
        self.info, self._memory, self._working = gpu_info, GpuMemory(total, available or total), working
        self.replays = 0

    def memory(self):
        return self._memory

    def peak_bytes(self, work):
        work()
        return self._working


class InterpretedGpu(FakeGpu):
    """CPU tensors, for Triton's interpreter. As in a CUDA graph, a replay runs no Python and sees no new tensor."""

    torch_device = torch.device("cpu")

    def __init__(self):
        super().__init__(GpuInfo("Triton's interpreter", (9, 0), processors=3))

    def capture(self, work):
        work()
        recorder = _Recorder()
        with recorder, intercept_launches(recorder.launch):
            work()

        def replay():
            self.replays += 1
            for step in recorder.steps:
                step()

        return replay


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def launch(self, kernel, grid, args, options):
        self.steps.append(lambda: kernel.run(*args, grid=grid, warmup=False, **options))
        with _disable_current_modes():
            self.steps[-1]()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})

        def again():
            for old, new in zip(tensors_in(result), tensors_in(func(*args, **kwargs or {})), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.steps.append(again)
        return result


class MetaGpu(FakeGpu):
    """Tensors with no values, so that reading one raises. Under `watch`, so does all else that would stall or crash.

    `timeline` lists what the host did: kernels by name, "upload", "download", ("record", n) and ("wait", n).
    """

    torch_device = torch.device("meta")

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.timeline, self._pinned, self._copies = [], [], []

    def pinned(self, shape, dtype):
        self._pinned.append(torch.zeros(shape, dtype=dtype))
        return self._pinned[-1]

    def record(self):
        number = len(self.timeline)
        self.timeline.append(("record", number))
        return mock.Mock(number=number, synchronize=lambda: self._wait(number))

    @contextmanager
    def side_stream(self, after):
        self.timeline.append(("side stream", after.number))
        yield

    def capture(self, work):
        self.record().synchronize()
        work()

        def replay():
            self.replays += 1
            work()

        return replay

    @contextmanager
    def watch(self, strict=True):
        def launch(kernel, grid, args, options):
            assert all(tensor.is_meta for tensor in tensors_in(args)), f"{kernel.__name__} mixes devices"
            self.timeline.append(kernel.__name__)

        with self.watch_ops(strict), intercept_launches(launch):
            yield

    def watch_ops(self, strict):
        """Unless it is strict, tensors may be sent to the GPU the slow way, as weights are at start."""
        return _Watch(self, strict)

    def copy(self, source, target, non_blocking):
        host = target if source.is_meta else source
        storages = {tensor.untyped_storage().data_ptr() for tensor in self._pinned}
        assert non_blocking and host.untyped_storage().data_ptr() in storages, "a copy blocks the host"
        self.timeline.append("download" if source.is_meta else "upload")
        if source.is_meta:
            target.view(-1).view(torch.uint8).fill_(255)  # -1 or NaN until an event says that it has arrived
        self._copies.append((len(self.timeline), host, None if source.is_meta else host.clone()))

    def _wait(self, number):
        self.timeline.append(("wait", number))
        while self._copies and self._copies[0][0] <= number:
            _, host, sent = self._copies.pop(0)
            if sent is None:
                host.fill_(2)
            else:
                assert host.numpy().tobytes() == sent.numpy().tobytes(), "a pinned buffer changed during its copy"


class _Watch(TorchDispatchMode):
    def __init__(self, gpu, strict):
        super().__init__()
        self._gpu, self._strict = gpu, strict

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten.copy_.default and args[0].device != args[1].device:
            self._gpu.copy(args[1], args[0], non_blocking=args[2:] == (True,))
            return args[0]
        if func is torch.ops.aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            assert not args[0].is_meta, "a copy blocks the host"
            if self._strict:
                self._gpu.copy(args[0], None, kwargs.get("non_blocking"))
        devices = {tensor.device for tensor in tensors_in(args, kwargs) if tensor.ndim}
        assert len(devices) <= 1, f"{func} mixes devices"
        return func(*args, **kwargs)
