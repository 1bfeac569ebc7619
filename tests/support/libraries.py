"""Stand-ins on a CPU for the libraries' GPU kernels, with the checks that their sources make."""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import torch
from torch.nn import functional


def _scaled_grouped_mm(x, weights, x_scales, x_kinds, _, scales, kinds, __, offs, bias=None, dtype=None, *rest):
    assert x_kinds == kinds == [functional.ScalingType.RowWise.value]
    return torch._scaled_grouped_mm(x, weights, *x_scales, *scales, offs, bias, out_dtype=dtype)


@contextmanager
def without_values():
    """Before torch 2.16, only the older form of `scaled_grouped_mm`'s kernel takes tensors with no values."""
    with torch.library._scoped_library("aten", "IMPL") as aten:
        if not torch.ops.aten._scaled_grouped_mm_v2.default.has_kernel_for_dispatch_key(torch.DispatchKey.Meta):
            aten.impl("_scaled_grouped_mm_v2", _scaled_grouped_mm, "Meta")
        yield


def attend(q, k, v, scale, behind):
    """In both libraries the last query goes with the last key."""
    assert q.dtype == k.dtype == v.dtype in (torch.float16, torch.bfloat16)
    assert k.shape[:2] == v.shape[:2]
    assert q.shape[2] == k.shape[2] <= 256
    assert not q.shape[1] % k.shape[1]
    for x in (q, k, v):
        assert x.stride(2) == 1
        assert not any(size * x.itemsize % 16 for size in (x.storage_offset(), x.shape[2], *x.stride()[:2]))
    ages = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    seen = (ages >= 0) & ((ages <= behind) | (behind < 0))
    heads = (x.float().transpose(0, 1) for x in (q, k, v))
    return (
        functional.scaled_dot_product_attention(*heads, seen, scale=scale, enable_gqa=True).transpose(0, 1).to(q.dtype)
    )


def check_bounds(bounds, tensors):
    assert [(each.dtype, each.tolist()) for each in bounds] == [(torch.int32, [0, len(x)]) for x in tensors]


def _flash_attention_forward(q, k, v, q_bounds, k_bounds, most_q, most_k, dropout, is_causal, debug, **options):
    check_bounds((q_bounds, k_bounds), (q, k))
    assert (most_q, most_k, dropout, options["window_size_right"]) == (len(q), len(k), 0, 0)
    assert k.shape == v.shape
    return attend(q, k, v, options["scale"], options["window_size_left"]), *(torch.empty(0) for _ in range(4))


class _RaggedWrapper:
    def __init__(self, float_workspace_buffer, kv_layout):
        assert (float_workspace_buffer.dtype, kv_layout) == (torch.uint8, "NHD")

    def plan(self, qo_indptr, kv_indptr, **options):
        self._bounds, self._plan = (qo_indptr, kv_indptr), SimpleNamespace(**options)

    def run(self, q, k, v):
        plan = self._plan
        check_bounds(self._bounds, (q, k))
        assert (plan.num_qo_heads, plan.head_dim_qk, plan.num_kv_heads, plan.head_dim_vo) == q.shape[1:] + v.shape[1:]
        assert (plan.causal, plan.q_data_type) == (True, q.dtype)
        return attend(q, k, v, plan.sm_scale, plan.window_left)


@contextmanager
def on_the_cpu():
    """Torch's own `varlen_attn` still runs, down to its call of the kernel."""
    package = SimpleNamespace(BatchPrefillWithRaggedKVCacheWrapper=_RaggedWrapper, __spec__=ModuleSpec("", None))
    with torch.library._scoped_library("aten", "IMPL") as aten:
        aten.impl("_flash_attention_forward", _flash_attention_forward, "CPU")
        sys.modules["flashinfer"] = package
        try:
            yield
        finally:
            del sys.modules["flashinfer"]
