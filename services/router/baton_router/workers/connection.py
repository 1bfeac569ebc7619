"""One gRPC stream to one worker, from its opening to its loss."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass

import grpc

from baton.rpc import CHANNEL_OPTIONS, SECRET_HEADER, worker_pb2_grpc
from baton.rpc import worker_pb2 as pb
from baton_router.errors import Cause

log = logging.getLogger(__name__)

# Silence is counted in ticks and not by the clock, so that a pause of the router's own is not blamed on a worker.
TICK_SECONDS, SILENT_TICKS = 0.5, 10
# A worker is silent while it loads its model, but so is a host that has vanished. Connecting again tells them apart.
TICKS_BEFORE_HELLO = 60


class WrongSecret(Exception):
    pass


@dataclass(frozen=True)
class Access:
    secret: str | None = None
    tls: grpc.ChannelCredentials | None = None


class Connection:
    def __init__(self, address: str, host_name: str, access: Access) -> None:
        self._address, self._host_name, self._access = address, host_name, access
        self._outbox: asyncio.Queue[pb.ToWorker] = asyncio.Queue()
        self._messages = 0

    def send(self, message: pb.ToWorker) -> None:
        self._outbox.put_nowait(message)

    async def run(self, handle: Callable[[pb.ToRouter], None]) -> Cause:
        """Returns when the worker is lost, or has not answered for a long time."""
        secret, tls = self._access.secret, self._access.tls
        if tls:
            options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", self._host_name)]
            channel = grpc.aio.secure_channel(self._address, tls, options)
        else:
            channel = grpc.aio.insecure_channel(self._address, CHANNEL_OPTIONS)
        async with channel:
            metadata = [(SECRET_HEADER, secret.encode(errors="surrogateescape"))] if secret else None
            call = worker_pb2_grpc.WorkerStub(channel).Connect(wait_for_ready=True, metadata=metadata)
            writer, reader = asyncio.create_task(self._write(call)), asyncio.create_task(self._read(call, handle))
            try:
                return await self._watch(reader)
            finally:
                writer.cancel()
                reader.cancel()
                call.cancel()

    async def _watch(self, reader: asyncio.Task[None]) -> Cause:
        silent = 0
        while silent < (SILENT_TICKS if self._messages else TICKS_BEFORE_HELLO):
            heard = self._messages
            await asyncio.wait([reader], timeout=TICK_SECONDS)
            if reader.done():
                reader.result()
                return Cause.CRASH
            silent = silent + 1 if heard == self._messages else 0
        return Cause.FREEZE

    async def _write(self, call: grpc.aio.StreamStreamCall[pb.ToWorker, pb.ToRouter]) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reader meets the same failure
            while True:
                await call.write(await self._outbox.get())

    async def _read(self, messages: AsyncIterator[pb.ToRouter], handle: Callable[[pb.ToRouter], None]) -> None:
        try:
            async for message in messages:
                self._messages += 1
                handle(message)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNAUTHENTICATED:
                raise WrongSecret from error
        except Exception:
            log.exception("Dropping the stream to %s", self._address)
