"""Changes to a release under load, in the images that the Dockerfile builds. Each goes on from the one before."""

import math
import shutil
import signal
import subprocess
from collections import Counter
from contextlib import ExitStack, contextmanager

import pytest

from baton import LLM, SamplingParams
from tests.cluster.support.container import send_signal, writable_folder
from tests.cluster.support.image import Image
from tests.cluster.support.kubelet import Kubelet
from tests.cluster.support.programs import ROOT, template
from tests.cluster.support.release import NAME, Release, patiently
from tests.images.build import NAMES, POD_CACHE, build, mounted
from tests.support.adapters import save_adapter
from tests.support.command import run_command
from tests.support.encoders import save_encoder
from tests.support.tiny import random_tokens, save_tiny_model

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]  # a first run builds the images

LAST_RELEASE = "7d13a40"
FLAGS = {"dtype": "float32", "threads": 1, "max-model-len": 2048, "num-gpu-blocks-override": 512}
VALUES = {
    "image": {"registry": "registry.example.com"},
    "servedModelName": "chat",
    "cache": {"existingClaim": "cache"},
    "workers": {"flags": FLAGS},
    "router": {"flags": {"min-handoff-tokens": 0, "log-format": "json"}},
}
STREAM = {"model": "chat", "prompt": random_tokens(100, seed=3), "max_tokens": 300}


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    """The first two have one tokenizer and different weights."""
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(tiny_model, folder / "first")
    save_tiny_model(folder / "second", seed=1)
    save_encoder(folder / "embedder")
    save_encoder(folder / "reranker", "BertForSequenceClassification")
    save_adapter(folder / "second", folder / "adapter")
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder


@pytest.fixture(scope="module")
def right(models):
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=STREAM["max_tokens"])
    answers = {
        name: LLM(models / name, dtype="float32").generate(STREAM["prompt"], params, use_tqdm=False)[0].outputs[0].text
        for name in ("first", "second")
    }
    assert answers["first"][:20] != answers["second"][:20]
    return answers


@pytest.fixture(scope="module")
def old_sources(tmp_path_factory):
    folder = writable_folder(tmp_path_factory.mktemp("release"))
    archive = subprocess.check_output(["git", "archive", LAST_RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    return folder


@pytest.fixture(scope="module")
def images(network):
    with network.outside():
        build()
    with ExitStack() as stack:
        yield {name: Image.built(*stack.enter_context(mounted(name))) for name in NAMES}


@pytest.fixture(scope="module")
def new_release(images, control_plane, network, models, old_sources, tmp_path_factory):
    def pull(reference):
        name, _, tag = reference.rpartition("/baton-")[2].partition(":")
        return images[name].with_sources(old_sources) if tag == LAST_RELEASE else images[name]

    @contextmanager
    def new_release(namespace):
        kubelet = Kubelet(control_plane.namespace(namespace), network, tmp_path_factory.mktemp("kubelet"), pull)
        claims = writable_folder(kubelet.folder / "claims")
        (claims / "models").symlink_to(models)
        (claims / "cache").symlink_to(writable_folder(POD_CACHE))
        try:
            yield Release(kubelet)
        finally:
            kubelet.stop()

    return new_release


@contextmanager
def watched(release):
    try:
        yield release
        release.check_that_all_is_well()
    finally:
        release.print_logs()


def replace_all(release, change, *counts):
    old = [pod for component in ("prefill", "decode") for pod in release.kubelet.running(component)]
    change()
    patiently(lambda: not any(pod.is_alive() for pod in old))
    release.settle(*counts)


def workers(release):
    return {each["id"]: each for each in release.client().get("/fleet")["workers"]}


def pipe_to_kubectl(release, plan, verb, *settings):
    values = VALUES | {"gitops": True, "existingSecret": f"{NAME}-keys", "weights": {"existingClaim": "models"}}
    changes = ",".join(["model=/models/first", "device=cpu", "router.replicas=1", *settings])
    manifests = template(values, "--namespace", release.space.name, "--values", plan, "--set", changes)
    return release.space.kubectl(verb, "-f", "-", stdin=manifests)


class TestUpgrades:
    @pytest.fixture(scope="class")
    @staticmethod
    def installed(new_release, old_sources):
        mount = {"name": "models", "mountPath": "/old-models", "readOnly": True}
        values = VALUES | {"model": "/old-models/first", "image": VALUES["image"] | {"tag": LAST_RELEASE}}
        values |= {"extraVolumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}]}
        with new_release("upgrades") as release:
            release.kubelet.worker_slots = 2
            release.install(values | {"extraVolumeMounts": [mount]}, old_sources / "helm/baton")
            yield release

    @pytest.fixture
    def release(self, installed):
        with watched(installed):
            yield installed

    def test_an_upgrade_from_the_last_release_loses_no_stream(self, release, right):
        release.wait_for(1, 1)
        secrets = release.secrets()
        assert "model" not in next(iter(workers(release).values()))  # these are the old routers indeed
        with release.load(2, STREAM) as answers:
            replace_all(release, lambda: release.upgrade({"image": {"tag": "next"}}), 1, 1)
        assert set(answers) == {right["first"]}
        assert release.secrets() == secrets
        assert "Succeeded" in release.space.helm("test", NAME)

    def test_a_change_of_model_loses_no_stream_and_mixes_none(self, release, right):
        values = {"model": "/models/second", "weights": {"existingClaim": "models"}}
        with release.load(3, STREAM) as answers:
            patiently(lambda: answers)
            replace_all(release, lambda: release.upgrade(values), 1, 1)
            patiently(lambda: right["second"] in answers)
        assert set(answers) == set(right.values())

    def test_counts_move_into_the_values_and_follow_them(self, release, right):
        with release.load(2, STREAM) as answers:
            # The hook owned the counts until now, so Helm must be told once to take them.
            release.upgrade(
                {"gitops": True, "prefill": {"replicas": 0}, "decode": {"replicas": 2}}, "--force-conflicts"
            )
            release.wait_for(0, 2)
            release.upgrade({"prefill": {"replicas": 1}, "decode": {"replicas": 1}})
            release.wait_for(1, 1)
        assert set(answers) == {right["second"]}

    def test_further_models_and_an_adapter_join_and_one_model_is_autoscaled(self, release, right):
        release.kubelet.worker_slots = math.inf
        models = {name: {"model": f"/models/{name}", "servedModelName": name} for name in ("embedder", "reranker")}
        models["embedder"] |= {"autoscaler": {"enabled": True, "gpuBudget": 2}, "decode": {"minReplicas": 2}}
        flags = {"enable-lora": True, "lora-modules": ["tuned=/adapters/adapter"]}
        values = {"models": models, "adapters": {"existingClaim": "models"}, "workers": {"flags": flags}}
        with release.load(2, STREAM) as answers:
            replace_all(release, lambda: release.upgrade(values | {"autoscaler": {"periodSeconds": 2}}), 1, 4)
        assert set(answers) == {right["second"]}
        assert Counter(each["model"] for each in workers(release).values()) == {"chat": 2, "embedder": 2, "reranker": 1}
        assert {event["involvedObject"]["name"] for event in release.events()} == {f"{NAME}-embedder-decode"}
        router = release.kubelet.running("router")[0]
        assert (
            router.container.exec(["python", "-m", "baton_cli.pod.smoke", f"http://{router.address}:8000"]).wait() == 0
        )
        assert "chat, embedder, reranker answered" in router.log
        tuned = release.client().post(
            "/v1/completions", STREAM | {"model": "tuned", "temperature": 0, "max_tokens": 20}
        )
        assert not right["second"].startswith(tuned["choices"][0]["text"])


class TestAWorkerOverTwoPods:
    """Its values are `baton plan`'s, and only `helm template` and `kubectl apply` ever see them."""

    @pytest.fixture(scope="class")
    @staticmethod
    def plan(models, tmp_path_factory):
        path = tmp_path_factory.mktemp("plan") / "values.yaml"
        fleet = "--prefill 1 --prefill-gpus 1 --decode 1 --decode-gpus 2 --gpu h100 --gpus-per-host 1"
        load = "--num-prompts 9 --request-rate 1 --random-input-len 100 --random-output-len 9"
        fleet += " --num-gpu-blocks-override 512 --store-gib 1"
        run_command("plan", models / "first", *f"{fleet} {load}".split(), "--helm-values", path)
        return path

    @pytest.fixture(scope="class")
    @staticmethod
    def installed(new_release, plan):
        with new_release("hosts") as release:
            keys = [f"--from-literal={key}={key}-0123" for key in ("api-key", "worker-secret", "kvstore-secret")]
            release.space.kubectl("create", "secret", "generic", f"{NAME}-keys", *keys)
            pipe_to_kubectl(release, plan, "apply")
            yield release

    @pytest.fixture
    def release(self, installed):
        with watched(installed):
            installed.settle(1, 1)
            yield installed

    def test_it_serves_and_applying_again_changes_nothing(self, release, plan, right):
        pods = set(release.kubelet.pods)
        with release.load(1, STREAM) as answers:
            assert pipe_to_kubectl(release, plan, "diff") == ""
            pipe_to_kubectl(release, plan, "apply")
            patiently(lambda: answers)
        assert set(answers) == {right["first"]}
        assert workers(release)[f"{NAME}-decode-x2-0"]["prompt_tokens_loaded"]
        assert set(release.kubelet.pods) == pods
        assert not any(pod.restarts for pod in release.kubelet.pods.values())

    @pytest.mark.parametrize("ordinal", [0, 1])
    def test_its_streams_survive_the_death_of_a_pod_and_it_restarts_as_a_whole(self, release, right, ordinal):
        pods = sorted(release.kubelet.running("decode"), key=lambda pod: pod.name)
        restarts, crashes = [pod.restarts for pod in pods], release.logs().count('"cause": "crash"')
        with release.load(2, STREAM) as answers:
            patiently(lambda: workers(release)[pods[0].name]["running"] == 2)
            send_signal(pods[ordinal].process, signal.SIGKILL)
            patiently(lambda: all(pod.restarts > before for pod, before in zip(pods, restarts, strict=True)))
            patiently(lambda: workers(release).get(pods[0].name, {}).get("ready"))
            patiently(lambda: workers(release)[pods[0].name]["running"])
        assert set(answers) == {right["first"]}
        assert ordinal or release.logs().count('"cause": "crash"') > crashes

    def test_a_rollout_drains_it_and_replaces_both_pods(self, release, plan, right):
        old, crashes = release.kubelet.running("decode"), release.logs().count('"cause": "crash"')
        with release.load(2, STREAM) as answers:
            patiently(lambda: workers(release)[f"{NAME}-decode-x2-0"]["running"])
            pipe_to_kubectl(release, plan, "apply", "decode.flags.max-num-seqs=64")
            patiently(lambda: not any(pod.is_alive() for pod in old))
            release.settle(1, 1)
        assert set(answers) == {right["first"]}
        assert "Draining" in "".join(pod.log for pod in old)
        assert release.logs().count('"cause": "crash"') == crashes
