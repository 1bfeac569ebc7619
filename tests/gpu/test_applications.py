"""Whole engines with adapters and with an encoder, on the Triton kernels and in graphs, against the reference."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.checkpoint.files import open_checkpoint
from baton.kernels.reference import ReferenceOps
from tests.support.encoders import save_encoder
from tests.support.engines import make_engine, make_request, run
from tests.support.tiny import random_tokens, save_tiny_model

pytestmark = pytest.mark.full


def both(gpu, folder, **settings):
    checkpoint, settings = open_checkpoint(str(folder), weights=True), settings | {"max_num_seqs": 3}
    ours = make_engine(checkpoint, on=gpu, **settings)
    assert ours.failed_kernels == []
    assert len(ours._executor.runner._graphs)
    return ours, make_engine(checkpoint, ops=ReferenceOps(), device="cpu", **settings)


def test_adapters_share_a_graph(gpu, tmp_path):
    base = save_tiny_model(tmp_path / "base", num_hidden_layers=1)
    weights = {name: each for name, each in load_file(base / "model.safetensors").items() if "_proj.weight" in name}
    for rank in (2, 5):
        (folder := tmp_path / f"r{rank}").mkdir()
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        tensors = {
            f"base_model.model.{name.replace('weight', f'lora_{side}.weight')}": torch.randn(shape) / 3
            for name, each in weights.items()
            for side, shape in (("A", (rank, each.shape[1])), ("B", (len(each), rank)))
        }
        save_file(tensors, folder / "adapter_model.safetensors")
    modules, prompt = [f"{name}={tmp_path / name}" for name in ("r2", "r5")], random_tokens(3, seed=0)
    engines = both(gpu, base, enable_lora=True, max_loras=2, lora_modules=modules, max_num_batched_tokens=8)
    adapters = [*engines[0].adapters.listed.values(), None]
    found, expected = (
        run(engine, *(replace(make_request(prompt, max_tokens=4), adapter=each) for each in adapters))
        for engine in engines
    )
    assert found == expected
    assert len(set(map(tuple, found))) == 3


def test_an_encoder_gives_the_same_vectors(gpu, tmp_path):
    def vectors(engine):
        requests = [replace(make_request([4 + n % 9 for n in range(size)]), pooling=True) for size in (19, 1, 7)]
        for request in requests:
            engine.add(request)
        found = {}
        while engine.has_requests:
            found |= {output.request_id: np.frombuffer(output.pooled, "f4") for output in engine.step()}
        return [found[request.id] for request in requests]

    folder = save_encoder(tmp_path, hidden_size=64, num_attention_heads=2, num_hidden_layers=1)
    np.testing.assert_allclose(*map(vectors, both(gpu, folder, max_model_len=32, max_num_batched_tokens=32)), atol=1e-4)
