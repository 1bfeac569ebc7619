"""Where the workers are: at fixed addresses, behind DNS names or Kubernetes Services, or listed in files."""

import asyncio
import socket
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Protocol

from baton.core.errors import BatonError
from baton.core.host.network import Address, join_address, split_address
from baton_router.discovery.endpoints import watch_service
from baton_router.kube import Kube

RESOLVE_SECONDS = 3.0
_READ_SECONDS = 0.5
_FORMS = "host:port, dns:name:port, k8s:service:port or file:/path"


@dataclass(frozen=True)
class Source:
    kind: Literal["fixed", "dns", "k8s", "file"]
    name: str
    port: int = 0


class Directory(Protocol):
    def set_workers(self, host_names: Mapping[str, str], leaving: Collection[str] = ()) -> None: ...

    def report(self, part: str, subject: str, problem: str | None) -> None: ...


def parse_workers(workers: str) -> list[Source]:
    return [_parse_source(item.strip()) for item in workers.strip(", ").split(",")]


def _parse_source(item: str) -> Source:
    prefix, _, rest = item.partition(":")
    if address := split_address(item):
        return Source("fixed", *address)
    if prefix in ("dns", "k8s") and (address := split_address(rest)):
        return Source("dns" if prefix == "dns" else "k8s", *address)
    if prefix == "file" and rest.startswith("/"):
        return Source("file", rest)
    raise BatonError(f"--workers takes {_FORMS}, with commas between them, not {item!r}.")


async def follow(sources: list[Source], directory: Directory, kube: Kube | None = None) -> None:
    """Keeps `directory` up to date. A source that fails keeps its workers: one that has really gone is not ready."""
    found: dict[Source, Mapping[Address, bool]] = {}
    changed = asyncio.Event()

    def take(source: Source, result: Mapping[Address, bool] | Exception) -> None:
        """With each address, whether its worker is on its way out."""
        failed = isinstance(result, Exception)
        directory.report("discovery", source.name, f"Cannot list {source.name}: {result}" if failed else None)
        if not isinstance(result, Exception):
            found[source] = result
            changed.set()

    async def poll(source: Source) -> None:
        while True:
            try:
                take(source, dict.fromkeys(await _look_up(source), False))
            except (OSError, ValueError) as error:
                take(source, error)
            await asyncio.sleep(RESOLVE_SECONDS if source.kind == "dns" else _READ_SECONDS)

    async with asyncio.TaskGroup() as group:
        for source in sources:
            if source.kind == "fixed":
                found[source] = {(source.name, source.port): False}
            elif source.kind == "k8s" and kube:
                group.create_task(watch_service(kube, source.name, source.port, partial(take, source)))
            else:
                group.create_task(poll(source))
        while True:
            changed.clear()
            directory.set_workers(*_merge(found))
            # Also with no change, so that a worker that was left to finish its requests is dropped.
            with suppress(TimeoutError):
                async with asyncio.timeout(RESOLVE_SECONDS):
                    await changed.wait()


def _merge(found: Mapping[Source, Mapping[Address, bool]]) -> tuple[dict[str, str], set[str]]:
    """Each address with the host name that its certificate must bear, and those that are leaving."""
    host_names, leaving = {}, set()
    for source, addresses in found.items():
        for (host, port), is_leaving in addresses.items():
            host_names[address := join_address(host, port)] = host if source.kind == "file" else source.name
            if is_leaving:
                leaving.add(address)
    return host_names, leaving


async def _look_up(source: Source) -> list[Address]:
    if source.kind == "dns":
        return [(host, source.port) for host in await resolve(source.name)]
    addresses = {word: split_address(word) for word in (await asyncio.to_thread(Path(source.name).read_text)).split()}
    if wrong := [word for word, address in addresses.items() if not address]:
        raise ValueError(f"{wrong[0]!r:.80} is not host:port")
    return list(filter(None, addresses.values()))


async def resolve(name: str) -> list[str]:
    answers = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    # One family only, or a worker with two addresses would count twice.
    family = min(answer[0] for answer in answers)
    return sorted({str(answer[4][0]) for answer in answers if answer[0] == family})
