"""A real router in front of old and new workers, whose answers differ so that a mixed one shows."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest

from baton.checkpoint.files import open_checkpoint
from baton.config.engine import ModelChoice
from baton.rpc import served
from tests.support.fleet import eventually, start_router
from tests.support.scripted import scripted_workers
from tests.support.tiny import edit_json

LENGTH = 300


class Rollout:
    def __init__(self, stack, model, folder):
        self._stack, self._listing, self._workers = stack, folder / "workers", []
        self._publish()
        flags = "--served-model-name", "chat", "--chat-template", "{{ messages[0].content }}"
        self.router = stack.enter_context(start_router(model, f"file:{self._listing}", flags=flags))

    def add(self, name, folder, weights, token, *, names=("chat",), announces=True, ready=True):
        checkpoint = open_checkpoint(ModelChoice(str(folder), served_model_name=names), weights=False)
        [worker] = self._stack.enter_context(scripted_workers(checkpoint, 1, announces=announces))
        worker.hello.id, worker.hello.model, worker.hello.weights, worker.script = (
            name,
            names[0],
            weights,
            [token] * (LENGTH + 1),
        )
        self._workers.append(worker)
        if ready:
            self.join(name)
        return worker

    def join(self, name, shown="ready"):
        self._publish()
        return eventually(lambda: self.router.workers().get(name, {}).get(shown))

    def begin(self, worker):
        """A stream that has a token from that worker, which is then paused."""
        worker.paused = True
        body = {"prompt": "a", "max_tokens": LENGTH, "stream": True}
        connection = self.router.send("/v1/completions", body)
        self._stack.callback(connection.close)
        response = connection.getresponse()
        worker.call(lambda: worker.service.publish([*map(worker._next, list(worker.requests.values()))], {}))
        first = response.readline()
        return lambda: "".join(
            json.loads(line[6:])["choices"][0]["text"] for line in (first, *response) if line.startswith(b"data: {")
        )

    def drain(self, worker):
        worker.call(worker.service.drain)
        eventually(lambda: self.router.workers()[worker.hello.id]["problem"])

    def clear(self):
        self._workers.clear()
        self._publish()
        eventually(lambda: not self.router.workers())

    def _publish(self):
        draft = self._listing.with_suffix(".new")
        draft.write_text("\n".join(worker.address for worker in self._workers))
        draft.replace(self._listing)


@pytest.fixture(scope="module")
def shared(tiny_model, tmp_path_factory):
    with ExitStack() as stack:
        yield Rollout(stack, tiny_model, tmp_path_factory.mktemp("rollout"))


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


def test_a_hub_model_is_announced_by_its_commit(tiny_model, tmp_path):
    repository, commit = tmp_path / "models--org--name", "c" * 40
    shutil.copytree(tiny_model, repository / "snapshots" / commit)
    given = ModelChoice("org/name", revision="a-branch", download_dir=str(tmp_path))
    checkpoint = open_checkpoint(str(repository / "snapshots" / commit), weights=False)
    hello = served.describe(replace(checkpoint, given=given))
    assert (hello.model, hello.revision) == ("org/name", commit)
    assert served.announced_choice(hello) == ModelChoice("org/name", revision=commit, served_model_name=("org/name",))
