"""A beam search in a real router, whose workers stall and die on cue."""

import json

from tests.support.fleet import eventually, start_router
from tests.support.scripted import scripted_workers, token_at

COMPLETIONS = "/v1/completions"
SEARCH = {"prompt": [20], "use_beam_search": True, "n": 3, "return_token_ids": True}


def test_it_is_admitted_as_its_beams_outlives_a_worker_and_ends_with_its_client(tiny_checkpoint):
    with (
        scripted_workers(tiny_checkpoint, 2, max_num_seqs=1) as workers,
        start_router(
            tiny_checkpoint.folder, *(worker.address for worker in workers), flags=("--max-queued-requests", 1)
        ) as router,
    ):
        eventually(lambda: router.log.count("joined") == 2)

        def pause_in_mid_search(body):
            for worker in workers:
                worker.submits.clear()
            connection = router.send(COMPLETIONS, body)
            eventually(lambda: sum(len(worker.submits) for worker in workers) > 4)
            for worker in workers:
                worker.paused = True
            return connection, eventually(lambda: next((worker for worker in workers if worker.requests), None))

        connection, busy = pause_in_mid_search(SEARCH | {"max_tokens": 10_000})
        assert router.metrics()["baton_choices_in_progress"] == 3
        assert router.call(COMPLETIONS, {"prompt": [20]})[0] == 429
        connection.close()
        eventually(lambda: not (router.metrics()["baton_choices_in_progress"] or any(w.requests for w in workers)))
        for worker in workers:
            worker.paused = False

        undisturbed = router.call(COMPLETIONS, SEARCH | {"max_tokens": 100})[1]["choices"]
        assert undisturbed[0]["token_ids"] == [token_at(position) for position in range(100)]
        connection, busy = pause_in_mid_search(SEARCH | {"max_tokens": 100})
        busy.call(busy.crash)
        eventually(lambda: router.metrics()["baton_resumes_total crash"])
        for worker in workers:
            worker.paused = False
        assert json.load(connection.getresponse())["choices"] == undisturbed
        connection.close()

        metrics = router.metrics()  # a step is no answer, and would mislead the autoscaler
        assert metrics["baton_request_success_total length"] == 6
        assert not metrics["baton_time_to_first_token_seconds_count"]
        assert "Traceback" not in router.log
