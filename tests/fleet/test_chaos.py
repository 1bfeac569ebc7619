"""Workers are killed, frozen and drained under live streams, and no client can tell."""

import itertools
import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from baton import LLM, SamplingParams
from baton.config.engine import ModelChoice
from tests.support.fleet import eventually, serve

KINDS = [{"temperature": 0}, {"seed": 1, "top_p": 0.95, "frequency_penalty": 0.2}, {"seed": 2, "n": 2}]
FROZEN_SECONDS = 15


def stream_answer(fleet, prompt, params, salt):
    texts = [""] * params.get("n", 1)
    for chunk in fleet.complete(prompt, stream=True, cache_salt=salt, **params):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    return texts


def strike(fleet, faults, rng, stop):
    """Each fault hits a worker that holds streams, and never are more than two workers down. Returns the thaws."""
    struck, timers = set(), []

    def victims():
        up = [worker for worker in fleet.workers().values() if worker["ready"] and worker["pid"] not in struck]
        return stop.is_set() or (len(up) > 2 and [worker["pid"] for worker in up if worker["running"]])

    def thaw(pid):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
        struck.discard(pid)

    for fault in faults:
        if (pids := eventually(victims)) is True:
            break
        struck.add(pid := rng.choice(pids))
        os.kill(pid, fault)
        if fault == signal.SIGSTOP:
            timers.append(threading.Timer(FROZEN_SECONDS, thaw, [pid]))
            timers[-1].start()
        stop.wait(rng.uniform(0, 3))
    return timers


@pytest.mark.parametrize(
    ("real", "requests", "rounds"),
    [
        (False, 12, 1),
        pytest.param(False, 30, 2, marks=pytest.mark.full),
        pytest.param(True, 500, 7, marks=pytest.mark.full),
    ],
    ids=["one round", "tiny", "real"],
)
def test_every_answer_equals_the_undisturbed_one(tiny_model, real, requests, rounds):
    model, rng, stop = ModelChoice.model if real else tiny_model, random.Random(0), threading.Event()
    length = {"max_tokens": 32 if real else 600, "ignore_eos": True}
    prompts = [rng.choices(range(20, 300), k=rng.randrange(10, 200)) for _ in range(min(requests, 30))]
    cases = [(prompt, KINDS[index % 3] | length) for index, prompt in enumerate(prompts)]
    params = [SamplingParams(**each) for _, each in cases]
    undisturbed = LLM(model, dtype="float32").generate(prompts, params, use_tqdm=False)
    faults = [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP] * rounds
    rng.shuffle(faults)
    numbers, answered = itertools.count(), Counter()

    def client():
        try:
            while not stop.is_set() and ((number := next(numbers)) < requests or not striker.done()):
                answer = stream_answer(fleet, *cases[number % len(cases)], salt=str(number // 100))
                assert answer == [output.text for output in undisturbed[number % len(cases)].outputs]
                answered[threading.get_ident()] += 1
        except BaseException:
            stop.set()
            raise

    flags = ["--dtype", "float32", "--prefill", 2, "--decode", 2, "--num-gpu-blocks-override", 512]
    with serve(model, *flags, "--min-handoff-tokens", 64) as fleet, ThreadPoolExecutor(13) as pool:
        striker = pool.submit(strike, fleet, faults, rng, stop)
        for task in [*(pool.submit(client) for _ in range(12)), striker]:
            task.result()
        for thaw in striker.result():
            thaw.join()
        eventually(lambda: all(worker["ready"] for worker in fleet.workers().values()))
        fleet.wait_until_idle()
        metrics = fleet.metrics()
        resumes = {name.split()[1]: count for name, count in metrics.items() if name.startswith("baton_resumes_total")}
        print(f"{answered.total()} requests, {len(faults)} faults, resumes: {resumes}")
        assert answered.total() >= requests
        assert sum(resumes.values()) >= len(faults)
        assert metrics["baton_choices_in_progress"] == 0
        assert "Traceback" not in fleet.log
