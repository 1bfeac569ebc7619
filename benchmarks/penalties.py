"""The sampler's time for a step of 256 streams, with and without penalties, at two lengths of context. No model runs.

python -m benchmarks.penalties [--streams N] [--vocab-size N] [--steps N]
"""

import argparse
import random
import statistics
import time
from array import array
from typing import Any

import torch

from baton.core.cache_spec import BLOCK_SIZE, AttentionSpec
from baton.core.host.machine import usable_cores
from baton.core.request import Request
from baton.core.sampling_params import SamplingParams
from baton.engine.inputs import Inputs, StepLimits
from baton.engine.sampling.sampler import Sampler
from baton.engine.sequence import BlockTable, Chunk, Sequence
from baton.kernels.backends import create_cpu_ops
from baton.kernels.device import Device
from baton.kernels.interface import Ops

CONTEXTS = 1000, 8000
PENALTIES: dict[str, Any] = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}


class Streams:
    """Half of each one's context is its prompt, and half is generated."""

    def __init__(self, ops: Ops, context: int, params: SamplingParams, args: argparse.Namespace) -> None:
        self._ops, self._sequences, max_len = ops, list[Sequence](), context + args.steps + 1
        for index in range(args.streams):
            token_ids = random.choices(range(args.vocab_size), k=context)
            request = Request(id=index, token_ids=token_ids, prompt_len=context // 2, params=params)
            table = BlockTable(array("i", range(-(-max_len // BLOCK_SIZE))))
            self._sequences.append(Sequence(request, list(token_ids), tables=[table]))
        self._inputs = Inputs(Device(), StepLimits(args.streams, args.streams, max_len), [AttentionSpec(1, 2)])
        self._sampler = Sampler(ops, Device(), args.streams)

    def step(self, logits: torch.Tensor) -> float:
        """Milliseconds from the logits to the tokens."""
        chunks = [Chunk(each, len(each.token_ids) - 1, len(each.token_ids), samples=True) for each in self._sequences]
        self._inputs.upload(chunks)
        started = time.perf_counter()
        with self._ops.running():
            samples = self._sampler.sample(logits, chunks, self._inputs.sampling(len(chunks)))[1]()
        seconds = time.perf_counter() - started
        for sequence, token_id in zip(samples.sequences, samples.token_ids, strict=True):
            sequence.token_ids.append(token_id)
        return 1000 * seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--vocab-size", type=int, default=49152)
    parser.add_argument("--steps", type=int, default=100)
    args, ops = parser.parse_args(), create_cpu_ops(usable_cores(), "float32")
    kinds = {"Plain": SamplingParams(temperature=0), "Penalised": SamplingParams(temperature=0, **PENALTIES)}
    cases = {
        (kind, context): Streams(ops, context, params, args) for kind, params in kinds.items() for context in CONTEXTS
    }
    logits = torch.randn(args.streams, args.vocab_size)
    # They take turns, so that all meet the same noise.
    steps = [{case: streams.step(logits.clone()) for case, streams in cases.items()} for _ in range(args.steps)]
    print(f"| Median ms a step | {CONTEXTS[0]:,} tokens | {CONTEXTS[1]:,} tokens | Ratio |\n|---|---|---|---|")
    for kind in kinds:
        short, long = (statistics.median(step[kind, context] for step in steps) for context in CONTEXTS)
        print(f"| {kind} | {short:.1f} | {long:.1f} | {long / short:.2f} |")


if __name__ == "__main__":
    main()
