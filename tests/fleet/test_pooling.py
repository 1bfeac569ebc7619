import base64
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from baton import LLM
from baton.checkpoint.files import open_checkpoint
from baton.config.engine import ModelChoice
from baton.rpc.served import text_digest
from baton_router.serving.pooling import INPUTS_PER_WORKER
from tests.support.encoders import LONGEST, save_encoder, texts
from tests.support.fleet import Process, eventually, serve, start_router

TEXTS = texts(3, 38, 1, 20)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    names = "BertModel", "BertForSequenceClassification"
    return [str(save_encoder(tmp_path_factory.mktemp(name), name)) for name in names]


@pytest.fixture(scope="module")
def pooling(folders):
    with serve(*folders, "--dtype", "float32") as fleet:
        yield fleet
        assert "Traceback" not in fleet.log


@pytest.fixture(scope="module")
def vectors(folders):
    return np.array([each.outputs.embedding for each in LLM(folders[0], dtype="float32").embed(TEXTS)])


def test_the_openai_client_gets_the_librarys_vectors_in_every_encoding(pooling, folders, vectors):
    for options in ({}, {"encoding_format": "float"}):
        answer = pooling.client.embeddings.create(model=folders[0], input=TEXTS, **options)
        np.testing.assert_allclose([each.embedding for each in answer.data], vectors, atol=1e-5)
        assert [each.index for each in answer.data] == [0, 1, 2, 3]
        assert (answer.model, answer.usage.prompt_tokens) == (folders[0], 62 + 2 * 4)
    body = {"input": TEXTS[0], "dimensions": 5, "encoding_format": "base64", "embed_dtype": "float16"}
    [short] = pooling.call("/v1/embeddings", body)[1]["data"]
    found = np.frombuffer(base64.b64decode(short["embedding"]), "<f2")
    np.testing.assert_allclose(found, vectors[0, :5] / np.linalg.norm(vectors[0, :5]), atol=1e-3)


def test_token_ids_are_embedded_as_they_are(pooling, folders, vectors):
    ids = pooling.call("/tokenize", {"model": folders[0], "prompt": TEXTS[0]})[1]["tokens"]
    for given in (ids, [ids]):
        [found] = pooling.call("/v1/embeddings", {"input": given})[1]["data"]
        np.testing.assert_allclose(found["embedding"], vectors[0], atol=1e-5)


def test_rerank_orders_what_score_gives(pooling, folders, vectors):
    expected = [each.outputs.score for each in LLM(folders[1], dtype="float32").score("a baton", TEXTS[::2])]
    common = {"model": folders[1]}
    scored = pooling.call("/v1/score", common | {"text_1": "a baton", "text_2": TEXTS[::2]})[1]["data"]
    assert [each["score"] for each in scored] == pytest.approx(expected, abs=1e-5)
    documents = [TEXTS[0], {"text": TEXTS[2]}]
    [best] = pooling.call("/v1/rerank", common | {"query": "a baton", "documents": documents, "top_n": 1})[1]["results"]
    index = int(np.argmax(expected))
    assert best == {"index": index, "document": {"text": TEXTS[2 * index]}, "relevance_score": scored[index]["score"]}
    cosines = pooling.call("/score", {"model": folders[0], "queries": TEXTS[0], "documents": TEXTS})[1]["data"]
    assert [each["score"] for each in cosines] == pytest.approx((vectors @ vectors[0]).tolist(), abs=1e-5)


def test_an_input_past_the_limit_gets_a_400_unless_the_request_asks_for_a_cut(pooling):
    body = {"input": texts(3, LONGEST - 1)}
    status, answer = pooling.call("/v1/embeddings", body)
    assert (status, answer["error"]["code"], answer["error"]["param"]) == (400, "context_length_exceeded", "input")
    for most, tokens in ((-1, 5 + LONGEST), (4, 8)):
        assert (
            pooling.call("/v1/embeddings", body | {"truncate_prompt_tokens": most})[1]["usage"]["total_tokens"]
            == tokens
        )


@pytest.mark.parametrize(
    "model, path, body, param",
    [
        (0, "/v1/embeddings", {"input": []}, "input"),
        (0, "/v1/embeddings", {"input": [[]]}, "input"),
        (0, "/v1/embeddings", {"input": ["a"] * 2049}, "input"),
        (0, "/v1/embeddings", {"input": [-1]}, "input"),
        (0, "/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        (0, "/v1/embeddings", {"input": "a", "stream": True}, "stream"),
        (0, "/v1/embeddings", {"input": "a", "priority": 2**64}, "priority"),
        (0, "/v1/completions", {"prompt": "a"}, "model"),
        (0, "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "model"),
        (1, "/v1/embeddings", {"input": "a"}, "model"),
        (1, "/v1/rerank", {"query": "a", "documents": []}, "documents"),
        (1, "/v1/score", {"text_1": ["a", "a"], "text_2": ["a"]}, "text_1"),
    ],
)
def test_bad_input_gets_a_400_that_names_its_field(pooling, folders, model, path, body, param):
    status, answer = pooling.call(path, body | {"model": folders[model]})
    assert (status, answer["error"]["param"]) == (400, param)


def test_a_large_call_takes_turns_and_holds_one_place_in_the_queue(pooling, folders, vectors):
    pid = pooling.workers()["decode-0"]["pid"]
    with ThreadPoolExecutor() as client:
        legs = pooling.metrics()["baton_legs_total both decode"]
        os.kill(pid, signal.SIGSTOP)
        try:
            answers = [client.submit(pooling.call, "/v1/embeddings", {"input": TEXTS * count}) for count in (150, 1)]
            eventually(lambda: pooling.metrics()["baton_legs_total both decode"] >= legs + INPUTS_PER_WORKER + 4)
            held = pooling.metrics()
        finally:
            os.kill(pid, signal.SIGCONT)
    assert (held["baton_choices_in_progress"], held["baton_legs_total both decode"] - legs) == (
        2,
        INPUTS_PER_WORKER + 4,
    )
    for count, answer in zip((150, 1), answers, strict=True):
        found = [each["embedding"] for each in answer.result()[1]["data"]]
        np.testing.assert_allclose(found, np.tile(vectors, (count, 1)), atol=1e-5)
    eventually(lambda: not pooling.metrics()["baton_choices_in_progress"])


def test_two_poolings_are_never_taken_for_one_model(folders):
    def digest(**flags):
        return text_digest(open_checkpoint(ModelChoice(folders[0], **flags), weights=False))

    assert digest() == digest(runner="pooling") != digest(pooler_config={"use_activation": False})


@pytest.mark.full
def test_a_router_with_fewer_flags_pools_as_its_workers_do(folders, vectors):
    flags = "--dtype", "float32", "--pooler-config", '{"use_activation": false}'
    with Process("decode", folders[0], *flags) as worker, start_router(folders[0], worker.address) as router:
        eventually(lambda: router.call("/ready")[0] == 200)
        found = np.array([each["embedding"] for each in router.call("/v1/embeddings", {"input": TEXTS})[1]["data"]])
    lengths = np.linalg.norm(found, axis=1, keepdims=True)
    assert (abs(lengths - 1) > 0.1).all()
    np.testing.assert_allclose(found / lengths, vectors, atol=1e-5)


@pytest.mark.full
def test_inputs_survive_their_workers_death(folders, vectors):
    with serve(folders[0], "--dtype", "float32", "--max-num-seqs", "1") as fleet, ThreadPoolExecutor() as client:
        [name], answer = fleet.workers(), client.submit(fleet.call, "/v1/embeddings", {"input": TEXTS * 500})
        eventually(lambda: fleet.total("prompt_tokens_computed"))
        fleet.kill_worker(name)
        found = [each["embedding"] for each in answer.result()[1]["data"]]
        np.testing.assert_allclose(found, np.tile(vectors, (500, 1)), atol=1e-5)
        assert "is gone (crash)" in fleet.log


@pytest.mark.full
def test_the_rag_example_in_the_docs():
    section = Path("docs/embeddings.md").read_text().partition("## A RAG application")[2]
    command, program = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    with serve(*command.splitlines()[0].split()[2:]) as fleet:
        program = program.replace("http://127.0.0.1:8000", fleet.url)
        assert "blue shed" in subprocess.check_output([sys.executable, "-c", program], text=True)
