"""A model's shape with dummy weights on the CPU: decode against the roofline, and prefill against Transformers.

python -m benchmarks.shapes benchmarks/qwen3.5-0.8b.json
python -m benchmarks.shapes benchmarks/deepseek-v3-0.9b.json --decode-only
python -m benchmarks.shapes benchmarks/nemotron-h-0.7b.json --decode-only
"""

import argparse
import itertools
import json
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from baton.checkpoint.files import Checkpoint
from baton.checkpoint.parse import parse_model_config
from baton.config.engine import EngineConfig
from baton.core.host.machine import usable_cores
from baton.core.request import Request
from baton.core.sampling_params import SamplingParams
from baton.core.step_cost import Shape
from baton.engine.engine import Engine
from baton.engine.start import start_engine
from baton.kernels.device import Device
from baton_bench.latency.arithmetic import Arithmetic
from baton_bench.latency.roofline import measure_roofline

ROUNDS, CONTEXT, STEPS = 5, 64, 48
# Without bfloat16 products, Transformers would take minutes over a long prompt in that type.
PROMPTS = {"bfloat16": (128, 512), "float32": (128, 512, 2048)}
_ids = itertools.count()


def start_dummy(raw: dict[str, Any], config: EngineConfig) -> Engine:
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(raw))
        return start_engine(Checkpoint(Path(folder), parse_model_config(raw)), config)


def submit(engine: Engine, length: int, max_tokens: int) -> None:
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    engine.add(
        Request(id=next(_ids), token_ids=random.choices(range(9999), k=length), prompt_len=length, params=params)
    )


def seconds_for(work: Callable[[], object]) -> float:
    time.sleep(0.5)  # the other library's threads spin for a while
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def finish(engine: Engine) -> None:
    while engine.has_requests:
        engine.step()


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def decode(engine: Engine, work: Arithmetic) -> None:
    rates, shares = [], []
    for _ in range(ROUNDS):
        bandwidth = measure_roofline(Device(), usable_cores()).bandwidth.rate
        submit(engine, CONTEXT, STEPS + 1)
        while not engine.step():
            pass
        rates.append(STEPS / seconds_for(lambda: finish(engine)))
        shares.append(work.bytes_read(Shape.of([(CONTEXT, CONTEXT + 1)], 1)) * rates[-1] / bandwidth)
    print(f"decode, one stream: {spread(rates, '.1f')} tokens/s, {spread(shares, '.0%')} of the roofline")


@torch.inference_mode()
def prefill(engine: Engine, raw: dict[str, Any], dtype: str, lengths: tuple[int, ...]) -> None:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**raw), dtype=dtype)
    for length in lengths:
        theirs, rounds = partial(model, torch.randint(9999, (1, length)), logits_to_keep=1), []
        for _ in range(ROUNDS):
            submit(engine, length, 1)
            rounds.append((seconds_for(lambda: finish(engine)), seconds_for(theirs)))
        ours, other = (length / statistics.median(times) for times in zip(*rounds, strict=True))
        ratio = spread([slow / fast for fast, slow in rounds], ".2f")
        print(f"prefill, {length} tokens: {ours:.0f} tokens/s; Transformers in {dtype} {other:.0f}; {ratio} times")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("config", type=Path)
    parser.add_argument("--decode-only", action="store_true")
    arguments = parser.parse_args()
    raw = json.loads(arguments.config.read_text())
    model = parse_model_config(raw)
    engine = start_dummy(raw, EngineConfig(device="cpu", load_format="dummy"))
    decode(engine, Arithmetic(model, model.dtype, model.dtype))
    if not arguments.decode_only:
        for dtype, lengths in PROMPTS.items():
            prefill(engine, raw, dtype, lengths)


if __name__ == "__main__":
    main()
