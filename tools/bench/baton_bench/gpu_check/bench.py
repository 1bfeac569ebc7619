"""What every section works with: the GPU, the sizes of its trials, and ways to run and time things on it."""

import itertools
import json
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import EngineConfig
from baton.core.errors import BatonError
from baton.core.request import Request
from baton.core.sampling_params import SamplingParams
from baton.engine.engine import Engine
from baton.engine.start import start_engine
from baton.engine.transfer.messages import PeerConfig
from baton.kernels.device import Gpu
from baton.stores.interface import NO_STORE, Store
from baton_bench.gpu_check.models import LLAMA_8B, OTHER_FAMILIES, QWEN_35B_A3B, Config


class Finding(NamedTuple):
    text: str
    figures: Mapping[str, float] = {}
    passed: bool = True


class Ceilings(NamedTuple):
    bandwidth: float
    """Of a plain copy, in bytes read and written a second."""
    flops: float


@dataclass(frozen=True)
class Sizes:
    dense: Config = field(default_factory=LLAMA_8B.copy)
    sparse: Config = field(default_factory=QWEN_35B_A3B.copy)
    batches: tuple[int, ...] = (1, 8, 32, 128, 256)
    context: int = 256
    steps: int = 64
    prompt: int = 2048
    long_prompt: int = 8192
    """It is the most tokens in a step too."""
    repeats: int = 16
    blocks: int | None = None
    """By default a pool takes all the memory that it may, as a worker's does."""
    latent: Config = field(default_factory=OTHER_FAMILIES["latent"].copy)


@dataclass
class Bench:
    gpu: Gpu
    sizes: Sizes
    scratch: Path
    results: Path

    def __post_init__(self) -> None:
        self._ids, self._random = itertools.count(), random.Random(0)
        self.dtype: torch.dtype = getattr(torch, self.sizes.dense["dtype"])

    @cached_property
    def ceilings(self) -> Ceilings:
        """Ask before an engine has taken the GPU's memory."""
        source, target = self.randn(2, 4, side := self.sizes.long_prompt, side)
        copy = self.seconds(lambda _: target.copy_(source))
        product = self.seconds(lambda _: torch.mm(source[0], source[1].T, out=target[0]))
        return Ceilings(2 * source.nbytes / copy, 2 * side**3 / product)

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.gpu.torch_device)

    def seconds(self, call: Callable[[int], object]) -> float:
        """For one call, replayed from a graph so that launching it costs nothing. Each gets its number."""

        def work() -> None:
            for number in range(self.sizes.repeats):
                call(number)

        return self._median_seconds(self.gpu.capture(work)) / self.sizes.repeats

    def eager_seconds(self, call: Callable[[], object]) -> float:
        """For one call that cannot be in a graph, and that takes far longer than its launches."""
        call()
        return self._median_seconds(lambda: [call() for _ in range(self.sizes.repeats)]) / self.sizes.repeats

    def _median_seconds(self, work: Callable[[], object]) -> float:
        times = []
        for _ in range(3):
            self.gpu.record().synchronize()
            start = time.perf_counter()
            work()
            self.gpu.record().synchronize()
            times.append(time.perf_counter() - start)
        return median(times)

    def save_config(self, model: Config) -> Path:
        (folder := self.scratch / str(next(self._ids))).mkdir()
        (folder / "config.json").write_text(json.dumps(model))
        return folder

    def config(self, **settings: Any) -> EngineConfig:
        usual = {"load_format": "dummy", "dtype": self.sizes.dense["dtype"], "max_num_seqs": max(self.sizes.batches)}
        usual |= {"max_num_batched_tokens": self.sizes.long_prompt, "num_gpu_blocks_override": self.sizes.blocks}
        return EngineConfig(**usual | settings)

    def start(self, folder: Path, store: Store = NO_STORE, peers: PeerConfig | None = None, **settings: Any) -> Engine:
        config = self.config(**settings)
        checkpoint = open_checkpoint(str(folder), weights=not config.dummy_weights)
        engine = start_engine(checkpoint, config, store, device=self.gpu, peers=peers)
        if engine.failed_kernels:
            raise BatonError(f"these kernels failed their check: {', '.join(engine.failed_kernels)}.")
        return engine

    def tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self.sizes.dense["vocab_size"]), k=count)

    def add(self, engine: Engine, prompt: list[int], leg: Mapping[str, Any] = {}, **params: Any) -> int:
        """The `leg` has more fields of the request."""
        params.setdefault("temperature", 0)
        sampling, request_id = SamplingParams(ignore_eos=True, **params), next(self._ids)
        engine.add(Request(id=request_id, token_ids=prompt, prompt_len=len(prompt), params=sampling, **leg))
        return request_id
