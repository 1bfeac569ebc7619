"""Each family and FP8 layout on the Triton kernels, against Transformers."""

import pytest
import torch

from baton.checkpoint.files import open_checkpoint
from baton.kernels.cuda import TritonOps
from tests.support.engines import make_engine, make_request, run
from tests.support.fp8 import LAYOUTS, quantize
from tests.support.logits import check_logits
from tests.support.mxfp4 import MXFP4_SIZES, to_mxfp4
from tests.support.oracle import Oracle
from tests.support.tiny import GEMMA4_SMALL, TINY_FAMILIES, random_tokens, save_tiny_model

MOE, GPT_OSS = "Qwen3MoeForCausalLM", "GptOssForCausalLM"
CASES = [(architecture, None) for architecture in TINY_FAMILIES]
CASES += [("Qwen2ForCausalLM", layout) for layout in LAYOUTS] + [(MOE, "block"), (MOE, "compressed-channel")]
CASES += [("Qwen3NextForCausalLM", "block"), ("Gemma3ForCausalLM", "block"), (GPT_OSS, "mxfp4")]
SIZES = {
    "Qwen3_5ForCausalLM": {},
    "Qwen3NextForCausalLM": {},
    "Gemma3ForCausalLM": {},
    "Gemma4ForCausalLM": GEMMA4_SMALL,
    "DeepseekV3ForCausalLM": {},
    "GlmMoeDsaForCausalLM": {},
    "NemotronHForCausalLM": {},
    "Lfm2ForCausalLM": {},
    GPT_OSS: {},
}


def save(tmp_path, architecture, layout, **sizes):
    """The checkpoint, and one with the same weights for Transformers."""
    folder = save_tiny_model(tmp_path / "model", architecture, **sizes | (MXFP4_SIZES if layout == "mxfp4" else {}))
    return folder, to_mxfp4(folder) if layout == "mxfp4" else quantize(folder, layout) if layout else folder


@pytest.mark.full
@pytest.mark.parametrize(("architecture", "layout"), CASES)
def test_logits_equal_transformers(gpu, tmp_path, architecture, layout):
    folder, wide = save(tmp_path, architecture, layout)
    check_logits(folder, TritonOps(gpu, torch.float32), device=gpu, oracle_folder=wide)


@pytest.mark.parametrize(
    ("architecture", "layout"),
    [
        ("Qwen3_5ForCausalLM", None),
        pytest.param(MOE, "block", marks=pytest.mark.full),
        pytest.param(GPT_OSS, "mxfp4", marks=pytest.mark.full),
        *(pytest.param(name, None, marks=pytest.mark.full) for name in (MOE, "GPT2LMHeadModel", *[*SIZES][1:])),
    ],
)
def test_an_engine_passes_its_check_and_decodes_in_graphs(gpu, tmp_path, architecture, layout):
    folder, wide = save(tmp_path, architecture, layout, **SIZES.get(architecture, {"num_hidden_layers": 1}))
    oracle, prompt = Oracle(wide), random_tokens(18 if architecture in SIZES else 5, seed=0)
    checkpoint = open_checkpoint(str(folder), weights=True)
    engine = make_engine(checkpoint, on=gpu, max_num_seqs=1, max_num_batched_tokens=len(prompt))
    assert engine.failed_kernels == []
    assert engine._executor.runner._graphs.padding(len(prompt), 1), "prompts run in graphs too"
    oracle.check_greedy(prompt, *run(engine, make_request(prompt, max_tokens=3)))
