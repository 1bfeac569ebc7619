"""Two real routers in front of scripted workers that read real adapters."""

import json
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from random import Random

import pytest
from safetensors.torch import load_file

from baton.config.engine import EngineConfig
from baton.core.request import Adapter
from baton.engine.adapters.library import AdapterLibrary
from baton.rpc import worker_pb2 as pb
from baton.rpc.adapter_changes import Change, merged
from baton_router.placement.policy import place
from baton_router.placement.snapshot import Demand, Policy, Worker
from tests.support.adapters import save_adapter
from tests.support.fleet import Router, eventually, start_router
from tests.support.scripted import ScriptedWorker, scripted_workers

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
MESSAGES = [{"role": "user", "content": "a"}]


@dataclass
class Rig:
    router: Router
    other: Router
    loader: ScriptedWorker
    fixed: ScriptedWorker
    """It has --lora-modules, and no --lora-dir."""
    plain: ScriptedWorker

    def post(self, path, **body):
        with closing(self.router.send(path, body)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def ask(self, name, router=None):
        """Eight prompts, so that every worker that could be given one is."""
        body = {"model": name, "prompt": [[20 + index] for index in range(8)], "max_tokens": 1}
        return (router or self.router).call("/v1/completions", body)[0]


def parents(router):
    return {each["id"]: each["parent"] for each in router.call("/v1/models")[1]["data"]}


@pytest.fixture(scope="module")
def shared(tiny_checkpoint, tmp_path_factory):
    root, base = tmp_path_factory.mktemp("adapters"), tiny_checkpoint.folder
    for seed, (name, rank) in enumerate({"first": 8, "second": 8, "wide": 32}.items()):
        save_adapter(base, root / name, seed, r=rank)
    shapes = {key.removesuffix(".weight"): each.shape for key, each in load_file(base / "model.safetensors").items()}

    def library(**settings):
        config = EngineConfig(enable_lora=True, lora_modules=(f"first={root / 'first'}",), **settings)
        return AdapterLibrary(tiny_checkpoint.given, config, shapes, {})

    with ExitStack() as stack:
        workers = []
        for name, adapters in {"loader": library(lora_dir=str(root)), "fixed": library(), "plain": None}.items():
            workers += stack.enter_context(scripted_workers(tiny_checkpoint, 1, adapters=adapters))
            workers[-1].hello.id, workers[-1].hello.model = name, "tiny"
        addresses, flags = [each.address for each in workers], ["--served-model-name", "tiny"]
        routers = [stack.enter_context(start_router(base, *addresses, flags=flags)) for _ in range(2)]
        eventually(lambda: all(each.log.count("joined") == 3 for each in routers))
        yield Rig(*routers, *workers)


@pytest.fixture
def rig(shared):
    for worker in (shared.loader, shared.fixed, shared.plain):
        worker.submits = []
    yield shared
    assert "Traceback" not in shared.router.log + shared.other.log


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 2}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 2, "use_beam_search": True}),
        ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 2}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 2}),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 2}),
    ],
)
def test_every_api_takes_an_adapter_as_its_model(rig, path, body):
    for name, adapter in ("first", rig.fixed.adapters.listed["first"]), ("tiny", None):
        rig.loader.submits = rig.fixed.submits = rig.plain.submits = submits = []
        assert rig.router.call(path, body | {"model": name})[1]["model"] == name
        assert {each.adapter for each in submits} == {adapter}
        assert rig.router.call("/tokenize", {"model": name, "prompt": "a"})[1]["count"] == 2


def test_every_router_sees_a_load_and_an_unload_and_a_restarted_worker_learns_of_them(rig):
    assert rig.post(LOAD, lora_name="new", lora_path="second") == (
        200,
        "Success: LoRA adapter 'new' added successfully.",
    )
    eventually(lambda: parents(rig.other) == {"tiny": None, "first": "tiny", "new": "tiny"})
    assert (rig.ask("new"), rig.ask("new", rig.other)) == (200, 200)
    assert ({each.adapter.path for each in rig.loader.submits}, rig.fixed.submits) == ({"second"}, [])

    def restart():
        rig.loader.hello.ClearField("adapter_changes")
        rig.loader.crash()

    rig.loader.call(restart)
    eventually(lambda: all(each.log.count("'loader' joined") == 2 for each in (rig.router, rig.other)))
    eventually(lambda: rig.loader.hello.adapter_changes.changes)
    assert (rig.ask("new"), rig.ask("first"), rig.plain.submits) == (200, 200, [])

    assert rig.post(LOAD, lora_name="new", lora_path="first", load_inplace=True)[0] == 200
    rig.loader.submits = rig.fixed.submits = submits = []
    assert (rig.ask("new"), {each.adapter.path for each in submits}) == (200, {"first"})
    assert [rig.post(UNLOAD, lora_name=name)[0] for name in ("new", "first", "new", "tiny")] == [200, 200, 404, 400]
    eventually(lambda: parents(rig.other) == {"tiny": None})
    assert (rig.ask("new"), rig.ask("first", rig.other)) == (404, 404)
    assert rig.post(LOAD, lora_name="first", lora_path="first")[0] == 200


@pytest.mark.parametrize(
    ("name", "path", "cause"),
    [
        ("new", "wide", "--max-lora-rank"),
        ("new", "..", "no folder within --lora-dir"),
        ("new", "a\0b", "no folder within --lora-dir"),
        ("a\nb", "second", "printable"),
        ("tiny", "second", "is a model"),
        ("first", "second", "load_inplace"),
        ("new", None, "lora_path"),
    ],
)
def test_a_load_that_is_refused_names_the_cause_and_lists_nothing(rig, name, path, cause):
    status, body = rig.post(LOAD, lora_name=name, lora_path=path)
    assert (status, cause in json.loads(body)["error"]["message"]) == (400, True)
    assert list(parents(rig.router)) == ["tiny", "first"]


def test_with_no_worker_that_has_a_lora_dir_nothing_is_loaded_or_unloaded(rig):
    rig.loader.step_seconds = 10**6
    eventually(lambda: not rig.router.workers()["loader"]["ready"])
    answers = [rig.post(LOAD, lora_name="new", lora_path="second"), rig.post(UNLOAD, lora_name="first")]
    rig.loader.step_seconds = 0
    eventually(lambda: rig.router.workers()["loader"]["ready"])
    assert [(status, "--lora-dir" in body) for status, body in answers] == [(400, True)] * 2


def test_placement_prefers_a_worker_with_the_adapter_on_its_device_unless_that_is_far_busier():
    cold, warm = (
        Worker(address=name, max_len=999, max_num_seqs=64, free_blocks=999, loads_adapters=True) for name in "ab"
    )
    warm.adapters, warm.given = ["digest"], 5
    demand = Demand(keys=[], length=9, total_len=300, is_first_leg=True, adapter=Adapter("name", "digest", "path"))

    def chosen(demand):
        return place([cold, warm], demand, Policy(), Random(0)).worker

    assert (chosen(demand), chosen(replace(demand, adapter=None))) == (warm, cold)
    warm.load = 8
    assert chosen(demand) is cold


def test_peers_agree_on_the_changes_in_whatever_order_they_hear_of_them():
    random = Random(0)
    changes = [
        Change(
            adapter=pb.Adapter(name=f"{random.randrange(2500)}"), time=random.randrange(99), is_unloaded=index % 9 > 0
        )
        for index in range(4000)
    ]
    first, second = pb.AdapterChanges(changes=changes[:2000]), pb.AdapterChanges(changes=changes[2000:])
    both = merged(first, second)
    assert both == merged(second, first) == merged(both, both)
    assert sum(change.is_unloaded for change in both.changes) == 1024
