"""A fleet with no store, whose sources fail, whose roles change, and whose streams move."""

import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from baton import SamplingParams
from baton.core.host.network import reserve_port
from baton.rpc import CHANNEL_OPTIONS, SECRET_HEADER, worker_pb2, worker_pb2_grpc
from tests.support.fleet import WORKER_SECRET, Process, eventually, start_router
from tests.support.tiny import random_tokens, save_tiny_model

FLAGS, SECRET = ("--dtype", "float32", "--threads", 1), {"BATON_WORKER_SECRET": WORKER_SECRET}
STRUCK = [sys.executable, "-m", "tests.support.struck_worker"]
LONG = {"seed": 1, "max_tokens": 30000, "ignore_eos": True}


class Rig:
    """Workers that are started one by one, each on its own port every time."""

    def __init__(self, stack, model, folder, names):
        self._stack, self._model, self._folder = stack, model, folder
        self.ports, self.workers = {name: reserve_port() for name in names}, {}
        addresses = [f"127.0.0.1:{port}" for port in self.ports.values()]
        self.router = stack.enter_context(start_router(model, *addresses, flags=["--served-model-name", "tiny"]))

    def start(self, *names, model=None):
        for name in names:
            args = name.partition("-")[0], model or self._model, "--worker-id", name, "--served-model-name", "tiny"
            env = SECRET | {"STRIKE": str(self._folder / name)}
            worker = Process(*args, *FLAGS, env=env, command=STRUCK, port=self.ports[name])
            self.workers[name] = self._stack.enter_context(worker)
        for name in names:
            eventually(lambda name=name: self.shown(name).get("pid") == self.workers[name].popen.pid)
            eventually(lambda name=name: self.shown(name)["ready"])

    def shown(self, name):
        return self.router.workers().get(name, {})

    def strike(self, name, fault):
        """In the middle of the next pull from it."""
        (draft := self._folder / "draft").write_text(str(int(fault)))
        order = draft.rename(self._folder / name)
        eventually(lambda: not order.exists())

    def set_role(self, name, role):
        """As an autoscaler does."""
        with grpc.insecure_channel(self.workers[name].address, CHANNEL_OPTIONS) as channel:
            commands, secret = iter([worker_pb2.ToWorker(set_role=role)]), [(SECRET_HEADER, WORKER_SECRET.encode())]
            list(worker_pb2_grpc.WorkerStub(channel).Connect(commands, metadata=secret))
        eventually(lambda: self.shown(name)["role"] == role)


@pytest.fixture
def rig(tiny_model, tmp_path):
    with ExitStack() as stack:
        rig = Rig(stack, tiny_model, tmp_path, ["prefill-0", "decode-0", "decode-1"])
        yield rig
        assert "Traceback" not in "".join(each.log for each in (rig.router, *rig.workers.values()))


@pytest.mark.parametrize(
    ("streams", "swaps", "faults"),
    [(16, 2, [signal.SIGKILL]), pytest.param(200, 10, [signal.SIGSTOP, signal.SIGKILL] * 2, marks=pytest.mark.full)],
    ids=["quick", "200 streams"],
)
def test_every_stream_keeps_its_tokens(rig, tiny_llm, streams, swaps, faults):
    prompts = [random_tokens(100 + 50 * index, seed=index) for index in range(8)]
    params = [{"seed": index, "temperature": index % 2, "max_tokens": 400, "ignore_eos": True} for index in range(8)]
    undisturbed = tiny_llm.generate(prompts, [SamplingParams(**each) for each in params], use_tqdm=False)
    router, numbers, answered, done = rig.router, itertools.count(), [], threading.Event()

    def client():
        while (number := next(numbers)) < streams or not done.is_set():
            chunks = router.complete(prompts[number % 8], stream=True, cache_salt=str(number), **params[number % 8])
            answered.append(
                "".join(chunk.choices[0].text for chunk in chunks) == undisturbed[number % 8].outputs[0].text
            )

    def moves():
        return router.metrics()["baton_resumes_total rebalance"]

    rig.start("prefill-0", "decode-0")
    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client) for _ in range(8)]
        try:
            for roles in itertools.islice(itertools.cycle([("decode", "prefill"), ("prefill", "decode")]), swaps):
                eventually(lambda: router.total("running") >= 6)
                before = moves()
                for name, role in zip(["prefill-0", "decode-0"], roles, strict=True):
                    rig.set_role(name, role)
                eventually(lambda before=before: moves() > before)
            assert (router.total("kv_load_failures"), rig.shown("decode-0")["first_role"]) == (0, "decode")
            for fault in faults:
                failures = rig.shown("decode-0")["kv_load_failures"]
                rig.strike("prefill-0", fault)
                eventually(lambda failures=failures: rig.shown("decode-0")["kv_load_failures"] > failures)
                rig.workers["prefill-0"].popen.kill()
                if len(faults) > 1:
                    rig.start("prefill-0")
            before = moves()
            rig.start("decode-1")
            eventually(lambda: moves() > before and rig.shown("decode-1")["prompt_tokens_loaded"])
        finally:
            done.set()
        assert [each.exception() for each in clients] == [None] * 8
    print(f"{answered.count(True)} of {len(answered)} streams kept their tokens, over {moves():.0f} moves")
    assert len(answered) >= streams
    assert all(answered)
    router.wait_until_idle()


@pytest.mark.full
def test_a_drain_moves_a_stream_and_computes_nothing_again(rig, colocated):
    rig.start("prefill-0", "decode-0")
    prompt, params = random_tokens(500, seed=0), LONG | {"max_tokens": 3000}
    stream = rig.router.complete(prompt, stream=True, **params)
    text = "".join(next(stream).choices[0].text for _ in range(50))
    rig.workers["decode-0"].popen.terminate()
    assert rig.workers["decode-0"].popen.wait(120) == 0
    assert text + "".join(chunk.choices[0].text for chunk in stream) == colocated(prompt, **params)[0].text
    after = rig.router.worker_metrics("prefill-0")
    assert after["baton_kv_bytes_pulled_total"]
    assert not any(count for name, count in after.items() if name.startswith("baton_recomputed_tokens_total"))


@pytest.mark.full
def test_a_hang_up_in_the_middle_of_a_pull_frees_both_sides(rig):
    rig.start("prefill-0", "decode-0")
    with ThreadPoolExecutor(1) as pool:
        struck = pool.submit(rig.strike, "prefill-0", signal.SIGSTOP)
        connection = rig.router.send("/v1/completions", LONG | {"prompt": random_tokens(400, seed=0), "stream": True})
        struck.result()
    connection.close()
    rig.workers["prefill-0"].popen.send_signal(signal.SIGCONT)
    rig.router.wait_until_idle()
    assert rig.router.total("generated_tokens") < 30000


@pytest.mark.full
def test_an_answer_waits_for_its_own_weights_while_others_share_their_name(rig, tmp_path, colocated):
    rig.start("decode-0")
    other, params = save_tiny_model(tmp_path / "other", seed=1), LONG | {"max_tokens": 3000}
    stream = rig.router.complete([5], stream=True, **params)
    text = next(stream).choices[0].text
    rig.workers["decode-0"].popen.kill()
    rig.start("decode-1", model=other)
    rig.start("decode-0")
    assert text + "".join(chunk.choices[0].text for chunk in stream) == colocated([5], **params)[0].text
    assert rig.shown("decode-1")["generated_tokens"] == 0
    assert rig.shown("decode-0")["weights"] != rig.shown("decode-1")["weights"]


@pytest.mark.full
def test_the_last_worker_of_a_revision_finishes_its_stream_and_then_exits(rig, tmp_path, colocated):
    other = save_tiny_model(tmp_path / "other", seed=1)
    tokenizer = other / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"</s>"', '"<end>"'))
    rig.start("prefill-0", "decode-0")
    prompt, params = random_tokens(100, seed=0), LONG | {"max_tokens": 6000}
    stream = rig.router.complete(prompt, stream=True, **params)
    text = "".join(next(stream).choices[0].text for _ in range(5))
    for name in ("decode-0", "prefill-0"):
        rig.workers[name].popen.terminate()
    rig.start("decode-1", model=other)
    assert rig.router.complete([5], max_tokens=3, ignore_eos=True).usage.completion_tokens == 3
    assert text + "".join(chunk.choices[0].text for chunk in stream) == colocated(prompt, **params)[0].text
    assert [rig.workers[name].popen.wait(120) for name in ("decode-0", "prefill-0")] == [0, 0]
    assert rig.shown("decode-1")["generated_tokens"] == 3
