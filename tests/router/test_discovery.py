import asyncio
import itertools
from types import SimpleNamespace

import pytest

from baton import BatonError
from baton_router import discovery
from baton_router.discovery import Source, follow, parse_workers
from baton_router.discovery.endpoints import read_slices
from baton_router.workers.connection import Access
from baton_router.workers.fleet import Fleet
from baton_router.workers.link import WorkerLink
from baton_router.workers.pools import Pools


class Directory(Fleet):
    def __init__(self):
        super().__init__(SimpleNamespace(), Access(), 0.1)
        self.seen = asyncio.Queue()

    def set_workers(self, host_names, leaving=()):
        self.seen.put_nowait(host_names)

    async def hears(self, expected):
        while (heard := await self.seen.get()) != expected:
            yield heard


def test_the_list_of_workers():
    assert parse_workers("a:1, dns:pool.local:2,[::1]:3,dns:4,k8s:pool:5,file:/a:6,") == [
        *(Source("fixed", "a", 1), Source("dns", "pool.local", 2), Source("fixed", "::1", 3)),
        *(Source("fixed", "dns", 4), Source("k8s", "pool", 5), Source("file", "/a:6")),
    ]
    for wrong in ("dns:pool:http", "k8s:pool", "file:relative"):
        with pytest.raises(BatonError, match="dns:name:port"):
            parse_workers(wrong)


def test_a_name_is_followed_and_a_failed_lookup_changes_nothing(monkeypatch, caplog):
    answers, last = iter([["127.0.0.2"], OSError("no"), OSError("no")]), ["127.0.0.3", "127.0.0.4"]

    async def resolve(_):
        if isinstance(answer := next(answers, last), OSError):
            raise answer
        return answer

    async def scenario():
        following = asyncio.create_task(follow(parse_workers("dns:pool:1"), directory := Directory()))
        before = [each async for each in directory.hears({"127.0.0.3:1": "pool", "127.0.0.4:1": "pool"})]
        assert [each for each, _ in itertools.groupby(before)] == [{}, {"127.0.0.2:1": "pool"}]
        assert not directory.problems
        following.cancel()

    monkeypatch.setattr(discovery, "resolve", resolve)
    monkeypatch.setattr(discovery, "RESOLVE_SECONDS", 0.01)
    asyncio.run(scenario())
    assert caplog.messages.count("Cannot list pool: no") == 1


def test_a_file_is_followed_and_a_wrong_line_changes_nothing(tmp_path, monkeypatch):
    async def scenario():
        (path := tmp_path / "workers").write_text("a:1\n[::1]:2\n")
        following = asyncio.create_task(follow(parse_workers(f"file:{path}"), directory := Directory()))
        assert not any([each async for each in directory.hears({"a:1": "a", "[::1]:2": "::1"})])
        with path.open("a") as file:
            file.write("b")
        while not directory.problems:
            assert len(await directory.seen.get()) == 2
        assert directory.problems == [f"Cannot list {path}: 'b' is not host:port"]
        following.cancel()

    monkeypatch.setattr(discovery, "RESOLVE_SECONDS", 0.01)
    asyncio.run(scenario())


def test_a_pod_counts_once_whatever_its_slices_say():
    def endpoint(address, **conditions):
        return {"addresses": [address], "conditions": conditions}

    slices = [
        {"addressType": "IPv6", "endpoints": [endpoint("fd00::1")]},
        {"addressType": "IPv4", "endpoints": [endpoint("10.0.0.1"), endpoint("10.0.0.2", terminating=True)]},
        {"addressType": "IPv4", "endpoints": [endpoint("10.0.0.1", terminating=True)]},
        {"addressType": "IPv4", "endpoints": None},
    ]
    assert read_slices(slices, 1) == {("10.0.0.1", 1): False, ("10.0.0.2", 1): True}
    assert read_slices(slices[::3], 1) == {("fd00::1", 1): False}


def one_model():
    fleet = Fleet(Access(), lambda link: None, lambda: pools.refresh())
    pools = Pools("tiny", fleet)
    return fleet, pools


def test_a_worker_that_is_leaving_is_used_only_while_no_other_is_ready(monkeypatch):
    async def scenario():
        (fleet, pools), names = one_model(), {"a:1": "a", "b:1": "b"}
        fleet.set_workers(names)
        for other_is_ready, used in [(True, "b:1"), (False, "a:1")]:
            fleet.links["a:1"].connected, fleet.links["b:1"].connected = True, other_is_ready
            fleet.set_workers(names, leaving={"a:1"})
            assert [worker.address for worker in pools.ready] == [used]

    monkeypatch.setattr(WorkerLink, "run", lambda _: asyncio.sleep(0))
    asyncio.run(scenario())


def test_a_worker_that_is_no_longer_listed_finishes_what_it_has(monkeypatch):
    async def scenario():
        fleet, pools = one_model()
        fleet.set_workers({"a:1": "a", "b:1": "b"})
        busy = fleet.links["a:1"]
        busy.connected, busy._legs[0] = True, object()
        fleet.set_workers({})
        assert (list(fleet.links), pools.ready) == (["a:1"], [])
        busy._legs.clear()
        fleet.set_workers({})
        assert not fleet.links

    monkeypatch.setattr(WorkerLink, "run", lambda _: asyncio.sleep(0))
    asyncio.run(scenario())
