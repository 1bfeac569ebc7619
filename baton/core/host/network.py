"""Addresses and listening sockets."""

import errno
import re
import socket

from baton.core.errors import BatonError

LOOPBACK = "127.0.0.1"
LOOPBACK_URL = re.compile(r"\w+://(localhost|127\.[\d.]+|\[::1\])(:|/|$)")
Address = tuple[str, int]

_ADDRESS = re.compile(r"(?:(\w[\w.-]*)|\[([0-9a-fA-F:.]+)\])(?::(\d{1,5}))?")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str, default_port: int = 0) -> Address | None:
    """None unless it is `host:port` or `[IPv6]:port`. With a default, the port may be left out."""
    if (match := _ADDRESS.fullmatch(address)) and 0 < (port := int(match[3] or default_port)) < 65536:
        return match[1] or match[2], port
    return None


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise BatonError(f"port {port} is in use; stop what is using it, or choose another with {flag}.") from error
        raise BatonError(
            f"cannot listen on {join_address(host, port)!r}; check --host and {flag} ({error})."
        ) from error


def reserve_port(host: str = LOOPBACK, port: int = 0) -> int:
    """A free port for a process that is still to start. For a minute the kernel gives it only to whoever names it."""
    with listen(host, port) as listener, socket.create_connection(address := listener.getsockname()[:2]):
        listener.accept()[0].close()  # the end that closes first is left in TIME_WAIT
    return int(address[1])
