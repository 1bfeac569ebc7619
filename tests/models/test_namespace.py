from dataclasses import replace

from baton.checkpoint.families import parse_model_config
from baton.config.engine import EngineConfig
from baton.engine.kv_cache.namespace import _sha256, kv_namespace
from tests.core.test_families import GPT2, MISTRAL, MOE, quantized
from tests.support.fp8 import LAYOUTS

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


def test_a_file_in_the_hubs_cache_is_known_by_its_name_even_if_that_is_a_link(tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "shared").write_bytes(b"weights")
    (tmp_path / "blobs" / ("a" * 64)).symlink_to(tmp_path / "shared")
    (tmp_path / "model.safetensors").symlink_to("blobs/" + "a" * 64)
    assert _sha256(tmp_path / "model.safetensors") == "a" * 64
