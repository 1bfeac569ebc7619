"""Just enough of an HTTP client to talk to a router."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from baton.core.errors import BatonError
from baton.core.host.network import LOOPBACK_URL

_GET_SECONDS = 5


class Refused(BatonError):
    """The router answered with an error."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class Client:
    def __init__(self, url: str, api_key: str | None = None, *, use_proxy: bool = True) -> None:
        url = url if "://" in url else f"http://{url}"
        if not url.startswith(("http://", "https://")):
            raise BatonError(f"--url must begin with http:// or https://, not {url!r}.")
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key.strip()}".encode().decode("latin-1")
        self._opener = build_opener(ProxyHandler(None if use_proxy and not LOOPBACK_URL.match(url) else {}))

    def get(self, path: str) -> Any:
        with self._open(path, None, _GET_SECONDS) as response:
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
            advice = "start one with `baton serve`, or give its address with --url"
            raise BatonError(f"no router answers at {self._url}; {advice} ({cause}).") from error
