import random
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import LLM, BatonError, LoRARequest, SamplingParams
from baton.checkpoint.files import open_checkpoint
from baton.engine.adapters.active import ActiveAdapters
from baton.engine.adapters.library import AdapterWeights
from baton.engine.sequence import Chunk
from baton.kernels.reference import ReferenceOps
from baton.kernels.weight import dequantize
from baton.models.loader import make_builder
from tests.engine.test_scheduler import make_scheduler, step
from tests.support.adapters import PROJECTIONS, peft_logprobs, save_adapter
from tests.support.engines import make_engine, make_request, run, source_of
from tests.support.tiny import edit_json, random_tokens, save_tiny_model

PROMPT = random_tokens(40, seed=3)
PARAMS = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=20)
SETTINGS = {"dtype": "float32", "enable_lora": True, "num_gpu_blocks_override": 64, "max_num_batched_tokens": 48}
CONFIGS = {
    "all": {"r": 16, "lora_alpha": 24},
    "some": {"r": 3, "target_modules": ["q_proj", "v_proj", "up_proj"], "layers_to_transform": [1], "use_rslora": True},
    "patterns": {
        "r": 4,
        "rank_pattern": {"k_proj": 7, "0.mlp.down_proj": 2},
        "alpha_pattern": {r".*1\..*\.o_proj": 30},
    },
}


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        name: save_adapter(tiny_model, root / name, seed, **config)
        for seed, (name, config) in enumerate(CONFIGS.items())
    }


@pytest.fixture(scope="module")
def engine(tiny_checkpoint, adapters):
    modules, root = [f"{name}={folder}" for name, folder in adapters.items()], adapters["all"].parent
    return make_engine(tiny_checkpoint, transfer="tcp", enable_lora=True, lora_modules=modules, lora_dir=str(root))


@pytest.fixture
def copy(adapters, request):
    """Of an adapter, within --lora-dir."""
    folder = shutil.copytree(adapters["all"], adapters["all"].with_name("copy"))
    yield folder
    shutil.rmtree(folder)


def check_peft_logprobs(llm, base, folders):
    """All in one batch."""
    requests = [folder and LoRARequest(folder.name, index, folder) for index, folder in enumerate(folders)]
    results = llm.generate([PROMPT] * len(folders), PARAMS, lora_request=requests, use_tqdm=False)
    for folder, result in zip(folders, results, strict=True):
        [answer] = result.outputs
        expected = peft_logprobs(base, folder, PROMPT + answer.token_ids)[len(PROMPT) - 1 :]
        for row, found in zip(expected, answer.logprobs, strict=False):
            assert [each.logprob for each in found.values()] == pytest.approx(row[[*found]].tolist(), abs=1e-4)
    firsts = {round(min(each.logprob for each in result.outputs[0].logprobs[0].values()), 3) for result in results}
    assert len(firsts) == len(set(folders))


@pytest.mark.parametrize("max_loras", [8, 2])
def test_adapters_in_one_batch_give_pefts_logits_also_when_they_outnumber_the_slots(tiny_model, adapters, max_loras):
    folders = [*adapters.values(), None, *adapters.values()]
    check_peft_logprobs(LLM(tiny_model, max_loras=max_loras, **SETTINGS), tiny_model, folders)


@pytest.mark.parametrize("tensor, pipeline", [(2, 1), pytest.param(2, 2, marks=pytest.mark.full)])
def test_a_split_model_gives_pefts_logits(tiny_model, adapters, tensor, pipeline):
    llm = LLM(tiny_model, tensor_parallel_size=tensor, pipeline_parallel_size=pipeline, max_loras=2, **SETTINGS)
    check_peft_logprobs(llm, tiny_model, [*adapters.values(), None])


@pytest.mark.parametrize(
    "family, targets, tensor",
    [
        ("Qwen3_5ForCausalLM", "all-linear", 1),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("Qwen3_5ForCausalLM", "all-linear", 2),
                ("Qwen2ForCausalLM", "all-linear", 1),
                ("Gemma3ForCausalLM", "all-linear", 1),
                ("Gemma4UnifiedForCausalLM", "all-linear", 1),
                ("NemotronHForCausalLM", r".*(q_proj|in_proj|up_proj|mixer.down_proj)(?<!experts.up_proj)", 1),
                ("Qwen3MoeForCausalLM", PROJECTIONS[:4], 1),
                ("Qwen3NextForCausalLM", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"], 2),
            ]
        ),
    ],
)
def test_other_families_give_pefts_logits(tmp_path, family, targets, tensor):
    base = save_tiny_model(tmp_path / "base", family)
    folder = save_adapter(base, tmp_path / "adapter", target_modules=targets)
    check_peft_logprobs(LLM(base, tensor_parallel_size=tensor, **SETTINGS), base, [folder, None])


def test_over_quantized_weights_it_gives_pefts_logits_over_the_same_weights_dequantized(tmp_path):
    base = save_tiny_model(tmp_path / "base", hidden_size=96, intermediate_size=64, head_dim=16)
    checkpoint = open_checkpoint(
        replace(open_checkpoint(str(base), weights=True).choice, quantization="int4"), weights=True
    )
    method, plain = (
        make_builder(checkpoint, ReferenceOps(), dummy=False).method,
        shutil.copytree(base, tmp_path / "plain"),
    )
    tensors = {
        name: dequantize(
            (method.read_head if "lm_head" in name else method.read)(name, tuple(tensor.shape), slice(None))
        )
        for name, tensor in load_file(base / "model.safetensors").items()
    }
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    folder = save_adapter(base, tmp_path / "adapter")
    check_peft_logprobs(LLM(base, quantization="int4", **SETTINGS), plain, [folder, None])


def test_an_adapter_hits_only_its_own_kv(engine):
    prompt, listed = random_tokens(50, seed=4), engine.adapters.listed

    def hits(adapter):
        before = engine.stats().prefix_cache_hits
        run(engine, replace(make_request(prompt), adapter=adapter))
        return engine.stats().prefix_cache_hits - before

    assert [hits(each) for each in (None, listed["all"], listed["some"]) * 2] == [0, 0, 0, 48, 48, 48]
    assert {listed["all"].digest, listed["some"].digest} <= set(engine.stats().adapters)


def test_a_name_that_is_loaded_again_gets_the_new_weights_and_none_of_the_old_kv(engine, copy):
    old = engine.adapters.load("mine", "copy")
    edit_json(copy / "adapter_config.json", lora_alpha=48)
    new = engine.adapters.load("mine", str(copy))
    assert new.path == "copy"
    answers = [run(engine, replace(make_request(PROMPT), adapter=each))[0] for each in (old, new)]
    assert answers[0] != answers[1]


def test_a_worker_that_never_loaded_it_takes_the_handoff_and_finds_it_by_its_path(tiny_checkpoint, engine, copy):
    adapter, prompt = engine.adapters.load("mine", "copy"), random_tokens(50, seed=5)
    decode = make_engine(tiny_checkpoint, transfer="tcp", enable_lora=True, lora_dir=str(copy.parent))
    [first] = run(engine, leg := replace(make_request(prompt, hand_off=True, lease=True), adapter=adapter))
    [rest] = run(decode, replace(make_request(prompt, first, source=source_of(engine)), adapter=adapter))
    engine.abort(leg.id)
    assert decode.stats().prompt_tokens_loaded == 48
    assert first + rest == run(engine, replace(make_request(prompt), adapter=adapter))[0]

    for wrong, cause in [
        (replace(adapter, digest="0"), "have changed"),
        (replace(adapter, digest="0", path=""), "lacks"),
    ]:
        decode.add(replace(make_request(prompt), adapter=wrong))
        [output] = decode.step()
        assert output.finish == "refused" and cause in output.refusal
        assert not decode.has_requests


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"r": 64}, "its rank is 64, and --max-lora-rank is 16"),
        ({"rank_pattern": {"q_proj": 17}}, "its rank is 17"),
        ({"r": 8}, "its config the rank 8"),
        ({"r": "16"}, "r must be a positive whole number"),
        ({"lora_alpha": ...}, "lora_alpha must be a positive number"),
        ({"alpha_pattern": {"(": 2}}, "no pattern"),
        ({"use_rslora": "false"}, "use_rslora must be true or false"),
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"alora_invocation_tokens": [1, 2]}, "alora_invocation_tokens"),
        ({"an_option_of_the_future": 1}, "an_option_of_the_future"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
    ],
)
def test_a_config_that_would_be_misread_is_refused_by_name(engine, copy, change, cause):
    edit_json(copy / "adapter_config.json", **change)
    with pytest.raises(BatonError, match=f"The adapter 'bad' cannot be served: .*{cause}"):
        engine.adapters.load("bad", "copy")


def test_tensors_that_do_not_fit_are_refused_by_name(engine, copy):
    tensors = load_file(file := copy / "adapter_model.safetensors")
    a, b = (f"base_model.model.model.layers.0.self_attn.q_proj.lora_{half}.weight" for half in "AB")
    deeper = {key.replace("layers.0", "layers.2"): tensors[key].clone() for key in (a, b)}
    for changed, cause in [
        ({a: torch.ones(16, 64)}, r"q_proj is \(144, 64\), and the model's \(144, 60\); it may be for another base"),
        (deeper, "no model.layers.2.self_attn.q_proj that takes adapters"),
        ({a: tensors[a] * torch.nan}, "not finite"),
        ({"base_model.model.lm_head.weight": torch.ones(2, 2)}, "lm_head.weight, which is no LoRA matrix"),
    ]:
        save_file(tensors | changed, file)
        with pytest.raises(BatonError, match=cause):
            engine.adapters.load("bad", "copy")
    save_file(tensors | {key: 0 * each for key, each in deeper.items()}, file)
    assert engine.adapters.load("untrained", "copy").digest == engine.adapters.listed["all"].digest
    file.rename(copy / "adapter_model.bin")
    with pytest.raises(BatonError, match=r"no adapter_model\.safetensors"):
        engine.adapters.load("bad", "copy")


def test_nothing_is_loaded_from_outside_the_operators_folder(tiny_checkpoint, engine, copy, tmp_path):
    outside = shutil.copytree(copy, tmp_path / "outside")
    (copy / "link").symlink_to(outside)
    for path in (str(outside), "copy/link", f"../{tmp_path.name}/outside", "missing", "a\0b"):
        with pytest.raises(BatonError, match="is no folder within --lora-dir"):
            engine.adapters.load("bad", path)
    with pytest.raises(BatonError, match="only with --lora-dir"):
        make_engine(tiny_checkpoint, enable_lora=True).adapters.load("bad", str(copy))


def test_a_lora_request_of_the_wrong_types_is_refused_by_name(tiny_model):
    llm = LLM(tiny_model, **SETTINGS)
    for field, given in {"lora_name": (5, 1, "a"), "lora_int_id": ("a", [1], "a"), "lora_path": ("a", 1, None)}.items():
        with pytest.raises(BatonError, match=f"{field} must be"):
            llm.generate("a", lora_request=LoRARequest(*given))


def test_an_adapter_may_not_have_the_models_name(tiny_model, adapters):
    with pytest.raises(BatonError, match="'tiny' has the model's own name"):
        LLM(tiny_model, served_model_name="tiny", lora_modules=[f"tiny={adapters['all']}"], **SETTINGS)


def test_an_adapter_given_as_the_model_gets_the_command_that_would_serve_it(tiny_model, adapters):
    with pytest.raises(
        BatonError, match=f"baton serve {tiny_model} --enable-lora --lora-modules all={adapters['all']}`"
    ):
        LLM(adapters["all"])


def test_requests_share_one_copy_of_an_adapter_that_has_left_the_cache(tiny_checkpoint, adapters):
    modules = [f"{name}={folder}" for name, folder in adapters.items()]
    library = make_engine(tiny_checkpoint, enable_lora=True, lora_modules=modules, max_cpu_loras=1).adapters
    assert len({library.weights(each) for each in [*library.listed.values()] * 3}) == len(adapters)


def test_an_adapter_outlives_a_change_to_a_copy_of_it(tiny_checkpoint, copy):
    library = make_engine(tiny_checkpoint, enable_lora=True, lora_dir=str(copy.parent), max_cpu_loras=1).adapters
    first, _, _ = (library.load(name, name) for name in ("all", "copy", "some"))
    edit_json(copy / "adapter_config.json", lora_alpha=1)
    assert library.weights(first).digest == first.digest


def test_a_fill_that_is_interrupted_leaves_no_two_adapters_in_one_slot():
    active, scheduler = ActiveAdapters(2), make_scheduler()

    def chunks(names):
        return [
            Chunk(replace(scheduler.add(make_request([5])), adapter=AdapterWeights(n, {})), 0, 1, True) for n in names
        ]

    for name in "ab":
        list(active.place(chunks(name)))
    next(active.place(chunks("c")))
    list(active.place(chunks("bc")))
    assert active.slots == {"b": 1, "c": 0}


def test_the_base_model_passes_adapters_that_wait_for_a_slot():
    scheduler = make_scheduler(max_num_seqs=2, max_adapters=1)
    for name in "abbb":
        scheduler.add(make_request([5])).adapter = AdapterWeights(name, {})
    scheduler.add(base := make_request([5]))
    assert base in [request for request, _, _ in step(scheduler)]


def test_an_engine_without_lora_refuses_an_adapter(tiny_llm, adapters):
    with pytest.raises(BatonError, match="enable_lora=True"):
        tiny_llm.generate("a", lora_request=LoRARequest("all", 1, adapters["all"]))


@pytest.mark.parametrize("seed", range(10))
def test_no_step_has_more_adapters_than_slots_and_none_waits_behind_later_requests(seed):
    rng, scheduler = random.Random(seed), make_scheduler(num_blocks=12, max_adapters=2)
    adapters, sequences, started = [None, *(AdapterWeights(name, {}) for name in "abcd")], [], []
    while len(sequences) < 30 or scheduler.running or scheduler.waiting:
        if len(sequences) < 30:
            prompt = random_tokens(rng.randint(1, 50), rng.random())
            sequences.append(scheduler.add(make_request(prompt, max_tokens=rng.randint(1, 20))))
            sequences[-1].adapter = rng.choice(adapters)
        running = {request.id for request, _, _ in step(scheduler)}
        adapted = [each for each in sequences if each.adapter and each.request.id in running]
        assert len({each.adapter for each in adapted}) <= 2
        started += [each for each in adapted if each not in started]
    assert started == [each for each in sequences if each.adapter]
