"""Architectures that run through Transformers' own code: their logits, their weights, and the check at start."""

import json
import logging
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.granite import modeling_granite

from baton import LLM, SamplingParams
from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.checkpoint.parse.long_tail_models import LONG_TAIL
from baton.checkpoint.registry import FAMILIES
from baton.config.engine import ModelChoice
from baton.core.cache_spec import SlidingWindowSpec
from baton.core.errors import BatonError
from baton.kernels.cpu import CpuOps
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import FP8
from baton.models.loader import load_model
from tests.support.engines import hand_off, make_engine, make_request, run
from tests.support.fleet import serve
from tests.support.fp8 import quantize
from tests.support.long_tail import (
    check_long_tail,
    load_reference,
    open_long_tail,
    paged_logits,
    save_long_tail_model,
    whole_logits,
)
from tests.support.oracle import Oracle
from tests.support.tiny import edit_json, random_tokens

CPU, REFERENCE = CpuOps(2), ReferenceOps()
full = pytest.mark.full


@pytest.fixture(autouse=True)
def torch_keeps_its_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return save_long_tail_model(tmp_path_factory.mktemp("granite"), "granite")


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_the_list_has_over_sixty_architectures_beyond_the_families():
    assert len({*LONG_TAIL.values()} - FAMILIES.keys()) > 60


# MiMo has sinks, windows, experts, narrow values and two counts of KV heads. Gemma 2 has caps and a scaled, tied table.
@pytest.mark.parametrize(
    "model_type",
    [name if name in ("gemma2", "mimo_v2_flash") else pytest.param(name, marks=full) for name in LONG_TAIL],
)
def test_logits_equal_transformers(tmp_path, model_type):
    check_long_tail(save_long_tail_model(tmp_path, model_type), CPU, REFERENCE)


@full
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mistral3", {"text_type": "ministral3"}),
        ("mistral3", {"text_type": "mistral4"}),
        ("mistral3", {"sliding_window": None}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
        ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True}),
        ("gpt_bigcode", {"multi_query": False}),
        ("opt", {"word_embed_proj_dim": 32, "do_layer_norm_before": False}),
        ("granitemoe", {"hidden_act": "gelu"}),
        ("granite", {"dtype": torch.bfloat16}),
        ("granite", {"tie_word_embeddings": True}),
        ("granite", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}),
        ("qwen2_moe", {"use_sliding_window": False, "layer_types": None}),
        ("smollm3", {"no_rope_layer_interval": 2}),
    ],
    ids=str,
)
def test_options_are_honoured(tmp_path, model_type, options):
    check_long_tail(save_long_tail_model(tmp_path, model_type, **options), REFERENCE)


def test_an_engine_batches_hits_a_prefix_and_hands_off(tmp_path):
    folder = save_long_tail_model(tmp_path, "laguna")
    checkpoint, oracle = open_long_tail(folder), Oracle(folder)
    assert SlidingWindowSpec(2, 16, 13) in [group.spec for group in checkpoint.config.cache_groups]
    prefill, decode = (make_engine(checkpoint, transfer="tcp", max_num_batched_tokens=24) for _ in range(2))
    prompts = [random_tokens(length, seed=length) for length in (3, 40, 70)]
    for prompt, answer in zip(prompts, run(prefill, *map(make_request, prompts)), strict=True):
        oracle.check_greedy(prompt, answer)

    longer = [*prompts[2], *random_tokens(20, seed=0)]
    oracle.check_greedy(longer, hand_off(prefill, decode, longer))
    assert prefill.stats().prefix_cache_hits == 64
    assert decode.stats().prompt_tokens_loaded >= 80


def test_the_check_at_start_refuses_code_that_paging_gets_wrong(granite, monkeypatch):
    def counting_from_zero(self, x, position_ids, own=modeling_granite.GraniteRotaryEmbedding.forward):
        return own(self, x, torch.arange(x.shape[1])[None])

    checkpoint = open_long_tail(granite)
    load_model(checkpoint, ReferenceOps(dtype=torch.bfloat16))
    monkeypatch.setattr(modeling_granite.GraniteRotaryEmbedding, "forward", counting_from_zero)
    with pytest.raises(BatonError, match=r"'GraniteForCausalLM' is not supported: in packed, chunked steps it is off"):
        load_model(checkpoint, REFERENCE)


@pytest.mark.parametrize(
    ("count", "window", "reason"),
    [(3, 4096, "the heads or window of its layer 0 are not its config's"), (4, WHOLE_CONTEXT, "not all of its layers")],
    ids=["a window longer than the trial", "a layer that does not attend"],
)
def test_caches_that_differ_from_the_models_code_are_refused(granite, count, window, reason):
    checkpoint = open_long_tail(granite)
    layers = (replace(checkpoint.config.layers[0], window=window),) * count
    with pytest.raises(BatonError, match=reason):
        load_model(replace(checkpoint, config=replace(checkpoint.config, layers=layers)), REFERENCE)


@full
@pytest.mark.parametrize(
    ("model_type", "architecture", "reason"),
    [
        ("doge", "DogeForCausalLM", "trial step|mask or bias of its own"),
        ("mpt", "MptForCausalLM", "fails on a trial step"),
    ],
)
def test_a_model_that_slipped_into_the_list_is_still_refused(tmp_path, monkeypatch, model_type, architecture, reason):
    monkeypatch.setitem(LONG_TAIL, model_type, architecture)
    monkeypatch.setattr("baton.checkpoint.parse.long_tail._obstacle", lambda *_: None)
    monkeypatch.setattr("baton.checkpoint.parse.long_tail._max_len", lambda _: 64)
    with pytest.raises(BatonError, match=reason):
        load_model(open_long_tail(save_long_tail_model(tmp_path, model_type)), REFERENCE)


@full
def test_longrope_is_limited_to_its_short_rope_unless_the_long_one_is_chosen(tmp_path, caplog):
    rope = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.0 + n for n in range(8)]}
    folder = save_long_tail_model(tmp_path, "phi3")
    edit_json(folder / "config.json", rope_parameters=..., rope_scaling=rope, original_max_position_embeddings=64)
    with caplog.at_level(logging.WARNING):
        assert open_long_tail(folder).config.max_len == 64
    assert "changes its rope past 64 tokens" in caplog.text
    check_long_tail(folder, REFERENCE)

    edit_json(folder / "config.json", original_max_position_embeddings=32)  # so that Transformers takes the long one
    checkpoint = open_long_tail(folder, use_long_rope=True)
    assert checkpoint.config.max_len == 256
    torch.testing.assert_close(paged_logits(checkpoint, REFERENCE), whole_logits(folder), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"), "no tensor model.layers.1.mlp.up_proj"),
        (lambda tensors: tensors.pop("lm_head.weight"), "no tensor lm_head.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(1)}), r"is \[1\], but config.json implies"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, edit, message):
    edit_tensors(save_long_tail_model(tmp_path, "granite"), edit)
    with pytest.raises(BatonError, match=message):
        load_model(open_long_tail(tmp_path), REFERENCE)


@full
def test_a_missing_expert_is_an_error(tmp_path):
    name = "model.layers.1.mlp.experts.3.up_proj.weight"
    edit_tensors(save_long_tail_model(tmp_path, "olmoe"), lambda tensors: tensors.pop(name))
    with pytest.raises(BatonError, match=r"do not make model\.layers\.1\.mlp\.experts\.gate_up_proj"):
        load_model(open_long_tail(tmp_path), REFERENCE)


@full
@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}),
        lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}),
        lambda tensors: tensors.update({"lm_head.weight": tensors.pop("model.embed_tokens.weight")}),
    ],
    ids=["both", "two that differ", "only the head"],
)
def test_tied_tables_mean_what_they_mean_to_transformers(tmp_path, edit):
    edit_tensors(save_long_tail_model(tmp_path, "granite", tie_word_embeddings=True), edit)
    check_long_tail(tmp_path, REFERENCE)


@full
def test_the_hubs_layout_of_a_multimodal_model_loads_without_its_tower(tmp_path):
    """Qwen2.5-VL's has no text_config, and no language_model in its names."""
    expected = whole_logits(save_long_tail_model(tmp_path, "qwen2_5_vl"))
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    text |= {"rope_parameters": ..., "rope_theta": 1e4, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    edit_json(tmp_path / "config.json", **text | {"text_config": ..., "model_type": "qwen2_5_vl"})
    edit_tensors(tmp_path, lambda tensors: [tensors.pop(name) for name in list(tensors) if "visual" in name])
    assert "model.embed_tokens.weight" in load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(paged_logits(open_long_tail(tmp_path), REFERENCE), expected, atol=1e-4, rtol=0)


@full
def test_stacks_of_experts_may_be_transposed_as_on_the_hub(tmp_path):
    def transpose(tensors):
        tensors.update({name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name})

    expected = whole_logits(save_long_tail_model(tmp_path, "qwen3_vl_moe"))
    edit_tensors(tmp_path, transpose)
    torch.testing.assert_close(paged_logits(open_long_tail(tmp_path), REFERENCE), expected, atol=1e-4, rtol=0)


@full
def test_code_that_a_config_names_is_not_run(tmp_path):
    expected = whole_logits(save_long_tail_model(tmp_path, "olmoe"))
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    named = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}, "return_dict": False}
    named |= dict.fromkeys(["attn_implementation", "_attn_implementation", "experts_implementation"], "not known")
    edit_json(tmp_path / "config.json", **named)
    torch.testing.assert_close(paged_logits(open_long_tail(tmp_path), REFERENCE), expected, atol=1e-4, rtol=0)


@full
@pytest.mark.parametrize(
    ("model_type", "layout"),
    [("granite", "compressed-channel"), ("mistral3", "fp8-tensor"), ("mimo_v2_flash", "block"), ("hy_v3", "block")],
)
def test_fp8_gives_the_logits_of_its_dequantized_weights(tmp_path, model_type, layout):
    folder = save_long_tail_model(tmp_path / "model", model_type)
    wide = quantize(folder, layout, lambda name: name.endswith("_proj.weight") and "vision" not in name)
    check_long_tail(folder, CPU, REFERENCE, oracle_folder=wide)


@full
def test_fp8_experts_may_be_stored_as_stacks(tmp_path):
    folder, wide = (save_long_tail_model(tmp_path / name, "step3p7") for name in ("model", "wide"))
    tensors = load_file(folder / "model.safetensors")
    stacks = {name: each.to(FP8) for name, each in tensors.items() if ".moe." in name and each.ndim == 3}
    scales = 1 + torch.arange(6.0).view(6, 1, 1) / 8
    assert len(stacks) == 6
    edit_tensors(wide, lambda all: all.update({name: each.float() * scales for name, each in stacks.items()}))
    edit_tensors(folder, lambda all: all.update(stacks | {f"{name}_scale_inv": scales.clone() for name in stacks}))
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    check_long_tail(folder, CPU, oracle_folder=wide)


@full
@pytest.mark.parametrize("quantization", [None, {"quant_method": "fp8", "weight_block_size": [16, 32]}])
def test_dummy_weights_need_no_files_and_are_the_same_each_time(tmp_path, quantization):
    (save_long_tail_model(tmp_path, "hy_v3") / "model.safetensors").unlink()
    checkpoint = open_long_tail(tmp_path, quantization_config=quantization)
    first, second = (paged_logits(checkpoint, CPU, dummy=True) for _ in range(2))
    assert torch.equal(first, second)
    assert first.std() > 0.1


@full
@pytest.mark.parametrize("model_type", ["granite", "starcoder2", "olmoe", "laguna", "ernie4_5_moe", "hunyuan_v1_moe"])
def test_the_plan_knows_how_large_a_model_is(tmp_path, model_type):
    folder = save_long_tail_model(tmp_path, model_type)
    assert open_long_tail(folder).config.num_parameters == pytest.approx(load_reference(folder).num_parameters(), 0.1)


@full
def test_drafts_from_ngrams_leave_the_answer_as_it_is(granite):
    prompt, drafts = random_tokens(6, seed=0) * 5, {"method": "ngram", "num_speculative_tokens": 3}
    engine = make_engine(open_long_tail(granite), speculative_config=drafts)
    Oracle(granite).check_greedy(prompt, *run(engine, make_request(prompt, max_tokens=40)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 2}, "needs --tensor-parallel-size 1"),
        ({"speculative_config": {"method": "medusa", "num_speculative_tokens": 1}}, "choose ngram or draft_model"),
    ],
)
def test_ranks_and_draft_heads_are_refused(granite, settings, message):
    if "speculative_config" in settings:
        settings = {"speculative_config": settings["speculative_config"] | {"model": str(granite)}}
    with pytest.raises(BatonError, match=message):
        make_engine(open_long_tail(granite), **settings)


@full
def test_smollm2_gives_its_usual_tokens_alone_and_through_a_fleet():
    prompts = ["The capital of France is", "In a relay race, each runner hands a baton to the next. " * 3]
    greedy, oracle = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}, Oracle(ModelChoice.model)
    llm = LLM(ModelChoice.model, model_impl="transformers", dtype="float32", max_num_batched_tokens=16)
    results = llm.generate(prompts, SamplingParams(**greedy), use_tqdm=False)
    assert type(llm._engine._executor.runner._model).__name__ == "TransformersModel"
    with serve("--model-impl", "transformers", "--dtype", "float32") as fleet:
        for prompt, result in zip(prompts, results, strict=True):
            assert oracle.check_greedy(result.prompt_token_ids, result.outputs[0].token_ids) == 0
            assert fleet.complete(prompt, **greedy).choices[0].text == result.outputs[0].text
        assert fleet.total("prompt_tokens_loaded", "decode") > 0
