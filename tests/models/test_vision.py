"""Models that take images, against Transformers' processors and logits."""

import functools
import gc
import json
import random
from dataclasses import replace

import pytest
import torch

from baton import LLM, BatonError, SamplingParams
from baton.checkpoint.files import open_checkpoint
from baton.config.engine import EngineConfig, ModelChoice
from baton.core.errors import InvalidRequest
from baton.core.offline import LoRARequest
from baton.core.request import Finish
from baton.engine.kv_cache.namespace import kv_namespace
from baton.kernels.cpu import CpuOps
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import FP8
from baton.models.vision import load_tower
from baton.stores import open_store
from tests.support.engines import make_engine, run, source_of
from tests.support.images import (
    VISION_MODELS,
    VisionOracle,
    edit_tensors,
    picture,
    request_for,
    save_vision_model,
    transformers_processor,
    user,
)
from tests.support.logits import check_logits
from tests.support.tiny import edit_json, save_tiny_model

full = pytest.mark.full
QUICK = ("Idefics3", "Qwen3VL", "Qwen3_5", "Gemma3", "Gemma4")
PARTS = ("the runner ", picture(0), " and the other ", picture(1, 21, 47), "then stop")
# Transformers would want a picture for an image token that a random model says.
GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=20, ignore_eos=True, logit_bias={300: -100})


def families(*quick):
    return pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in quick else full) for n in VISION_MODELS])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_vision_model(tmp_path_factory.mktemp("vision"), name))


@pytest.fixture(scope="module")
def oracle(saved):
    return functools.cache(lambda name: VisionOracle(saved(name), transformers_processor(saved(name), name)))


def start(folder, **settings):
    return LLM(folder, **{"dtype": "float32", "num_gpu_blocks_override": 64} | settings)


def tower_runs(llm):
    return llm._engine._executor.runner.images.runs


def check_answers(llm, oracle, *chats, params=GREEDY, options=None, **given):
    results = llm.chat([[user(*parts)] for parts in chats], params, use_tqdm=False, **given)
    for parts, result in zip(chats, results, strict=True):
        inputs, [answer] = oracle.inputs(*parts, **options or {}), result.outputs
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        for found, expected in zip(answer.logprobs, oracle.logprobs(inputs, answer.token_ids), strict=True):
            values = torch.tensor([each.logprob for each in found.values()])
            torch.testing.assert_close(values, expected[[*found]], atol=1e-4, rtol=0)
    return results


@families(*QUICK)
def test_logits_equal_transformers_in_small_chunks_and_beside_other_requests(saved, oracle, name):
    llm = start(saved(name), max_num_batched_tokens=11, max_num_seqs=3)
    check_answers(llm, oracle(name), PARTS, (picture(2, 33, 33), "wait"), ("a gate", picture(3)))


@full
@families()
def test_the_reference_kernels_give_the_same_tokens(saved, name):
    checkpoint = open_checkpoint(str(saved(name)), weights=True)
    request = request_for(checkpoint, *PARTS)
    assert run(make_engine(checkpoint, ops=ReferenceOps()), request) == run(make_engine(checkpoint), request)


@families("Qwen3_5", "Gemma3")
def test_a_second_question_runs_no_tower_and_another_picture_of_that_size_shares_no_kv(saved, oracle, name):
    llm, text = start(saved(name)), " the runner passes the baton to the next runner" * 3
    check_answers(llm, oracle(name), (picture(0), text + "stop"))
    llm._engine._executor.runner.images._recent.clear()
    [second] = check_answers(llm, oracle(name), (picture(0), text + "wait"))
    assert second.num_cached_tokens > len(second.prompt_token_ids) - 32
    assert tower_runs(llm) == 1

    [other] = check_answers(llm, oracle(name), (picture(1), text + "wait"))
    assert other.prompt_token_ids == second.prompt_token_ids
    assert (other.num_cached_tokens, tower_runs(llm)) == (0, 2)
    check_answers(llm, oracle(name), (picture(1), "by a gate"))  # its hit ends within the image
    assert tower_runs(llm) == 2


def test_images_that_lie_across_steps_are_encoded_once_however_few_are_kept(saved, monkeypatch):
    monkeypatch.setattr("baton.engine.images._KEPT_BYTES", 0)
    llm = start(saved("Qwen3VL"), long_prefill_token_threshold=4)
    llm.chat([[user(picture(seed))] for seed in range(10)], GREEDY, use_tqdm=False)
    assert tower_runs(llm) == 10
    llm.chat([user(picture(10))], GREEDY, use_tqdm=False)
    assert len(llm._engine._executor.runner.images._recent) == 1


@families("Qwen3VL", "Qwen3_5")
@pytest.mark.parametrize("through", ["peer", pytest.param("store", marks=full)])
def test_after_a_handoff_the_next_worker_runs_no_tower_wherever_the_image_ends(saved, tmp_path, name, through):
    checkpoint, first_legs = open_checkpoint(str(saved(name)), weights=True), set()
    way = {"transfer": "tcp"} if through == "peer" else {"store": open_store(f"file://{tmp_path}")}
    prefill, decode, alone = *(make_engine(checkpoint, **way) for _ in range(2)), make_engine(checkpoint)
    for seed in range(4):
        request = request_for(checkpoint, "-" * 4 * seed, picture(seed))
        request = replace(request, params=replace(request.params, max_tokens=20))
        [first] = run(prefill, replace(request, hand_off=True, lease=through == "peer"))
        source = source_of(prefill) if through == "peer" else None
        [rest] = run(decode, replace(request, token_ids=[*request.token_ids, *first], source=source))
        prefill.abort(request.id)
        assert [first + rest] == run(alone, request)
        first_legs.add(len(first))
    assert [engine._executor.runner.images.runs for engine in (prefill, decode)] == [4, 0]
    assert min(first_legs) == 1 < max(first_legs)


@families("Gemma3")
def test_a_preempted_request_computes_its_images_again(saved, oracle, name):
    chats = [(picture(seed), "stop") for seed in range(3)]
    blocks = oracle(name).inputs(*chats[0])["input_ids"].shape[1] // 16 + 1
    llm = start(saved(name), num_gpu_blocks_override=2 * blocks + 2, max_model_len=16 * (blocks + 4))
    check_answers(llm, oracle(name), *chats, params=replace(GREEDY, max_tokens=60))
    assert llm._engine.stats().preemptions


@full
@pytest.mark.parametrize("name", ["Idefics3", "Qwen3VL", "Gemma4 small"])
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks(saved, oracle, name, split):
    llm = start(saved(name), max_num_batched_tokens=24, **{split: 2})
    check_answers(llm, oracle(name), PARTS, (picture(2), "wait"))
    del llm
    gc.collect()


@full
@pytest.mark.parametrize("name", ["Qwen3VL", "Qwen3_5", "Gemma3"])
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation(saved, oracle, name, method):
    draft = {"model": str(saved("Qwen3VL" if "Qwen" in name else name))} if method == "draft_model" else {}
    config = {"method": method, "num_speculative_tokens": 3, "adaptive": False} | draft
    llm = start(saved(name), speculative_config=config, async_scheduling=True)
    check_answers(llm, oracle(name), PARTS, params=replace(GREEDY, max_tokens=80))
    stats = llm._engine.stats()  # this Qwen3.5 neither repeats itself nor agrees with another model
    assert stats.draft_tokens if name == "Qwen3_5" else stats.accepted_draft_tokens


@full
@pytest.mark.parametrize("name", ["Idefics3", "Qwen3VL", "Gemma3"])
def test_an_adapter_of_the_text_model(saved, tmp_path, name):
    from peft import LoraConfig, get_peft_model

    adapted = VisionOracle(saved(name), transformers_processor(saved(name), name))
    config = LoraConfig(target_modules=r".*(language|text)_model.*\.(q|v|down)_proj", init_lora_weights=False)
    get_peft_model(adapted.model, config).save_pretrained(tmp_path)
    check_answers(start(saved(name), enable_lora=True), adapted, PARTS, lora_request=LoRARequest("own", 1, tmp_path))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Idefics3", {}),
        ("Idefics3", {"size": {"longest_edge": 16}}),
        ("Idefics3", {"do_image_splitting": False}),
        ("Qwen3VL", {"max_pixels": 900}),
        ("Gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
        ("Gemma4", {"max_soft_tokens": 140}),
        pytest.param("Gemma4Unified", {}, marks=full),
    ],
    ids=str,
)
def test_the_tower_gives_a_vector_for_each_token_that_the_size_promised(saved, name, settings):
    checkpoint = open_checkpoint(ModelChoice(str(saved(name)), mm_processor_kwargs=settings), weights=True)
    tower, rng = load_tower(checkpoint, torch.device("cpu"), torch.float32, dummy=True), random.Random(0)
    sizes = [(1, 1), (3, 3), (1, 150), (150, 3), (16, 17), *(rng.choices(range(1, 200), k=2) for _ in range(15))]
    for width, height in sizes:
        assert len(tower._run(picture(0, width, height))) == sum(checkpoint.config.vision.layout(height, width).spans)
    tower.rehearse()


def test_gemmas_crops_equal_transformers(saved, oracle):
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
    llm = start(saved("Gemma3"), mm_processor_kwargs=crops)
    [result] = check_answers(llm, oracle("Gemma3"), ("see", picture(0, 70, 25)), options=crops)
    assert result.prompt_token_ids.count(300) == 4 * 25


def test_a_pillow_image_is_the_same_as_its_file(saved):
    llm, pillow = (
        start(saved("Idefics3")),
        {"role": "user", "content": [{"type": "image_pil", "image_pil": picture(0)}]},
    )
    first, second = llm.chat([[pillow], [user(picture(0))]], GREEDY, use_tqdm=False)
    assert first.outputs[0].token_ids == second.outputs[0].token_ids
    with pytest.raises(InvalidRequest, match="must be a data URL, or a Pillow image"):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": "http://127.0.0.1:9/a.png"}]}])
    with pytest.raises(InvalidRequest, match="multi_modal_data is not supported"):
        llm.generate({"prompt": "<image>", "multi_modal_data": {"image": picture(0)}})


def test_an_engine_refuses_an_image_that_does_not_fit_its_tokens_and_goes_on(saved):
    checkpoint = open_checkpoint(str(saved("Qwen3VL")), weights=True)
    other = open_checkpoint(ModelChoice(str(saved("Qwen3VL")), mm_processor_kwargs={"resample": 0}), weights=True)
    engine, sound = make_engine(checkpoint), request_for(checkpoint, picture(0))
    [image] = sound.images
    for images, message in [
        (request_for(other, picture(0)).images, "the same --mm-processor-kwargs"),
        ([replace(image, data=b"no picture")], "not a JPEG"),
        ([replace(image, grid=image.grid[::-1])], "other tokens"),
        ([replace(image, spans=((image.spans[0][0], image.spans[0][1] - 1),))], "other tokens"),
    ]:
        engine.add(replace(sound, images=tuple(images)))
        [output] = engine.step()
        assert output.finish is Finish.REFUSED
        assert message in output.refusal
    assert len(run(engine, sound)[0]) == 8


def drop_tower(folder):
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in [*tensors] if "visual" in name])


@pytest.mark.parametrize(
    ("spoil", "settings", "warning"),
    [
        (drop_tower, {}, "has no tensor visual."),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), {}, "has no preprocessor_config.json"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{"), {}, "is not valid JSON"),
        (id, {"mm_processor_kwargs": {"patch_size": 8}}, "patches must have the sizes of the tower's"),
        (id, {"mm_processor_kwargs": {"image_mean": [1, 2]}}, "Transformers refuses its settings"),
        (id, {"language_model_only": True}, None),
        (id, {"limit_mm_per_prompt": {"image": 0}}, None),
    ],
)
def test_a_model_whose_tower_is_not_used_serves_text(tmp_path, caplog, spoil, settings, warning):
    spoil(save_vision_model(tmp_path, "Qwen3_5"))
    llm = start(tmp_path, **settings)
    assert warning in caplog.text if warning else "no images" not in caplog.text
    assert len(llm.chat([user("stop")], GREEDY, use_tqdm=False)[0].outputs[0].token_ids) == 6
    with pytest.raises(InvalidRequest, match=r"takes only text|without support for the request's images"):
        llm.chat([user(picture(0))], use_tqdm=False)


def test_a_tower_does_not_rename_the_kv_of_text(saved):
    choices = [ModelChoice(str(saved("Gemma3")), language_model_only=only) for only in (False, True)]
    with_tower, without = (open_checkpoint(choice, weights=True) for choice in choices)
    assert (bool(with_tower.config.vision), without.config.vision) == (True, None)
    assert kv_namespace(with_tower, EngineConfig(dtype="float32")) == kv_namespace(
        without, EngineConfig(dtype="float32")
    )


def test_the_processors_settings_may_be_inside_processor_config(tmp_path, caplog):
    own = save_vision_model(tmp_path, "Gemma4") / "preprocessor_config.json"
    settings = json.loads(own.read_text()) | {"max_soft_tokens": 140}
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    checkpoint = open_checkpoint(ModelChoice(str(tmp_path), mm_processor_kwargs={"fps": 2}), weights=True)
    assert checkpoint.config.longest_image_span == 140
    assert "has no fps" in caplog.text


def test_idefics3_with_another_text_model_runs_through_transformers(tmp_path):
    config = save_vision_model(tmp_path, "Idefics3") / "config.json"
    edit_json(config, text_config=json.loads(config.read_text())["text_config"] | {"model_type": "qwen2"})
    found = open_checkpoint(str(tmp_path), weights=True).config
    assert (found.has_own_family, found.vision) == (False, None)
    with pytest.raises(BatonError, match="a text model of the type 'qwen2'"):
        open_checkpoint(ModelChoice(str(tmp_path), model_impl="vllm"), weights=True)


@pytest.mark.parametrize("fp8", [False, True])
def test_qwen3_vls_experts_as_they_are_published(tmp_path, fp8):
    plain, published = (save_tiny_model(tmp_path / each, "Qwen3VLMoeForConditionalGeneration") for each in "ab")
    tensors = {}

    def round_experts(own):
        for name in [name for name in own if ".experts." in name]:
            tensors[name] = own[name].mT.contiguous()
            if fp8:
                count, inputs, outputs = tensors[name].shape
                grid = tensors[f"{name}_scale_inv"] = 0.01 + torch.rand(count, -(-inputs // 16), -(-outputs // 16)) / 99
                scales = grid.repeat_interleave(16, 1).repeat_interleave(16, 2)[:, :inputs, :outputs]
                tensors[name] = (tensors[name] / scales).to(FP8)
                own[name] = (tensors[name].float() * scales).mT.contiguous()

    edit_tensors(plain, round_experts)
    edit_tensors(published, lambda own: own.update(tensors))
    if fp8:
        edit_json(published / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    check_logits(published, CpuOps(2), oracle_folder=plain)
