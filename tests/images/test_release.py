"""What a tag publishes."""

import os
import subprocess

import pytest

from tests.cluster.support.programs import PATH, ROOT, program, run


@pytest.mark.full
def test_the_workflow_passes_actionlint_and_its_scripts_shellcheck():
    run("actionlint", f"-shellcheck={program('shellcheck')}", ROOT / ".github/workflows/release.yaml")
    run("shellcheck", *ROOT.glob("scripts/*_images.sh"), ROOT / "scripts/package_chart.sh")


def test_the_packaged_chart_needs_no_values(tmp_path):
    program("helm")
    env = os.environ | {"PATH": PATH, "REGISTRY": "registry.example.com/team"}
    subprocess.run([ROOT / "scripts/package_chart.sh", tmp_path], env=env, check=True)
    (package,) = tmp_path.iterdir()
    manifests = run("helm", "template", package, "--kube-version=1.34.0", env={"KUBECONFIG": os.devnull})
    assert 'image: "registry.example.com/team/baton-worker:' in manifests
