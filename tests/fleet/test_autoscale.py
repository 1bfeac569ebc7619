"""`baton serve --autoscale`."""

import itertools
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.fleet import BATON, eventually, serve
from tests.support.tiny import random_tokens

PACED = {"PYTHONPATH": str(Path(__file__).parents[1] / "support/paced")}
QUICK = ["--autoscale", "--autoscale-period", 1, "--max-model-len", 2048, "--num-gpu-blocks-override", 1024]


def has_just(fleet, *names):
    ready = {name for name, worker in fleet.workers().items() if worker["ready"]}
    return ready == set(names) == set(fleet.workers()) and len(fleet.children()) == len(names) + 1


def test_workers_change_their_role_and_are_started_to_match_what_the_router_wants(tiny_model):
    with serve(tiny_model, *QUICK, "--gpu-budget", 3, "--min-prefill", 0, "--min-decode", 3) as fleet:
        eventually(lambda: has_just(fleet, "prefill-0", "decode-0", "decode-1"))
        shown = eventually(lambda: (worker := fleet.workers()["prefill-0"])["role"] == "decode" and worker)
        assert shown["first_role"] == "prefill"
        assert fleet.complete([5, 6], max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
        status = subprocess.check_output(
            [*BATON, "status", "--url", fleet.url], text=True, env=os.environ | {"COLUMNS": "200"}
        )
        assert "The autoscaler wants 0 prefill and 3 decode workers" in status
        assert "prefill-0  ready as decode" in status
        assert "Restarting" not in fleet.log


@pytest.mark.full
def test_a_pool_grows_with_its_load_and_then_loses_its_emptiest_worker(tiny_model):
    with serve(tiny_model, *QUICK, "--gpu-budget", 3, "--scale-down-delay", 10, env=PACED) as fleet:
        body = {"prompt": random_tokens(20, seed=0), "max_tokens": 2000, "ignore_eos": True, "stream": True}
        crowd = [fleet.send("/v1/completions", body) for _ in range(16)]
        eventually(lambda: has_just(fleet, "prefill-0", "decode-0", "decode-1"))
        late = fleet.send("/v1/completions", body | {"prompt": random_tokens(20, seed=1)})
        eventually(lambda: fleet.workers()["decode-1"]["running"])
        for connection in crowd:
            connection.close()
        eventually(lambda: has_just(fleet, "prefill-0", "decode-1"))
        assert fleet.workers()["decode-1"]["running"] == 1
        late.close()


@pytest.mark.full
def test_long_prompts_move_the_ratio_although_idle_decode_workers_are_lent_to_them(tiny_model):
    flags = ["--decode", 3, "--min-handoff-tokens", 128, "--scale-down-delay", 3600]
    with serve(tiny_model, *QUICK, *flags, env=PACED) as fleet, ThreadPoolExecutor(8) as clients:
        done, seeds = threading.Event(), itertools.count()

        def ask():
            while not done.is_set():
                fleet.complete(random_tokens(600, seed=next(seeds)), max_tokens=2)

        asking = [clients.submit(ask) for _ in range(8)]
        try:
            eventually(lambda: "wants 3:1 (moved)" in fleet.log)
        finally:
            done.set()
        assert [each.exception() for each in asking] == [None] * 8
        assert fleet.metrics()["baton_legs_total both decode"]
