"""What every request passes first. It is plain ASGI, since a framework's middleware would tax every token."""

import hmac
import random
import re
import time
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.core.errors import InvalidRequest
from baton_router.api.errors import error_response, record_failure

_OPEN_PATHS = ("/health", "/ready", "/metrics")
_PLAIN_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")


class Gate:
    """Gives the request its id, takes off the root path, and checks the API key."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str], root_path: str) -> None:
        self._app, self._keys = app, [key.encode() for key in api_keys]
        self._root = f"/{root_path.strip('/')}/"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        if scope["path"].startswith(self._root):  # some proxies take it off, and some do not
            scope["path"] = scope["path"][len(self._root) - 1 :]
        headers = Headers(scope=scope)
        given_id = headers.get("x-request-id", "")
        request_id = given_id if _PLAIN_ID.fullmatch(given_id) else f"{random.getrandbits(128):032x}"
        scope.setdefault("state", {}).update(request_id=request_id, arrived=time.monotonic(), server_send=send)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        if self._keys and scope["path"] not in _OPEN_PATHS and not self._knows(_key_in(headers)):
            error = InvalidRequest(
                "The API key is missing or wrong; send it as a bearer token.", code="invalid_api_key"
            )
            record_failure(request_id, error)
            await error_response(error, scope["path"])(scope, receive, send_with_id)
        else:
            await self._app(scope, receive, send_with_id)

    def _knows(self, given: bytes) -> bool:
        return sum(hmac.compare_digest(given, key) for key in self._keys) > 0  # the time does not tell which


def _key_in(headers: Headers) -> bytes:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return (token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")).encode("latin-1")
