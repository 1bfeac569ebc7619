"""Each family and FP8 layout on the Triton kernels, against Transformers."""

import pytest
import torch

from baton.checkpoint.files import open_checkpoint
from baton.kernels.cuda import TritonOps
from tests.support.engines import make_engine, make_request, run
from tests.support.fp8 import LAYOUTS, quantize
from tests.support.logits import check_logits
from tests.support.oracle import Oracle
from tests.support.tiny import GEMMA4_SMALL, TINY_FAMILIES, random_tokens, save_tiny_model

MOE = "Qwen3MoeForCausalLM"
CASES = [(architecture, None) for architecture in TINY_FAMILIES]
CASES += [("Qwen2ForCausalLM", layout) for layout in LAYOUTS] + [(MOE, "block"), (MOE, "compressed-channel")]
CASES += [("Qwen3NextForCausalLM", "block"), ("Gemma3ForCausalLM", "block")]
SIZES = {
    "Qwen3_5ForCausalLM": {},
    "Qwen3NextForCausalLM": {},
    "Gemma3ForCausalLM": {},
    "Gemma4ForCausalLM": GEMMA4_SMALL,
}


@pytest.mark.full
@pytest.mark.parametrize(("architecture", "layout"), CASES)
def test_logits_equal_transformers(gpu, tmp_path, architecture, layout):
    folder = save_tiny_model(tmp_path / "model", architecture)
    wide = layout and quantize(folder, layout)
    check_logits(folder, TritonOps(gpu, torch.float32), device=gpu, oracle_folder=wide)


@pytest.mark.parametrize(
    ("architecture", "layout"),
    [
        ("Qwen3_5ForCausalLM", None),
        pytest.param(MOE, "block", marks=pytest.mark.full),
        *(pytest.param(name, None, marks=pytest.mark.full) for name in (MOE, "GPT2LMHeadModel", *[*SIZES][1:])),
    ],
)
def test_an_engine_passes_its_check_and_decodes_in_graphs(gpu, tmp_path, architecture, layout):
    folder = save_tiny_model(tmp_path / "model", architecture, **SIZES.get(architecture, {"num_hidden_layers": 1}))
    oracle, prompt = (
        Oracle(quantize(folder, layout) if layout else folder),
        random_tokens(18 if architecture in SIZES else 5, seed=0),
    )
    checkpoint = open_checkpoint(str(folder), weights=True)
    engine = make_engine(checkpoint, on=gpu, max_num_seqs=1, max_num_batched_tokens=len(prompt))
    assert engine.failed_kernels == []
    assert engine._executor.runner._graphs.padding(len(prompt), 1), "prompts run in graphs too"
    oracle.check_greedy(prompt, *run(engine, make_request(prompt, max_tokens=3)))
