"""What several kernels share: a tile's sizes, its product, a gate's activation, and overlapping launches."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

# Triton's interpreter cannot multiply bfloat16, or run PTX.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    """How much one turn of the loop takes: inputs in a product, and keys in attention."""
    warps: int
    stages: int


@triton.jit
def wait_for_inputs() -> None:
    """Programmatic dependent launch. A kernel with `launch_pdl` starts while earlier ones still run.

    So each of its programs must call this before it writes anything, or reads anything but weights.
    """
    if not INTERPRETED and cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    if INTERPRETED or a.dtype == tl.float32:
        result = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")  # not TF32
    else:
        result = tl.dot(a, b, total)
    return result


@triton.jit
def activate(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u, and the factor is 2 * sqrt(2 / pi).
    logit = 1.5957691216 * (gate + 0.044715 * gate * gate * gate) if ACTIVATION == "gelu" else gate
    return gate / (1 + tl.exp(-logit))
