"""Settings of `baton plan`."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from cyclopts import Parameter

from baton.config.engine import EngineConfig, flag, require_range
from baton.core.errors import BatonError
from baton_router.config import RouterConfig
from baton_router.scaling.config import ScalingConfig

MAX_GPUS = 4096


@dataclass(frozen=True, kw_only=True)
class HardwareConfig:
    gpu: str | None = None
    """Estimate from this GPU's data sheet: a100, a100-40gb, b200, h100, h200, l4 or l40s."""
    gpu_memory_gib: float | None = None
    """A GPU's memory. This and the next two describe a GPU that --gpu does not know, or correct one that it does."""
    gpu_tflops: float | None = None
    """A GPU's dense 16-bit TFLOP/s."""
    gpu_bandwidth: float | None = None
    """A GPU's memory bandwidth, in GB/s."""
    gpu_link: float | None = None
    """GB/s in each direction between the GPUs of a worker. For an unknown GPU, 32, as over PCIe 4."""
    profile: Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)] = ()
    """In place of a GPU, a file from `baton bench latency --save-profile`. Give one for each split to consider."""
    local: bool = False
    """The workers share the cores of the profile's one machine, as under `baton serve`."""
    network_gbps: float = 25
    """Gbit/s that each rank really moves in each direction, to other workers and the store together."""
    host_gbps: float | None = None
    """The same for all the ranks on a host. By default, their sum."""
    gpus_per_host: int = 8
    """How many GPUs share --host-gbps."""
    network_latency: float = 0.001
    """The seconds that each transfer takes besides."""

    def __post_init__(self) -> None:
        _require_between(self, "gpu_memory_gib gpu_tflops gpu_bandwidth gpu_link network_gbps host_gbps", 0.001, 1e6)
        require_range(self, "gpus_per_host", 1, MAX_GPUS)
        _require_between(self, "network_latency", 0, 60)
        figures = self.gpu_memory_gib, self.gpu_tflops, self.gpu_bandwidth
        if self.profile and (self.gpu or self.gpu_link or any(figures)):
            raise BatonError("the hardware is a --profile or a GPU, not both; leave out --gpu and its figures.")


@dataclass(frozen=True, kw_only=True)
class FleetChoice:
    gpu_budget: int | None = None
    """The most GPUs for both pools together; a CPU worker counts as one. A search and --autoscale need it."""
    prefill: int | None = None
    """With --decode, replay the workload on this one fleet, and do not search. By default 0, which is colocated."""
    decode: int | None = None
    """How many decode workers that fleet has."""
    tensor_parallel_size: int | None = None
    """The GPUs of each worker. By default a search tries 1, 2, 4 and 8, and a replay takes the fewest that fit."""
    prefill_gpus: int | None = None
    """The same, for the prefill pool alone."""
    decode_gpus: int | None = None
    """The same, for the decode pool alone."""
    store_gib: float | None = None
    """The store's size; 0 is none. By default a search finds it, and a replay has 64 for each GPU, or none if it is
    colocated."""
    autoscale: bool = False
    """Replay with the autoscaler, starting from --prefill and --decode, or else from 1:1."""
    min_prefill: int | None = None
    """The fewest prefill workers that the autoscaler leaves. By default 1, and a colocated fleet stays so."""
    autoscale_period: int = ScalingConfig.autoscale_period
    """The seconds between the autoscaler's decisions."""
    scale_down_delay: int = ScalingConfig.scale_down_delay
    """For how many seconds a pool must have been too large before it shrinks."""
    start_seconds: float = 60
    """How long a new worker holds its GPUs before it is ready."""

    def __post_init__(self) -> None:
        require_range(self, "gpu_budget decode tensor_parallel_size prefill_gpus decode_gpus", 1, MAX_GPUS)
        require_range(self, "prefill min_prefill", 0, MAX_GPUS)
        require_range(self, "autoscale_period", 1)
        require_range(self, "scale_down_delay", 0)
        _require_between(self, "store_gib start_seconds", 0, 1e9)
        if self.prefill is not None and self.decode is None:
            raise BatonError("--prefill names one fleet to replay, and needs --decode; a search takes neither.")


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The flags of `baton serve` that a simulation heeds."""

    max_model_len: int | None = None
    """The most tokens in a request. Longer ones count as failed. By default, the model's own limit."""
    max_num_batched_tokens: int | None = None
    """The most tokens in one step. By default, a search tunes it for the colocated fleet."""
    max_num_seqs: int = EngineConfig.max_num_seqs
    """The most requests that one worker runs at a time."""
    num_gpu_blocks_override: int | None = None
    """Each worker's KV pool in 16-token blocks. By default, what the GPU or the profile has room for."""
    gpu_memory_utilization: float = EngineConfig.gpu_memory_utilization
    """The share of a GPU's memory that a worker may use."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """With fp8, KV takes half the memory and half the network. With a --profile, fit that with the same flag."""
    kv_transfer: Literal["auto", "store"] = "auto"
    """Whether workers pull KV from each other, or hand it off only through the store."""
    routing_policy: Literal["prefix-aware", "least-loaded", "round-robin"] = RouterConfig.routing_policy
    """How a worker is chosen within a pool."""
    min_handoff_tokens: int = RouterConfig.min_handoff_tokens
    """With fewer uncached prompt tokens than this, a decode worker computes them itself. 0 always hands off."""
    max_queued_requests: int = RouterConfig.max_queued_requests
    """How many requests may be in progress beyond what the decode pool runs at once. The rest count as failed."""

    def __post_init__(self) -> None:
        require_range(self, "min_handoff_tokens max_queued_requests", 0)
        require_range(self, "num_gpu_blocks_override", 1, 2**22)
        self.engine()

    def engine(self) -> EngineConfig:
        return EngineConfig(**{name: value for name, value in vars(self).items() if hasattr(EngineConfig, name)})


def _require_between(settings: object, names: str, low: float, high: float) -> None:
    for name in names.split():
        if (value := getattr(settings, name)) is not None and not (math.isfinite(value) and low <= value <= high):
            raise BatonError(f"{flag(name)} must be from {low:g} to {high:,.0f}, not {value!r}.")
