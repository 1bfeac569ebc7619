"""The programs that `make test` installs for the cluster's tests."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[3]
CHART = ROOT / "helm/baton"
PATH = os.pathsep.join(
    [
        *(str(Path(sys.prefix, "servers", part)) for part in ("cluster/bin", "lint/bin", "prometheus/usr/bin")),
        os.environ["PATH"],
    ]
)
# So that nothing outlives a test run that is killed.
WITH_PARENT = ["setpriv", "--pdeathsig", "KILL"]


def unavailable(reason):
    if os.environ.get("REQUIRE_CLUSTER"):
        pytest.fail(f"{reason}, and REQUIRE_CLUSTER is set")
    pytest.skip(reason)


def program(name):
    return shutil.which(name, path=PATH) or unavailable(f"{name} is not installed")


def run(name, *args, stdin=None, env=None, ok=True):
    """Its output, with its errors after it."""
    command = [program(name), *map(str, args)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, env=os.environ | (env or {}))
    assert (done.returncode == 0) == ok, f"{name} {args}:\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def template(values, *args, release="baton", ok=True):
    values = {"image": {"registry": "registry.example.com"}} | values
    options = ["--kube-version", "1.34.0", "--values", "-", *args]
    return run("helm", "template", release, CHART, *options, stdin=json.dumps(values), env=_NO_CLUSTER, ok=ok)


def render(values, *args, **options):
    return list(filter(None, yaml.load_all(template(values, *args, **options), yaml.CSafeLoader)))


def find(objects, kind, suffix=""):
    (found,) = [each for each in objects if each["kind"] == kind and each["metadata"]["name"].endswith(suffix)]
    return found


def selects(selector, labelled):
    return selector.items() <= labelled["metadata"]["labels"].items()


_NO_CLUSTER = {"KUBECONFIG": os.devnull}
