"""The chart's manifests, and what a real API server makes of them."""

import itertools
import json
import subprocess
import sys
from collections import Counter
from importlib.metadata import version

import pytest
import yaml

from baton import BatonError
from baton.config.engine import EngineConfig, ModelChoice
from baton_cli.flags.parse import parse
from baton_cli.main import app
from tests.cluster.support.programs import CHART, ROOT, find, render, run, selects, template
from tests.support.fleet import eventually

STORES = {
    "kvstore": {},
    "volume": {"type": "volume", "existingClaim": "kv"},
    "redis": {"type": "external", "urlSecret": "redis"},
    "lmcache": {"type": "external", "url": "lmcache://lmcache:5555"},
}
DEVICES = {"cuda": [], "cpu": ["--values", CHART / "values-cpu.yaml"]}
EVERY_DAY = {("kvstore", "cuda"), ("volume", "cpu"), ("redis", "cpu"), ("lmcache", "cuda")}
EVERYTHING = {
    "hfTokenSecret": "hub",
    "image": {"registry": "registry.example.com:5000/team/", "tag": "1.0", "pullSecrets": ["pull"]},
    "commonLabels": {"team": "1"},
    "weights": {"existingClaim": "weights"},
    "adapters": {"existingClaim": "adapters"},
    "kvstore": {"disk": {"sizeGiB": 10, "storageClassName": "fast"}},
    "cache": {"existingClaim": "cache"},
    "autoscaler": {"enabled": True, "gpuBudget": 8},
    "prefill": {"nodeSelector": {"pool": "big"}, "maxReplicas": 3, "env": [{"name": "A", "value": "1"}]},
    "decode": {"podAnnotations": {"a": "b: c"}, "affinity": {"podAntiAffinity": {}}},
    "extraVolumes": [{"name": "templates", "configMap": {"name": "templates"}}],
    "extraVolumeMounts": [{"name": "templates", "mountPath": "/templates"}],
    "ingress": {"enabled": True, "host": "*.example.com", "tlsSecret": "tls", "className": "nginx"},
    "networkPolicy": {"clients": [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]},
    "monitoring": {"dashboards": True, "labels": {"release": "1"}},
}
GITOPS = {"gitops": True, "existingSecret": "keys"}
WIDE = {"replicas": 2, "tensorParallelSize": 8, "pipelineParallelSize": 2, "nnodes": 2}
WIDE |= {"resources": {"limits": {"nvidia.com/roce": 1}}}


@pytest.fixture(scope="module")
def space(control_plane):
    space = control_plane.namespace("admission")
    for account in ("baton-router", "baton-counts"):
        space.kubectl("create", "serviceaccount", account, "--save-config")
    return space


def pod_specs(objects):
    specs = (
        each["spec"] if each["kind"] == "Pod" else each.get("spec", {}).get("template", {}).get("spec")
        for each in objects
    )
    return {spec["containers"][0]["name"]: spec for spec in specs if spec}


def container(objects, name):
    return pod_specs(objects)[name]["containers"][0]


def parsed_flags(objects, name):
    """What the command itself makes of a pod's arguments, once Kubernetes has read them."""
    spec = container(objects, name)
    words = [word.replace("$$", "$") for word in spec["command"][1:] + spec["args"]]
    return parse(app, words, {}).arguments


def admit(space, spec):
    return space.create("v1", "pods", {"metadata": {"name": "trial"}, "spec": spec}, dryRun="All")


@pytest.mark.parametrize(
    ("store", "device"),
    [
        pytest.param(*case, marks=[] if case in EVERY_DAY else [pytest.mark.full])
        for case in itertools.product(STORES, DEVICES)
    ],
)
def test_every_store_and_device_is_valid_and_its_pods_are_admitted_as_restricted(space, store, device):
    values = {"store": STORES[store]} | (EVERYTHING if store in ("kvstore", "redis") else {"requireApiKey": False})
    manifests = template(values, "--namespace", space.name, *DEVICES[device])
    assert "Warning" not in space.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", stdin=manifests)
    specs = pod_specs(list(filter(None, yaml.load_all(manifests, yaml.CSafeLoader))))
    assert set(specs) == {"prefill", "decode", "router", "counts", "test"} | ({store} & {"kvstore"})
    for name, spec in specs.items():
        spec["volumes"] = [*spec.get("volumes", ()), {"name": "disk", "emptyDir": {}}]  # as a StatefulSet would add
        limits = admit(space, spec)["spec"]["containers"][0]["resources"].get("limits", {})
        assert ("nvidia.com/gpu" in limits) == (device == "cuda" and name in ("prefill", "decode"))


def test_that_namespace_does_refuse_a_pod_that_is_not_restricted(space):
    with pytest.raises(BatonError, match="violates PodSecurity"):
        admit(space, pod_specs(render({"podSecurityContext": {"runAsNonRoot": None}}))["decode"])


def test_releases_in_one_namespace_stay_apart_whatever_their_names(control_plane):
    space, names = control_plane.namespace("crowded"), ["x" * 52 + "a", "x" * 52 + "b", "7b.chat"]
    for name in names:
        space.helm("install", name, CHART, "--no-hooks", "--set=image.registry=example.com,router.replicas=1")
    eventually(lambda: len(space.list("v1", "pods")) == 4 * len(names))
    pods, instance = space.list("v1", "pods"), "app.kubernetes.io/instance"
    selectors = [(each, each["spec"]["selector"]) for each in space.list("v1", "services")]
    for group, kind, key in [
        ("apps/v1", "deployments", "selector"),
        ("policy/v1", "poddisruptionbudgets", "selector"),
        ("networking.k8s.io/v1", "networkpolicies", "podSelector"),
    ]:
        selectors += [(each, each["spec"][key]["matchLabels"]) for each in space.list(group, kind)]
    assert len(selectors) == 12 * len(names)
    for owner, selector in selectors:
        chosen = {pod["metadata"]["labels"][instance] for pod in pods if selects(selector, pod)}
        assert chosen == {owner["metadata"]["labels"][instance]}


def test_with_an_existing_secret_every_render_is_the_same_and_sets_no_pools_count():
    values = {"existingSecret": "mine", "prefill": {"replicas": 3}}
    objects = render(values)
    assert objects == render(values)
    assert "Secret" not in {each["kind"] for each in objects}
    assert all("replicas" not in find(objects, "Deployment", role)["spec"] for role in ("prefill", "decode"))
    assert container(objects, "counts")["args"] == ["baton-decode=1", "baton-prefill=3"]


def test_with_gitops_the_manifests_hold_the_counts_unless_the_autoscaler_does_and_there_is_no_hook():
    values = GITOPS | {"prefill": {"replicas": 0}, "decode": {"replicas": 3}}
    assert "helm.sh/hook" not in template(values)
    assert [find(render(values), "Deployment", role)["spec"]["replicas"] for role in ("prefill", "decode")] == [0, 3]
    autoscaled = render(values | {"autoscaler": {"enabled": True, "gpuBudget": 2}})
    assert "replicas" not in find(autoscaled, "Deployment", "decode")["spec"]
    assert "Job" not in {each["kind"] for each in autoscaled}


def test_applying_the_manifests_again_changes_nothing(control_plane):
    space = control_plane.namespace("gitops")
    values = EVERYTHING | GITOPS | {"autoscaler": {"enabled": False}, "decode": WIDE, "prefill": {"replicas": 0}}
    space.kubectl("apply", "--validate=strict", "-f", "-", stdin=template(values, "--namespace", space.name))
    wanted = {"router": 2, "kvstore": 1, "decode": 4}  # so each was admitted as restricted, too

    def pods():
        return Counter(pod["spec"]["containers"][0]["name"] for pod in space.list("v1", "pods"))

    eventually(lambda: pods() == wanted)
    assert space.kubectl("diff", "-f", "-", stdin=template(values, "--namespace", space.name)) == ""


def test_a_worker_over_pods_shares_out_its_gpus_and_its_pods_reach_each_other():
    objects = render({"decode": WIDE, "autoscaler": {"enabled": True, "gpuBudget": 17}, "modelSizeGiB": 140})
    spec, policy = pod_specs(objects)["decode"], find(objects, "NetworkPolicy", "decode-x2")["spec"]
    assert spec["containers"][0]["resources"] == {
        "requests": {"cpu": "16", "memory": "64Gi", "ephemeral-storage": "158Gi"},
        "limits": {"nvidia.com/gpu": "8", "nvidia.com/roce": 1},
    }
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "16Gi"}} in spec["volumes"]
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]
    assert selects(policy["podSelector"]["matchLabels"], find(objects, "StatefulSet", "x2")["spec"]["template"])
    rules = {rule["resources"][0]: rule.get("resourceNames") for rule in find(objects, "Role", "router")["rules"]}
    assert (rules["statefulsets/scale"], rules["deployments/scale"]) == (["baton-decode-x2"], ["baton-prefill"])
    assert container(objects, "counts")["args"] == ["baton-prefill=1"]
    cluster = parsed_flags(objects, "router")["cluster"]
    assert (cluster.decode_gpus, cluster.decode_nnodes) == (16, 2)


def test_no_request_passes_a_limit_or_reserves_disk_for_weights_on_a_volume():
    limited = {"tensorParallelSize": 8, "resources": {"limits": {"memory": "20Gi"}}}
    objects = render({"decode": limited, "modelSizeGiB": 140, "cache": {"existingClaim": "cache"}})
    assert container(objects, "decode")["resources"]["requests"] == {"cpu": "16", "memory": "8Gi"}


def test_the_operators_own_values_reach_their_objects():
    digest, first = f"sha256:{'a' * 64}", {"name": "fetch", "image": "fetch"}
    zones = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    pool = {"podLabels": {"team": "b"}, "initContainers": [first], "topologySpreadConstraints": [zones]}
    pool |= {"strategy": {"type": "Recreate"}, "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}
    values = EVERYTHING | {"decode": pool, "service": {"port": 80}, "weights": {"hostPath": "/mnt/a b"}}
    values |= {"image": {"registry": "example.com", "digests": {"worker": digest}}}
    values |= {
        "router": {"serviceAccount": {"name": "ours"}},
        "workers": {"serviceAccount": {"annotations": {"a": "b"}}},
    }
    objects = render(values)
    specs, decode = pod_specs(objects), find(objects, "Deployment", "decode")["spec"]
    assert {each["metadata"]["labels"]["team"] for each in objects} == {"1"}
    assert (decode["template"]["metadata"]["labels"]["team"], decode["strategy"]) == ("b", {"type": "Recreate"})
    assert specs["decode"]["initContainers"] == [first]
    assert specs["decode"]["topologySpreadConstraints"] == [zones | {"labelSelector": decode["selector"]}]
    assert container(objects, "decode")["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"], "drop": ["ALL"]}
    assert container(objects, "decode")["image"] == f"example.com/baton-worker:0.1.0@{digest}"
    assert container(objects, "router")["image"] == "example.com/baton-slim:0.1.0"
    assert find(objects, "Service", "router")["spec"]["ports"] == [{"name": "http", "port": 80, "targetPort": 8000}]
    assert container(objects, "test")["command"][-1] == "http://baton-router:80"

    account = find(objects, "ServiceAccount", specs["decode"]["serviceAccountName"])
    assert account["metadata"]["annotations"] == {"a": "b"}
    assert (
        specs["router"]["serviceAccountName"] == find(objects, "RoleBinding", "router")["subjects"][0]["name"] == "ours"
    )
    assert "ours" not in {each["metadata"]["name"] for each in objects}

    mounts = {
        name: {each["mountPath"] for each in container(objects, name)["volumeMounts"]} for name in ("router", "decode")
    }
    assert "/models" in mounts["router"]
    assert mounts["decode"] - mounts["router"] == {"/adapters", "/dev/shm"}
    assert {"name": "weights", "hostPath": {"path": "/mnt/a b", "type": "Directory"}} in specs["router"]["volumes"]
    (claim,) = find(objects, "StatefulSet", "kvstore")["spec"]["volumeClaimTemplates"]
    assert claim["spec"]["resources"]["requests"]["storage"] == "10Gi"
    assert {"--disk-path=/disk/blocks", "--disk-size=9200MiB"} <= set(container(objects, "kvstore")["args"])


def test_each_model_has_its_own_pools_flags_and_scaling_behind_the_same_routers():
    embed = {"model": "org/embed", "device": "cpu", "autoscaler": {"enabled": True, "gpuBudget": 3}}
    embed |= {"decode": {"nodeSelector": {"kind": "cpu"}}, "servedModelName": "$(HOME)"}
    code = {"model": "org/code", "revision": "abc", "router": {"flags": {"tool-call-parser": "hermes"}}}
    code |= {"prefill": {"replicas": 0}, "decode": {"replicas": 2}}
    code |= {"workers": {"flags": {"enable-lora": True, "lora-modules": ["a=/adapters/a", "b=/adapters/b"]}}}
    first = {"tensorParallelSize": 8, "nodeSelector": {"pool": "big"}, "flags": {"max-num-seqs": 7}}
    objects = render(
        {"decode": first, "models": {"embed": embed, "code": code}, "autoscaler": {"manualHoldSeconds": 0}}
    )
    pools = {each["metadata"]["name"].removeprefix("baton-"): each for each in objects if each["kind"] == "Deployment"}
    assert set(pools) == {"router", "prefill", "decode", "code-prefill", "code-decode", "embed-decode"}
    for pool in pools.values():
        selector = pool["spec"]["selector"]["matchLabels"]
        assert [each for each in pools.values() if selects(selector, each["spec"]["template"])] == [pool]
    assert {"baton-code-decode=2", "baton-code-prefill=0"} <= set(container(objects, "counts")["args"])

    specs = {name: pod_specs([pools[f"{name}-decode"]])["decode"] for name in ("code", "embed")}
    assert (specs["code"]["nodeSelector"], specs["embed"]["nodeSelector"]) == ({"pool": "big"}, {"kind": "cpu"})
    assert specs["embed"]["containers"][0]["image"].endswith("worker-cpu:0.1.0")
    worker = parsed_flags([pools["code-decode"]], "decode")
    assert (worker["engine"].tensor_parallel_size, worker["engine"].max_num_seqs) == (1, EngineConfig.max_num_seqs)
    assert worker["engine"].lora_modules == ("a=/adapters/a", "b=/adapters/b")

    router = parsed_flags(objects, "router")
    code, embed = router["models"]
    assert code["model"] == worker["model"] == ModelChoice("org/code", revision="abc", served_model_name=("org/code",))
    assert (code["http"].tool_call_parser, router["http"].tool_call_parser) == ("hermes", None)
    assert [each["scaling"].autoscale for each in (router, code, embed)] == [False, False, True]
    assert (embed["model"].name, embed["scaling"].gpu_budget, embed["scaling"].max_prefill) == ("$(HOME)", 3, 0)
    assert (embed["cluster"].scale_deployments, embed["cluster"].manual_hold) == ("baton-embed", 0)
    named = {name for rule in find(objects, "Role", "router")["rules"] for name in rule.get("resourceNames", ())}
    assert named == {"baton-embed-decode", "baton-embed-autoscaler"}


def test_values_reach_the_commands_as_they_were_written():
    text = '--{{ a }} $(HOME) "b":\n# c'
    objects = render(
        {
            "servedModelName": text,
            "workers": {"flags": {"enforce-eager": True, "max-model-len": 2000000, "gpu-memory-utilization": 0.85}},
            "decode": {"flags": {"enforce-eager": False}},
            "router": {"flags": {"chat-template": text, "min-handoff-tokens": 0}},
            "autoscaler": {"enabled": True, "gpuBudget": 5, "manualHoldSeconds": 0},
        }
    )
    prefill, decode, router = (parsed_flags(objects, name) for name in ("prefill", "decode", "router"))
    assert (prefill["engine"].enforce_eager, decode["engine"].enforce_eager) == (True, False)
    assert (decode["engine"].max_model_len, decode["engine"].gpu_memory_utilization) == (2000000, 0.85)
    assert decode["model"].name == router["model"].name == router["http"].chat_template == text
    assert (router["scaling"].gpu_budget, router["cluster"].manual_hold, router["http"].min_handoff_tokens) == (5, 0, 0)


def test_fractions_by_set_a_revision_a_gpus_name_and_json_in_a_flag():
    settings = "targets.tpot=0.05,workers.flags.gpu-memory-utilization=0.85,revision=abc,gpuResource=nvidia.com/mig-1g"
    settings += ",router.flags.otlp-traces-endpoint=http://collector:4317"
    objects = render({"workers": {"flags": {"speculative-config": {"method": "ngram"}}}}, "--set", settings)
    decode, router = parsed_flags(objects, "decode"), parsed_flags(objects, "router")
    assert (decode["engine"].gpu_memory_utilization, router["scaling"].target_tpot) == (0.85, 0.05)
    assert router["http"].otlp_traces_endpoint == "http://collector:4317"
    assert decode["model"].revision == router["model"].revision == "abc"
    assert json.loads(decode["engine"].speculative_config) == {"method": "ngram"}
    assert [*container(objects, "decode")["resources"]["limits"]] == ["nvidia.com/mig-1g"]


def test_names_overrides_a_tokenizer_lists_and_lengths_reach_the_commands():
    overrides = {"rope_scaling": {"rope_type": "yarn", "factor": 1.5}, "max_position_embeddings": 2000000}
    values = {"servedModelName": ["a b", "[c]"], "tokenizer": "org/other", "tokenizerRevision": "abc"}
    values |= {"hfOverrides": overrides, "router": {"flags": {"allowed-origins": ["https://a", "https://b"]}}}
    values |= {"prefill": {"flags": {"max-model-len": "32K"}}, "decode": {"flags": {"max-model-len": -1}}}
    objects = render(values)
    prefill, decode, router = (parsed_flags(objects, name) for name in ("prefill", "decode", "router"))
    others = {"tokenizer": "org/other", "tokenizer_revision": "abc", "hf_overrides": overrides}
    assert prefill["model"] == router["model"] == ModelChoice(served_model_name=("a b", "[c]"), **others)
    assert (prefill["engine"].max_model_len, decode["engine"].max_model_len) == (32768, None)
    assert router["http"].allowed_origins == ("https://a", "https://b")


def test_all_that_calls_the_routers_follows_their_tls_and_root_path():
    values = {"router": {"flags": {"ssl-certfile": "/tls/both.pem", "root-path": "llm/"}}}
    values |= {"ingress": EVERYTHING["ingress"], "httpRoute": {"enabled": True, "parentRefs": [{"name": "gateway"}]}}
    # As after --reuse-values from a release that lacked them.
    objects = render(values | {"monitoring": {"podMonitor": True}}, "--set", "tokenizer=null,hfOverrides=null")
    router, ingress, url = container(objects, "router"), find(objects, "Ingress"), "https://baton-router:8000"
    assert {router[f"{kind}Probe"]["httpGet"]["scheme"] for kind in ("startup", "readiness", "liveness")} == {"HTTPS"}
    assert container(objects, "test")["command"][-1] == url
    assert url in container(objects, "decode")["lifecycle"]["preStop"]["exec"]["command"]
    assert ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/backend-protocol"] == "HTTPS"
    assert ingress["spec"]["rules"][0]["http"]["paths"][0]["path"] == "/llm/v1"
    assert find(objects, "HTTPRoute")["spec"]["rules"][0]["matches"][0]["path"]["value"] == "/llm/v1"
    scheme = find(objects, "PodMonitor")["spec"]["podMetricsEndpoints"][0]["relabelings"][0]
    assert (scheme["regex"], scheme["replacement"]) == (router["name"], "https")


def test_a_split_model_gets_its_flags_and_its_gpus_and_the_budget_counts_them():
    split = {"tensorParallelSize": 2, "pipelineParallelSize": 3}
    objects = render({"decode": split, "autoscaler": {"enabled": True, "gpuBudget": 7}})
    prefill, decode = container(objects, "prefill"), container(objects, "decode")
    assert {"--tensor-parallel-size=2", "--pipeline-parallel-size=3"} <= set(decode["args"])
    assert "parallel" not in " ".join(prefill["args"])
    assert [each["resources"]["limits"]["nvidia.com/gpu"] for each in (prefill, decode)] == ["1", "6"]
    assert parsed_flags(objects, "router")["cluster"].gpus_per_worker == {"prefill": 1, "decode": 6}


def test_no_probe_can_end_a_worker_before_its_time_to_load_is_up():
    probe = container(render({"workers": {"startupSeconds": 1800}}), "prefill")["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] == 1800


def test_without_the_autoscaler_a_router_may_only_read_endpoints():
    rules = find(render({}), "Role", "router")["rules"]
    assert [(rule["resources"], rule["verbs"]) for rule in rules] == [(["endpointslices"], ["list", "watch"])]


def test_a_route_has_no_timeout_and_leads_to_the_routers():
    objects = render({"httpRoute": {"enabled": True, "parentRefs": [{"name": "gateway"}]}})
    (rule,), service = find(objects, "HTTPRoute")["spec"]["rules"], find(objects, "Service", "router")
    assert rule["timeouts"] == {"request": "0s"}
    assert rule["backendRefs"] == [{"name": service["metadata"]["name"], "port": service["spec"]["ports"][0]["port"]}]


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("image.registry=", "make images REGISTRY="),
        ("prefil.replicas=2", "prefil"),
        ("decode.replicas=-1", "decode/replicas"),
        ("device=gpu", "device"),
        ("workers.flags.max-model-length=9", "max-model-length"),
        ("decode.flags.max-num-seqs=0", "max-num-seqs"),
        ("decode.flags.gpu-memory-utilization=1.5", "gpu-memory-utilization"),
        ("workers.flags.nnodes=2", "nnodes"),
        ("decode.flags.gpu-memory-utilization=90", "gpu-memory-utilization"),
        ("workers.flags.dtype=int3", "dtype"),
        ("router.flags.port=80", "port"),
        ("router.flags.ssl-cert-reqs=2", "probe has no certificate"),
        ("store.type=volume", "store.existingClaim"),
        ("store.type=external", "store.url"),
        ("store.url=redis://redis", "store.type=external"),
        ("store.type=external,store.url=redis:6379", "store/url"),
        ("autoscaler.enabled=true", "autoscaler.gpuBudget"),
        ("autoscaler.enabled=true,autoscaler.gpuBudget=2,decode.tensorParallelSize=2", "minReplicas take 3"),
        ("autoscaler.enabled=true,autoscaler.gpuBudget=2,decode.replicas=2", "decode.replicas take 3"),
        ("prefill.minReplicas=3,prefill.maxReplicas=2", "prefill.maxReplicas"),
        (r"decode.resources.limits.nvidia\.com/gpu=2", "decode.tensorParallelSize"),
        ("gitops=true", "gitops needs existingSecret"),
        ("decode.nnodes=2", "multiple of decode.nnodes"),
        ("decode.nnodes=2,decode.tensorParallelSize=2,decode.strategy.type=Recreate", "decode.strategy"),
        ("decode.enabled=false", "decode/enabled"),
        ("weights.hostPath=/a,weights.existingClaim=b", "weights takes existingClaim or hostPath"),
        ("image.digests.slim=latest", "digests/slim"),
        (r"commonLabels.app\.kubernetes\.io/name=a", "sets the label app.kubernetes.io/name"),
        ("model=a,models.b.model=a", "models.b is served as"),
        ("models.b.model=a,models.b.router.flags.drain-seconds=9", "drain-seconds"),
        ("models.B.model=a", "'B'"),
        ("models.b.model=a,models.b.autoscaler.enabled=true", "models.b.autoscaler.gpuBudget"),
        ("models.b.model=a,models.b.decode.nnodes=2", "models.b.decode.nnodes"),
        ("ingress.enabled=true", "ingress.host"),
        ("httpRoute.enabled=true", "httpRoute.parentRefs"),
    ],
)
def test_a_misspelt_or_impossible_value_is_named(setting, named):
    assert named in template({}, "--set", setting, ok=False)


def test_promtool_fires_each_alert_and_the_docs_explain_each(tmp_path):
    spec = find(render({"monitoring": {"alerts": True}}, "--namespace", "llm"), "PrometheusRule")["spec"]
    (tmp_path / "alerts.yaml").write_text(json.dumps(spec))
    rules = {rule["alert"]: rule for group in spec["groups"] for rule in group["rules"]}

    def case(series, firing):
        inputs = [
            {"series": name.replace("{", '{job="llm/baton",'), "values": values} for name, values in series.items()
        ]
        # Another release is in as much trouble as it can be.
        inputs += [{"series": 'baton_store_failing{job="llm/other"}', "values": "1+0x60"}]
        checks = [{"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "55m"}]
        checks[0]["exp_samples"] = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        return {"name": str(firing), "interval": "1m", "input_series": inputs, "promql_expr_test": checks}

    cases = yaml.safe_load((ROOT / "tests/cluster/alert_cases.yaml").read_text())
    healthy = cases.pop("healthy")
    tests = [
        case(healthy, []),
        case({}, ["BatonDown"]),
        *(case(healthy | each, [name]) for name, each in cases.items()),
    ]
    (tmp_path / "tests.yaml").write_text(json.dumps({"rule_files": ["alerts.yaml"], "tests": tests}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "tests.yaml")
    assert set(cases) == set(rules)
    assert all(f"`{name}`" in (ROOT / "docs/alerts.md").read_text() for name in rules)


def test_the_schema_and_the_dashboards_are_current(tmp_path):
    schema = subprocess.check_output([sys.executable, ROOT / "scripts/chart_schema.py"], text=True)
    assert schema == (CHART / "values.schema.json").read_text(), "run `make docs`"
    subprocess.run([sys.executable, ROOT / "scripts/dashboards.py", tmp_path], check=True)
    written, kept = (
        {path.name: path.read_text() for path in folder.iterdir()} for folder in (tmp_path, CHART / "files/dashboards")
    )
    assert written == kept, "run `make docs`"


def test_the_chart_has_the_packages_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version("baton-serve")


def test_values_of_release_0_1_that_remove_or_cap_a_request_still_do():
    limits = {"cpu": "16", "memory": "64Gi"}
    objects = render(
        {
            "decode": {"resources": {"requests": None, "limits": limits}},
            "prefill": {"resources": {"requests": {"cpu": None}}},
            "router": {"resources": {"limits": {"memory": "768Mi"}}},
        }
    )
    requests = [container(objects, name)["resources"]["requests"] for name in ("decode", "prefill", "router")]
    assert requests == [{}, {"memory": "8Gi"}, {"cpu": "1", "memory": "512Mi"}]
    assert container(render({}), "router")["resources"]["requests"] == {"cpu": "1", "memory": "1Gi"}


def test_a_prometheus_may_select_by_a_label_that_the_chart_sets_too():
    labels = {"app.kubernetes.io/instance": "prometheus"}
    objects = render({"monitoring": {"podMonitor": True, "dashboards": True, "labels": labels}})
    found = [each["metadata"]["labels"] for each in objects if each["kind"] in ("PodMonitor", "ConfigMap")]
    assert [each["app.kubernetes.io/instance"] for each in found] == ["prometheus"] * 2


def test_a_further_model_over_several_pods_does_not_inherit_a_strategy():
    wide = {"model": "org/wide", "decode": {"nnodes": 2, "tensorParallelSize": 2}}
    objects = render({"decode": {"strategy": {"type": "Recreate"}}, "models": {"wide": wide}})
    assert any(each["metadata"]["name"].endswith("wide-decode-x2") for each in objects)


def test_an_upgrade_that_would_delete_the_releases_own_keys_is_refused(control_plane):
    space = control_plane.namespace("own-keys")
    space.helm("install", "chat", CHART, "--no-hooks", "--set", "image.registry=example.com")
    upgrade = "upgrade", "chat", CHART, "--no-hooks", "--reuse-values", "--set", "existingSecret=chat-keys"
    assert "Helm would delete them" in space.helm(*upgrade, ok=False)
    assert "chat-keys" in space.kubectl("get", "secrets")
