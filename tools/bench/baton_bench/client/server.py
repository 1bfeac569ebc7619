"""One OpenAI-compatible server: where it is, what it takes, and how a request is sent to it."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from baton.core.errors import BatonError, first_line
from baton.core.host.network import LOOPBACK_URL
from baton_bench.client.stream import Reply, error_message
from baton_bench.config import ServerConfig
from baton_bench.prompts import Lexicon

_CONNECT_SECONDS = 30
_ROUTE = re.compile(r"(/chat)?/completions$")


@dataclass(frozen=True, kw_only=True)
class Server:
    config: ServerConfig
    url: str
    chat: bool
    model: str = ""
    lexicon: Lexicon = field(default_factory=lambda: Lexicon(None))
    takes_ids: bool = False
    fields: dict[str, Any] = field(default_factory=dict)
    """Those beyond OpenAI's plainest request that it takes."""
    notes: tuple[str, ...] = ()

    @property
    def models_url(self) -> str:
        if _ROUTE.search(self.url):
            return _ROUTE.sub("/models", self.url)
        return urlsplit(self.url)._replace(path="/v1/models").geturl()

    def body(self, prompt: str | list[int], max_tokens: int) -> bytes:
        asked = {"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}
        body = {"model": self.model, **asked, "max_tokens": max_tokens, "stream": True}
        return json.dumps(body | self.fields | self.config.extra_fields, separators=(",", ":")).encode()

    def session(self) -> aiohttp.ClientSession:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if self.config.api_key:
            headers["Authorization"] = f"Bearer {self.config.api_key.strip()}"
        parts, silence = urlsplit(self.url), self.config.request_timeout
        direct = LOOPBACK_URL.match(self.url) or proxy_bypass(parts.netloc)
        return aiohttp.ClientSession(
            # A server may close a connection just as it is reused, so only TLS, which is slow to open, is kept.
            connector=aiohttp.TCPConnector(limit=0, force_close=parts.scheme == "http"),
            headers=headers,
            timeout=aiohttp.ClientTimeout(sock_connect=min(silence, _CONNECT_SECONDS), sock_read=silence),
            proxy=None if direct else getproxies().get(parts.scheme),
        )

    async def send(self, session: aiohttp.ClientSession, body: bytes, reply: Reply, now: Callable[[], float]) -> None:
        try:
            async with session.post(self.url, data=body, allow_redirects=False) as response:
                reply.status = response.status
                if response.status != 200:
                    message = error_message(await response.content.read(65536))
                    reply.fail(f"HTTP {response.status}: {message}".removesuffix(": "), now())
                elif response.content_type == "application/json":
                    whole = await response.read()
                    (reply.take if whole.lstrip().startswith(b"{") else reply.feed)(whole, now())
                else:
                    async for data in response.content.iter_any():
                        reply.feed(data, now())
                reply.close(now())
        except (aiohttp.ClientError, OSError) as error:
            if reply.ended is None:
                reply.fail(self.cause(error), now())

    def cause(self, error: Exception) -> str:
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return "cannot connect: timed out"
        if isinstance(error, TimeoutError):
            return f"silent for {self.config.request_timeout:g} s (--request-timeout)"
        if isinstance(error, aiohttp.ClientConnectorError):
            reason = error.os_error
            is_plain = not isinstance(error, aiohttp.ClientSSLError) and (reason.errno or 0) > 0
            return f"cannot connect: {os.strerror(reason.errno or 0) if is_plain else first_line(reason)}"
        if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError | OSError):
            return "the connection broke before the answer ended"
        return error_message(first_line(error).encode(errors="replace"))


def locate(config: ServerConfig) -> Server:
    """--url may be the server's root, end in /v1, or be the whole route."""
    url = config.url.strip() if "://" in config.url else f"http://{config.url.strip()}"
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound:
        raise BatonError(f"--url must have the form http://host:port, not {config.url!r}.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise BatonError("--url cannot hold a password or a query; give a key with --api-key.")
    url = url.rstrip("/")
    if config.endpoint:
        endpoint = "/" + config.endpoint.strip("/")
        url = (url.removesuffix("/v1") if endpoint.startswith("/v1/") else url) + endpoint
    elif not _ROUTE.search(url):
        url = url.removesuffix("/v1") + (
            "/v1/chat/completions" if config.backend == "openai-chat" else "/v1/completions"
        )
    chat = url.endswith("/chat/completions") or (config.backend == "openai-chat" and not _ROUTE.search(url))
    if config.backend != "auto" and chat != (config.backend == "openai-chat"):
        raise BatonError(f"--backend {config.backend} does not go with {url}.")
    return Server(config=config, url=url, chat=chat)
