"""Each family's logits against Transformers', with the CPU kernels and the reference."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import LLM, SamplingParams
from baton.checkpoint.files import open_checkpoint
from baton.checkpoint.registry import FAMILIES
from baton.kernels.cpu import CpuOps
from baton.kernels.reference import ReferenceOps
from baton.layers.experts import load_experts
from baton.models import gpt_oss
from baton.models.loader import make_builder
from tests.support.fp8 import quantize
from tests.support.logits import TOKENS, baton_logits, check_logits, transformers_logits
from tests.support.mxfp4 import MXFP4_SIZES, to_mxfp4
from tests.support.oracle import Oracle
from tests.support.tiny import GEMMA4_SMALL, MULTIMODAL, TINY_FAMILIES, edit_json, save_tiny_model

CPU = CpuOps(2)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
DEEPSEEK_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}
SOME_SLIDE = {"use_sliding_window": True, "sliding_window": 9}


def test_every_family_has_a_config_a_model_and_a_test():
    assert FAMILIES.keys() == {*TINY_FAMILIES, *MULTIMODAL}


@pytest.mark.parametrize("architecture", FAMILIES)
def test_logits_equal_transformers(tmp_path, architecture):
    check_logits(save_tiny_model(tmp_path, architecture), CPU, ReferenceOps())


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("LlamaForCausalLM", {"tie_word_embeddings": True}),
        ("LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True}),
        ("LlamaForCausalLM", {"num_key_value_heads": 6, "head_dim": None}),
        ("LlamaForCausalLM", {"dtype": torch.bfloat16}),
        ("LlamaForCausalLM", {"dtype": torch.float16}),
        ("LlamaForCausalLM", {"shard_size": "100KB", "num_hidden_layers": 13, "initializer_range": 0.05}),
        ("MistralForCausalLM", {"sliding_window": None}),
        ("Qwen2ForCausalLM", SOME_SLIDE | {"max_window_layers": 1}),
        ("Qwen3ForCausalLM", SOME_SLIDE | {"layer_types": ["sliding_attention", "full_attention"]}),
        ("Qwen3ForCausalLM", {"attention_bias": True, "tie_word_embeddings": True}),
        ("Qwen3MoeForCausalLM", SOME_SLIDE | {"norm_topk_prob": False, "mlp_only_layers": [1]}),
        ("Qwen3MoeForCausalLM", {"decoder_sparse_step": 2, "shard_size": "100KB"}),
        ("GPT2LMHeadModel", {"tie_word_embeddings": False, "n_inner": None}),
        ("Gemma3ForCausalLM", {"attention_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("Gemma4ForCausalLM", GEMMA4_SMALL | {"enable_moe_block": False}),
        ("Gemma4ForCausalLM", {"attention_bias": True, "enable_moe_block": False, "tie_word_embeddings": False}),
        ("Qwen3_5ForCausalLM", {"attention_bias": True, "tie_word_embeddings": True, "linear_conv_kernel_dim": 2}),
        ("Qwen3_5ForCausalLM", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}, "linear_num_value_heads": 2}),
        ("Qwen3NextForCausalLM", {"mlp_only_layers": [0], "norm_topk_prob": False}),
        ("DeepseekV3ForCausalLM", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
        ("DeepseekV3ForCausalLM", {"attention_bias": True, "rope_parameters": DEEPSEEK_YARN, "n_shared_experts": 2}),
        ("DeepseekV32ForCausalLM", {"rope_parameters": DEEPSEEK_YARN, "n_group": 1, "topk_group": 1}),
        ("Glm4MoeForCausalLM", {"attention_bias": False, "use_qk_norm": False, "first_k_dense_replace": 0}),
        ("MixtralForCausalLM", {"sliding_window": 9}),
        ("NemotronHForCausalLM", {"moe_latent_size": 28, "mlp_bias": True, "use_bias": True, "use_conv_bias": False}),
        ("NemotronHForCausalLM", {"time_step_limit": [0.3, 0.9], "n_groups": 1, "conv_kernel": 2}),
        ("Lfm2ForCausalLM", {"conv_bias": True, "block_auto_adjust_ff_dim": False, "tie_word_embeddings": False}),
        ("Lfm2MoeForCausalLM", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 2.0}),
    ],
    ids=str,
)
def test_a_familys_options(tmp_path, architecture, options):
    check_logits(save_tiny_model(tmp_path, architecture, **options), CPU)


def test_glms_latent_norms_have_the_configs_epsilon(tmp_path):
    oracle = Oracle(save_tiny_model(tmp_path, "Glm4MoeLiteForCausalLM", rms_norm_eps=0.5))
    for name, module in oracle._model.named_modules():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = 0.5
    expected = oracle.logits(TOKENS, [0])[0]
    for ops in (CPU, ReferenceOps()):
        torch.testing.assert_close(baton_logits(tmp_path, ops)[-1], expected, atol=1e-4, rtol=0)


def test_mxfp4_experts_equal_transformers_and_stay_4_bit(tmp_path):
    folder = save_tiny_model(tmp_path / "model", "GptOssForCausalLM", **MXFP4_SIZES)
    check_logits(folder, CPU, ReferenceOps(), oracle_folder=to_mxfp4(folder))
    checkpoint = open_checkpoint(str(folder), weights=True)
    build, config = make_builder(checkpoint, CPU, dummy=False), checkpoint.config.experts
    stacks = load_experts(build, "model.layers.0.mlp.experts", config, gpt_oss._read_expert).stacks()
    assert 8 * sum(stack.nbytes for stack in stacks) < 6 * config.count * config.parameters_each  # with the biases


@pytest.mark.parametrize("architecture", ["GlmMoeDsaForCausalLM", "MiniMaxM2ForCausalLM", "NemotronHForCausalLM"])
def test_fp8_in_blocks_as_the_large_models_are_published(tmp_path, architecture):
    folder = save_tiny_model(tmp_path / "model", architecture)
    check_logits(folder, CPU, oracle_folder=quantize(folder, "block"))


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("architecture", TINY_FAMILIES)
def test_16_bit_weights_are_not_rounded_again(tmp_path, architecture, dtype):
    check_logits(save_tiny_model(tmp_path, architecture, dtype=dtype), CPU)


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 2.0},
        LLAMA3,
        YARN,
        YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 0.9},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    ],
    ids=str,
)
def test_rope_as_transformers_4_and_5_spell_it(tmp_path, scaling):
    config = save_tiny_model(tmp_path, max_position_embeddings=2048) / "config.json"
    edit_json(config, rope_parameters=(scaling or {}) | {"rope_theta": 500.0})
    check_logits(tmp_path, CPU)
    edit_json(config, rope_parameters=..., rope_scaling=scaling, rope_theta=500, dtype=..., torch_dtype="float32")
    check_logits(tmp_path, CPU)


def test_qwen_ignores_a_window_that_is_switched_off(tmp_path):
    config = save_tiny_model(tmp_path, "Qwen2ForCausalLM") / "config.json"
    edit_json(config, sliding_window=9, max_window_layers=0, layer_types=...)
    check_logits(tmp_path, CPU)


@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("float16", 0.02), ("bfloat16", 0.15)])
def test_16_bit_kv_stays_close(tiny_model, kv_dtype, tolerance):
    ours, theirs = baton_logits(tiny_model, CPU, kv_dtype=kv_dtype), transformers_logits(tiny_model)
    assert 1e-4 < (ours.log_softmax(1) - theirs.log_softmax(1)).abs().max() < tolerance


@pytest.mark.parametrize(
    ("architecture", "extra"),
    [("LlamaForCausalLM", "model.layers.0.self_attn.rotary_emb.inv_freq"), ("GPT2LMHeadModel", "h.0.attn.bias")],
)
def test_older_checkpoints_with_extra_tensors_or_no_prefix(tmp_path, architecture, extra):
    path = save_tiny_model(tmp_path, architecture) / "model.safetensors"
    expected = baton_logits(tmp_path, CPU)
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in load_file(path).items()}
    save_file(tensors | {extra: torch.arange(3)}, tmp_path / "new")
    (tmp_path / "new").replace(path)
    assert torch.equal(baton_logits(tmp_path, CPU), expected)


@pytest.mark.parametrize(
    "model", ["openai-community/gpt2", pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", marks=pytest.mark.full)]
)
def test_a_real_model_gives_the_greedy_tokens_of_transformers(model):
    llm, oracle = LLM(model, dtype="float32", max_num_batched_tokens=16, max_model_len=128), Oracle(model)
    prompts = ["The capital of France is", "In a relay race, each runner hands a baton to the next. " * 2]
    for result in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=24, ignore_eos=True), use_tqdm=False):
        assert oracle.check_greedy(result.prompt_token_ids, result.outputs[0].token_ids) == 0
