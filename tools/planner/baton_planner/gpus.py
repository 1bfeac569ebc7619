"""A step's cost on a GPU that nobody has measured, from its data sheet."""

from dataclasses import dataclass, replace

from baton.checkpoint.model_config import ModelConfig
from baton.core.errors import BatonError
from baton.core.step_cost import StepCost
from baton_bench.latency.arithmetic import Arithmetic
from baton_planner.config import HardwareConfig

# Assumptions, which docs/plan.md lists: the shares of the data sheet that kernels reach, and their fixed costs.
_BANDWIDTH_SHARE, _PRODUCT_SHARE, _ATTENTION_SHARE, _LINK_SHARE = 0.8, 0.65, 0.4, 0.7
_LAYER_SECONDS, _ALL_REDUCE_SECONDS, _ROW_SECONDS = 30e-6, 15e-6, 3e-6
_PCIE_4 = 32


@dataclass(frozen=True)
class DataSheet:
    name: str
    memory_gib: float
    """What the driver shows, which is less than the name says."""
    tflops: float
    """Dense, in 16 bits."""
    bandwidth: float
    link: float
    """In each direction. Like `bandwidth`, it is in GB/s."""


GPUS = {
    "a100": DataSheet("A100 SXM 80GB", 79, 312, 2039, 300),
    "a100-40gb": DataSheet("A100 SXM 40GB", 39, 312, 1555, 300),
    "b200": DataSheet("B200", 178, 2250, 8000, 900),
    "h100": DataSheet("H100 SXM", 79, 989, 3350, 450),
    "h200": DataSheet("H200 SXM", 139, 989, 4800, 450),
    "l4": DataSheet("L4", 22, 121, 300, _PCIE_4),
    "l40s": DataSheet("L40S", 44, 362, 864, _PCIE_4),
}


def choose_gpu(config: HardwareConfig) -> DataSheet:
    given = {"memory_gib": config.gpu_memory_gib, "tflops": config.gpu_tflops, "bandwidth": config.gpu_bandwidth}
    sheet = GPUS.get((config.gpu or "").lower())
    if not (sheet or all(given.values())):
        fault = f"the GPU {config.gpu!r:.40} is not known" if config.gpu else "the hardware is not given"
        raise BatonError(
            f"{fault}; pass --gpu with one of {', '.join(GPUS)}, or all of --gpu-memory-gib, --gpu-tflops and "
            f"--gpu-bandwidth, or a --profile from `baton bench latency`."
        )
    figures = {name: value for name, value in (given | {"link": config.gpu_link}).items() if value}
    return replace(sheet or DataSheet(config.gpu or "GPU", 0, 0, 0, _PCIE_4), **figures)  # type: ignore[arg-type]


def estimate_cost(sheet: DataSheet, model: ModelConfig, gpus: int, kv_dtype: str = "bfloat16") -> StepCost:
    work = Arithmetic(model, "bfloat16", kv_dtype, gpus)
    bandwidth, flops = gpus * sheet.bandwidth * 1e9 * _BANDWIDTH_SHARE, gpus * sheet.tflops * 1e12
    # In a ring, each GPU sends its activations nearly twice over.
    ring_seconds = 2 * (gpus - 1) / gpus * 2 * model.hidden_size / (sheet.link * 1e9 * _LINK_SHARE)

    def seconds(tokens: int) -> float:
        products = max(work.weight_bytes(tokens) / bandwidth, tokens * work.token_flops / (flops * _PRODUCT_SHARE))
        all_reduce = _ALL_REDUCE_SECONDS + tokens * ring_seconds if gpus > 1 else 0
        return products + model.num_layers * (_LAYER_SECONDS + 2 * all_reduce)

    knots = tuple(2**power for power in range(15))
    return StepCost(
        tokens=knots,
        seconds=tuple(map(seconds, knots)),
        per_row=_ROW_SECONDS + work.row_flops / (flops * _PRODUCT_SHARE),
        per_context_token=work.kv_bytes / bandwidth,
        per_pair=work.pair_flops / (flops * _ATTENTION_SHARE),
        per_sequence=work.sequence_bytes / bandwidth,
    )
