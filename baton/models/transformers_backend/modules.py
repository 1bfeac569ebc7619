"""Baton's kernels in place of the modules that hold a model's large matrices."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from baton.kernels.interface import Embedding, Linear, Ops
from baton.kernels.weight import Expert, Weight, dequantize


def multiply(ops: Ops, kernel: Linear, x: Tensor) -> Tensor:
    rows = ops.from_torch(x.reshape(-1, x.shape[-1]).contiguous())
    return ops.to_torch(kernel(rows)).view(*x.shape[:-1], -1)


class KernelLinear(nn.Linear):
    ops: Ops
    kernel: Linear

    def forward(self, x: Tensor) -> Tensor:
        product = multiply(self.ops, self.kernel, x)
        return product if self.bias is None else product.add_(self.bias)


class KernelEmbedding(nn.Embedding):
    ops: Ops
    kernel: Embedding

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.ops.to_torch(self.kernel.lookup(token_ids.flatten())).view(*token_ids.shape, -1)


def use_kernel(module: nn.Module, ops: Ops, kernel: Linear) -> None:
    """The module keeps an empty `weight`, since models read its type and device."""
    module.__class__ = _with_kernel(type(module))
    vars(module).update(ops=ops, kernel=kernel)
    module.weight = nn.Parameter(ops.to_torch(ops.from_torch(torch.empty(0))), requires_grad=False)


def _with_kernel(own: type[nn.Module]) -> type[nn.Module]:
    """A subclass that scales or norms its embeddings still does, and its `super()` is the kernel."""
    if not issubclass(own, nn.Embedding):
        return KernelLinear
    return KernelEmbedding if own is nn.Embedding else type(own.__name__, (own, KernelEmbedding), {})


def is_experts(module: nn.Module) -> bool:
    """Those that Transformers lets a backend run."""
    return getattr(module, "has_gate", False) and not getattr(module, "has_post_expert_norm", False)


def use_expert_kernels(module: Any, ops: Ops, stacks: Mapping[str, list[Weight]]) -> None:
    """`stacks` has each of the module's parameters, one expert at a time."""

    def each_expert() -> Iterator[Expert]:
        for index, pair in enumerate(zip(stacks["gate_up_proj"], stacks["down_proj"], strict=True)):
            up, down = (dequantize(each).T.contiguous() for each in pair) if module.is_transposed else pair
            biases = [stacks[f"{name}_proj_bias"][index] for name in ("gate_up", "down") if module.has_bias]
            yield Expert(up, down, *map(dequantize, biases))

    experts = _fused if _is_swiglu(module) else _one_by_one
    module.forward = experts(module, ops, each_expert(), len(stacks["down_proj"]))
    for name in stacks:
        delattr(module, name)


def _is_swiglu(module: Any) -> bool:
    """Some clamp or interleave their gates, in some of their layers."""
    probe = torch.tensor([[-1e3, -1.0, 0.5, 1e3, 2.0, -3.0, -1e3, 1e3]])
    plain = functional.silu(probe[:, :4]) * probe[:, 4:]
    return not module.has_bias and torch.allclose(module._apply_gate(probe), plain)


def _fused(_: Any, ops: Ops, weights: Iterator[Expert], count: int) -> Any:
    kernel = ops.experts(weights, count)

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        # The kernel takes the types that its own router gives, so that router supplies the arrays.
        routes = ops.top_k(ops.from_torch(top_k_weights.contiguous()), top_k_index.shape[1], False)
        for array, values in zip(routes, (top_k_index, top_k_weights), strict=True):
            ops.to_torch(array).copy_(values)
        return multiply(ops, lambda x: kernel(x, *routes), hidden_states)

    return forward


def _one_by_one(module: Any, ops: Ops, weights: Iterator[Any], _: int) -> Any:
    kernels = [(ops.linear(each.up, each.up_bias), ops.linear(each.down, each.down_bias)) for each in weights]

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in set(top_k_index.flatten().tolist()):
            (up, down), (rows, places) = kernels[expert], torch.where(top_k_index == expert)
            result = multiply(ops, down, module._apply_gate(multiply(ops, up, hidden_states[rows])))
            total.index_add_(0, rows, result.float() * top_k_weights[rows, places, None])
        return total.to(hidden_states.dtype)

    return forward
