"""A beam search in a real router, whose workers stall and die on cue."""

import json

import pytest

from baton_router.serving.beams import MAX_STEPS_AT_ONCE, MAX_TOKENS_AT_ONCE
from tests.support.fleet import eventually, start_router
from tests.support.scripted import scripted_workers, token_at

COMPLETIONS = "/v1/completions"
SEARCH = {"prompt": [20], "use_beam_search": True, "n": 3, "return_token_ids": True}


@pytest.fixture(scope="module")
def workers(tiny_checkpoint):
    with scripted_workers(tiny_checkpoint, 2, max_num_seqs=1, step_pause=0.001) as workers:
        yield workers


@pytest.fixture(scope="module")
def router(tiny_checkpoint, workers):
    addresses = [worker.address for worker in workers]
    with start_router(tiny_checkpoint.folder, *addresses, flags=("--max-queued-requests", 1)) as router:
        eventually(lambda: router.log.count("joined") == 2)
        yield router
        assert "Traceback" not in router.log


def set_paused(workers, paused):
    for worker in workers:
        worker.paused = paused


def pause_in_mid_search(router, workers, body, after=4):
    """Returns the client's connection, and a worker that holds one of its steps."""
    for worker in workers:
        worker.submits.clear()
    connection = router.send(COMPLETIONS, body)
    eventually(lambda: sum(len(worker.submits) for worker in workers) > after)
    set_paused(workers, True)
    return connection, eventually(lambda: next((worker for worker in workers if worker.requests), None))


def hang_up(router, workers, connection):
    connection.close()
    eventually(lambda: not (router.metrics()["baton_choices_in_progress"] or any(w.requests for w in workers)))
    set_paused(workers, False)


def test_it_is_admitted_as_its_beams_and_ends_with_its_client(router, workers):
    connection, _ = pause_in_mid_search(router, workers, SEARCH | {"max_tokens": 10_000})
    assert router.metrics()["baton_choices_in_progress"] == 3
    assert router.call(COMPLETIONS, {"prompt": [20]})[0] == 429
    hang_up(router, workers, connection)


@pytest.mark.parametrize(
    ("prompts", "length", "most"),
    [(4, 1, MAX_STEPS_AT_ONCE), (1, MAX_TOKENS_AT_ONCE // 4, 3), (1, MAX_TOKENS_AT_ONCE, 1)],
    ids=["many prompts", "a long prompt", "a longer one"],
)
def test_it_has_only_so_much_on_the_workers_at_once(router, workers, prompts, length, most):
    body = SEARCH | {"prompt": [[20] * length] * prompts, "n": 19, "max_tokens": 1000}
    connection, _ = pause_in_mid_search(router, workers, body, after=prompts + most)
    eventually(lambda: sum(len(worker.requests) for worker in workers) >= most)
    router.metrics()  # time for any more to arrive
    assert sum(len(worker.requests) for worker in workers) == most
    hang_up(router, workers, connection)


def test_searches_that_wait_their_turn_give_the_same_beams(router):
    body = SEARCH | {"n": 19, "max_tokens": 3}
    alone, batch = (router.call(COMPLETIONS, body | {"prompt": [[20]] * count})[1]["choices"] for count in (1, 3))
    assert [choice["token_ids"] for choice in batch] == [choice["token_ids"] for choice in alone] * 3


def test_it_outlives_a_worker(router, workers):
    before = router.metrics()["baton_request_success_total length"]
    undisturbed = router.call(COMPLETIONS, SEARCH | {"max_tokens": 100})[1]["choices"]
    assert undisturbed[0]["token_ids"] == [token_at(position) for position in range(100)]
    connection, busy = pause_in_mid_search(router, workers, SEARCH | {"max_tokens": 100})
    busy.call(busy.crash)
    eventually(lambda: router.metrics()["baton_resumes_total crash"])
    set_paused(workers, False)
    assert json.load(connection.getresponse())["choices"] == undisturbed
    connection.close()

    metrics = router.metrics()  # a step is no answer, and would mislead the autoscaler
    assert metrics["baton_request_success_total length"] == before + 6
    assert not metrics["baton_time_to_first_token_seconds_count"]
