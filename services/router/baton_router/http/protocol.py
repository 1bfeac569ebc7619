"""Uvicorn's fast HTTP/1.1, with a limit on headers, and with offers to upgrade declined."""

import json
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from baton.core.errors import InvalidRequest
from baton_router import metrics
from baton_router.api.errors import error_body

MAX_HEADER_BYTES = 2**17
# A client reads the refusal only after it has sent everything, and closing before that would reset the connection.
_LINGER_SECONDS = 5
# Between reads of what is thrown away, which would otherwise take a whole core.
_DISCARD_PAUSE_SECONDS = 0.004


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._room, self._is_refused = MAX_HEADER_BYTES, False
        """The bytes that may come before the headers end, or before more of a body does. So it bounds trailers too."""

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self._is_refused:
            self.flow.pause_reading()
            self.loop.call_later(_DISCARD_PAUSE_SECONDS, self.flow.resume_reading)
        while data and not self._is_refused:
            piece, data = data[: self._room], data[self._room :]
            self._room -= len(piece)
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    self._refuse(400, "This server is no proxy.")
                # httptools has skipped the body, so it reads the request again without the offer.
                data = self._head_without_upgrade() + piece[upgrade.args[0] :] + data
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                self._refuse(400, "The request is not valid HTTP/1.1.")
            if not self._room:
                self._refuse(431, f"The request's line and headers are over the limit of {MAX_HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._room = MAX_HEADER_BYTES
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._room = MAX_HEADER_BYTES
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._room = MAX_HEADER_BYTES
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _head_without_upgrade(self) -> bytes:
        line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return b"\r\n".join([line, *(b"%b: %b" % each for each in self.headers if each[0] != b"upgrade"), b"", b""])

    def _refuse(self, status: int, message: str) -> None:
        if self._is_refused:
            return
        self._is_refused = True
        metrics.FAILED.labels("", status).inc()
        if self.cycle and self.cycle.response_started and not self.cycle.response_complete:
            self.transport.close()
            return
        body = json.dumps(error_body(InvalidRequest(message))).encode()
        headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
        self.transport.write(STATUS_LINE[status] + headers + body)
        # Only a client that is still sending its headers has to be waited for.
        is_sending = status == 431 and not (self.cycle and not self.cycle.response_complete)
        self.loop.call_later(_LINGER_SECONDS * is_sending, self.transport.close)
