"""Takes in a request's body, and notices when its client has gone."""

import asyncio
import io
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from baton.core.errors import InvalidRequest
from baton_router.api.parsing.bodies import MAX_BODY_BYTES
from baton_router.errors import Overloaded

MAX_HELD_BYTES = 256 * 2**20
# These bodies are never turned away for the room that large ones have taken.
_ALWAYS_ROOM_BYTES = 2**20

Result = TypeVar("Result")


class Bodies:
    def __init__(self) -> None:
        self._held = 0

    @asynccontextmanager
    async def hold(self, request: Request) -> AsyncIterator[bytes]:
        """Whatever the Content-Type says, since `curl -d` says that it is a form."""
        _check_size(int(request.headers.get("content-length", 0)))
        data = io.BytesIO()  # it hands over its bytes with no copy
        try:
            async for piece in request.stream():
                self._held += data.write(piece)
                _check_size(data.tell())
                if data.tell() > _ALWAYS_ROOM_BYTES and self._held > MAX_HELD_BYTES:
                    raise Overloaded
            yield data.getvalue()
        finally:
            self._held -= data.tell()


async def unless_hung_up(request: Request, work: Awaitable[Result]) -> Result:
    """For a request whose body has been read, so that nothing more can come but a hang-up."""
    working, hang_up = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        hang_up.cancel()


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise InvalidRequest(f"The body is over the limit of {MAX_BODY_BYTES} bytes.", code="request_too_large")
