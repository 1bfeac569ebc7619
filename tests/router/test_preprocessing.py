"""The pool of processes, with jobs that misbehave on cue."""

import asyncio
import os
import socket
import time
from contextlib import closing
from functools import partial

import psutil
import pytest

from baton.config.logs import notices
from baton.core.errors import InvalidRequest
from baton_router.errors import Overloaded
from baton_router.preprocessing import pool
from baton_router.preprocessing.budget import Budget, compiling
from baton_router.preprocessing.child import NICENESS, ForkServer
from baton_router.preprocessing.pool import COSTLY_AT_ONCE, MEDIUM_BYTES, ProcessPool
from tests.support.fleet import eventually


class Shared:
    def __reduce__(self):
        raise AssertionError("it was copied")


SHARED = Shared()


@pytest.fixture(scope="module")
def forks():
    with socket.socket() as listener, closing(ForkServer([SHARED], listener)) as forks:
        yield forks


@pytest.fixture
def run(forks):
    processes = ProcessPool(forks, at_once=2)
    return lambda function, *args, size=100: processes.run(partial(function, *args), size, 1000)


def spin(seconds):
    until = time.process_time() + seconds
    while time.process_time() < until:
        sum(range(10**4))


def compile_for(seconds):
    with compiling("guided_json"):
        spin(seconds)
    return "compiled"


def wait_for_ever(folder):
    (folder / str(os.getpid())).touch()
    time.sleep(3600)


def fail(error):
    raise error


def unpicklable():
    return [bytes(2**20), (each for each in ())]


def notice():
    notices.warning("A notice with 100% of its text")


def test_a_job_runs_in_another_process_that_is_used_again_and_shares_what_it_inherited(run):
    async def main():
        assert await run(os.getpid) == await run(os.getpid) != os.getpid()
        assert (await run(list, [SHARED]))[0] is SHARED

    asyncio.run(main())


def test_a_job_gives_way_to_the_router(run):
    assert asyncio.run(run(os.nice, 0)) == min(os.nice(0) + NICENESS, 19)


def test_errors_come_back_as_they_were_raised(run):
    with pytest.raises(InvalidRequest) as caught:
        asyncio.run(run(fail, InvalidRequest("No.", "n", "code")))
    assert (str(caught.value), caught.value.param, caught.value.code) == ("No.", "n", "code")
    with pytest.raises(Overloaded, match="queue is full"):
        asyncio.run(run(fail, Overloaded()))
    with pytest.raises(RuntimeError, match=r"(?s)Traceback.*KeyError"):
        asyncio.run(run(fail, KeyError("a bug")))


def test_a_result_that_cannot_be_pickled_is_our_error_and_not_the_clients(run):
    with pytest.raises(RuntimeError, match="cannot pickle"):
        asyncio.run(run(unpicklable))
    assert asyncio.run(run(len, "fine")) == 4


def test_a_grammar_that_outlasts_its_first_try_gets_a_second(run):
    assert asyncio.run(run(compile_for, 3 * pool.FIRST_TRY_GRAMMAR_SECONDS)) == "compiled"


@pytest.mark.parametrize(
    ("job", "param", "code"),
    [
        ((compile_for, 3600), "guided_json", "invalid_grammar"),
        ((spin, 3600), None, "request_too_large"),
        ((bytearray, 2**27), None, "request_too_large"),
    ],
    ids=["grammar", "time", "memory"],
)
def test_a_job_past_its_budget_is_killed_and_refused(run, monkeypatch, job, param, code):
    monkeypatch.setattr(pool, "budget_for", lambda *_: Budget(0.2, 0.1, 2**26))
    with pytest.raises(InvalidRequest) as caught:
        asyncio.run(run(*job))
    assert (caught.value.param, caught.value.code) == (param, code)
    assert asyncio.run(run(len, "fine")) == 4


def test_costly_jobs_queue_apart_and_end_when_they_are_cancelled(run, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "MAX_WAITING", 6)

    async def main():
        costly = [asyncio.create_task(run(wait_for_ever, tmp_path, size=MEDIUM_BYTES + 1)) for _ in range(6)]
        await asyncio.to_thread(eventually, lambda: len(list(tmp_path.iterdir())) == COSTLY_AT_ONCE)
        assert [await run(len, "cheap", size=size) for size in (100, MEDIUM_BYTES)] == [5, 5]
        with pytest.raises(Overloaded):
            await run(len, "one too many", size=MEDIUM_BYTES + 1)
        for task in costly:
            task.cancel()
        await asyncio.wait(costly)
        assert await run(len, "next", size=MEDIUM_BYTES + 1) == 4

    asyncio.run(main())
    started = [int(file.name) for file in tmp_path.iterdir()]
    assert len(started) == COSTLY_AT_ONCE
    eventually(lambda: not any(map(psutil.pid_exists, started)))


def test_queued_jobs_go_on_while_the_event_loop_is_busy(run, tmp_path):
    async def main():
        jobs = [asyncio.create_task(run(os.mkdir, tmp_path / str(index))) for index in range(9)]
        await asyncio.sleep(0)
        eventually(lambda: len(list(tmp_path.iterdir())) == len(jobs))  # it blocks the loop
        assert await asyncio.gather(*jobs) == [None] * len(jobs)

    asyncio.run(main())


def test_a_process_that_died_while_idle_costs_no_request(run):
    async def main():
        psutil.Process(pid := await run(os.getpid)).kill()
        await asyncio.to_thread(eventually, lambda: not psutil.pid_exists(pid))
        assert await run(len, "again") == 5

    asyncio.run(main())


def test_a_notice_is_logged_once_however_many_processes_have_it(run, caplog):
    for _ in range(2):
        asyncio.run(run(notice, size=MEDIUM_BYTES + 1))
    assert caplog.messages == ["A notice with 100% of its text"]
