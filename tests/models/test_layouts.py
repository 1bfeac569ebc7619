"""A folder that Transformers loads gives Transformers' logits, however its tensors and settings are spelled."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from baton import LLM, BatonError, SamplingParams
from baton.checkpoint.files import open_checkpoint
from baton.checkpoint.quantization import Fp8Config
from baton.checkpoint.speculative import open_speculation
from baton.config.engine import EngineConfig
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import FP8, dequantize
from baton.layers.weights.linear_method import Fp8LinearMethod
from baton.layers.weights.shards import StoredTensor
from baton.layers.weights.sources import StoredWeights
from baton.models.loader import load_model
from tests.support.fp8 import quantize
from tests.support.heads import save_random_head
from tests.support.logits import check_logits
from tests.support.tiny import edit_json, save_tiny_model

OPS = ReferenceOps()
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}
ONE_BASE = {
    "sliding_attention": {"rope_type": "default"},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e4},
}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: each.clone() for name, each in load_file(path).items()}), folder / "new", {"format": "pt"})
    (folder / "new").replace(path)
    return folder


def load(folder):
    return load_model(open_checkpoint(str(folder), weights=True), OPS)


def test_a_head_of_its_own_is_used_though_the_config_says_tied(tmp_path):
    edit_json(save_tiny_model(tmp_path) / "config.json", tie_word_embeddings=True)
    check_logits(tmp_path, OPS)
    assert not load(tmp_path).is_tied


@pytest.mark.parametrize("kept", [[EMBEDDING, HEAD], [HEAD]], ids=["both names", "the head's name"])
def test_tied_tables_are_held_once_under_whatever_name(tmp_path, kept):
    def rename(tensors):
        table = tensors.pop(EMBEDDING)
        return tensors | {name: table.clone() for name in kept}

    check_logits(rewrite(save_tiny_model(tmp_path, tie_word_embeddings=True), rename), OPS)
    model = load(tmp_path)
    assert model.head is model.embedding


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {name.removeprefix("model."): each for name, each in tensors.items()},
        lambda tensors: {name: each.double() for name, each in tensors.items()},
        lambda tensors: {name: each.half() if "k_proj" in name else each.bfloat16() for name, each in tensors.items()},
    ],
    ids=["a base model's names", "float64", "mixed types"],
)
def test_other_names_and_types(tmp_path, change):
    check_logits(rewrite(save_tiny_model(tmp_path, tie_word_embeddings=True), change), OPS)


@pytest.mark.parametrize("architecture", ["Qwen3MoeForCausalLM", "Qwen3_5MoeForCausalLM"])
def test_experts_that_are_stored_as_one_tensor(tmp_path, architecture):
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path, architecture))
    rewrite(tmp_path, lambda _: {name: each.clone() for name, each in model.state_dict().items()})
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    check_logits(tmp_path, OPS)


def test_fp8_experts_that_are_stored_as_one_tensor(tmp_path):
    def fuse(tensors):
        for prefix in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
            for parts in (["gate", "up"], ["down"]):
                for suffix in ("", "_scale_inv"):
                    each = [
                        [tensors.pop(f"{prefix}.{n}.{part}_proj.weight{suffix}") for part in parts] for n in range(5)
                    ]
                    tensors[f"{prefix}.{'_'.join(parts)}_proj{suffix}"] = torch.stack([*map(torch.cat, each)])
        return tensors

    wide = quantize(save_tiny_model(tmp_path / "model", "Qwen3MoeForCausalLM", moe_intermediate_size=48), "block")
    check_logits(rewrite(tmp_path / "model", fuse), OPS, oracle_folder=wide)


def test_a_block_of_fused_fp8_scales_may_reach_from_the_gate_into_the_up_projection(tmp_path):
    values, scales, name = torch.randn(2, 48, 32).to(FP8), torch.rand(2, 3, 1), "model.layers.0.experts.gate_up_proj"
    save_file({name: values, f"{name}_scale_inv": scales}, tmp_path / "model.safetensors")
    method = Fp8LinearMethod(StoredWeights([tmp_path / "model.safetensors"]), Fp8Config((16, 32)))
    halves = [method.read(f"model.layers.0.experts.1.{part}_proj.weight", (24, 32)) for part in ("gate", "up")]
    assert torch.equal(torch.cat([*map(dequantize, halves)]), values[1].float() * scales[1].repeat_interleave(16, 0))


def test_one_file_of_weights_goes_before_an_index_that_was_left_beside_it(tmp_path):
    folder = save_tiny_model(tmp_path / "model", shard_size="100KB")
    shutil.copy(save_tiny_model(tmp_path / "other", seed=1) / "model.safetensors", folder)
    check_logits(folder, OPS)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("MistralForCausalLM", {"architectures": ["LlamaForCausalLM"]}),
        ("MistralForCausalLM", {"architectures": ..., "attention_bias": True, "mlp_bias": True}),
        ("MistralForCausalLM", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("LlamaForCausalLM", {"sliding_window": 5, "hidden_act": "swish", "num_experts": 4}),
        ("Qwen2ForCausalLM", {"rope_parameters": YARN, "original_max_position_embeddings": 64}),
        ("Gemma4ForCausalLM", {"rope_parameters": ONE_BASE, "rope_theta": 1e6}),
        ("Gemma3ForCausalLM", {"rope_parameters": ..., "rope_theta": 500, "rope_local_base_freq": 50}),
        ("Gemma3ForCausalLM", {"layer_types": ..., "sliding_window_pattern": 2, "attn_logit_softcapping": 1.0}),
        ("Qwen3NextForCausalLM", {"layer_types": ..., "full_attention_interval": 2, "rope_parameters": ...}),
    ],
    ids=str,
)
def test_a_config_means_what_it_means_to_transformers(tmp_path, architecture, changes):
    edit_json(save_tiny_model(tmp_path, architecture) / "config.json", **changes)
    check_logits(tmp_path, OPS)


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("LlamaForCausalLM", {"is_causal": False}, "is_causal"),
        ("LlamaForCausalLM", {"model_type": "granite"}, "model type 'granite'"),
        ("LlamaForCausalLM", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "rms_norm_eps"),
        ("LlamaForCausalLM", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("LlamaForCausalLM", {"rms_norm_eps": "small"}, "rms_norm_eps"),
        ("LlamaForCausalLM", {"num_hidden_layers": 10**12}, "up to 4096 layers"),
        ("LlamaForCausalLM", {"rms_norm_eps": 10**400}, "rms_norm_eps is too large"),
        ("Qwen3_5ForConditionalGeneration", {"rope_scaling": YARN}, "belong in its text_config"),
        ("Gemma4ForCausalLM", {"partial_rotary_factor": 0.25}, "partial_rotary_factor"),
        ("Gemma3ForCausalLM", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("Gemma3ForCausalLM", {"hidden_activation": "gelu"}, "'gelu' is not supported"),
        ("Gemma4ForCausalLM", {"use_bidirectional_attention": "all"}, "is_causal|use_bidirectional_attention"),
        ("Gemma4ForCausalLM", {"num_kv_shared_layers": 1}, "no full_attention layer with KV of its own"),
        ("Qwen3_5ForCausalLM", {"layer_types": ["linear_attention"] * 2}, "no attention layer"),
        ("Qwen3_5ForCausalLM", {"linear_num_value_heads": 3}, "must divide linear_num_value_heads"),
    ],
    ids=str,
)
def test_a_setting_that_is_not_honoured_is_refused_in_one_line(tmp_path, architecture, changes, message):
    edit_json(save_tiny_model(tmp_path, architecture) / "config.json", **changes)
    with pytest.raises(BatonError, match=f"^.*({message}).*$"):
        open_checkpoint(str(tmp_path), weights=False)


def test_an_adapter_beside_the_weights_is_not_passed_over(tmp_path):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (save_tiny_model(tmp_path) / name).write_text("{}")
    with pytest.raises(BatonError, match="holds an adapter"):
        open_checkpoint(str(tmp_path), weights=False)


@pytest.mark.parametrize("flag", [{}, {"language_model_only": True}], ids=str)
def test_only_the_text_model_of_a_multimodal_checkpoint_is_read(tmp_path, monkeypatch, flag):
    folder, read, names = save_tiny_model(tmp_path, "Qwen3_5ForConditionalGeneration"), StoredTensor.read, set()
    monkeypatch.setattr(StoredTensor, "read", lambda self, *rows: names.add(self.name) or read(self, *rows))
    [result] = LLM(folder, dtype="float32", **flag).generate("a", SamplingParams(ignore_eos=True), use_tqdm=False)
    unread = load_file(folder / "model.safetensors").keys() - names
    assert len(result.outputs[0].token_ids) == 16
    assert unread == {name for name in unread | names if "visual" in name} != set()


def test_a_draft_models_kind_comes_from_its_config_and_not_its_name(tiny_checkpoint, tmp_path):
    def method_of(folder):
        config = EngineConfig(speculative_config={"model": str(folder)})
        return open_speculation(config, tiny_checkpoint).config.method

    for name in ("NeuralBeagle", "Medusa-13B", "eagle3-chat"):
        assert method_of(shutil.copytree(tiny_checkpoint.folder, tmp_path / name)) == "draft_model"
    head = save_random_head(tmp_path / "head", "eagle", tiny_checkpoint.config)
    assert method_of(head) == "eagle3"  # it names the layers that it reads
    edit_json(head / "config.json", eagle_aux_hidden_state_layer_ids=..., architectures=["LlamaForCausalLM"])
    assert method_of(head) == "eagle"
    (head / "config.json").write_text(json.dumps({"medusa_num_heads": 5}))
    assert method_of(head) == "medusa"
