"""Just enough of an HTTP client to talk to a router."""

import json
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import BaseHandler, HTTPHandler, HTTPSHandler, ProxyHandler, Request, build_opener

from baton.core.errors import BatonError, first_line
from baton.core.host.network import LOOPBACK_URL
from baton_cli.config import ClientConfig

_GET_SECONDS = 5


class Refused(BatonError):
    """The router answered with an error."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class OverUnixSocket(HTTPHandler):
    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def http_open(self, request: Request) -> HTTPResponse:
        with socket.socket(socket.AF_UNIX) as stream:  # it stays open while the response holds it
            stream.settimeout(request.timeout)
            stream.connect(self._path)
            connection = HTTPConnection(request.host)
            connection.sock = stream
            return self.do_open(lambda *_, **__: connection, request)


class Client:
    def __init__(
        self, url: str, api_key: str | None = None, *, use_proxy: bool = True, handler: BaseHandler | None = None
    ) -> None:
        url = url if "://" in url else f"http://{url}"
        if not url.startswith(("http://", "https://")):
            raise BatonError(f"--url must begin with http:// or https://, not {url!r}.")
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key.strip()}".encode().decode("latin-1")
        proxies = ProxyHandler(None if use_proxy and not LOOPBACK_URL.match(url) else {})
        self._opener = build_opener(proxies, *filter(None, [handler]))

    def get(self, path: str) -> Any:
        with self._open(path, None, _GET_SECONDS) as response:
            return json.load(response)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        with self._open(path, json.dumps(body).encode(), None) as response:
            return json.load(response)

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        with self._open(path, json.dumps(body | {"stream": True}).encode(), None) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise Refused(event["error"]["message"])
                    yield event
            raise BatonError(f"{self._url} went away in the middle of an answer.")

    @contextmanager
    def _open(self, path: str, data: bytes | None, timeout: float | None) -> Iterator[HTTPResponse]:
        try:
            request = Request(self._url + path, data, self._headers)
            with self._opener.open(request, timeout=timeout) as response:
                yield response
        except HTTPError as error:
            message, code = f"{self._url}{path} answered {error.code}; check --url.", None
            with error, suppress(ValueError, KeyError, TypeError):
                if error.code != 404:
                    body = json.load(error)["error"]
                    message, code = body["message"], body["code"]
            message = "the router wants another API key; give it with --api-key." if error.code == 401 else message
            raise Refused(message, code) from error
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            raise BatonError(f"no router answers at {self._url}; {self._advice(cause)} ({cause}).") from error

    def _advice(self, cause: object) -> str:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return "use the name in its certificate in --url, and give its authority with --tls-ca"
        if not isinstance(cause, ssl.SSLError | ConnectionResetError | BrokenPipeError):
            return "start one with `baton serve`, or give its address with --url"
        if self._url.startswith("https://"):
            return "it may want --tls-cert, or http:// in --url"
        return "it may want https:// in --url"


def connect(config: ClientConfig) -> Client:
    try:
        context = ssl.create_default_context(cafile=config.tls_ca)
        if config.tls_cert:
            context.load_cert_chain(config.tls_cert, config.tls_key)
    except OSError as error:
        raise BatonError(f"--tls-ca, --tls-cert and --tls-key must be PEM files: {first_line(error)}") from error
    return Client(config.url, config.api_key, handler=HTTPSHandler(context=context))
