"""Routers and workers of the last release, taken from git, beside those of this tree."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest

from baton import StructuredOutputsParams
from baton.rpc import worker_pb2
from baton.rpc.features import features_offered
from tests.support.adapters import save_adapter
from tests.support.fleet import BATON, WORKER_SECRET, Process, eventually, start_router
from tests.support.images import picture, save_vision_model, user
from tests.support.tiny import random_tokens, save_tiny_model

pytestmark = pytest.mark.full

ROOT, RELEASE = Path(__file__).parents[2], "7d13a40"
USUAL = {"seed": 1, "max_tokens": 20, "ignore_eos": True, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
LISTS = {"allowed_token_ids": list(range(66, 70)), "bad_words": ["ab"]}
AMBIGUOUS = {"guided_grammar": "start: e\ne: e e | /[a-z ]/", "n": 4, "min_tokens": 999, "max_tokens": 999}


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    """A command that runs Python on the release's sources."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    sources = os.pathsep.join(map(str, [folder, folder / "cli", *folder.glob("services/*")]))
    return ["env", f"PYTHONPATH={sources}", sys.executable, "-P"]


@pytest.fixture(scope="module")
def commands(old_python):
    return {"old": [*old_python, "-m", "baton_cli"], "new": BATON}


@pytest.fixture(scope="module")
def start_worker(commands, tiny_model, tmp_path_factory):
    flags = "--dtype", "float32", "--kv", tmp_path_factory.mktemp("kv").as_uri()
    return lambda age, role, *more: Process(
        role,
        tiny_model,
        *flags,
        *more,
        "--worker-id",
        f"{role}-{age}",
        command=commands[age],
        env={"BATON_WORKER_SECRET": WORKER_SECRET},
    )


@pytest.fixture(scope="module")
def workers(commands, start_worker):
    with ExitStack() as stack:
        roles = "prefill", "decode"
        yield {f"{role}-{age}": stack.enter_context(start_worker(age, role)) for age in commands for role in roles}


@pytest.fixture
def route(commands, workers, tiny_model):
    def start(age, *names, also=()):
        addresses = [each.address for each in (*map(workers.get, names), *also)]
        router = stack.enter_context(start_router(tiny_model, *addresses, command=commands[age]))
        eventually(lambda: router.log.count("joined") == len(addresses))
        return router

    with ExitStack() as stack:
        yield start


def test_a_worker_that_lists_no_features_is_taken_to_have_the_releases_fields(old_python):
    script = "import json; from baton.rpc.worker_pb2 import Sampling, Submit\n"
    script += "print(json.dumps([*Sampling.DESCRIPTOR.fields_by_name, *Submit.DESCRIPTOR.fields_by_name]))"
    fields = set(json.loads(subprocess.check_output([*old_python, "-c", script])))
    assert features_offered(worker_pb2.Hello()) == fields - {"id", "token_ids", "prompt_len", "params", "may_refuse"}


@pytest.mark.parametrize("age", ["old", "new"])
@pytest.mark.parametrize("pair", [("prefill-old", "decode-new"), ("prefill-new", "decode-old")], ids=" to ".join)
def test_either_router_hands_off_between_releases(route, colocated, age, pair):
    router, prompt = route(age, *pair), random_tokens(40, age + pair[0])
    shape = StructuredOutputsParams(regex="[a-z]{9}")
    with router.counting() as growth:
        assert router.complete(prompt, **USUAL).choices[0].text == colocated(prompt, **USUAL)[0].text
    assert growth[pair[1]]["prompt_tokens_loaded"] == 32
    found = router.complete(prompt, guided_regex=shape.regex, **USUAL).choices[0].text
    assert found == colocated(prompt, structured_outputs=shape, **USUAL)[0].text


def test_an_older_worker_is_given_no_leg_with_a_new_field(route, colocated):
    router, prompt = route("new", "prefill-old", "decode-old", "prefill-new"), random_tokens(40, 0)
    with router.counting() as growth:
        answers = router.complete(prompt, n=4, **USUAL, **LISTS).choices
    assert [each.text for each in answers] == [each.text for each in colocated(prompt, n=4, **USUAL, **LISTS)]
    assert {name for name, grown in growth.items() if grown["generated_tokens"]} == {"prefill-new"}
    with pytest.raises(openai.InternalServerError, match="supports allowed_token_ids, bad_words; upgrade"):
        route("new", "prefill-old", "decode-old").complete(prompt, **LISTS)


def test_nor_is_such_an_answer_resumed_on_one(route, start_worker, colocated):
    params = USUAL | LISTS | {"max_tokens": 3000}
    with start_worker("new", "decode") as doomed:
        router = route("new", "decode-old", "prefill-new", also=[doomed])
        before, stream = router.workers()["decode-old"], router.complete([5], stream=True, **params)
        pieces = [next(stream).choices[0].text for _ in range(5)]
        doomed.popen.kill()
        assert "".join(pieces + [chunk.choices[0].text for chunk in stream]) == colocated([5], **params)[0].text
    assert router.metrics()["baton_resumes_total crash"] == 1
    assert router.workers()["decode-old"]["generated_tokens"] == before["generated_tokens"]


def test_a_grammar_past_an_older_workers_limits_goes_on_on_a_newer_one(route, colocated):
    schema = {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(1000)}}
    schema["required"] = ["p999"]
    with pytest.raises(openai.BadRequestError, match="older release"):
        route("new", "decode-old").complete([5], guided_json=schema, **USUAL)
    router = route("new", "prefill-new", "decode-old")
    expected = colocated([5], structured_outputs=StructuredOutputsParams(json=schema), **USUAL)[0].text
    assert router.complete([5], guided_json=schema, **USUAL).choices[0].text == expected
    assert router.metrics()["baton_resumes_total failure"] == 1


def test_an_older_router_understands_a_newer_workers_refusal(route):
    with pytest.raises(openai.BadRequestError, match="too complex"):
        route("old", "decode-new").complete([5], **AMBIGUOUS)


def test_an_older_router_gets_its_stream_back_from_a_newer_worker_that_drains(route, start_worker, colocated):
    params = USUAL | {"max_tokens": 3000}
    with start_worker("new", "decode") as leaving:
        router = route("old", "prefill-new", also=[leaving])
        stream = router.complete([5], stream=True, **params)
        pieces = [next(stream).choices[0].text for _ in range(5)]
        leaving.popen.terminate()
        assert "".join(pieces + [chunk.choices[0].text for chunk in stream]) == colocated([5], **params)[0].text
        assert leaving.popen.wait(60) == 0
    assert router.metrics()["baton_resumes_total drain"] == 1


def test_an_older_worker_is_never_given_an_adapter(route, start_worker, tiny_model, tmp_path):
    flags = "--enable-lora", "--lora-modules", f"tuned={save_adapter(tiny_model, tmp_path)}"
    body = USUAL | {"model": "tuned", "prompt": random_tokens(40, 0), "n": 4}
    with start_worker("new", "decode", *flags) as tuned:
        router = route("new", "prefill-old", "decode-old", also=[tuned])
        with router.counting() as growth:
            assert router.call("/v1/completions", body)[1]["model"] == "tuned"
        assert {name for name, grown in growth.items() if grown["prompt_tokens_computed"]} == {"decode-new"}
    eventually(lambda: not router.workers()["decode-new"]["ready"])
    status, refusal = router.call("/v1/completions", body)
    assert (status, "has the adapter 'tuned'" in refusal["error"]["message"]) == (503, True)


def test_nor_an_image(commands, tmp_path):
    """It has a text model with the same name and tokenizer, since the release could load no vision tower."""
    seeing, blind = tmp_path / "seeing", save_tiny_model(tmp_path / "blind", vocab_size=320)
    save_vision_model(seeing, "Idefics3")
    shutil.copy(seeing / "tokenizer.json", blind)
    named, env = ("--served-model-name", "tiny"), {"BATON_WORKER_SECRET": WORKER_SECRET}
    with (
        Process("decode", blind, *named, command=commands["old"], env=env) as old,
        start_router(seeing, old.address, flags=named) as router,
    ):
        router.wait_for_log("joined")
        status, refusal = router.call("/v1/chat/completions", {"messages": [user("a", picture(0))], "max_tokens": 2})
        assert (status, "supports images" in refusal["error"]["message"]) == (503, True)
        assert router.call("/v1/chat/completions", {"messages": [user("a")], "max_tokens": 2})[0] == 200
        assert router.total("generated_tokens") <= 2
