"""What several kernels share: a tile's sizes, its product, an MLP's activation, and overlapping launches."""

import os
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from baton.checkpoint.experts_config import ClampedSwiglu, ExpertActivation

# Triton 3.9 warns unless this is set, since 3.10 will no longer fuse multiplications with additions by default.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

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


def describe_activation(activation: ExpertActivation | None) -> dict[str, Any]:
    """As a kernel's constants. SIDES is 2 with a gate."""
    if isinstance(activation, ClampedSwiglu):
        return {"ACTIVATION": "clamped", "SIDES": 2, "ALPHA": activation.alpha, "LIMIT": activation.limit}
    return {"ACTIVATION": activation, "SIDES": 1 if activation in (None, "relu2") else 2, "ALPHA": 0, "LIMIT": 0}


@triton.jit
def activate(
    x: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """`x` is the gate, if there is one. Unlike `tl.maximum`, a comparison keeps NaN."""
    if ACTIVATION == "relu2":
        result = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "clamped":
        gate = tl.where(x > LIMIT, LIMIT, x)
        result = gate / (1 + tl.exp(-ALPHA * gate)) * (limited(up, LIMIT) + 1)
    else:  # (1 + tanh(u)) / 2 is the sigmoid of 2u, and the factor is 2 * sqrt(2 / pi)
        logit = 1.5957691216 * (x + 0.044715 * x * x * x) if ACTIVATION == "gelu" else x
        result = x / (1 + tl.exp(-logit)) * up
    return result


@triton.jit
def limited(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))
