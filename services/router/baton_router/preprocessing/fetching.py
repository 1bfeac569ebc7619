"""Fetches an image from a host that the operator allows. It runs in a preprocessing process, which may block."""

import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from urllib.parse import urljoin

import urllib3

from baton.checkpoint.vision.pictures import BadImage
from baton.text.images import MAX_IMAGE_BYTES
from baton_router.preprocessing.budget import before_fetching

FETCH_SECONDS = 10
_MOST_REDIRECTS = 3


class _TooSlow(Exception):
    """Not an OSError, which the libraries would catch and try again."""


def fetch_image(domains: Collection[str], url: str) -> bytes:
    """No error quotes the URL or what its server said."""
    if not (allowed := _allowed(domains, url)):
        raise BadImage("it must be a data URL, or an HTTP URL on a host that --allowed-media-domains lists")
    before_fetching()
    headers = {"User-Agent": f"baton/{version('baton-serve')}", "Accept": "image/*"}
    try:
        with _deadline(FETCH_SECONDS), urllib3.PoolManager(headers=headers, retries=False) as http:
            for _ in range(1 + _MOST_REDIRECTS):
                with http.request("GET", allowed, redirect=False, preload_content=False) as response:
                    if not (location := response.get_redirect_location()):
                        return _read(response)
                if not (allowed := _allowed(domains, location, allowed)):
                    raise BadImage("its URL redirects to a host that --allowed-media-domains does not list")
    except _TooSlow as error:
        raise BadImage(f"fetching it took over {FETCH_SECONDS:g} s") from error
    except (urllib3.exceptions.HTTPError, OSError) as error:
        raise BadImage(f"fetching it failed ({type(error).__name__})") from error
    raise BadImage(f"its URL redirects more than {_MOST_REDIRECTS} times")


def _allowed(domains: Collection[str], url: str, base: str = "") -> str | None:
    """The URL as urllib3 reads it, so that no second parser can see another host in it."""
    try:
        parsed = urllib3.util.parse_url(urljoin(base, url))
    except ValueError:
        return None
    hosts = {domain.lower().strip("[]") for domain in domains}
    return parsed.url if parsed.scheme in ("http", "https") and (parsed.host or "").strip("[]") in hosts else None


def _read(response: urllib3.BaseHTTPResponse) -> bytes:
    if response.status != 200:
        raise BadImage(f"its server answered with the status {response.status}")
    if (response.length_remaining or 0) <= MAX_IMAGE_BYTES:
        data = response.read(MAX_IMAGE_BYTES + 1)
        if len(data) <= MAX_IMAGE_BYTES:
            return data
    raise BadImage(f"it has over {MAX_IMAGE_BYTES >> 20} MiB")


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """A socket's timeout would begin again with each byte of a server that drips."""

    def expire(*_: object) -> None:
        raise _TooSlow

    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
