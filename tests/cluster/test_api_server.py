"""Discovery, the Lease and the Deployments' counts against a real API server. No pod runs."""

import asyncio
import itertools

import pytest

from baton_cli.pod.first_counts import set_first_count
from baton_router import kube as kube_module
from baton_router.discovery import endpoints
from baton_router.scaling.deployments import Deployments
from baton_router.scaling.lease import Lease
from baton_router.scaling.snapshot import Decision, Reason
from tests.cluster.support.programs import CHART
from tests.support.fleet import PATIENCE_SECONDS, eventually

SLICES = "discovery.k8s.io/v1", "endpointslices"
NOBODY = {"prefill": [], "decode": []}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def space(control_plane):
    return control_plane.namespace("control")


@pytest.fixture
def name(space):
    """Of a new release."""
    name = f"release-{next(_numbers)}"
    space.helm("install", name, CHART, "--no-hooks", "--set=image.registry=example.com")
    return name


def scale(space, deployment, count):
    space.kubectl("scale", f"deployment/{deployment}", f"--replicas={count}")


def test_the_first_count_is_set_once_and_never_over_someone_elses(space, name):
    prefill, decode = f"{name}-prefill", f"{name}-decode"
    scale(space, decode, 2)
    for deployment in (prefill, decode):
        set_first_count(space.kube, deployment, 3)
    assert (space.replicas(prefill), space.replicas(decode)) == (3, 2)
    scale(space, prefill, 1)
    set_first_count(space.kube, prefill, 3)
    assert space.replicas(prefill) == 1


def test_one_router_leads_until_it_is_silent_or_lets_go(space):
    account, now = space.get("v1", "serviceaccounts", "default")["metadata"], [0]
    owner = {"apiVersion": "v1", "kind": "ServiceAccount", "name": account["name"], "uid": account["uid"]}
    first, second = (Lease(space.kube, "lease", who, 45, clock=lambda: now[0]) for who in ("first", "second"))
    for now[0] in (0, 40, 80):
        assert (first.claim(owner), second.claim(owner)) == (True, False)
    now[0] += 46
    assert second.claim(owner)
    second.record({"by": "second"})
    first.record({"by": "first, which has woken and thinks that it leads"})
    assert (first.claim(owner), first.holder, first.notes) == (False, "second", {"by": "second"})
    second.release()
    assert first.claim(owner)


def test_a_scale_down_removes_the_emptiest_pods(space, name):
    def pods():
        selector = f"app.kubernetes.io/instance={name},app.kubernetes.io/component=decode"
        return [pod["metadata"]["name"] for pod in space.list("v1", "pods", labelSelector=selector)]

    scale(space, f"{name}-decode", 8)
    eventually(lambda: len(pods()) == 8)
    target, emptiest_first = Deployments(space.kube, name, "router", 15, 600), ["one-that-has-gone", *pods()]
    target.look(None)
    target.apply(
        Decision({"prefill": 1, "decode": 4}, Reason.SHRUNK, "why"),
        {"prefill": 1, "decode": 4},
        {"decode": emptiest_first},
    )
    eventually(lambda: len(pods()) == 4)
    assert pods() == emptiest_first[-4:]
    assert "From 8 to 4 workers: why" in space.kubectl("events", "--for", f"deployment/{name}-decode")


def test_a_change_by_hand_wins_a_race_and_its_hold_outlasts_the_leader(space, name):
    first, second = (Deployments(space.kube, name, who, 15, 600) for who in ("first", "second"))
    first.look(None)
    first.apply(Decision({"prefill": 2, "decode": 1}, Reason.GROWN, "why"), {"prefill": 2, "decode": 1}, NOBODY)
    assert first.look(None).hold_seconds == 0
    scale(space, f"{name}-prefill", 0)
    first.apply(Decision({"prefill": 3, "decode": 1}, Reason.GROWN, "why"), {"prefill": 3, "decode": 1}, NOBODY)
    standing = first.look(None)
    assert (standing.counts, round(standing.hold_seconds)) == ({"prefill": 0, "decode": 1}, 600)
    first.apply(Decision(standing.counts, Reason.MANUAL, "why"), standing.counts, NOBODY)
    assert (second.look(None).is_leader, second.wanted["prefill"], second.wanted["leader"]) == (False, 0, "first")
    first.close()
    assert round(second.look(None).hold_seconds) == 600


def test_a_pool_over_pods_is_scaled_by_whole_workers_and_needs_no_prefill_pool(space):
    values = "prefill.enabled=false,decode.nnodes=2,decode.tensorParallelSize=2,autoscaler.enabled=true"
    space.helm("install", "wide", CHART, f"--set=image.registry=example.com,autoscaler.gpuBudget=8,{values}")

    def pods():
        return space.get("apps/v1", "statefulsets", "wide-decode-x2")["spec"]["replicas"]

    target = Deployments(space.kube, "wide", "router", 15, 600, {"decode": 2})
    assert (pods(), target.look(None).counts, pods()) == (1, {"prefill": 0, "decode": 1}, 2)
    for count, reason in [(3, Reason.GROWN), (2, Reason.SHRUNK), (2, Reason.CAPPED)]:
        counts = {"prefill": 0, "decode": count}
        target.apply(Decision(counts, reason, "why"), counts, NOBODY)
        assert (pods(), target.look(None).hold_seconds) == (2 * count, 0)
    assert "From 3 to 2 workers: why" in space.kubectl("events", "--for", "statefulset/wide-decode-x2")


def test_discovery_follows_slices_through_watches_that_end_or_have_expired(space, monkeypatch):
    kube, listings = space.plane.connect(space.name), []

    def sometimes_stale(*args, **query):
        listings.append(listing := space.kube.call(*args, **query))
        return listing | {"metadata": {"resourceVersion": "1"}} if len(listings) % 2 else listing

    monkeypatch.setattr(kube, "call", sometimes_stale)
    monkeypatch.setattr(kube_module, "_WATCH_SECONDS", 1)
    monkeypatch.setattr(endpoints, "RETRY_SECONDS", 0.05)

    def put(name, *points):
        metadata = {"name": name, "labels": {"kubernetes.io/service-name": "pool"}}
        body = {"metadata": metadata, "addressType": "IPv4", "endpoints": list(points) or None}
        space.create(*SLICES, body)

    async def scenario():
        heard = asyncio.Queue()

        async def hear(expected):
            while expected != (str(news) if isinstance(news := await heard.get(), Exception) else news):
                pass

        watch = asyncio.create_task(endpoints.watch_service(kube, "pool", 7, heard.put_nowait))
        await hear("there is no such Service")
        put("empty")
        await hear({})
        put("a", {"addresses": ["10.0.0.1"], "conditions": {"ready": False}})
        put("b", {"addresses": ["10.0.0.2"], "conditions": {"terminating": True}})
        await hear({("10.0.0.1", 7): False, ("10.0.0.2", 7): True})
        while len(listings) < 5:
            assert await heard.get() == {("10.0.0.1", 7): False, ("10.0.0.2", 7): True}
        space.kube.call("DELETE", space.kube.path(*SLICES, "b"))
        await hear({("10.0.0.1", 7): False})
        watch.cancel()

    asyncio.run(asyncio.wait_for(scenario(), PATIENCE_SECONDS))
