"""The sections of `baton gpu-check` in miniature, so that a GPU is not the first to run their code."""

import json
import sys

import pytest

from baton.checkpoint.parse import parse_model_config
from baton.core.parallel import Split
from baton.kernels.self_check import Share, kernels_of
from baton_bench.gpu_check.bench import Bench, Finding, Sizes
from baton_bench.gpu_check.models import LLAMA_8B, OTHER_FAMILIES, PACKED, QWEN_35B_A3B
from baton_bench.gpu_check.run import SECTIONS, run_sections

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SMALL = {"dtype": "float16", "vocab_size": 64, "hidden_size": 32, "max_position_embeddings": 128, "head_dim": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
DENSE = LLAMA_8B | SMALL | {"intermediate_size": 32, "num_hidden_layers": 1}
SPARSE = QWEN_35B_A3B | SMALL | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SPARSE |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SPARSE |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16}
SPARSE |= {"linear_value_head_dim": 16, "shared_expert_intermediate_size": 16}
LATENT = OTHER_FAMILIES["latent"] | {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 16}
SIZES = Sizes(
    DENSE, SPARSE, latent=LATENT, batches=(2,), context=16, steps=3, prompt=16, long_prompt=16, repeats=1, blocks=32
)
# The others differ from these only in their weights.
FINDINGS = {"kernels-fp8": 1, "layers": 3, "bf16": 6, "experts": 3, "speculation": 1, "sampling": 2, "handoff": 2}
FINDINGS |= {
    "tiles": 6,
    "kernels-fp8-kv": 1,
    "nvfp4": 3,
    "kernels-lora": 1,
    "lora": 3,
    "handoff-files": 2,
    "libraries": 3,
}


@pytest.mark.parametrize("name", FINDINGS)
def test_a_section_passes_and_reports_every_figure(gpu, tmp_path, name):
    findings = list(SECTIONS[name](Bench(gpu, SIZES, tmp_path, tmp_path)))
    assert [finding.text for finding in findings if not finding.passed] == []
    assert len(findings) == FINDINGS[name]
    assert all(figure >= 0 for finding in findings for figure in json.loads(json.dumps(finding.figures)).values())
    assert (tmp_path / "profile.json").exists() == (name == "bf16")


def look_at_imports(bench):
    yield Finding("no Transformers", {}, "transformers" not in sys.modules)


def test_a_section_is_forked_before_any_import_that_may_start_cuda(tmp_path):
    run_sections({"imports": look_at_imports}, "a GPU", tmp_path, object, SIZES)


def test_the_other_families_cover_the_other_kernels():
    shares = [Share(parse_model_config(config), Split(), 8) for config in OTHER_FAMILIES.values()]
    names = {name for share in shares for name in kernels_of(share)}
    assert names >= {"latent_attention", "mamba2", "short_conv", "relu2_linear"}


def test_the_packed_formats_cover_each_kind():
    schemes = [parse_model_config(QWEN_35B_A3B | storage).formats.schemes for storage in PACKED.values()]
    assert [scheme.kind for [scheme] in schemes] == ["int4", "int8", "nvfp4"]
