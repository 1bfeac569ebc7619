import itertools
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from baton import LLM, BatonError, PoolingParams, SamplingParams
from baton.checkpoint.files import open_checkpoint
from baton.config.engine import ModelChoice
from baton.stores import open_store
from baton.text.pooling import fit_pair
from tests.support.encoders import LONGEST, _tokenizer, save_embedder, save_encoder, texts
from tests.support.engines import make_engine, make_request, run
from tests.support.tiny import edit_json, save_tiny_model

full = pytest.mark.full
TEXTS = texts(1, 70, 5, 38, 17, 0, 30, 39)
CUT = {"truncate_prompt_tokens": -1, "use_tqdm": False}
REAL_TEXTS = ["How many people live in Berlin?", "a", "Ünïcode, 你好 and [SEP]", "Berlin has many museums. " * 150]


def embed(llm, inputs, **options):
    return np.array([each.outputs.embedding for each in llm.embed(inputs, **CUT | options)])


def score(llm, first, second, **options):
    return np.array([each.outputs.score for each in llm.score(first, second, **CUT | options)])


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"), save_encoder(tmp_path_factory.mktemp("bert")))


@pytest.fixture(scope="module")
def llm(embedder):
    return LLM(embedder, dtype="float32", max_num_batched_tokens=64, async_scheduling=True)


def test_texts_that_share_steps_get_sentence_transformers_vectors(embedder, llm):
    close(embed(llm, TEXTS * 3), SentenceTransformer(str(embedder)).encode(TEXTS * 3))


def test_an_encoder_never_reuses_a_prefix_whose_kv_depended_on_what_followed(embedder, llm):
    [start] = texts(34)
    both = [f"{start} stop", f"{start} wait"]
    close([embed(llm, each)[0] for each in both], SentenceTransformer(str(embedder)).encode(both))


def test_a_text_of_few_tokens_fits_however_much_whitespace_it_has(llm):
    close(embed(llm, "a" + " " * 10000 + "baton", truncate_prompt_tokens=None), embed(llm, "a baton"))


def test_pooling_saves_no_kv_since_it_could_never_load_it(tiny_model, tmp_path):
    checkpoint = open_checkpoint(ModelChoice(str(tiny_model), convert="embed"), weights=True)
    engine = make_engine(checkpoint, open_store(tmp_path.as_uri()))
    run(engine, replace(make_request([5] * 100), pooling=True))
    assert (engine.stats().prompts, engine._transfers.saves_begun) == (1, 0)
    run(engine, make_request([6] * 100))
    assert engine._transfers.saves_begun


def test_dimensions_cut_a_vector_before_it_is_normalized(embedder, llm):
    start = SentenceTransformer(str(embedder)).encode(TEXTS)[:, :8]
    found = embed(llm, TEXTS, pooling_params=PoolingParams(dimensions=8))
    close(found, start / np.linalg.norm(start, axis=1, keepdims=True))


def test_an_embedding_model_scores_by_cosine(llm):
    vectors = embed(llm, TEXTS)
    close(score(llm, TEXTS[2], TEXTS), vectors @ vectors[2])
    close(score(llm, TEXTS[:2], TEXTS[2:4]), (vectors[:2] * vectors[2:4]).sum(axis=1))


@pytest.mark.parametrize(
    "architecture, mode, tensor",
    [
        ("XLMRobertaModel", "cls", 1),
        pytest.param("RobertaModel", "max", 1, marks=full),
        pytest.param("BertModel", "mean", 2, marks=full),
    ],
)
def test_each_encoder_and_pooling_with_a_default_prompt(tmp_path, architecture, mode, tensor):
    prompts = {"prompts": {"query": "wait there "}, "default_prompt_name": "query"}
    folder = save_embedder(tmp_path / "st", save_encoder(tmp_path, architecture), mode, normalize=False, **prompts)
    found = embed(LLM(folder, dtype="float32", tensor_parallel_size=tensor), TEXTS)
    close(found, SentenceTransformer(str(folder)).encode(TEXTS))


@pytest.mark.parametrize("mode, is_templated", [("lasttoken", False), ("lasttoken", True), ("mean", False)])
def test_a_decoder_pools_over_several_chunks(tmp_path, mode, is_templated):
    base = save_tiny_model(tmp_path, "Qwen3ForCausalLM")
    if not is_templated:
        (base / "chat_template.jinja").unlink()
    folder = save_embedder(tmp_path / "st", base, mode)
    found = embed(LLM(folder, dtype="float32", max_num_batched_tokens=17), TEXTS * 2)
    close(found, SentenceTransformer(str(folder)).encode(TEXTS * 2))


def test_the_kv_of_an_embedded_prompt_is_kept_under_its_salt(tiny_model):
    both, text = LLM(tiny_model, convert="embed", num_gpu_blocks_override=64), "the runner passes the baton " * 3
    both.embed({"prompt": text, "prompt_token_ids": None, "cache_salt": "mine"})
    hits = [both.generate({"prompt": text, "cache_salt": salt})[0].num_cached_tokens for salt in ("", "mine")]
    assert hits[0] == 0 < hits[1]


def test_a_language_model_that_is_converted_embeds_and_still_generates(tiny_model, tiny_llm, tmp_path):
    both, params = LLM(tiny_model, dtype="float32", convert="embed"), SamplingParams(temperature=0)
    answers = [each.generate("the baton", params, use_tqdm=False)[0].outputs for each in (both, tiny_llm)]
    assert answers[0] == answers[1]
    (shutil.copytree(tiny_model, tmp_path / "base") / "chat_template.jinja").unlink()
    same = SentenceTransformer(str(save_embedder(tmp_path / "st", tmp_path / "base", "lasttoken")))
    close(embed(both, TEXTS[2]), same.encode([TEXTS[2]]))
    with pytest.raises(BatonError, match="gives no embeddings or scores"):
        tiny_llm.embed("a")


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
def test_a_reranker_gets_the_cross_encoders_scores(tmp_path, family):
    folder = save_encoder(tmp_path, f"{family}ForSequenceClassification")
    pairs, llm = list(itertools.product(texts(3, 25, 60), texts(1, 20, 25, 70))), LLM(folder, dtype="float32")
    close(score(llm, *map(list, zip(*pairs, strict=True))), CrossEncoder(str(folder)).predict(pairs))
    with pytest.raises(BatonError, match="scores pairs of texts"):
        llm.embed("a")


def test_a_pair_is_cut_as_transformers_cuts_it():
    tokenizer = _tokenizer(has_types=True)
    for first, second, room in itertools.product(range(1, 9), range(1, 9), range(2, 12)):
        owners = tokenizer(*texts(first, second), truncation=True, max_length=room + 3).sequence_ids()
        assert [*map(min, fit_pair(first, second, room), (first, second))] == [owners.count(0), owners.count(1)]


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda llm: llm.embed(texts(LONGEST - 1)), f"maximum context length is {LONGEST}.*truncate_prompt_tokens"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=LONGEST + 1), "truncate_prompt_tokens must be"),
        (lambda llm: llm.embed("a", pooling_params=PoolingParams(dimensions=49)), "dimensions must be"),
        (lambda llm: llm.embed({"prompt_token_ids": [999]}), "token ids run from"),
        (lambda llm: llm.embed({"prompt": "a", "multi_modal_data": {"image": 1}}), "multi_modal_data is not"),
        (lambda llm: llm.embed("a", pooling_params=[PoolingParams()]), "must be one PoolingParams"),
        (lambda llm: llm.embed("a", pooling_params=PoolingParams(use_activation="no")), "must be True or False"),
        (lambda llm: llm.score(texts(1, 2), texts(1, 2, 3)), "2 texts for 3"),
        (lambda llm: llm.generate("a"), "generates no text"),
    ],
)
def test_bad_input_names_its_cause(llm, call, cause):
    with pytest.raises(BatonError, match=cause):
        call(llm)


def test_pooling_that_baton_lacks_is_refused_by_name(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "copy")
    overridden = ModelChoice(str(folder), pooler_config={"pooling_type": "CLS", "normalize": False})
    pooling = open_checkpoint(overridden, weights=False).config.pooling
    assert (pooling.mode, pooling.use_activation) == ("cls", False)
    edit_json(folder / "1_Pooling/config.json", pooling_mode="weightedmean")
    with pytest.raises(BatonError, match="the pooling 'weightedmean' is not supported"):
        open_checkpoint(str(folder), weights=False)
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "a.Dense", "path": "3_Dense"}]))
    with pytest.raises(BatonError, match="module 'Dense' is not supported"):
        open_checkpoint(str(folder), weights=False)


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", pytest.param("intfloat/e5-small-v2", marks=full)]
)
def test_real_embedding_models(name):
    close(embed(LLM(name, dtype="float32"), REAL_TEXTS), SentenceTransformer(name).encode(REAL_TEXTS))


@full
def test_the_real_reranker():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", REAL_TEXTS[0]
    expected = CrossEncoder(name).predict([(query, text) for text in REAL_TEXTS])
    close(score(LLM(name, dtype="float32"), query, REAL_TEXTS), expected)
