"""From tokens to their experts and back. A pair is a token and one of its experts, numbered token * active + rank.

A pair whose expert is on another rank is in no list, and its rows are never written or read.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.common import wait_for_inputs
from baton.kernels.cuda.matmul import Routes
from baton.kernels.device import GpuInfo

_LIST_SPAN, _SUM_SPAN = 4096, 1024


def list_pairs(chosen: Tensor, experts: int, gpu_info: GpuInfo) -> Routes:
    tokens, active = chosen.shape
    routes = Routes(chosen.new_empty(experts, tokens), chosen.new_empty(experts), active)
    _list_pairs[(experts,)](
        *(chosen, routes.pairs, routes.counts, tokens),
        ACTIVE=active,
        SPAN=_LIST_SPAN,
        num_warps=8,
        launch_pdl=gpu_info.has_pdl,
    )
    return routes


def sum_pairs(
    results: Tensor,
    rows: Tensor | None,
    bias: Tensor | None,
    chosen: Tensor,
    shares: Tensor,
    experts: int,
    gpu_info: GpuInfo,
) -> Tensor:
    """Each token's results, plus their experts' bias, times their shares. `rows` says where each pair's result is."""
    (tokens, active), width = chosen.shape, results.shape[1]
    out = results.new_empty(tokens, width)
    _sum[tokens, triton.cdiv(width, _SUM_SPAN)](
        *(results, rows, bias, chosen, shares, out),
        WIDTH=width,
        EXPERTS=experts,
        ACTIVE=active,
        SPAN=_SUM_SPAN,
        launch_pdl=gpu_info.has_pdl,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _list_pairs(
    chosen: tl.tensor, pairs: tl.tensor, counts: tl.tensor, tokens: tl.int32, ACTIVE: tl.constexpr, SPAN: tl.constexpr
) -> None:
    """One expert's pairs, in order. It needs no atomics, so a step's result never depends on timing."""
    wait_for_inputs()
    expert, count = tl.program_id(0), tl.zeros([], tl.int32)
    for start in range(0, tokens * ACTIVE, SPAN):
        each = start + tl.arange(0, SPAN)
        is_own = tl.load(chosen + each, each < tokens * ACTIVE, -1) == expert
        places = count + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(pairs + expert.to(tl.int64) * tokens + places, each, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def _sum(
    results: tl.tensor,
    rows: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    total = tl.zeros([SPAN], tl.float32)
    for rank in tl.static_range(ACTIVE):
        pair = token * ACTIVE + rank
        expert = tl.load(chosen + pair)
        is_here, inside = expert < EXPERTS, (expert < EXPERTS) & (columns < WIDTH)
        row = pair if rows is None else tl.load(rows + pair, is_here, 0).to(tl.int64)
        result = tl.load(results + row * WIDTH + columns, inside, 0.0).to(tl.float32)
        if bias is not None:
            result += tl.load(bias + expert * WIDTH + columns, inside, 0.0).to(tl.float32)
        total += result * tl.load(shares + pair, is_here, 0.0)
    tl.store(out + token * WIDTH + columns, total.to(out.dtype.element_ty), columns < WIDTH)
