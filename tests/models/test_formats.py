"""Integer and FP4 checkpoints against Transformers on the same weights dequantized."""

import functools

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import BatonError
from baton.checkpoint.files import open_checkpoint
from baton.config.engine import EngineConfig
from baton.core.parallel import Split
from baton.engine.kv_cache.namespace import kv_namespace
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import dequantize
from baton.layers.parallel import Collectives
from baton.models.loader import make_builder
from tests.support.formats import (
    ALL_OPS,
    FORMATS,
    GPTQ,
    SIZES,
    declare_beside_config,
    last_logits,
    load,
    logits_of_two_ranks,
    quantize,
    resident_bytes,
)
from tests.support.logits import check_logits
from tests.support.tiny import edit_json, save_tiny_model

DOWN = "model.layers.0.mlp.down_proj"
MOE = "Qwen3MoeForCausalLM"
EXPERTS = {"moe_intermediate_size": 64}
FAMILIES = {
    "Qwen2ForCausalLM": SIZES,
    MOE: SIZES | EXPERTS,
    "MixtralForCausalLM": SIZES,
    "Qwen3_5MoeForConditionalGeneration": SIZES
    | EXPERTS
    | {"shared_expert_intermediate_size": 64, "linear_value_head_dim": 16},
    "DeepseekV3ForCausalLM": EXPERTS
    | {"hidden_size": 96, "intermediate_size": 64, "q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 16},
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return functools.cache(lambda name: save_tiny_model(tmp_path_factory.mktemp("plain"), name, **FAMILIES[name]))


@pytest.fixture
def write(plain, tmp_path):
    """It gives the quantized folder, and the one for Transformers."""
    folder = tmp_path / "model"
    return lambda name, family="Qwen2ForCausalLM": (folder, quantize(plain(family), folder, name))


def rewrite(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")


def check(folder, wide):
    check_logits(folder, *(make() for make in ALL_OPS.values()), oracle_folder=wide)


@pytest.mark.parametrize("name", FORMATS)
def test_logits_equal_transformers_whole_and_split(write, name):
    folder, wide = write(name)
    check(folder, wide)
    torch.testing.assert_close(logits_of_two_ranks(folder), last_logits(load(wide, ReferenceOps())), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        (MOE, "awq"),
        ("MixtralForCausalLM", "gptq"),
        ("Qwen3_5MoeForConditionalGeneration", "modelopt-nvfp4"),
        ("DeepseekV3ForCausalLM", "w4a16"),
    ],
)
def test_experts_and_other_mixers(write, family, name):
    check(*write(name, family))


@pytest.mark.parametrize(("name", "joint"), [("w4a16-asymmetric", "."), ("modelopt-nvfp4", "_")])
def test_experts_that_are_stored_as_one_tensor(write, name, joint):
    def fuse(tensors):
        parts = {key.rpartition(".")[2] for key in tensors if ".experts." in key} - {"weight_shape"}
        for experts in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
            for part, fused in ((part, fused) for part in parts for fused in (["gate", "up"], ["down"])):
                each = [[tensors.pop(f"{experts}.{n}.{own}_proj.{part}") for own in fused] for n in range(5)]
                ending = "" if part == "weight" else joint + part
                stack = torch.stack([torch.cat(torch.atleast_1d(own)) for own in each])
                tensors[f"{experts}.{'_'.join(fused)}_proj{ending}"] = stack

    folder, wide = write(name, MOE)
    rewrite(folder, fuse)
    torch.testing.assert_close(logits_of_two_ranks(folder), last_logits(load(wide, ReferenceOps())), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_weights_stay_packed_in_the_planned_bytes_and_so_do_dummy_ones(write, name):
    folder, _ = write(name)
    stored, dummy = (load(folder, ReferenceOps(), dummy=dummy) for dummy in (False, True))
    planned = stored.config.weight_bytes("float32")
    assert resident_bytes(dummy) == pytest.approx(planned, rel=0.05)
    assert resident_bytes(stored) <= 1.1 * planned
    assert 0.3 < last_logits(dummy).std() < 3


@pytest.mark.parametrize("name", ["w4a16-asymmetric", "w8a16-channel", "awq", "gptq-v2-8-bits", "modelopt-nvfp4"])
@pytest.mark.parametrize("dummy", [False, True])
def test_a_range_of_a_matrix_is_that_range_of_the_whole(write, name, dummy):
    checkpoint = open_checkpoint(str(write(name)[0]), weights=True)
    read = functools.partial(make_builder(checkpoint, ReferenceOps(), dummy=dummy).method.read, f"{DOWN}.weight")
    rows, columns = slice(5, 43), slice(6, 50) if "8" in name else slice(64, 160)
    assert torch.equal(dequantize(read((64, 192), rows, columns)), dequantize(read((64, 192)))[rows, columns])


def test_modelopt_may_be_declared_only_in_its_own_file(write):
    folder, wide = write("modelopt-nvfp4")
    declare_beside_config(folder, quant_algo="NVFP4", kv_cache_quant_algo="FP8", group_size=16, exclude_modules=[])
    check(folder, wide)
    declare_beside_config(folder, quant_algo="W4A8_AWQ")
    with pytest.raises(BatonError, match=r"hf_quant_config\.json: .*'W4A8_AWQ' is not supported"):
        open_checkpoint(str(folder), weights=False)


def test_a_quantized_head_is_not_tied(write):
    folder, wide = write("gptq")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    check(folder, wide)


def test_each_format_has_its_own_namespace(write):
    def namespace(settings):
        edit_json(folder / "config.json", quantization_config=settings)
        return kv_namespace(open_checkpoint(str(folder), weights=True), EngineConfig())

    folder, _ = write("gptq")
    configs = [None, GPTQ | {"checkpoint_format": "gptq_v2"}, *(settings for settings, _ in FORMATS.values())]
    assert len(set(map(namespace, configs))) == len(configs)


def without(part):
    return lambda tensors: tensors.pop(f"{DOWN}.{part}")


def changed(part, change):
    return lambda tensors: tensors.update({f"{DOWN}.{part}": change(tensors.get(f"{DOWN}.{part}"))})


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("w4a16", without("weight_scale"), "weight_scale;"),
        ("w4a16-asymmetric", without("weight_zero_point"), "weight_zero_point;"),
        ("compressed-mixed", without("weight_zero_point"), "weight_zero_point;"),
        ("w4a16-actorder", without("weight_g_idx"), "weight_g_idx;"),
        ("nvfp4", without("weight_global_scale"), "weight_global_scale;"),
        ("modelopt-nvfp4", without("weight_scale_2"), "weight_scale_2;"),
        ("awq", without("qzeros"), "qzeros;"),
        ("gptq-desc-act", without("g_idx"), "g_idx;"),
        ("w4a16", changed("weight_packed", lambda old: old[:, 1:]), r"weight_packed is \[64, 23\], but .*\[64, 24\]"),
        ("w8a8", changed("weight", lambda old: old.view(torch.uint8)), "weight is U8"),
        ("awq", changed("qweight", lambda old: old.T), r"qweight is \[8, 192\]"),
        ("gptq", changed("scales", lambda old: old[:3]), r"scales is \[3, 64\]"),
        ("gptq", changed("qzeros", lambda old: old + 1), "qzeros has zero points that symmetric"),
        ("gptq", changed("g_idx", lambda old: old // 2), "g_idx does not put 32 columns"),
        ("mxfp4", changed("weight_scale", lambda old: old.float()), "weight_scale is F32"),
        ("modelopt-nvfp4", changed("pre_quant_scale", lambda _: torch.ones(192)), "pre_quant_scale is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_named(write, name, damage, message):
    folder, _ = write(name)
    rewrite(folder, damage)
    with pytest.raises(BatonError, match=f"tensor {DOWN}.{message}"):
        load(folder, ReferenceOps())


def test_codes_are_not_read_without_their_config(write):
    folder, _ = write("awq")
    edit_json(folder / "config.json", quantization_config=...)
    with pytest.raises(BatonError, match=r"lm_head\.qweight is I32.*quantization_config"):
        load(folder, ReferenceOps())


def test_a_group_must_divide_a_ranks_slice(write):
    rank = Collectives()
    rank.split = Split(4)
    with pytest.raises(BatonError, match=f"{DOWN}.qweight has groups of 32 .* 0 to 48; .*--tensor-parallel-size"):
        load(write("gptq")[0], ReferenceOps(), rank)


def test_experts_with_reordered_columns_are_refused(write):
    with pytest.raises(BatonError, match=r"experts\.0\.gate_proj\.g_idx reorders"):
        load(write("gptq-desc-act", MOE)[0], ReferenceOps())
