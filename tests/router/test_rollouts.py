"""A real router in front of old and new workers, whose answers differ so that a mixed one shows."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest
from safetensors.torch import load_file

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import EngineConfig, ModelChoice
from baton.engine.adapters.library import AdapterLibrary
from baton.rpc import served
from tests.support.adapters import save_adapter
from tests.support.fleet import eventually
from tests.support.rollout import LENGTH, Rollout
from tests.support.tiny import edit_json


@pytest.fixture(scope="module")
def shared(tiny_model, tmp_path_factory):
    with ExitStack() as stack:
        flags = "--chat-template", "{{ messages[0].content }}"
        yield Rollout(stack, tiny_model, tmp_path_factory.mktemp("rollout"), *flags)


@pytest.fixture
def rollout(shared):
    yield shared
    shared.clear()
    assert "Traceback" not in shared.router.log


@pytest.fixture(scope="module")
def swapped(tiny_model, tmp_path_factory):
    """A revision in whose tokenizer `a` and `z` have changed places."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("swapped") / "model")
    described = json.loads((folder / "tokenizer.json").read_text())
    vocab = described["model"]["vocab"]
    vocab["a"], vocab["z"] = vocab["z"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(described))
    return folder


A, B, Z = 66, 67, 91


def test_a_stream_moves_to_its_like_and_to_no_other(rollout, tiny_model):
    old = rollout.add("old", tiny_model, "first", A)
    rest = rollout.begin(old)
    new, like = rollout.add("new", tiny_model, "second", B), rollout.add("like", tiny_model, "first", A)
    rollout.drain(old)
    assert (rest(), new.submits, len(like.submits)) == ("a" * LENGTH, [], 1)
    eventually(lambda: old.stopped)


def test_with_no_like_it_finishes_where_it_is_and_new_requests_use_the_new_tokenizer(rollout, tiny_model, swapped):
    old = rollout.add("old", tiny_model, "first", A)
    rest = rollout.begin(old)
    new = rollout.add("new", swapped, "first", A)
    rollout.drain(old)
    answer = rollout.router.complete("a", max_tokens=3, guided_regex="z*")
    assert (answer.choices[0].text, new.submits[0].token_ids[-1]) == ("zzz", Z)
    assert (old.stopped, len(old.requests)) == (False, 1)
    old.paused = False
    assert (rest(), len(new.submits)) == ("a" * LENGTH, 1)
    eventually(lambda: old.stopped)


def test_while_both_serve_each_prompt_is_made_for_the_worker_that_gets_it(rollout, tiny_model, swapped):
    old, new = rollout.add("old", tiny_model, "first", B), rollout.add("new", swapped, "second", B)
    eventually(lambda: rollout.router.complete("a", max_tokens=1) and min(len(old.submits), len(new.submits)) > 3)
    assert [{each.token_ids[-1] for each in worker.submits} for worker in (old, new)] == [{A}, {Z}]


def texts_of(answer):
    return {choice["text"] for choice in answer["choices"]}


SIX = {"prompt": [[20 + index] for index in range(6)], "max_tokens": 2}


@pytest.mark.parametrize("more", [{}, {"n": 2}, {"use_beam_search": True}], ids=["prompts", "choices", "beams"])
def test_all_prompts_of_a_request_get_one_models_answers(rollout, tiny_model, more):
    rollout.add("old", tiny_model, "first", A), rollout.add("new", tiny_model, "second", B)
    assert texts_of(rollout.router.call("/v1/completions", SIX | more)[1]) in ({"aa"}, {"bb"})


@pytest.mark.parametrize(("answered", "expected"), [(0, "bb"), (1, "aa")])
def test_other_weights_stand_in_only_while_no_prompt_has_an_answer(rollout, tiny_model, answered, expected):
    old = rollout.add("old", tiny_model, "first", A)
    old.paused, old.tokens_a_step = True, 2
    connection = rollout.send("/v1/completions", SIX)
    eventually(lambda: len(old.requests) == 6)
    old.call(lambda: old.service.publish([*map(old._next, list(old.requests.values())[:answered])], {}))
    rollout.add("new", tiny_model, "second", B)
    old.step_seconds = 10**6  # it is stuck
    eventually(lambda: not old.requests)
    if answered:
        rollout.add("like", tiny_model, "first", A)
    assert texts_of(json.load(connection.getresponse())) == {expected}


@pytest.mark.parametrize("drains", [True, False])
def test_the_last_like_of_a_paused_stream_is_kept_when_it_is_no_longer_listed(rollout, tiny_model, drains):
    old, like = (rollout.add(name, tiny_model, "first", A) for name in ("old", "like"))
    for worker in old, like:
        worker.script, worker.tokens_a_step = [A] * 3000, 4
    body = {"prompt": "a", "max_tokens": 3000, "n": 16, "stream": True, "logprobs": 5}
    response = rollout.send("/v1/completions", body).getresponse()
    eventually(lambda: not (old.requests or like.requests))
    if drains:
        rollout.drain(old)
        eventually(lambda: old.stopped)  # two that drain at once would both be kept
        rollout.drain(like)
    rollout.unlist(old, like)
    eventually(lambda: len(rollout.router.workers()) < 2)
    assert len(rollout.router.workers()) == 1
    assert response.read().count(b'"finish_reason":"') == 16
    eventually(lambda: not drains or (old.stopped and like.stopped))


def test_a_second_signal_hands_back_what_was_kept(rollout, tiny_model):
    old = rollout.add("old", tiny_model, "first", A)
    rest = rollout.begin(old)
    rollout.drain(old)
    rollout.drain(old)
    eventually(lambda: old.stopped and not old.requests)
    rollout.add("restarted", tiny_model, "first", A)
    assert (rest(), len(old.submits)) == ("a" * LENGTH, 1)


def test_a_model_that_only_workers_name_is_served_for_as_long_as_they_are_there(rollout, swapped):
    router, chat = rollout.router, {"messages": [{"role": "user", "content": "b"}], "max_tokens": 2}
    worker = rollout.add("new", swapped, "second", A, names=("next", "alias"))
    assert [each.id for each in router.client.models.list()] == ["chat", "next", "alias"]
    for name in ("alias", None):
        _, answer = router.call("/v1/chat/completions", chat | {"model": name, "user": "large " * 20_000})
        assert (answer["model"], answer["choices"][0]["message"]["content"]) == ("next", "zz")
    assert len(worker.submits[0].token_ids) > 5, "its own template, and not the first model's --chat-template"
    assert [router.call("/v1/chat/completions", chat | {"model": name})[0] for name in ("chat", "none")] == [503, 404]
    assert (router.workers()["new"]["model"], router.metrics("next")["baton_generation_tokens_total"]) == ("next", 4)
    rollout.clear()
    assert [each.id for each in router.client.models.list()] == ["chat"]
    assert "baton_workers_ready decode" not in router.metrics("next")


def test_a_worker_whose_files_the_router_cannot_have_is_left_out_unless_its_tokenizer_fits(
    rollout, tiny_model, swapped, tmp_path
):
    rollout.add("unnamed", tiny_model, "", A, names=("other",), announces=False, ready=False)
    assert "it serves 'other', not 'chat'" in rollout.join("unnamed", "problem")
    rollout.add("silent", swapped, "", A, announces=False, ready=False)
    assert "tokenizer.json differs" in rollout.join("silent", "problem")
    for name, model in ("hidden", swapped), ("fits", tiny_model):
        edit_json(shutil.copytree(model, tmp_path / name) / "generation_config.json", top_k=3)
        rollout.add(name, tmp_path / name, "", A, ready=False)
        shutil.rmtree(tmp_path / name)
    rollout.join("fits")
    eventually(lambda: "cannot open its model" in rollout.router.workers()["hidden"]["problem"])
    assert rollout.router.complete("a", max_tokens=2).choices[0].text == "aa"


def test_a_stand_in_lasts_only_until_the_files_can_be_opened(rollout, tiny_model, tmp_path):
    edit_json(shutil.copytree(tiny_model, folder := tmp_path / "model") / "generation_config.json", top_k=7)
    worker = rollout.add("new", folder, "second", A, ready=False)
    away = folder.rename(tmp_path / "away")
    rollout.join("new")

    def top_k():
        rollout.router.complete("a", max_tokens=1)
        return worker.submits[-1].params.top_k

    assert top_k() != 7
    away.rename(folder)
    eventually(lambda: top_k() == 7)


def test_a_router_follows_flags_that_only_its_workers_have_with_its_own_copy_of_the_files(
    rollout, tiny_model, tmp_path
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    rollout.add("flagged", folder, "second", A, ready=False, hf_overrides={"eos_token_id": Z})
    shutil.rmtree(folder)
    rollout.join("flagged")
    assert "as the worker 'flagged' has them" in rollout.router.log


def test_the_text_digest_covers_the_files_of_another_tokenizer_and_the_overrides(tiny_model, tmp_path):
    def digest(**flags):
        return served.text_digest(open_checkpoint(ModelChoice(str(tiny_model), **flags), weights=False))

    other = shutil.copytree(tiny_model, tmp_path / "other")
    assert digest() == digest(tokenizer=str(other)) == digest(language_model_only=True)
    (other / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert len({digest(), digest(tokenizer=str(other)), digest(hf_overrides={"eos_token_id": Z})}) == 3


def library(model, **settings):
    shapes = {key.removesuffix(".weight"): each.shape for key, each in load_file(model / "model.safetensors").items()}
    return AdapterLibrary(ModelChoice(str(model)), EngineConfig(enable_lora=True, **settings), shapes, {})


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate("ab"):
        save_adapter(tiny_model, root / name, seed, r=16)
    return root


def test_a_loaded_adapter_outlives_its_base_on_the_workers_that_it_fits(rollout, tiny_model, adapters):
    router, root = rollout.router, str(adapters)
    old = rollout.add("old", tiny_model, "first", A, adapters=library(tiny_model, lora_dir=root))
    assert rollout.send("/v1/load_lora_adapter", {"lora_name": "kept", "lora_path": "a"}).getresponse().status == 200
    unfit = rollout.add("unfit", tiny_model, "second", B, adapters=library(tiny_model, lora_dir=root, max_lora_rank=8))
    router.wait_for_log("The worker 'unfit' gets no requests for 'kept'")
    for _ in range(4):
        assert texts_of(router.call("/v1/completions", SIX | {"model": "kept"})[1]) == {"aa"}
    rollout.add("fit", tiny_model, "third", Z, adapters=library(tiny_model, lora_dir=root))
    rollout.drain(old)
    assert (texts_of(router.call("/v1/completions", SIX | {"model": "kept"})[1]), unfit.submits) == ({"zz"}, [])
    assert rollout.send("/v1/unload_lora_adapter", {"lora_name": "kept"}).getresponse().status == 200


def test_unloading_a_name_hides_every_revision_of_it(rollout, tiny_model, adapters):
    for name in "ab":
        listed = library(tiny_model, lora_dir=str(adapters), lora_modules=(f"tuned={adapters / name}",))
        rollout.add(name, tiny_model, "first", A, adapters=listed)
    assert rollout.send("/v1/unload_lora_adapter", {"lora_name": "tuned"}).getresponse().status == 200
    assert [each.id for each in rollout.router.client.models.list()] == ["chat"]


def test_a_hub_model_is_announced_by_its_commit(tiny_model, tmp_path):
    repository, commit = tmp_path / "models--org--name", "c" * 40
    shutil.copytree(tiny_model, repository / "snapshots" / commit)
    given = ModelChoice("org/name", revision="a-branch", download_dir=str(tmp_path))
    checkpoint = open_checkpoint(str(repository / "snapshots" / commit), weights=False)
    hello = served.describe(replace(checkpoint, given=given))
    assert (hello.model, hello.revision) == ("org/name", commit)
    assert served.announced_choice(hello) == ModelChoice("org/name", revision=commit, served_model_name=("org/name",))
