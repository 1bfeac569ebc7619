"""The speed report in miniature, so that a GPU is not the first to run its code."""

from dataclasses import replace
from functools import partial

import pytest

from benchmarks import gpu_speed


@pytest.mark.full
def test_it_reports_every_figure(gpu, checkpoint, capsys, monkeypatch):
    small = {"num_gpu_blocks_override": 32, "max_num_batched_tokens": 16}
    monkeypatch.setattr(gpu_speed, "EngineConfig", partial(gpu_speed.EngineConfig, **small))
    model = replace(checkpoint.config, layers=checkpoint.config.layers[:1], dtype="float16")
    gpu_speed.report(gpu, gpu_speed.Workload(model, (2,), context=4, steps=2, long_context=16, matrix=32, repeats=2))
    topics = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert topics == [gpu.info.name, "decode attention, 2 x 16 tokens", "decode, batch 2", "prefill, 16 tokens"]


def test_the_shape_is_that_of_llama_8b():
    assert gpu_speed.LLAMA_8B.num_parameters == pytest.approx(8.03e9, rel=1e-3)
