"""These run on a GPU under `make gpu-check`, and otherwise in Triton's interpreter, in a process of their own."""

import threading
from contextlib import nullcontext

import pytest
import torch

from baton.checkpoint.files import open_checkpoint
from baton.kernels.device import Gpu
from tests.support.gpus import InterpretedGpu
from tests.support.libraries import on_the_cpu
from tests.support.oracle import Oracle
from tests.support.tiny import save_tiny_model


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """It patches triton.language anew at every call inside a kernel, even of `tl.sum`. Once a launch is enough."""
    if torch.cuda.is_available():
        return
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}
    lock = threading.Lock()

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_alone(*args, **options):
        with lock:  # the patches are global, and blocks are copied on other threads
            patched.clear()
            return launch(*args, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_alone)


@pytest.fixture(autouse=True)
def interpreter_rounds(monkeypatch):
    """Its own rounding to FP8 loses the carry into the exponent, and to bfloat16 it only cuts bits off."""
    if torch.cuda.is_available():
        return
    from triton.runtime import interpreter

    def convert(values, source, target, rounding, own=interpreter._convert_float):
        if target.is_fp8e4nv():
            return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        if target.is_bf16() and source.is_fp32():
            return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
        return own(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", convert)


@pytest.fixture(autouse=True)
def attention_libraries():
    with nullcontext() if torch.cuda.is_available() else on_the_cpu():
        yield


@pytest.fixture
def gpu():
    torch.manual_seed(0)
    return Gpu() if torch.cuda.is_available() else InterpretedGpu()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return open_checkpoint(str(save_tiny_model(tmp_path_factory.mktemp("tiny"))), weights=True)


@pytest.fixture(scope="session")
def oracle(checkpoint):
    return Oracle(checkpoint.folder)
