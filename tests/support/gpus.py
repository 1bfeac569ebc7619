"""Stand-ins for a GPU, under which the GPU path's own code runs on a machine that has none."""

import re
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from baton.kernels.device import Device, Gpu, GpuInfo
from tests.support.fake_cuda import GIB, FakeCuda

A100, H100 = GpuInfo("A100", (8, 0), 108), GpuInfo("H100", (9, 0), 132)
L4, B200 = GpuInfo("L4", (8, 9), 58), GpuInfo("B200", (10, 0), 148)
GPUS = [A100, H100, L4]
# What kernels call a cache. All are taken to write it, but the one that copies blocks out.
_POOLS = {"keys", "values", "pool", "states", "pasts"}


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


def check_fit(compiled, gpu_info, dtype):
    for kernel in compiled:
        name, ptx = kernel.name, kernel.asm["ptx"]
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= gpu_info.shared_memory, name
        assert (kernel.metadata.tmem_size or 0) <= 512, f"{name} needs more tensor memory than Blackwell has"
        assert "tf32" not in ptx
        if kernel.metadata.launch_pdl:
            check_waits_first(name, ptx)
        if name in ("_attend", "_multiply", "_attend_latents", "_score"):
            is_one_tile = "scf.for" not in kernel.asm["ttgir"]
            is_fp8_kv = name != "_multiply" and "!tt.ptr<i8>" in kernel.asm["ttir"]
            wide_copy = r"cp\.async\.(cg|ca.*, 0x8\b)" if is_fp8_kv else r"cp\.async\.cg"
            assert is_one_tile or re.search(wide_copy, ptx), (
                f"{name} reads ahead, 16 bytes of weights or 8 values of KV at a time"
            )
            assert ("mma" in ptx) == (dtype != "float32"), f"{name} runs on tensor cores"
        if (gpu_info, dtype) == (H100, "bfloat16"):
            assert spilled_bytes(kernel) == 0, name


def check_waits_first(name, ptx):
    """It starts while earlier kernels still write its inputs. Only a norm reads anything first: its weights."""
    early, wait, _ = ptx.partition("griddepcontrol.wait")
    assert wait, f"{name} never waits for its inputs"
    touches = set(re.findall(r"\s(ld\.global|st\.global|cp\.async|atom)\b", early))
    assert touches <= ({"ld.global"} if name == "_add_norm" else set()), f"{name} does {touches} before it waits"


def spilled_bytes(kernel):
    import triton

    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


class InterpretedGpu(Gpu):
    """CPU tensors, for Triton's interpreter. As in a CUDA graph, a replay runs no Python and sees no new tensor."""

    torch_device, pinned = torch.device("cpu"), Device.pinned

    def __init__(self):
        self.cuda = FakeCuda(GpuInfo("Triton's interpreter", (9, 0), processors=3))
        super().__init__()

    def capture(self, work):
        work()
        recorder = _Recorder()
        with recorder, intercept_launches(recorder.launch):
            work()

        def replay():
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


class MetaGpu(Gpu):
    """The real device object over a fake `torch.cuda`, and tensors with no values, so that reading one raises.

    Under `watch`, so does all else that would stall, crash or race. `operations` lists all that was launched.
    """

    torch_device = torch.device("meta")

    def __init__(self, gpu_info=H100, total=80 * GIB, available=None, working=GIB):
        self.cuda = FakeCuda(gpu_info, total, available, working)
        self.timeline, self.operations = self.cuda.timeline, []
        super().__init__()

    @contextmanager
    def watch(self, strict=True):
        def launch(kernel, grid, args, options):
            assert all(tensor.is_meta for tensor in tensors_in(args)), f"{kernel.__name__} mixes devices"
            pools = [each for name, each in zip(kernel.arg_names, args, strict=False) if name in _POOLS]
            self.cuda.launch(tensors_in(args), pools if options.get("TO_POOL", True) else [])
            self.timeline.append(kernel.__name__)
            self.operations.append(kernel.__name__)

        with self.watch_ops(strict), intercept_launches(launch):
            yield

    def watch_ops(self, strict):
        """Unless it is strict, tensors may be sent to the GPU the slow way, as weights are at start."""
        return _Watch(self, strict)


class _Watch(TorchDispatchMode):
    def __init__(self, gpu, strict):
        super().__init__()
        self._cuda, self._operations, self._strict = gpu.cuda, gpu.operations, strict

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, aten = dict(kwargs or {}), torch.ops.aten
        if kwargs.pop("pin_memory", False):
            return self._cuda.pin(func(*args, **kwargs))
        if func is aten.copy_.default and args[0].device != args[1].device:
            self._cuda.copy(args[1], args[0], non_blocking=args[2:] == (True,))
            return args[0]
        if func is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            assert not args[0].is_meta, "a copy blocks the host"
            if self._strict:
                self._cuda.copy(args[0], result := func(*args, **kwargs), kwargs.get("non_blocking"))
                return result
        inputs = [tensor for tensor in tensors_in(args, kwargs) if tensor.ndim]
        assert len({tensor.device for tensor in inputs}) <= 1, f"{func} mixes devices"
        result = func(*args, **kwargs)
        outputs = [tensor for tensor in tensors_in(result) if tensor.is_meta]
        if outputs and not (func.is_view or "empty" in func.__name__):
            self._cuda.launch([tensor for tensor in inputs if tensor.is_meta], outputs)
            self._operations.append(func.__name__)
        return result


class TimedGpu(MetaGpu):
    """It computes nothing, but takes as long as a GPU would: over its steps, and beside them over copies by PCIe."""

    PCIE_BYTES_PER_SECOND = 25e9

    def __init__(self, total):
        super().__init__(total=total)
        self._done_at, self._thread, self._has_captured = 0.0, threading.local(), False

    def keep_busy(self, seconds):
        self._done_at = max(self._done_at, time.monotonic()) + seconds

    @contextmanager
    def side_stream(self):
        self._thread.is_beside = True
        yield
        del self._thread.is_beside

    def record(self):
        done_at = 0 if hasattr(self._thread, "is_beside") else self._done_at
        return SimpleNamespace(synchronize=lambda: time.sleep(max(0, done_at - time.monotonic())))

    def pinned(self, shape, dtype):
        return torch.zeros(shape, dtype=dtype)

    def download(self, tensor):
        return torch.full(tensor.shape, 2, dtype=tensor.dtype)

    def copy_to_host(self, tensor, target):
        time.sleep(target.nbytes / self.PCIE_BYTES_PER_SECOND)

    def copy_from_host(self, source):
        time.sleep(source.nbytes / self.PCIE_BYTES_PER_SECOND)
        return super().copy_from_host(source)

    def capture(self, work):
        if not self._has_captured:  # the first and largest makes the results' tensors
            work()
        self._has_captured = True
        return lambda: None
