"""One rank's connections to the others: NCCL between GPUs, and gloo for all else."""

import os
from collections import deque
from collections.abc import Iterable
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, distributed

from baton.core.parallel import Split
from baton.layers.parallel import Collectives

# A rank may wait for a command for ever. One that hangs is for the watchdog to find.
_NEVER = timedelta(days=3650)
_UNCONFIRMED_SENDS = 64


class Command(IntEnum):
    FORWARD = 0
    FINISH = 1
    FILL_SLOT = 2
    IMAGE_ROWS = 3


class ParallelGroups(Collectives):
    """The groups are its own, not torch's default one, so a program can have several engines."""

    def __init__(self, split: Split, store: distributed.Store, address: str, *, on_gpu: bool) -> None:
        self.split, self._store, self._address = split, store, address
        self.progress = 0
        """Counts layers, for the watchdog."""
        self._groups: list[Any] = []
        self.heartbeat, self._commands, self._start = (
            self._group(name, split.rank, split.ranks) for name in ("heartbeat", "commands", "start")
        )
        self._on_gpu = on_gpu
        self._sent_commands: deque[tuple[Any, Tensor]] = deque()
        self._sent_streams: deque[tuple[Any, Tensor]] = deque()
        self._stage: Any = (
            self._group(f"stage {split.stage}", split.tp_rank, split.tensor, on_gpu) if split.tensor > 1 else None
        )
        # The stages form a ring. Each hop has its own group, so that a send never queues behind a receive.
        for hop in range(split.pipeline) if split.pipeline > 1 else ():
            if hop == split.stage:
                self._onward = self._group(f"hop {hop} {split.tp_rank}", 0, 2, on_gpu)
            elif (hop + 1) % split.pipeline == split.stage:
                self._inward = self._group(f"hop {hop} {split.tp_rank}", 1, 2, on_gpu)

    def all_reduce(self, x: Tensor) -> None:
        if self._stage:
            self._stage.allreduce([x]).wait()

    def all_gather(self, x: Tensor) -> list[Tensor]:
        if not self._stage:
            return [x]
        pieces = [torch.empty_like(x) for _ in range(self.split.tensor)]
        self._stage.allgather([pieces], [x]).wait()
        return pieces

    def broadcast(self, x: Tensor, source: int = 0) -> None:
        if self._stage:
            self._stage.broadcast(x, source).wait()

    def send(self, stream: Tensor) -> None:
        self._sent_streams.append((self._onward.send([stream], 1, 0), stream))
        for work, _ in _beyond(self._sent_streams, self.split.pipeline):
            work.wait()

    def recv(self, stream: Tensor) -> Tensor:
        self._inward.recv([stream], 0, 0).wait()
        return stream

    def all_reduce_min(self, number: int) -> int:
        """Of all the ranks' numbers."""
        value, options = torch.tensor([number]), distributed.AllreduceOptions()
        options.reduceOp = distributed.ReduceOp.MIN  # type: ignore[assignment]
        self._start.allreduce([value], options).wait()
        return int(value)

    def order(
        self, ranks: Iterable[int], command: Command, numbers: tuple[int, ...], payload: Tensor | None = None
    ) -> None:
        """From rank 0. A rank carries out its commands in the order in which they were sent."""
        header = torch.tensor([command, 0 if payload is None else len(payload), *numbers, 0, 0, 0][:5])
        messages, sent = [header] if payload is None else [header, payload], self._sent_commands
        sent.extend((self._commands.send([each], rank, 0), each) for rank in ranks for each in messages)
        for work, _ in _beyond(sent, _UNCONFIRMED_SENDS * self.split.ranks):
            work.wait()

    def next_order(self) -> tuple[Command, list[int], Tensor]:
        header = torch.empty(5, dtype=torch.int64)
        self._commands.recv([header], 0, 0).wait()
        command, size, *numbers = header.tolist()
        payload = torch.empty(size, dtype=torch.uint8)
        if size:
            self._commands.recv([payload], 0, 0).wait()
        return Command(command), numbers, payload

    def send_bytes(self, rank: int, data: bytes) -> None:
        for message in (torch.tensor([len(data)]), torch.frombuffer(bytearray(data), dtype=torch.uint8)):
            self._start.send([message], rank, 0).wait()

    def receive_bytes(self, rank: int) -> bytes:
        self._start.recv([size := torch.tensor([0])], rank, 0).wait()
        self._start.recv([data := torch.empty(int(size), dtype=torch.uint8)], rank, 0).wait()
        return data.numpy().tobytes()

    def abort(self) -> None:
        """A GPU's collective would otherwise wait for a dead rank until its timeout."""
        for group in self._groups[3:] if self._on_gpu else ():
            group.abort()

    def _group(self, name: str, rank: int, size: int, on_gpu: bool = False) -> Any:
        store, backends = distributed.PrefixStore(name, self._store), vars(distributed)
        if on_gpu:
            if self._address == "127.0.0.1":
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            options = backends["ProcessGroupNCCL"].Options()
            options._timeout = _NEVER
            self._groups.append(backends["ProcessGroupNCCL"](store, rank, size, options))
        else:
            gloo = backends["ProcessGroupGloo"]
            options = gloo._Options()  # by default it listens wherever the host's name points
            options._devices, options._timeout = [gloo.create_device(hostname=self._address)], _NEVER
            self._groups.append(gloo(store, rank, size, options))
        return self._groups[-1]


def _beyond(sent: deque[tuple[Any, Tensor]], most: int) -> list[tuple[Any, Tensor]]:
    """A send's memory must live until it has gone. Only the oldest are waited for, which have gone long since."""
    return [sent.popleft() for _ in range(len(sent) - most)]
