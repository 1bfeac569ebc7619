"""A real router in front of a worker of this release, and one that lists no features, as the first release's did."""

from dataclasses import dataclass

import openai
import pytest

from baton.core.request import Finish, Output
from tests.support.fleet import Router, eventually, start_router
from tests.support.scripted import ScriptedWorker, scripted_workers

NEW_FIELDS = [{"allowed_token_ids": list(range(66, 99))}, {"bad_words": ["gate"]}]


@dataclass
class Mixed:
    router: Router
    old: ScriptedWorker
    new: ScriptedWorker

    def set_ready(self, worker, ready):
        worker.step_seconds = 0 if ready else 10**6
        eventually(lambda: self.router.workers()[worker.hello.id]["ready"] == ready)


@pytest.fixture(scope="module")
def shared(tiny_checkpoint):
    with scripted_workers(tiny_checkpoint, 2) as (old, new):
        del old.hello.features[:]
        with start_router(tiny_checkpoint.folder, old.address, new.address) as router:
            eventually(lambda: router.log.count("joined") == 2)
            yield Mixed(router, old, new)


@pytest.fixture
def mixed(shared):
    for worker in (shared.old, shared.new):
        shared.set_ready(worker, True)
        worker.paused, worker.submits = False, []
    yield shared
    assert "Traceback" not in shared.router.log


def test_a_new_field_goes_only_to_a_worker_that_heeds_it(mixed):
    for fields in NEW_FIELDS:
        mixed.router.complete([[20 + index] for index in range(8)], **fields)
    assert (len(mixed.old.submits), len(mixed.new.submits)) == (0, 16)
    mixed.router.complete([[20 + index] for index in range(8)], allowed_token_ids=None, bad_words=[])
    assert mixed.old.submits


@pytest.mark.parametrize("fields", NEW_FIELDS, ids=lambda fields: next(iter(fields)))
def test_with_no_such_worker_the_error_names_the_field(mixed, fields):
    mixed.set_ready(mixed.new, False)
    with pytest.raises(openai.InternalServerError, match=f"supports {next(iter(fields))}; upgrade") as caught:
        mixed.router.complete([5], **fields)
    assert (caught.value.status_code, mixed.old.submits) == (503, [])


def test_an_answer_that_loses_its_worker_waits_for_one_that_heeds_it(mixed):
    stream = mixed.router.complete([5], stream=True, max_tokens=50_000, **NEW_FIELDS[0])
    next(stream)
    mixed.set_ready(mixed.new, False)
    mixed.router.complete([6])
    mixed.set_ready(mixed.new, True)
    [_, resumed] = eventually(lambda: len(mixed.new.submits) > 1 and mixed.new.submits)
    stream.close()
    assert len(resumed.token_ids) > resumed.prompt_len
    assert list(resumed.params.allowed_token_ids) == NEW_FIELDS[0]["allowed_token_ids"]
    assert [request.token_ids[0] for request in mixed.old.submits] == [6]


def fail_grammars(monkeypatch, worker, finish):
    monkeypatch.setattr(worker, "_next", lambda request: worker.abort(request.id) or Output(request.id, finish=finish))


def test_a_grammar_that_an_older_worker_fails_moves_on_if_it_can(mixed, monkeypatch):
    fail_grammars(monkeypatch, mixed.old, Finish.GRAMMAR_FAILED)
    answers = mixed.router.complete([[20 + index] for index in range(8)], guided_regex=".*", max_tokens=3)
    assert [choice.text for choice in answers.choices] == ["abc"] * 8
    assert mixed.old.submits
    mixed.set_ready(mixed.new, False)
    with pytest.raises(openai.BadRequestError, match="older release"):
        mixed.router.complete([5], guided_regex=".*")


def test_one_that_passes_its_budget_is_refused_with_the_cause(mixed, monkeypatch):
    mixed.set_ready(mixed.old, False)
    fail_grammars(monkeypatch, mixed.new, Finish.GRAMMAR_TOO_COSTLY)
    with pytest.raises(openai.BadRequestError, match=r"budget of CPU time.*ambiguous") as caught:
        mixed.router.complete([5], guided_regex=".*")
    assert (caught.value.code, len(mixed.new.submits)) == ("invalid_grammar", 1)
