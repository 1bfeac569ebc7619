"""What `--kv` says. No error repeats any of it, since it may hold a password."""

import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar
from urllib.parse import parse_qsl, unquote

from baton.core.errors import BatonError
from baton.core.host.network import Address, split_address

KVSTORE_PORT = 9400
SIZE_UNITS = "bytes, KiB, MiB, GiB or TiB"

_UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
# Not urlsplit, which allows one host only. A password runs to the last @, so it may hold / ? # and @ as they are.
_URL = re.compile(r"\w+://(?:(?P<user>[^:@/]*):(?P<password>.*)@)?(?P<hosts>[^/?]*)(?P<path>[^?]*)\??(?P<query>.*)")
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_FORMS = {
    "baton": "baton://[:SECRET@]HOST[:PORT][,HOST[:PORT]...]",
    "redis": "redis://[[USER]:PASSWORD@]HOST[:PORT][/DB][?ttl=SECONDS]",
    "rediss": "rediss://[[USER]:PASSWORD@]HOST[:PORT][/DB][?ttl=SECONDS&ssl_ca_certs=FILE&ssl_certfile=FILE&ssl_keyfile=FILE]",
    "lmcache": "lmcache://HOST[:PORT]",
    "file": f"file:///ABSOLUTE/PATH[?max_size=4GiB], with the size in {SIZE_UNITS}",
}


@dataclass(frozen=True)
class FileUrl:
    folder: Path
    max_bytes: int


@dataclass(frozen=True)
class KVStoreUrl:
    addresses: list[Address]
    secret: str = field(repr=False)


@dataclass(frozen=True)
class RedisUrl:
    address: Address
    user: str
    password: str = field(repr=False)
    db: int
    ttl_seconds: int
    tls_files: dict[str, str] | None
    """None without TLS."""


@dataclass(frozen=True)
class LMCacheUrl:
    NEEDS: ClassVar = "lmcache:// needs the extra baton-serve[lmcache]; from a clone, run `pip install '.[lmcache]'`"
    address: Address


StoreUrl = FileUrl | KVStoreUrl | RedisUrl | LMCacheUrl


def parse_size(text: str) -> int | None:
    match = re.fullmatch(r"([1-9]\d{0,17})(|[KMGT]iB)", text)
    return int(match[1]) * _UNITS[match[2]] if match else None


def parse_store_url(url: str) -> StoreUrl:
    scheme = url.partition("://")[0]
    if scheme not in _FORMS:
        raise BatonError("--kv must begin with baton://, redis://, rediss://, lmcache:// or file:///.")
    if not (match := _URL.fullmatch(url)):
        raise _wrong_form(scheme)
    options = dict(parse_qsl(match["query"], keep_blank_values=True))
    parsed = _parse(scheme, {name: unquote(part or "") for name, part in match.groupdict().items()}, options)
    if options or not parsed:
        raise _wrong_form(scheme)
    if scheme == "lmcache" and not find_spec("lmcache"):
        raise BatonError(f"{LMCacheUrl.NEEDS}.")
    return parsed


def _parse(scheme: str, parts: dict[str, str], options: dict[str, str]) -> StoreUrl | None:
    """It takes the options that it knows out of `options`."""
    user, password, hosts, path = parts["user"], parts["password"], parts["hosts"], parts["path"]
    if scheme == "file":
        size = parse_size(options.pop("max_size", "1GiB"))
        is_local = path and "\0" not in path and not (user or password or hosts)
        return FileUrl(Path(path), size) if size and is_local else None
    path = path.removeprefix("/")
    if scheme == "baton":
        addresses = [split_address(host, KVSTORE_PORT) for host in hosts.split(",")]
        return KVStoreUrl([*filter(None, addresses)], password) if all(addresses) and not (user or path) else None
    if scheme == "lmcache":
        address = split_address(hosts, 5555)
        return LMCacheUrl(address) if address and not (user or password or path) else None
    address, db, ttl = split_address(hosts, 6379), path or "0", options.pop("ttl", "3600")
    if not (address and re.fullmatch(r"\d{1,9}", db) and re.fullmatch(r"[1-9]\d{0,8}", ttl)):
        return None
    tls_files = {name: options.pop(name) for name in _TLS_FILES if name in options} if scheme == "rediss" else None
    return RedisUrl(address, user, password, int(db), int(ttl), tls_files)


def _wrong_form(scheme: str) -> BatonError:
    return BatonError(f"--kv must have the form {_FORMS[scheme]}.")
