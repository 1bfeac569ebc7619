"""Workers that only emit tokens: the real gRPC service over a scripted engine, for faults and for benchmarks."""

import asyncio
import functools
import threading
from contextlib import contextmanager
from dataclasses import replace

import grpc
import uvloop

from baton.core.request import EngineStats, Finish, Limits, Output, TokenLogprobs
from baton.rpc import PROTOCOL_VERSION, SERVER_OPTIONS, served, worker_pb2, worker_pb2_grpc
from baton.worker.config import WorkerConfig
from baton.worker.service import WorkerService

MAX_LEN = 100_000
POISON = 13


def token_at(position):
    """Letters, in the tiny tokenizer, so that a lost or repeated token shows."""
    return 66 + position % 26


def logprobs_of(token, width):
    """It is the likeliest, and the ids after it follow."""
    return TokenLogprobs(-0.5, 1, [(token + rank, -0.5 - rank) for rank in range(width)])


class ScriptedWorker:
    """Stands where the step loop does. Its attributes may be set from any thread."""

    def __init__(self, checkpoint, name, max_num_seqs=64, step_pause=0.002, announces=False, adapters=None, **config):
        """Unless it `announces` its model's files, it is like a worker of the first release in that."""
        self.requests, self.submits, self.crashed_with = {}, [], []
        self.paused = self.failing = self.stopped = False
        self.script, self.tokens_a_step = None, 1  # the tokens of every answer, whose last stops it
        self.step_seconds, self.step_pause, self.max_num_seqs = 0.0, step_pause, max_num_seqs
        self.lacks, self.adapters = frozenset(), adapters
        self.limits, self.service = Limits(MAX_LEN, checkpoint.vocab_size), WorkerService(WorkerConfig(**config))
        self.hello = worker_pb2.Hello(
            protocol=PROTOCOL_VERSION,
            id=name,
            role="decode",
            model=str(checkpoint.folder),
            tokenizer_digest=checkpoint.tokenizer_digest,
            max_len=MAX_LEN,
            max_num_seqs=max_num_seqs,
        )
        if announces:
            self.hello.MergeFrom(served.describe(checkpoint))

    @property
    def stats(self):
        running = min(len(self.requests), self.max_num_seqs)
        return EngineStats(running=running, waiting=len(self.requests) - running, kv_blocks_total=10**6)

    def add(self, request):
        self.submits.append(request)
        self.requests[request.id] = replace(request, token_ids=list(request.token_ids))

    def abort(self, request_id):
        self.requests.pop(request_id, None)

    def hand_back(self, request_id):
        if self.requests.pop(request_id, None):
            self.service.publish([Output(request_id, finish=Finish.HANDED_BACK)], {})

    def stop(self):
        self.stopped = True

    def set_target_tpot(self, seconds):
        self.target_tpot = seconds

    def call(self, function, *args):
        self.loop.call_soon_threadsafe(function, *args)

    def crash(self):
        """As if it died and came back at once, with an empty cache."""
        self.crashed_with.append([request.token_ids[0] for request in self.requests.values()])
        self.requests.clear()
        self.service._cached.clear()
        for stream in self.service._streams:
            stream.outbox.put_nowait(None)

    async def run(self, started):
        self.loop, server = asyncio.get_running_loop(), grpc.aio.server(options=SERVER_OPTIONS)
        worker_pb2_grpc.add_WorkerServicer_to_server(self.service, server)
        self.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        self.service.open(self, self.hello)
        started.release()
        try:
            while True:
                await asyncio.sleep(self.step_pause)
                if any(request.token_ids[0] == POISON for request in self.requests.values()):
                    self.crash()
                elif not self.paused:
                    self.service.publish(
                        [self._next(each) for each in list(self.requests.values())[: self.max_num_seqs]], {}
                    )
        finally:
            await server.stop(None)

    def _next(self, request):
        done, limit = len(request.token_ids) - request.prompt_len, request.params.max_tokens
        new = self.script[:limit][done : done + self.tokens_a_step] if self.script else [token_at(done)]
        request.token_ids.extend(new)
        done += len(new)
        finish = Finish.STOP if self.script and done == len(self.script) else Finish.LENGTH if done == limit else None
        if finish or self.failing:
            del self.requests[request.id]
        if self.failing:
            return Output(request.id, finish=Finish.NOT_FINITE)
        width = request.params.logprobs
        return Output(request.id, new, [] if width is None else [logprobs_of(token, width) for token in new], finish)


@functools.cache
def _shared_loop():
    """gRPC's poller stumbles over several loops in one process."""
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


@contextmanager
def scripted_workers(checkpoint, count, **options):
    workers = [ScriptedWorker(checkpoint, f"decode-{index}", **options) for index in range(count)]
    started, stop = threading.Semaphore(0), asyncio.Event()

    async def main():
        tasks = [asyncio.create_task(worker.run(started)) for worker in workers]
        await stop.wait()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    running = asyncio.run_coroutine_threadsafe(main(), _shared_loop())
    for _ in workers:
        started.acquire()
    try:
        yield workers
    finally:
        workers[0].call(stop.set)
        running.result()
