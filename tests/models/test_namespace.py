from dataclasses import replace

import pytest

from baton.checkpoint.files import open_checkpoint
from baton.checkpoint.parse import parse_model_config
from baton.config.engine import EngineConfig
from baton.engine.kv_cache.namespace import _sha256, kv_namespace
from tests.core.test_families import GPT2, MISTRAL, MOE, quantized
from tests.support.fp8 import LAYOUTS
from tests.support.tiny import edit_json, save_tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0}


def test_every_setting_that_changes_kv_changes_the_namespace(tiny_checkpoint):
    yarns = [{}, {"beta_fast": 8}, {"beta_slow": 2}, {"attention_factor": 2}, {"truncate": False}]
    experts = [{}, {"num_experts_per_tok": 2}, {"norm_topk_prob": True}, {"mlp_only_layers": [0]}]
    raws = [GPT2, *(MOE | each for each in experts), *(MOE | {"rope_scaling": YARN | each} for each in yarns)]
    raws += [MISTRAL | {"sliding_window": window} for window in (None, 8, 9)]
    raws += [MISTRAL | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 47}]
    raws += [quantized(LAYOUTS[layout]) for layout in ("block", "compressed-channel")]
    checkpoints = [replace(tiny_checkpoint, config=parse_model_config(raw)) for raw in raws]
    assert len({kv_namespace(checkpoint, EngineConfig()) for checkpoint in checkpoints}) == len(raws)


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("LlamaForCausalLM", "fe7964e23f48ee15820f8188349d87e7"),
        ("MistralForCausalLM", "61ac09df586195c3b8ca0b083dcd0070"),
        ("Qwen2ForCausalLM", "9f60fd71c435512b6e9ffb67d80b98b1"),
        ("Qwen3ForCausalLM", "538e69c777834be64253373c7335f698"),
        ("Qwen3MoeForCausalLM", "ef363e84900268c407ac0910dc1f197e"),
        ("GPT2LMHeadModel", "e6e1c599c19f3f6724f5e25fae6f2dac"),
    ],
)
def test_the_first_families_keep_their_keys(tmp_path, architecture, expected):
    options = (
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1} if "Qwen" in architecture else {}
    )
    checkpoint = open_checkpoint(str(save_tiny_model(tmp_path, architecture, **options)), weights=False)
    assert kv_namespace(checkpoint, EngineConfig(load_format="dummy")) == expected
    assert len(checkpoint.config.cache_groups) == 1


def test_a_field_that_only_one_family_reads_changes_the_namespace(tmp_path):
    def namespace(**changes):
        edit_json(tmp_path / "config.json", **changes)
        return kv_namespace(open_checkpoint(str(tmp_path), weights=False), EngineConfig())

    save_tiny_model(tmp_path, "Gemma3ForCausalLM")
    assert namespace() == namespace(transformers_version="9", eos_token_id=7) != namespace(query_pre_attn_scalar=9)


def test_a_file_in_the_hubs_cache_is_known_by_its_name_even_if_that_is_a_link(tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "shared").write_bytes(b"weights")
    (tmp_path / "blobs" / ("a" * 64)).symlink_to(tmp_path / "shared")
    (tmp_path / "model.safetensors").symlink_to("blobs/" + "a" * 64)
    assert _sha256(tmp_path / "model.safetensors") == "a" * 64
