"""FP8 checkpoints against Transformers on the same weights dequantized."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import BatonError
from baton.checkpoint.files import open_checkpoint
from baton.kernels.cpu import CpuOps
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import dequantize
from baton.layers.weights.linear_method import linear_method
from baton.layers.weights.sources import ALL, DummyWeights, StoredWeights
from baton.models.loader import load_model
from tests.support.fp8 import LAYOUTS, quantize
from tests.support.logits import check_logits
from tests.support.tiny import edit_json, save_tiny_model

EXPERTS = ["Qwen3MoeForCausalLM", "Qwen3NextForCausalLM", "Qwen3_5MoeForCausalLM", "Gemma4ForCausalLM"]
DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("architecture", "layout"),
    [*(("Qwen2ForCausalLM", layout) for layout in LAYOUTS), *((family, "block") for family in EXPERTS)],
)
def test_logits_equal_transformers(folder, architecture, layout):
    wide = quantize(save_tiny_model(folder, architecture), layout)
    check_logits(folder, CpuOps(2), ReferenceOps(), oracle_folder=wide)


def test_any_choice_of_matrices_may_be_fp8(folder):
    chosen = ("lm_head.weight", "embed_tokens.weight", "k_proj.weight", DOWN)
    wide = quantize(save_tiny_model(folder), "compressed-channel", lambda name: name.endswith(chosen))
    check_logits(folder, CpuOps(2), oracle_folder=wide)


@pytest.mark.parametrize("layout", [None, "block", "compressed-channel", "compressed-tensor"])
def test_a_range_of_a_matrix_is_that_range_of_the_whole(folder, layout):
    save_tiny_model(folder)
    if layout:
        quantize(folder, layout)
    checkpoint = open_checkpoint(str(folder), weights=True)
    for weights in (StoredWeights(checkpoint.weight_files), DummyWeights("float32")):
        method = linear_method(weights, checkpoint.config)
        whole = method.read(DOWN, (60, 100))
        assert isinstance(whole, torch.Tensor) == (layout is None)
        for rows in (ALL, slice(20, 50)):
            for columns in (ALL, slice(0, 50), slice(50, 100), slice(32, 96), slice(40, 60)):
                part = method.read(DOWN, (60, 100), rows, columns)
                assert torch.equal(dequantize(part), dequantize(whole)[rows, columns])


def without_scale(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors[f"{DOWN}_scale_inv"]
    save_file(tensors, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def with_config(settings):
    return lambda folder: edit_json(folder / "config.json", quantization_config=settings)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_scale, f"no tensor {DOWN}_scale_inv"),
        (with_config(...), "q_proj.weight is FP8.*quantization_config"),
        (with_config(LAYOUTS["block"] | {"weight_block_size": [32, 32]}), r"q_proj.weight_scale_inv is \[9, 2\]"),
    ],
)
def test_weights_are_never_used_without_their_own_scales(folder, damage, message):
    quantize(save_tiny_model(folder), "block")
    damage(folder)
    with pytest.raises(BatonError, match=message):
        load_model(open_checkpoint(str(folder), weights=True), ReferenceOps())


def test_experts_that_are_stored_unlike_are_refused(folder):
    quantize(save_tiny_model(folder, "Qwen3MoeForCausalLM"), "block", lambda name: ".experts.2." in name)
    with pytest.raises(BatonError, match=r"layers\.0\.mlp\.experts\.2 is stored unlike"):
        load_model(open_checkpoint(str(folder), weights=True), ReferenceOps())
