"""Images, while workers differ in how they take them."""

import asyncio
import shutil
import signal
import socket
from contextlib import ExitStack, closing
from functools import partial

import pytest

from baton.checkpoint.files import open_checkpoint
from baton_router.api.routes.chat import ChatBody
from baton_router.config import RouterConfig
from baton_router.model import ServedModel
from baton_router.preprocessing import budget
from baton_router.preprocessing.child import ForkServer
from baton_router.preprocessing.pool import ProcessPool
from tests.support.fleet import eventually
from tests.support.images import picture, save_vision_model, user
from tests.support.rollout import LENGTH, Rollout
from tests.support.tiny import edit_json

CHAT, A = "/v1/chat/completions", 66


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"), "Qwen3VL")


@pytest.fixture(scope="module")
def shared(folder, tmp_path_factory):
    with ExitStack() as stack:
        yield Rollout(stack, folder, tmp_path_factory.mktemp("rollout"), "--limit-mm-per-prompt", '{"image": 1}')


@pytest.fixture
def rollout(shared):
    yield shared
    shared.clear()
    assert "Traceback" not in shared.router.log


def ask(rollout, *messages):
    status, answer = rollout.router.call(CHAT, {"messages": messages, "max_tokens": 1})
    return status, answer.get("error", {}).get("message", "")


def test_a_stream_with_images_stays_where_they_are_prepared_alike(rollout, folder):
    old = rollout.add("old", folder, "first", A)
    with_image, without = (rollout.begin(old, CHAT, messages=[user(*parts)]) for parts in ([picture(0)], ["a"]))
    new = rollout.add("new", folder, "first", A, mm_processor_kwargs={"max_pixels": 1000})
    rollout.drain(old)
    assert without() == "a" * LENGTH
    old.paused = False
    assert (with_image(), [each.images for each in new.submits]) == ("a" * LENGTH, [()])
    eventually(lambda: old.stopped)


def test_the_routers_own_limit_holds_for_every_revision_that_takes_images(rollout, folder, tmp_path):
    edit_json(shutil.copytree(folder, tmp_path / "next") / "generation_config.json", top_k=3)
    for name, files in ("same", folder), ("next", tmp_path / "next"):
        rollout.add(name, files, name, A)
        assert ask(rollout, user(picture(0))) == (200, "")
        assert "the most is 1" in ask(rollout, user(picture(0), picture(1)))[1]
        rollout.clear()
    rollout.add("text", folder, "same", A, language_model_only=True)
    assert "takes only text" in ask(rollout, user(picture(0)))[1]


def test_workers_with_no_tower_are_a_model_without_images_unless_they_are_too_old(rollout, folder):
    result = {"role": "tool", "tool_call_id": "1", "content": user(picture(0))["content"]}
    rollout.add("old", folder, "", A, announces=False, ready=False).hello.ClearField("features")
    rollout.join("old")
    status, message = ask(rollout, user(picture(0)))
    assert (status, "upgrade the workers" in message) == (503, True)
    rollout.add("blind", folder, "first", A, ready=False).hello.features.remove("images")
    rollout.join("blind")
    status, message = ask(rollout, user(picture(0)))
    assert (status, "takes only text" in message, ask(rollout, user("go"), result)) == (400, True, (200, ""))
    seeing = rollout.add("seeing", folder, "first", A)
    assert (ask(rollout, user("go"), result), len(seeing.submits[0].images)) == ((200, ""), 1)


def budget_after(model, message):
    ChatBody.parse({"messages": [message]}).plan(model, 10**5)
    return budget._running[0], signal.getitimer(signal.ITIMER_PROF)[0]


def test_many_pixels_in_a_small_body_go_to_the_costly_queue_and_get_time_for_them(folder, monkeypatch):
    async def main(processes):
        jobs = [partial(budget_after, model, user(picture(0, width, 30))) for width in (50, 51)]
        return [await processes.run(job, 100, 100) for job in jobs]

    monkeypatch.setattr(budget, "CHEAP_PIXELS", 50 * 30)
    monkeypatch.setattr(budget, "_SECONDS_PER_PIXEL", 1)
    model = ServedModel("tiny", open_checkpoint(str(folder), weights=False), RouterConfig())
    with socket.socket() as listener, closing(ForkServer([model], listener)) as forks:
        found = asyncio.run(main(ProcessPool(forks, at_once=2)))
    assert [(given.is_last_try, left > 51 * 30) for given, left in found] == [(False, False), (True, True)]
