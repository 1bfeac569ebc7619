"""A mixture of experts. Its grids depend on the batch's shape alone, as a CUDA graph needs."""

from collections.abc import Iterable
from typing import Any

import torch
import triton
from torch import Tensor

from baton.checkpoint.experts_config import ExpertActivation
from baton.kernels.cuda.common import Tiling
from baton.kernels.cuda.elementwise import quantize
from baton.kernels.cuda.experts.grouped import run_grouped, suits_grouped_mm
from baton.kernels.cuda.experts.pairs import list_pairs, sum_pairs
from baton.kernels.cuda.experts.stack import ExpertStack
from baton.kernels.cuda.linear import FEW_FP8_ROWS
from baton.kernels.cuda.matmul import Matrix, multiply
from baton.kernels.device import Gpu
from baton.kernels.interface import MOST_GRAPHED_TOKENS
from baton.kernels.weight import Expert, Fp8Weight

# With more rows than this for each expert, arithmetic outweighs the copies that torch's grouped products need.
_FEW_GROUPED_ROWS = 64


class TritonExperts:
    def __init__(
        self,
        weights: Iterable[Expert],
        count: int,
        activation: ExpertActivation,
        gpu: Gpu,
        dtype: torch.dtype,
        ranks: int = 1,
        *,
        w8a8: bool = False,
        grouped: bool = False,
    ) -> None:
        self._count, self._activation, self._gpu, self._w8a8 = count, activation, gpu, w8a8
        self._ranks = ranks
        self._stack = stack = ExpertStack(weights, count, gpu.torch_device, dtype)
        self._grouped = grouped and all(suits_grouped_mm(each, gpu.info, w8a8=w8a8) for each in (stack.up, stack.down))

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor, tiling: Tiling | None = None) -> Tensor:
        x, chosen, shares = x.contiguous(), chosen.contiguous(), shares.contiguous()
        stack, count, gpu_info = self._stack, self._count, self._gpu.info
        routes = list_pairs(chosen, count, gpu_info)
        each = triton.cdiv(chosen.numel(), count * self._ranks)  # an expert's rows, on average
        # Never in a graph, where torch's may make illegal accesses (pytorch#169970).
        if self._grouped and each > _FEW_GROUPED_ROWS and len(x) > MOST_GRAPHED_TOKENS:
            results, rows = run_grouped(x, chosen, routes, stack, self._activation, gpu_info)
            return sum_pairs(results, rows, stack.down_bias, chosen, shares, count, gpu_info)

        def project(rows: Tensor, weight: Matrix, **options: Any) -> Tensor:
            inputs: Tensor | Fp8Weight = rows
            if self._w8a8 and isinstance(weight, Fp8Weight) and each > FEW_FP8_ROWS // 4:
                inputs = quantize(rows, weight.group, gpu_info)
            return multiply(inputs, weight, x.dtype, gpu_info, routes=routes, rows_each=each, tiling=tiling, **options)

        inner = project(x, stack.up, bias=stack.up_bias, activation=self._activation)
        return sum_pairs(project(inner, stack.down), None, stack.down_bias, chosen, shares, count, gpu_info)

    def stacks(self) -> list[Tensor]:
        return [each.flatten(1).view(torch.uint8) for each in self._stack.memory]
