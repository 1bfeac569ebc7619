"""Install the servers that the tests start into this virtual environment, from conda-forge and Debian."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import rattler

SERVERS = Path(sys.prefix, "servers")
# By folder. Redis and Valkey each have their own, since both bring a program named redis-server.
PACKAGES = {
    "redis": ["redis-server 8.*"],
    "valkey": ["valkey-server"],
    "cluster": ["bubblewrap", "etcd", "kubernetes-server 1.34.*", "kubernetes-client 1.34.*", "kubernetes-helm 4.*"],
}
# What only `make test-full` needs.
FULL_PACKAGES = {
    "oldest-python": ["python 3.11.*"],
    "newest-python": ["python 3.15.*"],
    "lint": ["actionlint", "shellcheck"],
}


async def install_from_conda_forge(packages: dict[str, list[str]]) -> None:
    for name, specs in packages.items():
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, SERVERS / name, show_progress=False)


def unpack_prometheus() -> None:
    """conda-forge's build lacks promtool. This needs no root, and leaves the system's own packages and lists alone."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "partial").mkdir()
        settings = [f"Dir::State::Lists={folder}", f"Dir::Cache={folder}", "APT::Sandbox::User=root"]
        apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
        subprocess.run([*apt, "update"], check=False)  # one broken source need not stop the download
        names = subprocess.check_output(["apt-cache", *apt[2:], "pkgnames", "promtool"], text=True).split()
        subprocess.run([*apt, "download", "prometheus", *names], cwd=folder, check=True)  # newer releases split it
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, SERVERS / "prometheus"], check=True)


if __name__ == "__main__":
    asyncio.run(install_from_conda_forge(FULL_PACKAGES if "--full" in sys.argv else PACKAGES))
    if shutil.which("apt-get") and not (SERVERS / "prometheus/usr/bin/promtool").exists():
        unpack_prometheus()
    os._exit(0)  # rattler's threads can abort the interpreter while it shuts down
