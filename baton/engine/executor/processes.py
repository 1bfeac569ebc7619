"""Rank 0's side: it starts the ranks on its host, and ends them all when one dies or hangs."""

import json
import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from subprocess import Popen

import torch

from baton.checkpoint.files import Checkpoint
from baton.config.engine import EngineConfig
from baton.core.errors import BatonError, first_line
from baton.core.host.network import join_address
from baton.engine.executor.parallel_groups import ParallelGroups
from baton.engine.executor.rendezvous import PATIENCE, local_ranks, open_rendezvous, own_address, start_ranks
from baton.engine.kv_cache.namespace import kv_namespace
from baton.kernels.device import Device

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1
# A rank that is silent for this long has frozen, and a step in which no rank ends a layer for this long has hung.
SILENCE_SECONDS = 20
_ABORT_SECONDS = 5


def heartbeat(parallel: ParallelGroups) -> int:
    """Every rank calls it once a second. It returns their total progress, and raises if one is gone or silent."""
    total = torch.tensor([parallel.progress])
    parallel.heartbeat.allreduce([total]).wait(timedelta(seconds=SILENCE_SECONDS))
    return int(total)


def identity(checkpoint: Checkpoint, config: EngineConfig) -> str:
    """What hosts must agree on. Their other settings are rank 0's."""
    weights = kv_namespace(checkpoint, config) if config.nnodes > 1 else ""
    return f"{config.split.tensor} x {config.split.pipeline} ranks on {config.nnodes} hosts, and the model {weights}"


class RankProcesses:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: EngineConfig,
        gpus: int,
        device: Device,
        on_failure: Callable[[str], object],
        *,
        moves_kv: bool,
    ) -> None:
        self.failure: str | None = None
        self._device = device
        self._on_failure, self._waits, self._stopping = on_failure, 0, threading.Event()
        self._folder = tempfile.mkdtemp(prefix="baton-ranks-") if config.nnodes == 1 else ""
        self._processes: list[Popen[bytes]] = []
        self._watchdog = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        try:
            store = open_rendezvous(config, 0, file := self._folder and f"{self._folder}/store")
            store.set("plan", json.dumps({"config": asdict(config), "moves_kv": moves_kv}))
            self._processes = start_ranks(local_ranks(config)[1:], checkpoint.choice, config, file, gpus)
            self._rendezvous(store, config, identity(checkpoint, config))
            self.parallel = ParallelGroups(config.split, store, own_address(config), on_gpu=bool(gpus))
        except BaseException:
            self.close()
            raise
        self._watchdog.start()

    def close(self) -> None:
        self._stopping.set()
        self.failure = self.failure or "its ranks have been stopped"
        for process in self._processes:
            process.kill()
            process.wait()
            if process.stdin:
                process.stdin.close()
        if self._watchdog.is_alive() and threading.current_thread() is not self._watchdog:
            self._watchdog.join()  # a thread that is inside torch at exit aborts the process
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Around whatever needs the other ranks. If that is cut short they are out of step, so they are stopped."""
        try:
            if self.failure:
                raise BatonError(f"the engine cannot go on: {self.failure}.")
            yield
        except BaseException as error:
            # The loss of a peer comes as a bare RuntimeError, and the watchdog soon knows more.
            is_lost = isinstance(error, RuntimeError) and self._stopping.wait(2 * HEARTBEAT_SECONDS)
            self.close()
            if is_lost:
                raise BatonError(f"the engine cannot go on: {self.failure}.") from error
            raise

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """The same, for a part of a step, which must keep moving."""
        self._waits += 1
        try:
            with self.starting():
                yield
        finally:
            self._waits -= 1

    def _rendezvous(self, store: torch.distributed.Store, config: EngineConfig, expected: str) -> None:
        if config.nnodes > 1:
            log.info("Waiting at %s for the other hosts", join_address(config.master_addr, config.master_port))
        deadline = time.monotonic() + PATIENCE.total_seconds()
        for rank in range(1, config.split.ranks):
            while not store.check([f"rank {rank}"]):
                if dead := self._dead_rank():
                    raise BatonError(f"{dead} at start.")
                if time.monotonic() > deadline:
                    raise BatonError(f"rank {rank} has not come; start its host with --headless and its --node-rank.")
                time.sleep(0.05)
            if (found := store.get(f"rank {rank}").decode()) != expected:
                raise BatonError(f"rank {rank} has {found:.200}, but rank 0 has {expected}; give both the same.")
        store.set("met", "yes")

    def _dead_rank(self) -> str | None:
        codes = {rank: process.poll() for rank, process in enumerate(self._processes, 1)}
        # One that has only followed another out has exited with 1.
        dead = sorted((code == 1, rank, code) for rank, code in codes.items() if code is not None)
        return f"rank {dead[0][1]} exited with code {dead[0][2]}" if dead else None

    def _watch(self) -> None:
        progress, moved_at, problem = 0, time.monotonic(), None
        while not (problem or self._stopping.wait(HEARTBEAT_SECONDS)):
            try:
                before, progress = progress, heartbeat(self.parallel)
            except RuntimeError as error:
                problem = self._dead_rank() or f"a rank is gone or frozen ({first_line(error):.120})"
                break
            if progress != before or not self._waits:
                moved_at = time.monotonic()
            elif time.monotonic() - moved_at > SILENCE_SECONDS:
                problem = f"a step has made no progress for {SILENCE_SECONDS} s"
        if problem and not self._stopping.is_set():
            self.failure = problem
            self.close()
            self._on_failure(problem)
            (aborting := threading.Thread(target=self._abort, name="abort", daemon=True)).start()
            aborting.join(_ABORT_SECONDS)

    def _abort(self) -> None:
        with suppress(RuntimeError):
            self._device.release_graphs()  # NCCL's abort waits for every graph that holds one of its collectives
        with suppress(RuntimeError):
            self.parallel.abort()
