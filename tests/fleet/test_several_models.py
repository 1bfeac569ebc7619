"""One `baton serve` with an embedder, a reranker, and a chat model that has adapters."""

import json
import subprocess

import pytest

from baton import LLM, LoRARequest, SamplingParams
from tests.support.adapters import save_adapter
from tests.support.encoders import save_embedder, save_encoder, texts
from tests.support.fleet import BATON, eventually, scrape, serve
from tests.support.tiny import random_tokens

PARAMS = {"seed": 1, "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(["first", "later"]):
        save_adapter(tiny_model, folder / name, seed)
    return folder


@pytest.fixture(scope="module")
def several(tiny_model, adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    embedder = save_embedder(folder / "embedder", save_encoder(folder / "base"))
    reranker = save_encoder(folder / "reranker", "BertForSequenceClassification", num_labels=1)
    chat = {"model": str(tiny_model), "served-model-name": "chat", "enable-lora": True, "lora-dir": str(adapters)}
    chat["lora-modules"] = [f"first={adapters / 'first'}"]
    with serve(embedder, reranker, json.dumps(chat), "--served-model-name", "embed", "--dtype", "float32") as fleet:
        yield fleet
        assert "Traceback" not in fleet.log


def test_each_model_has_its_own_workers_and_answers_its_own_routes(several):
    workers = several.workers()
    assert sorted(workers) == ["chat-decode-0", "chat-prefill-0", "decode-0", "reranker-decode-0"]
    query, *documents = texts(3, 5, 8)
    bodies = {
        "decode-0": ("/v1/embeddings", {"input": query}),
        "reranker-decode-0": ("/v1/rerank", {"query": query, "documents": documents}),
        "chat-decode-0": ("/v1/completions", {"prompt": "a", "max_tokens": 2}),
    }
    for name, (path, body) in bodies.items():
        assert several.call(path, body)[1]["model"] == workers[name]["model"]
    assert several.call("/v1/completions", {"prompt": "a", "model": "embed"})[0] == 400
    assert several.metrics("embed")["baton_legs_total both decode"] == 1
    assert scrape_of(several, "chat-prefill-0", "chat")["baton_prompt_tokens_computed_total"]
    assert not scrape_of(several, "chat-prefill-0", "embed")


def scrape_of(fleet, worker, model):
    return scrape(fleet.workers()[worker]["metrics_url"], model)


def test_the_commands_know_the_models(several):
    def run(*words):
        return subprocess.run([*BATON, *words, "--url", several.url], capture_output=True, text=True, timeout=170)

    assert f"chat, weights {several.workers()['chat-decode-0']['weights'][:8]}" in run("status").stdout
    assert "must be one of chat, first" in run("chat", "--model-name", "embed").stderr


def test_an_adapters_stream_keeps_its_tokens_through_a_handoff_and_a_death(several, tiny_model, adapters, colocated):
    load = several.send("/v1/load_lora_adapter", {"lora_name": "later", "lora_path": "later"})
    assert load.getresponse().status == 200
    load.close()
    prompt, llm = random_tokens(100, seed=0), LLM(str(tiny_model), dtype="float32", enable_lora=True)
    request = LoRARequest("later", 1, str(adapters / "later"))
    expected = llm.generate(prompt, SamplingParams(**PARAMS), lora_request=request, use_tqdm=False)[0].outputs[0].text
    assert not expected.startswith(colocated(prompt, **PARAMS | {"max_tokens": 50})[0].text[:-1])

    before = several.workers()["chat-decode-0"]
    stream = several.client.completions.create(model="later", prompt=prompt, stream=True, extra_body=PARAMS)
    chunks = [next(stream) for _ in range(5)]
    several.kill_worker("chat-decode-0")
    chunks += stream
    assert ("".join(chunk.choices[0].text for chunk in chunks), chunks[0].model) == (expected, "later")
    metrics = several.metrics("chat")
    assert (metrics["baton_resumes_total crash"], metrics["baton_handoff_time_seconds_count"] > 0) == (1, True)

    eventually(lambda: (now := several.workers()["chat-decode-0"])["ready"] and now["pid"] != before["pid"])
    with several.counting() as growth:
        short = PARAMS | {"max_tokens": 50, "cache_salt": "again"}
        answer = several.client.completions.create(model="later", prompt=prompt, extra_body=short).choices[0].text
    assert expected.startswith(answer[:-1])
    assert (growth["chat-decode-0"]["generated_tokens"], growth["chat-decode-0"]["prompt_tokens_loaded"]) == (49, 96)
