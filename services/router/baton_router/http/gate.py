"""What every request passes first. It is plain ASGI, since a framework's middleware would tax every token."""

import hmac
import random
import re
import time
from collections.abc import Callable, Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.core.errors import InvalidRequest
from baton_router import page
from baton_router.api.errors import error_response, record_failure
from baton_router.telemetry.record import Record, log_end

Trace = Callable[[Record, float], str]
"""Takes a request and when it ended, and gives its trace's id."""

_OPEN_PATHS = {"/health", "/ready", "/metrics", *page.PATHS}
_PLAIN_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")


class Gate:
    """Gives the request its id, takes off the root path, checks the API key, and reports the request's end."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str], root_path: str, trace: Trace | None) -> None:
        self._app, self._keys, self._trace = app, [key.encode() for key in api_keys], trace
        self._root = f"/{root_path.strip('/')}/"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        if scope["path"].startswith(self._root):  # some proxies take it off, and some do not
            scope["path"] = scope["path"][len(self._root) - 1 :]
        elif (scope["method"], f"{scope['path']}/") == ("GET", self._root):
            scope["path"] = "/"
        headers = Headers(scope=scope)
        given_id = headers.get("x-request-id", "")
        request_id = given_id if _PLAIN_ID.fullmatch(given_id) else f"{random.getrandbits(128):032x}"
        record = Record(request_id, time.monotonic(), headers.get("traceparent", ""))
        scope.setdefault("state", {}).update(record=record, server_send=send)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        if self._keys and scope["path"] not in _OPEN_PATHS and not self._knows(_key_in(headers)):
            error = InvalidRequest(
                "The API key is missing or wrong; send it as a bearer token.", code="invalid_api_key"
            )
            record_failure(record, error)
            app: ASGIApp = error_response(error, scope["path"])
        else:
            app = self._app
        try:
            await app(scope, receive, send_with_id)
        finally:
            if scope["method"] == "POST" or record.error:  # and not each probe, scrape and poll
                self._end(record, scope["route"].path if "route" in scope else "")

    def _end(self, record: Record, route: str) -> None:
        record.route, ended = route, time.monotonic()
        log_end(record, ended, self._trace(record, ended) if self._trace and route else "")

    def _knows(self, given: bytes) -> bool:
        return sum(hmac.compare_digest(given, key) for key in self._keys) > 0  # the time does not tell which


def _key_in(headers: Headers) -> bytes:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return (token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")).encode("latin-1")
