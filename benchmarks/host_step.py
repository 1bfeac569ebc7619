"""The host's work for one decode step: schedule, build the inputs, and apply the tokens. No model runs.

python -m benchmarks.host_step
"""

import random
import statistics
import threading
import time

import torch

from baton.core.cache_spec import AttentionSpec
from baton.core.request import Request
from baton.core.sampling_params import SamplingParams
from baton.engine.compute_rate import ComputeRate
from baton.engine.connector.scheduler_side import SchedulerConnector
from baton.engine.connector.worker_side import WorkerConnector
from baton.engine.inputs import Inputs, StepLimits, Unread
from baton.engine.kv_cache.groups import PoolConfig
from baton.engine.scheduler import Scheduler, SchedulerConfig
from baton.engine.sequence import Samples
from baton.kernels.device import Device
from baton.stores.interface import NO_STORE

REQUESTS, STEPS, MAX_LEN, BUDGET = 256, 500, 16384, 8192


def measure(prompt_len: int) -> dict[str, list[float]]:
    """Milliseconds for each part of each step, in the overlapped order, with every request sampling."""
    pools = (PoolConfig(spec := AttentionSpec(8, 128), REQUESTS * 1024),)
    config = SchedulerConfig(pools=pools, max_len=MAX_LEN, token_budget=BUDGET, max_num_seqs=REQUESTS)
    kv_cache = config.make_cache_manager()
    connector = SchedulerConnector(WorkerConnector(None, NO_STORE, ComputeRate(), threading.Event()), "", kv_cache, [0])
    scheduler, inputs = (
        Scheduler(config, kv_cache, connector),
        Inputs(
            Device(), StepLimits(BUDGET, REQUESTS, MAX_LEN), [spec], unread=(on_device := Unread(Device(), REQUESTS))
        ),
    )
    for index in range(REQUESTS):
        prompt = random.choices(range(100_000), k=prompt_len + index % 16)
        params = SamplingParams(seed=index, top_p=0.9, max_tokens=None)
        scheduler.add(Request(id=index, token_ids=prompt, prompt_len=len(prompt), params=params))

    times: dict[str, list[float]] = {"schedule": [], "build inputs": [], "apply": [], "all": []}
    unread, tokens = Samples([], []), torch.arange(REQUESTS)
    while len(times["all"]) < STEPS:
        start = time.perf_counter()
        chunks = scheduler.schedule()
        connector.build_connector_meta(chunks)
        scheduled = time.perf_counter()
        inputs.upload(chunks)
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        on_device.keep_samples(tokens[: len(sequences)], chunks)
        built = time.perf_counter()
        outputs = len(scheduler.apply(unread))
        unread = Samples(sequences, tokens[: len(sequences)].tolist())
        end = time.perf_counter()
        if outputs == REQUESTS:
            for part, seconds in zip(
                times, (scheduled - start, built - scheduled, end - built, end - start), strict=True
            ):
                times[part].append(1000 * seconds)
    return times


def main() -> None:
    torch.set_num_threads(1)
    for prompt_len in (1024, 8192):
        times = measure(prompt_len)
        medians = ", ".join(f"{part} {statistics.median(values):.2f}" for part, values in times.items())
        print(f"{REQUESTS} x {prompt_len} tokens, median ms: {medians}; mean {statistics.mean(times['all']):.2f}")


if __name__ == "__main__":
    main()
