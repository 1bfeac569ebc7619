"""Adapters on an embedder, and two models that scale at once."""

import json
import socket
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import ModelChoice
from tests.support.adapters import PROJECTIONS
from tests.support.encoders import save_embedder, save_encoder, texts
from tests.support.fleet import eventually, serve, start_router
from tests.support.scripted import ScriptedWorker, scripted_workers

pytestmark = pytest.mark.full


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_an_adapter_gives_its_own_embeddings(tiny_model, tmp_path, kind):
    from peft import LoraConfig, get_peft_model

    base = save_encoder(tmp_path / "base") if kind == "encoder" else tiny_model
    folder = save_embedder(tmp_path / "embedder", base, "mean" if kind == "encoder" else "lasttoken")
    inputs, oracle = texts(3, 12), SentenceTransformer(str(folder), model_kwargs={"dtype": "float32"})
    expected = {"embed": oracle.encode(inputs)}
    modules = ["query", "key", "value", "output.dense", "intermediate.dense"] if kind == "encoder" else PROJECTIONS
    config = LoraConfig(target_modules=modules, init_lora_weights=False)
    get_peft_model(oracle[0].auto_model, config).save_pretrained(tmp_path / "tuned")
    expected["tuned"] = oracle.encode(inputs)
    assert abs(expected["tuned"] - expected["embed"]).max() > 1e-2
    flags = "--served-model-name", "embed", "--enable-lora", "--lora-modules", f"tuned={tmp_path / 'tuned'}"
    with serve(folder, *flags, "--dtype", "float32", "--prefill", 0) as fleet:
        for name in ("tuned", "embed", "tuned"):
            answer = fleet.client.embeddings.create(model=name, input=inputs)
            np.testing.assert_allclose([each.embedding for each in answer.data], expected[name], atol=1e-4)
            assert answer.model == name


def test_two_models_scale_each_by_its_own_load_beside_an_address_that_never_answers(tiny_model, monkeypatch):
    plain, counts = ScriptedWorker.stats.fget, {"busy": 1, "idle": 3}

    def stats(worker):
        """The busy model's worker is full, and as many requests wait."""
        if worker.hello.model != "busy":
            return plain(worker)
        worker.generated = getattr(worker, "generated", 0) + 400
        return replace(plain(worker), running=64, waiting=64, generated_tokens=worker.generated, stream_seconds=0.09)

    monkeypatch.setattr(ScriptedWorker, "stats", property(stats))
    own = {"autoscale": True, "gpu-budget": 3, "min-prefill": 0, "max-prefill": 0}
    flags = [json.dumps({"model": str(tiny_model), "served-model-name": "idle"} | own), "--served-model-name", "busy"]
    flags += ["--autoscale", "--gpu-budget", 2, "--min-prefill", 0, "--max-prefill", 0]
    flags += ["--autoscale-period", 1, "--scale-down-delay", 2]
    with ExitStack() as stack:
        (silent := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{silent.getsockname()[1]}"]
        for name, count in counts.items():
            checkpoint = open_checkpoint(ModelChoice(str(tiny_model), served_model_name=(name,)), weights=False)
            addresses += [
                each.address for each in stack.enter_context(scripted_workers(checkpoint, count, announces=True))
            ]
        router = stack.enter_context(start_router(tiny_model, *addresses, flags=["--models", *flags]))

        def wanted():
            return {each["name"]: (each["wanted"] or {}).get("decode") for each in router.call("/fleet")[1]["models"]}

        eventually(lambda: wanted() == {"busy": 2, "idle": 1})
        assert "Traceback" not in router.log
