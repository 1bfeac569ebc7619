"""One release, from its install to an outage of the API server. Each test goes on from where the last one left it."""

import json
import math
import re
import shutil
import signal
import subprocess
from collections import Counter

import pytest

from baton import SamplingParams
from baton.core.host.machine import cache_folder
from tests.cluster.support.container import send_signal
from tests.cluster.support.image import USER_ID
from tests.cluster.support.kubelet import Kubelet
from tests.cluster.support.programs import CHART, PATH, find, render
from tests.cluster.support.prometheus import prometheus, query
from tests.cluster.support.release import NAME, Release, patiently
from tests.support.fleet import PATIENCE_SECONDS, scrape
from tests.support.tiny import random_tokens

FAILING = "baton_control_failing discovery"
MODEL_NAME = 'a "tiny" model: $(HOME) $$ {{ . }}'
VALUES = {
    "image": {"registry": "registry.example.com"},
    "model": "/cache/tiny",
    "servedModelName": MODEL_NAME,
    "cache": {"existingClaim": "cache"},
    "workers": {"flags": {"dtype": "float32", "threads": 1, "max-model-len": 2048, "num-gpu-blocks-override": 2048}},
    "router": {"flags": {"min-handoff-tokens": 0, "log-format": "json"}},
    "targets": {"ttft": 2.5, "tpot": 0.1},
}
SCALE_DOWN_DELAY = 16
AUTOSCALER = {"enabled": True, "gpuBudget": 4, "periodSeconds": 1, "scaleDownDelaySeconds": SCALE_DOWN_DELAY}
PROMPT_HEAVY = {"prompt": random_tokens(600, seed=1), "max_tokens": 2}
OUTPUT_HEAVY = {"prompt": random_tokens(20, seed=2), "max_tokens": 1200}
STEADY = OUTPUT_HEAVY | {"max_tokens": 30}
STREAM = {"prompt": random_tokens(100, seed=3), "max_tokens": 150}


@pytest.fixture(scope="module")
def installed(control_plane, network, tiny_model, tiny_llm, tmp_path_factory):
    kubelet = Kubelet(control_plane.namespace("serving"), network, tmp_path_factory.mktemp("kubelet"))
    cache = kubelet.claim("cache")
    shutil.copytree(tiny_model, cache / "tiny")
    # All but the smallest kernel come compiled, by `tiny_llm`, since the rest would take half a minute.
    left_out = shutil.ignore_patterns("norm.*", "*.tmp.*")  # another test may be writing a kernel
    shutil.copytree(cache_folder("kernels"), cache / ".cache/baton/kernels", ignore=left_out)
    subprocess.run(["chown", "-R", str(USER_ID), cache], check=True)
    try:
        release = Release(kubelet)
        release.install(VALUES)
        release.wait_for(1, 1)
        yield release
    finally:
        kubelet.stop()


@pytest.fixture
def release(installed):
    yield installed
    installed.print_logs()
    installed.check_that_all_is_well()


@pytest.fixture(scope="module")
def right_answer(tiny_llm):
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=STREAM["max_tokens"])
    return tiny_llm.generate(STREAM["prompt"], params, use_tqdm=False)[0].outputs[0].text


def decisions(release):
    totals = sum(
        (scrape(f"http://{address}:8000/metrics") for address in release.kubelet.services[f"{NAME}-router"]), Counter()
    )
    prefix = "baton_autoscaler_decisions_total "
    return Counter({name.removeprefix(prefix): count for name, count in totals.items() if name.startswith(prefix)})


def wanted(release):
    return release.client().get("/fleet")["wanted"] or {}


def roles(release):
    present = Counter(each["role"] for each in release.client().get("/fleet")["workers"] if each["ready"])
    return present["prefill"], present["decode"]


def test_the_request_in_the_notes_is_handed_off_and_answered(release):
    export, *curl = (line for line in release.notes.splitlines() if line.lstrip().startswith(("export", "curl", "-")))
    # No kubelet is there to forward a port.
    script = "\n".join([export, *curl]).replace("127.0.0.1", release.kubelet.running("router")[0].address)
    env = release.space.plane.env | {"PATH": PATH}
    patiently(lambda: release.kubelet.services.get(f"{NAME}-kvstore"))
    answer = json.loads(subprocess.check_output(["bash", "-c", script], env=env))
    assert (answer["model"], answer["choices"][0]["message"]["role"]) == (MODEL_NAME, "assistant")
    patiently(lambda: any(each["prompt_tokens_loaded"] for each in release.client().get("/fleet")["workers"]))


def test_helm_test_passes(release):
    assert "Succeeded" in release.space.helm("test", NAME)
    assert "answered, with 2 workers ready" in release.logs()


def test_a_nameless_user_on_a_read_only_root_compiles_kernels_into_the_cache(release):
    compiled = list(release.kubelet.claim("cache").rglob("norm.*.nbc"))
    assert {path.stat().st_uid for path in compiled} == {USER_ID}


def test_as_process_1_a_service_stops_at_sigterm_before_it_has_started(release):
    load = "lambda *_: (print('loading', flush=True), time.sleep(600))"
    code = f"import time; from baton_cli import main; main.parse = {load}; main.main()"
    container = release.kubelet.running("router")[0].container
    process = container.exec(["python", "-c", code, "router"])
    patiently(lambda: "loading\n" in container.log.read_text())
    send_signal(process, signal.SIGTERM)
    assert process.wait(PATIENCE_SECONDS) == 128 + signal.SIGTERM


def test_with_no_gpu_to_spare_the_last_worker_stands_in_during_a_rollout(release):
    release.kubelet.worker_slots = 2
    (prefill,), (decode,) = release.kubelet.running("prefill"), release.kubelet.running("decode")
    short = STREAM | {"max_tokens": 8}
    with release.load(2, short) as answers:
        release.upgrade({"workers": {"flags": {"max-num-seqs": 128}}})
        prefill.join()
        served = len(answers)
        decode.join()
        assert len(answers) > served
        release.wait_for(1, 1)
    assert len(set(answers)) == 1
    release.kubelet.worker_slots = math.inf


@pytest.mark.full
def test_scaling_an_upgrade_and_a_rollback_lose_no_request(release, right_answer):
    secrets, kubelet = release.secrets(), release.kubelet

    def replaced_by(change):
        old = [pod for component in ("prefill", "decode", "router") for pod in kubelet.running(component)]
        change()
        patiently(lambda: all(pod.deleted.is_set() for pod in old))
        release.wait_for(1, 2)

    with release.load(3, STREAM) as answers:
        release.scale(prefill=2)
        release.wait_for(2, 1)
        release.scale(prefill=1, decode=2)
        release.wait_for(1, 2)
        changes = {"workers": {"flags": {"max-num-seqs": 64}}, "targets": {"ttft": 5}, "prefill": {"replicas": 3}}
        replaced_by(lambda: release.upgrade(changes))
        replaced_by(lambda: release.space.helm("rollback", NAME))
    assert set(answers) == {right_answer}
    assert '"cause": "drain"' in release.logs()
    assert '"cause": "crash"' not in release.logs()
    assert release.secrets() == secrets


@pytest.mark.full
def test_steady_load_changes_nothing_and_every_dashboard_query_has_data(release, tmp_path):
    monitor = find(render({"monitoring": {"podMonitor": True}}, "--namespace", release.space.name), "PodMonitor")
    boards = [json.loads(path.read_text()) for path in CHART.glob("files/dashboards/*.json")]
    queries = [target["expr"] for board in boards for panel in board["panels"] for target in panel.get("targets", ())]
    assert len(queries) > 30
    with release.load(12, STEADY, finish=False):
        release.upgrade({"autoscaler": AUTOSCALER})
        release.wait_for(1, 2)
        before = decisions(release)
        with prometheus(tmp_path, monitor, release.space.list("v1", "pods")) as targets:
            patiently(lambda: (decisions(release) - before).total() > SCALE_DOWN_DELAY + 3)
            patiently(lambda: query("count(count_over_time(up[1m]) > 4)") == [targets])
            assert query("sum(up)") == [targets] == [6]
            job = f"{release.space.name}/{NAME}"
            filled = [each.replace("$job", job).replace("$model", ".+") for each in queries]
            assert not [each for each in filled if not query(each.replace("$__rate_interval", "1m"))]
            alerts = (CHART / "files/alerts.yaml").read_text()
            assert not [name for name in set(re.findall(r"baton_\w+", alerts)) if not query(name)]
        assert (release.counts(), release.events()) == ((1, 2), [])
        assert wanted(release)["reason"] == "steady"


@pytest.mark.full
def test_prompt_heavy_load_moves_the_ratio_toward_prefill(release):
    with release.load(6, PROMPT_HEAVY):
        patiently(lambda: roles(release) == (3, 1))
        patiently(lambda: all((each["wanted"] or {}).get("reason") == "capped" for each in release.fleets()))
        assert all(each["wanted"]["roles"] == {"prefill": 3, "decode": 1} for each in release.fleets())
        assert release.counts() == (2, 2)  # one pod was started, and one changed its role
    assert {"AutoscalerGrown", "AutoscalerCapped"} <= {event["reason"] for event in release.events()}


@pytest.mark.full
def test_the_leader_is_killed_and_the_next_moves_the_ratio_back_for_output_heavy_load(release):
    leader = wanted(release)["leader"]
    (pod,) = [pod for pod in release.kubelet.running("router") if pod.name == leader]
    release.space.kubectl("delete", "pod", leader, "--force", "--grace-period=0")  # at which the kubelet sends SIGKILL
    pod.join()
    assert pod.process.returncode != 0
    patiently(lambda: pod.address not in release.kubelet.services[f"{NAME}-router"])
    earlier = len(release.events())
    with release.load(32, OUTPUT_HEAVY, finish=False):
        patiently(lambda: roles(release) == (1, 3))
        assert release.counts() == (2, 2)
        events = release.events()[earlier:]
        assert leader not in {event["source"]["host"] for event in events}
        assert "AutoscalerMoved" in {event["reason"] for event in events}
        assert decisions(release)["moved"]

        release.scale(prefill=1, decode=1)
        patiently(lambda: decisions(release)["manual"] > 4)
        assert release.counts() == (1, 1)
        assert release.events()[-1]["reason"] == "AutoscalerManual"
        release.wait_for(1, 1)
        patiently(lambda: roles(release) == (1, 1))


@pytest.mark.full
def test_without_the_api_server_or_its_rights_a_router_serves_on_and_says_so(release):
    plane = release.space.plane
    binding = release.space.get("rbac.authorization.k8s.io/v1", "rolebindings", f"{NAME}-router")

    def both_parts_say(text):
        return lambda: all([text in problem for problem in each["problems"]] == [True] * 2 for each in release.fleets())

    with release.load(1, STEADY) as answers:
        release.space.kubectl("delete", "rolebinding", f"{NAME}-router")
        plane.stop("kube-apiserver")
        try:
            patiently(both_parts_say("the API server does not answer"))
            served = len(answers)
            patiently(lambda: len(answers) > served)
        finally:
            plane.start_api_server()
        patiently(both_parts_say("check the Role and the RoleBinding"))
        assert scrape(f"http://{release.kubelet.running('router')[0].address}:8000/metrics")[FAILING] == 1
        release.space.create("rbac.authorization.k8s.io/v1", "rolebindings", binding | {"metadata": {"name": "again"}})
        patiently(lambda: not any(each["problems"] for each in release.fleets()))
    assert "Cannot list baton-workers" in release.logs()
    patiently(lambda: wanted(release)["reason"] == "manual")
    assert release.counts() == (1, 1)
