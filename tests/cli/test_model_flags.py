"""The flags that choose a model and tune an engine, as `LLM`'s keywords."""

import shutil

import pytest

from baton import LLM, BatonError, SamplingParams
from baton.checkpoint.files import open_checkpoint
from baton.checkpoint.generation_config import max_new_tokens, sampling_defaults
from baton.config.engine import EngineConfig, ModelChoice
from baton.config.keywords import read_keywords
from baton.engine.kv_cache.namespace import kv_namespace
from tests.core.test_hub import COMMITS, NAME, hub  # noqa: F401
from tests.support.engines import make_engine, make_request
from tests.support.tiny import edit_json, random_tokens, save_tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def test_llm_takes_vllms_keywords(tiny_model, tiny_llm, caplog):
    def answers(**keywords):
        llm = LLM(tiny_model, dtype="float32", max_model_len="1K", num_gpu_blocks_override=64, **keywords)
        return [llm.generate("the runner", use_tqdm=False)[0].outputs[0].token_ids for _ in range(2)]

    tuning = {"trust_remote_code": True, "swap_space": 4, "quantization": None, "enable_lora": False}
    first, second = answers(seed=1, **tuning)
    assert [record.message.split()[0] for record in caplog.records] == ["trust_remote_code", "swap_space"]
    assert answers(seed=1) == [first, second] != [first, first]
    greedy = tiny_llm.generate("the runner", SamplingParams(temperature=0, max_tokens=5), use_tqdm=False)
    assert answers(override_generation_config={"top_k": 1, "max_new_tokens": 5}) == [greedy[0].outputs[0].token_ids] * 2


def test_every_wrong_keyword_is_named_at_once():
    wrong = {"dtyp": 1, "enable_sleep_mode": True, "load_format": "gguf", "max_model_len": "long"}
    wrong |= {"hf_overrides": {"dtype": float}, "max_num_seqs": 0, "seed": -1, "override_generation_config": "{}"}
    with pytest.raises(BatonError, match=".*".join(name.replace("_", ".") for name in wrong)):
        read_keywords("org/model", wrong)


def test_a_short_prompt_passes_a_long_one_only_with_a_threshold(tiny_checkpoint):
    for threshold, first_to_answer in [(0, 0), (16, 1)]:
        engine = make_engine(tiny_checkpoint, max_num_batched_tokens=32, long_prefill_token_threshold=threshold)
        requests = [make_request(random_tokens(length, seed=length)) for length in (96, 10)]
        for request in requests:
            engine.add(request)
        while not (outputs := engine.step()):
            pass
        assert [output.request_id for output in outputs] == [requests[first_to_answer].id]


def test_overrides_rename_kv_and_nothing_else_of_a_choice_does(tiny_model, tiny_checkpoint, tmp_path):
    def namespace(**choice):
        return kv_namespace(open_checkpoint(ModelChoice(str(tiny_model), **choice), weights=True), EngineConfig())

    other = str(shutil.copytree(tiny_model, tmp_path / "other"))
    plain = kv_namespace(tiny_checkpoint, EngineConfig())
    assert namespace(hf_overrides={}, tokenizer=other, served_model_name=("a",), download_dir=other) == plain
    overridden = [namespace(hf_overrides=each) for each in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1})]
    assert overridden[0] == overridden[1]
    assert len({plain, *overridden}) == 3


@pytest.mark.parametrize("saved", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("given", ["rope_parameters", "rope_scaling"])
def test_an_override_of_rope_wins_in_either_spelling_and_keeps_theta(tiny_model, tmp_path, saved, given):
    rope = {"rope_type": "linear", "factor": 2.0}
    old = {"rope_parameters": ..., "rope_theta": 500.0, "rope_scaling": rope}
    fields = old if saved == "rope_scaling" else {saved: rope | {"rope_theta": 500.0}}
    edit_json(shutil.copytree(tiny_model, tmp_path / "model") / "config.json", **fields)
    config = open_checkpoint(ModelChoice(str(tmp_path / "model"), hf_overrides={given: YARN}), weights=False).config
    rope = config.attention[0].rope
    assert (rope.rope_type, rope.factor, rope.theta, config.max_len) == ("yarn", 4, 500, 131072)


def test_a_multimodal_models_text_config_is_merged(tmp_path):
    save_tiny_model(tmp_path, "Gemma3ForConditionalGeneration")
    choice = ModelChoice(str(tmp_path), hf_overrides={"text_config": {"sliding_window": 7}})
    config = open_checkpoint(choice, weights=False).config
    assert (config.attention[0].window, config.hidden_size) == (7, 60)


@pytest.mark.usefixtures("hub")
def test_the_model_and_another_revisions_tokenizer_go_to_the_download_folder(tmp_path):
    choice = ModelChoice(NAME, tokenizer_revision="v2", download_dir=str(tmp_path / "mine"))
    checkpoint = open_checkpoint(choice, weights=True)
    files = [*checkpoint.weight_files, checkpoint.tokenizer_file]
    assert [file.parent.name for file in files] == [COMMITS["main"], COMMITS["v2"]]
    assert all(file.is_relative_to(tmp_path / "mine") for file in files)
    assert not list(tmp_path.glob("cache/models*"))


def test_only_a_folder_that_is_named_caps_answers(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "generation_config.json", top_k=3, max_new_tokens=7)
    checkpoint = open_checkpoint(str(folder), weights=False)
    found = [(sampling_defaults(checkpoint, each), max_new_tokens(each)) for each in ("auto", "vllm", str(folder))]
    assert found == [({"top_k": 3}, None), ({}, None), ({"top_k": 3}, 7)]
    assert max_new_tokens(str(folder), {"max_new_tokens": 9}) == 9


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"tokenizer": "./nowhere"}, "the tokenizer './nowhere' is not a folder"),
        ({"tokenizer": "/"}, "has no tokenizer.json"),
        ({"generation_config": "nowhere"}, "or a folder with a generation_config.json, not 'nowhere'"),
        ({"override_generation_config": {"top_q": 1}}, "cannot set 'top_q'"),
        ({"override_generation_config": {"max_new_tokens": 0}}, "max_new_tokens must be"),
        ({"hf_overrides": {"hidden_size": "wide"}}, "hidden_size"),
    ],
    ids=str,
)
def test_a_wrong_value_is_named(tiny_model, keywords, expected):
    with pytest.raises(BatonError, match=expected):
        LLM(tiny_model, **keywords)
