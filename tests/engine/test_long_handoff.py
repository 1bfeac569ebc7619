"""Engines of real sizes with default flags, on fake GPUs that make KV as fast as H100s do."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

from baton.checkpoint.files import open_checkpoint
from baton.stores import open_store
from baton.stores.interface import NO_STORE
from tests.support.engines import block_bytes, hand_off, make_engine
from tests.support.fleet import eventually
from tests.support.gpus import GIB, TimedGpu, intercept_launches
from tests.support.tiny import random_tokens

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only"),
    pytest.mark.usefixtures("patience"),
]

TOKENS, KV_BYTES_PER_SECOND = 32_000, 5e9
# 70B has one GPU with the memory of four, and their speed.
MODELS = {"8b": (80 * GIB, 2 * 2**20), "70b": (320 * GIB, 5 * 2**20)}


def start(checkpoint, memory, store, transfer):
    """An engine, and the blocks that are written into its pool from outside."""
    from baton.kernels.cuda import TritonOps

    gpu, settings = TimedGpu(memory), {"dtype": "auto", "num_gpu_blocks_override": None, "load_format": "dummy"}
    engine = make_engine(checkpoint, store, TritonOps(gpu, torch.bfloat16), gpu, transfer, **settings)
    runner, written = engine._executor.runner, []
    forward, write, [size] = runner.forward, runner.cache.groups[0].write, block_bytes(engine)

    def timed_forward(chunks):
        gpu.keep_busy(sum(chunk.size for chunk in chunks) * size / 16 / KV_BYTES_PER_SECOND)
        return forward(chunks)

    runner.forward = timed_forward
    runner.cache.groups[0].write = lambda blocks, content: (written.extend(blocks), write(blocks, content))
    return engine, written


@pytest.mark.parametrize(
    ("model", "transfer"),
    [
        ("8b", "auto"),
        *(pytest.param(*each, marks=pytest.mark.full) for each in [("70b", "auto"), ("8b", None)]),
    ],
)
def test_every_block_of_32000_tokens_is_handed_off(tmp_path, model, transfer):
    store = NO_STORE if transfer else open_store(f"{tmp_path.as_uri()}?max_size=8GiB")
    shutil.copy(Path(__file__).parents[2] / f"benchmarks/llama-3.1-{model}.json", tmp_path / "config.json")
    checkpoint, (memory, size) = open_checkpoint(str(tmp_path), weights=False), MODELS[model]
    with intercept_launches(lambda *_: None):
        (prefill, _), (decode, written) = (start(checkpoint, memory, store, transfer) for _ in range(2))
        hand_off(prefill, decode, random_tokens(TOKENS, seed=0), max_tokens=2)
        eventually(lambda: decode.step() or not decode.is_moving_kv)
    shutil.rmtree(tmp_path)
    stats = decode.stats()
    assert len(written) == len(set(written)) == TOKENS // 16
    assert stats.kv_bytes_pulled + stats.kv_bytes_loaded == TOKENS // 16 * size
    assert (stats.prompt_tokens_loaded, stats.prompt_tokens_computed) == (TOKENS, 0)
    assert stats.kv_load_failures == prefill.stats().kv_save_failures == 0
