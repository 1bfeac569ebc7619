"""Builds the slim and CPU images with buildah. It needs root, and neither a Docker engine nor a registry of images."""

import ast
import json
import os
import shlex
import shutil
import ssl
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from tests.cluster.support.programs import ROOT, program, unavailable

STORAGE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "baton-tests", "images")
# For /cache in the images' containers, so that their kernels are compiled once.
POD_CACHE = STORAGE.with_name("pod-cache")
BUILDAH = ["buildah", f"--root={STORAGE}", "--storage-driver=overlay"]
BASE, TAG, NAMES = "localhost/debian-python", "check", ("slim", "worker-cpu")


def buildah(*args):
    return subprocess.check_output([*BUILDAH, *map(str, args)], text=True).strip()


@cache
def build():
    """Layers are kept, so only the first build takes minutes."""
    if os.geteuid():
        unavailable("only root can build the images")
    program("buildah")
    settings = _pip_settings()
    if BASE not in buildah("images", "--format={{.Name}}").split():
        _build_base(settings)
    wheels = [place for place in settings.get("find-links", "").split() if Path(place).is_dir()]
    more = ["--layers", "--isolation=chroot", f"--build-arg=BASE={BASE}", *(f"--volume={w}:{w}:ro" for w in wheels)]
    variables = {"REGISTRY": "localhost", "TAG": TAG, "IMAGES": " ".join(NAMES), "PUSH": "no"}
    variables |= {"BUILDER": shlex.join(BUILDAH), "BUILD_ARGS": " ".join([*more, os.environ.get("BUILD_ARGS", "")])}
    subprocess.run([ROOT / "scripts/build_images.sh"], env=os.environ | variables, check=True)


@contextmanager
def mounted(name):
    """Yields an image's files, and its configuration."""
    container = buildah("from", "--pull-never", f"localhost/baton-{name}:{TAG}")
    try:
        yield Path(buildah("mount", container)), json.loads(buildah("inspect", container))["OCIv1"]["config"]
    finally:
        buildah("rm", container)


def _pip_settings():
    """Where this machine's pip finds packages."""
    lines = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True).splitlines()
    pairs = ((key.rpartition(".")[2], value) for key, _, value in (line.partition("=") for line in lines))
    return {key: ast.literal_eval(value) for key, value in pairs if key in ("index-url", "find-links")}


def _build_base(pip_settings):
    """Debian 12 with Python, which trusts and installs from what this machine does."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--variant=minbase", "--include=python3-venv,ca-certificates"]
        subprocess.run([program("debootstrap"), *options, "bookworm", root := Path(folder, "root")], check=True)
        shutil.rmtree(root / "var/cache/apt")
        shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/authorities.pem")
        lines = [f"{key} = {value}\n" for key, value in (pip_settings | {"cert": "/etc/authorities.pem"}).items()]
        (root / "etc/pip.conf").write_text("".join(["[global]\n", *lines]))
        (root / "etc/hosts").touch()
        container = buildah("from", "scratch")
        buildah("add", container, root, "/")
        buildah("config", "--env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        buildah("commit", "--rm", container, BASE)
