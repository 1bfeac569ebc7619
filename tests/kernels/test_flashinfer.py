"""Our calls through FlashInfer's own Python, down to where it loads a GPU kernel."""

import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from baton.checkpoint.model_config import WHOLE_CONTEXT
from tests.support.gpus import A100, H100
from tests.support.libraries import attend, check_bounds
from tests.versions.declared import PYPROJECT
from tests.versions.test_environments import CACHE

pytestmark = [pytest.mark.full, pytest.mark.skipif(sys.platform != "linux", reason="FlashInfer is for Linux only")]

# All its requirements would be gigabytes. Importing it needs only these beyond the tests' own.
NEEDED = ["apache-tvm-ffi<0.2", "nvidia-ml-py"]
CAUSAL, NHD = 1, 0
# Where the scale is among the arguments that follow the window.
SCALE_AT = {"fa2": 10, "fa3": 6}


@pytest.fixture(scope="module")
def flashinfer(tmp_path_factory):
    """In a folder of its own, since other tests must not find it installed."""
    folder, wanted = CACHE / "flashinfer", PYPROJECT["project"]["optional-dependencies"]["flashinfer"]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps", "--upgrade"]
    subprocess.run([*install, "--target", folder, *wanted, *NEEDED], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path_factory.mktemp("flashinfer")))
        patch.setenv("FLASHINFER_CUDA_ARCH_LIST", "8.0 9.0a")
        patch.syspath_prepend(folder)
        yield __import__("flashinfer")
    for name in [name for name in sys.modules if name.partition(".")[0] == "flashinfer"]:
        del sys.modules[name]


def load_on_the_cpu(loaded, spec):
    """The kernel that `spec` would compile, with the arguments of its C++ source."""
    backend = "fa3" if spec.name.endswith("sm90") else "fa2"

    def ragged_run(_floats, _integers, _plan, q, k, v, q_bounds, k_bounds, out, _lse, mask, layout, behind, *rest):
        check_bounds((q_bounds, k_bounds), (q, k))
        assert (mask, layout) == (CAUSAL, NHD)
        assert f"dtype_q_bf16_dtype_kv_bf16_dtype_o_bf16_dtype_idx_i32_head_dim_qk_{q.shape[2]}" in spec.name
        assert f"head_dim_vo_{v.shape[2]}_posenc_0_use_swa_{behind >= 0}_use_logits_cap_False" in spec.name
        loaded.append(backend)
        out.copy_(attend(q, k, v, rest[SCALE_AT[backend]], behind))

    return SimpleNamespace(plan=lambda *_: [], ragged_run=ragged_run, paged_run=None)


@pytest.mark.parametrize(("gpu_info", "backend"), [(A100, "fa2"), (H100, "fa3")], ids=["A100", "H100"])
def test_it_takes_our_arguments_and_hands_them_to_its_kernel(flashinfer, monkeypatch, gpu_info, backend):
    from baton.kernels.cuda.prompts.libraries import FlashInfer

    empty, loaded = torch.empty, []
    monkeypatch.setattr(torch, "empty", lambda *shape, pin_memory=False, **options: empty(*shape, **options))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    for name in ("Event", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(flashinfer.utils, "get_compute_capability", lambda _: gpu_info.capability)
    monkeypatch.setattr(flashinfer.utils, "is_sm90a_supported", lambda _: gpu_info is H100)
    monkeypatch.setattr(flashinfer.jit.core.JitSpec, "build_and_load", lambda spec: load_on_the_cpu(loaded, spec))

    library, randn = FlashInfer(torch.device("cpu")), partial(torch.randn, dtype=torch.bfloat16)
    # Heads, KV heads, the sizes of a key and a value, and the window. The last are DeepSeek-V3's expanded latents.
    layers = [(8, 2, 128, 128, WHOLE_CONTEXT)] * 2 + [(4, 2, 256, 256, 9), (2, 2, 192, 128, WHOLE_CONTEXT)]
    for tokens, context in [(20, 50), (33, 33)]:
        for heads, kv_heads, key, value, window in layers:
            q, k, v = (
                randn(tokens, 2 * heads, key)[:, heads:],
                randn(context, kv_heads, key),
                randn(context, kv_heads, value),
            )
            expected = attend(q, k, v, 0.07, -1 if window == WHOLE_CONTEXT else window - 1)
            assert torch.equal(library(q, k, v, 0.07, window), expected)
    assert loaded == [backend] * 8
