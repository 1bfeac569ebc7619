"""The overlapped loop against the plain one, on the CPU."""

import random
from collections import Counter

from baton.stores import open_store
from tests.support.engines import hand_off, make_engine, make_request
from tests.support.tiny import random_tokens

VARIANTS = [
    {},
    {"temperature": 1, "seed": 1, "top_p": 0.9},
    {"frequency_penalty": 1, "repetition_penalty": 1.5, "logprobs": 1},
    {"stop_token_ids": range(2, 20)},
    {"temperature": 1, "seed": 2, "stop_token_ids": range(2, 60), "min_tokens": 5},
]


def play(engine, seed, seen):
    """Each request's tokens and finish. Some are aborted once they have a given number of tokens."""
    rng = random.Random(seed)
    stem = random_tokens(50, seed)
    requests = [
        make_request(
            stem[: rng.randrange(40)] + random_tokens(3, i), max_tokens=rng.randint(5, 60), **rng.choice(VARIANTS)
        )
        for i in range(12)
    ]
    abort_at = {request.id: rng.randint(1, 10) for request in rng.sample(requests, 4)}
    results, arrivals = {request.id: [] for request in requests}, list(requests)
    while arrivals or engine.has_requests:
        if arrivals and rng.random() < 0.4:
            engine.add(arrivals.pop())
        sequences = dict(engine._scheduler._by_id)
        unread = {each for each in engine._scheduler.running if each.num_tokens > len(each.token_ids)}
        outputs = engine.step()
        seen["preemption"] += bool(unread & {*engine._scheduler.waiting})
        for output in outputs:
            sequence, result = sequences[output.request_id], results[output.request_id]
            in_flight = sequence.num_tokens > len(sequence.token_ids)
            result.append((*output.token_ids, output.finish, *(each.rank for each in output.logprobs)))
            seen["stop"] += in_flight and output.finish == "stop"
            seen["spare step"] += in_flight and output.finish == "length"
            if len(result) == abort_at.get(output.request_id):
                engine.abort(output.request_id)
                seen["abort"] += in_flight
    assert engine.stats().kv_blocks_used == 0
    return list(results.values())


def test_stops_aborts_and_preemptions_that_land_on_the_step_in_flight_change_no_token(tiny_checkpoint):
    settings = {"num_gpu_blocks_override": 9, "max_num_batched_tokens": 20}
    plain, overlapped = (make_engine(tiny_checkpoint, async_scheduling=each, **settings) for each in (False, True))
    in_plain, in_overlapped = Counter(), Counter()
    for seed in range(12):
        assert play(overlapped, seed, in_overlapped) == play(plain, seed, in_plain)
    assert not +in_plain
    assert min(in_overlapped[event] for event in ("stop", "abort", "preemption")) >= 5
    assert not in_overlapped["spare step"], "a step was spent past a known end"


def test_a_handoff_between_overlapped_engines(tiny_checkpoint, tiny_oracle, tmp_path):
    prefill, decode = (make_engine(tiny_checkpoint, open_store(tmp_path.as_uri()), async_scheduling=True) for _ in "pd")
    prompt = random_tokens(64, seed=0)
    tiny_oracle.check_greedy(prompt, hand_off(prefill, decode, prompt))
    assert (prefill.stats().generated_tokens, decode.stats().prompt_tokens_loaded) == (1, 64)
