"""The speed of Llama-3.1-8B's shape in bfloat16, beside what the same GPU reaches on a plain copy and product.

python -m benchmarks.gpu_speed
"""

import itertools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from baton.checkpoint.files import Checkpoint
from baton.checkpoint.model_config import ModelConfig
from baton.checkpoint.parse import parse_model_config
from baton.config.engine import EngineConfig
from baton.core.cache_spec import BLOCK_SIZE
from baton.core.errors import BatonError
from baton.core.request import Request
from baton.core.sampling_params import SamplingParams
from baton.engine.engine import Engine
from baton.engine.start import start_engine
from baton.kernels.cuda import TritonOps
from baton.kernels.device import Gpu
from baton.kernels.interface import AttentionOptions, LayerCache
from baton.kernels.self_check import make_batch

LLAMA_8B = parse_model_config(
    {
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    }
)
_ids = itertools.count()


@dataclass(frozen=True)
class Workload:
    model: ModelConfig = LLAMA_8B
    batches: tuple[int, ...] = (1, 32, 128)
    context: int = 256
    """Of the decode runs."""
    steps: int = 100
    long_context: int = 2048
    """Of attention alone, and of the prompts."""
    matrix: int = 8192
    repeats: int = 20


def report(gpu: Gpu, work: Workload = Workload()) -> None:
    model, dtype = work.model, getattr(torch, work.model.dtype)
    bandwidth, flops = _roofline(gpu, work, dtype)
    print(f"{gpu.info.name}: a copy moves {bandwidth / 1e12:.2f} TB/s, and a product does {flops / 1e12:.0f} TFLOP/s")
    for rows in work.batches:
        rate = _attention_bytes_per_second(gpu, work, rows, dtype)
        print(f"decode attention, {rows} x {work.long_context} tokens: {rate / 1e12:.2f} TB/s, {rate / bandwidth:.0%}")

    with TemporaryDirectory() as empty:
        config = EngineConfig(load_format="dummy", dtype=model.dtype, max_num_seqs=max(work.batches))
        engine = start_engine(Checkpoint(Path(empty), model), config, device=gpu)
    if engine.failed_kernels:
        raise BatonError(f"these kernels failed their check: {', '.join(engine.failed_kernels)}.")
    [group], table = model.cache_groups, model.vocab_size * model.hidden_size
    in_layers = model.num_parameters - table * (1 if model.tied_embeddings else 2)
    for rows in work.batches:
        kv_bytes = rows * (work.context + work.steps // 2) * group.block_bytes(model.dtype) / BLOCK_SIZE
        floor = max(
            ((in_layers + table) * dtype.itemsize + kv_bytes) / bandwidth, 2 * rows * (in_layers + table) / flops
        )
        step = _decode_step_seconds(engine, work, rows)
        print(
            f"decode, batch {rows}: {rows / step:.0f} tokens/s, {floor / step:.0%} of the roofline's {rows / floor:.0f}"
        )

    rate = _prefill_tokens_per_second(engine, work)
    done = rate * 2 * (in_layers + model.num_layers * model.num_heads * group.spec.head_dim * work.long_context)
    print(f"prefill, {work.long_context} tokens: {rate:.0f} tokens/s, {done / 1e12:.0f} TFLOP/s, {done / flops:.0%}")


def _seconds(gpu: Gpu, call: Callable[[], object], repeats: int) -> float:
    """For one call, replayed from a graph so that launching it costs nothing."""
    call()
    replay, times = gpu.capture(lambda: [call() for _ in range(repeats)]), []
    for _ in range(3):
        gpu.record().synchronize()
        start = time.perf_counter()
        replay()
        gpu.record().synchronize()
        times.append(time.perf_counter() - start)
    return min(times) / repeats


def _roofline(gpu: Gpu, work: Workload, dtype: torch.dtype) -> tuple[float, float]:
    source, target = torch.randn(2, 4, work.matrix, work.matrix, dtype=dtype, device=gpu.torch_device)
    copy = _seconds(gpu, lambda: target.copy_(source), work.repeats)
    product = _seconds(gpu, lambda: torch.mm(source[0], source[1].T, out=target[0]), work.repeats)
    return 2 * source.nbytes / copy, 2 * work.matrix**3 / product


def _attention_bytes_per_second(gpu: Gpu, work: Workload, rows: int, dtype: torch.dtype) -> float:
    model, ops, length = work.model, TritonOps(gpu, dtype), work.long_context
    tables = torch.randperm(rows * length // BLOCK_SIZE).view(rows, -1)
    # Each call has a layer of its own, or the GPU's cache would serve a small batch.
    [group] = model.cache_groups
    pool, dim = ops.make_pool(group.spec, work.repeats, tables.numel(), dtype), group.spec.head_dim
    batch, layers = make_batch(tables, [(length - 1, length)] * rows, gpu.torch_device), itertools.count()
    qkv = ops.from_torch(torch.randn(rows, (model.num_heads + 2 * group.spec.kv_heads) * dim))
    rotary, options = ops.table(torch.full((length, dim), 0.5)), AttentionOptions(model.num_heads, dim**-0.5)

    def attend() -> None:
        ops.attention.forward_with_rope(qkv, rotary, LayerCache(pool, next(layers) % work.repeats, 0), batch, options)

    return tables.numel() * group.block_bytes(model.dtype) / model.num_layers / _seconds(gpu, attend, work.repeats)


def _add(engine: Engine, count: int, length: int, max_tokens: int | None) -> None:
    for request_id in itertools.islice(_ids, count):
        prompt = random.choices(range(engine.limits.vocab_size), k=length)
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        engine.add(Request(id=request_id, token_ids=prompt, prompt_len=length, params=params))


def _decode_step_seconds(engine: Engine, work: Workload, rows: int) -> float:
    _add(engine, rows, work.context, None)
    while len(engine.step()) < rows:
        if not engine.has_requests:
            raise BatonError(f"{rows} requests do not fit the KV pool at once, or their logits are not finite.")
    start = time.perf_counter()
    tokens = sum(len(output.token_ids) for _ in range(work.steps) for output in engine.step())
    seconds = time.perf_counter() - start
    engine.reset()
    return seconds * rows / tokens


def _prefill_tokens_per_second(engine: Engine, work: Workload) -> float:
    for count in (work.repeats // 5, work.repeats):  # the first round warms up
        _add(engine, count, work.long_context, 1)
        start = time.perf_counter()
        while engine.has_requests:
            engine.step()
    return count * work.long_context / (time.perf_counter() - start)


if __name__ == "__main__":
    report(Gpu())
