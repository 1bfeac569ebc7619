"""--quantization on a 16-bit checkpoint."""

import pytest
import torch

from baton import BatonError
from baton.checkpoint.files import open_checkpoint
from baton.checkpoint.quantization import Scheme
from baton.config.engine import QUANTIZED_AT_LOAD, EngineConfig, ModelChoice
from baton.engine.kv_cache.namespace import kv_namespace
from baton.kernels.cpu import CpuOps
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import dequantize
from baton.layers.weights.quantize import quantize_integers
from tests.support.formats import SIZES, last_logits, load, logits_of_two_ranks, quantize, resident_bytes
from tests.support.tiny import save_tiny_model

# The most that logits may move, as a share of their spread.
ERRORS = {"fp8": 0.1, "int8": 0.02, "int4": 0.3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("plain"), initializer_range=0.05, tie_word_embeddings=True, **SIZES)


def error_of(logits, exact):
    return float((logits - exact).std() / exact.std())


@pytest.mark.parametrize("name", QUANTIZED_AT_LOAD)
def test_logits_stay_near_and_do_not_depend_on_the_split(folder, name):
    plain, narrow = (load(folder, ReferenceOps(), quantization=each) for each in (None, name))
    logits = last_logits(narrow)
    assert ERRORS[name] / 10 < error_of(logits, last_logits(plain)) < ERRORS[name]
    assert resident_bytes(narrow) < 0.6 * resident_bytes(plain)
    torch.testing.assert_close(logits_of_two_ranks(folder, quantization=name), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_the_cpu_is_exact_unless_it_rounds_activations(folder, name):
    every_ops = ReferenceOps(), CpuOps(2), CpuOps(2, integers=True)
    expected, exact, rounded = (last_logits(load(folder, ops, quantization=name)) for ops in every_ops)
    torch.testing.assert_close(exact, expected, atol=1e-4, rtol=0)
    assert 0.001 < error_of(rounded, expected) < ERRORS["int8"]


def test_experts_are_quantized_too(tmp_path):
    sizes = SIZES | {"moe_intermediate_size": 64, "initializer_range": 0.05}
    folder = save_tiny_model(tmp_path, "Qwen3MoeForCausalLM", **sizes)
    plain, narrow = (load(folder, ReferenceOps(), quantization=each) for each in (None, "int8"))
    assert error_of(last_logits(narrow), last_logits(plain)) < ERRORS["int8"]
    assert resident_bytes(narrow) < 0.5 * resident_bytes(plain)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_chosen_scales_beat_those_of_the_peak(kind):
    torch.manual_seed(0)
    weight, scheme = torch.randn(64, 256), Scheme(kind, 32)
    weight[0] = 0
    groups = weight[1:].view(-1, 32)
    steps = groups.abs().amax(1, keepdim=True) / (2 ** (scheme.bits - 1) - 1)
    result = dequantize(quantize_integers(weight, scheme))
    assert (result - weight).norm() < 0.95 * ((groups / steps).round() * steps - groups).norm()
    assert not result[0].any()


def test_each_has_its_own_namespace(folder):
    choices = [ModelChoice(str(folder), quantization=name) for name in (None, "none", *QUANTIZED_AT_LOAD)]
    plain, *names = (kv_namespace(open_checkpoint(each, weights=True), EngineConfig()) for each in choices)
    assert plain == names[0]
    assert len(set(names)) == len(names)


def test_what_cannot_be_quantized_is_refused(folder, tmp_path):
    def open_with(path, name):
        return open_checkpoint(ModelChoice(str(path), quantization=name), weights=False)

    quantize(folder, awq := tmp_path / "awq", "awq")
    assert open_with(awq, "awq").config.formats.packing == "awq"
    for path, name, message in [
        (awq, "int4", "needs a 16-bit checkpoint"),
        (folder, "awq", "names a format that this checkpoint lacks"),
        (folder, "int3", "must be one of"),
        (save_tiny_model(tmp_path / "gpt2", "GPT2LMHeadModel"), "int8", "not supported for GPT2LMHeadModel"),
    ]:
        with pytest.raises(BatonError, match=message):
            open_with(path, name)
