"""The package as users install it, away from the checkout."""

import site
import subprocess
import sys
import venv
from pathlib import Path
from zipfile import ZipFile

import pytest

from tests.support.fleet import serve

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def no_way_to_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def build_wheel(folder):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def check_that_it_chats(environment, *args):
    where = "import baton, baton_cli, baton_router; print(baton.__file__, baton_cli.__file__, baton_router.__file__)"
    files = subprocess.check_output([environment / "bin/python", "-P", "-c", where], text=True).split()
    assert all(Path(file).is_relative_to(environment) for file in files)
    with serve(*args, command=[environment / "bin/baton"], cwd=environment) as fleet:
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "ignore_eos": True}
        assert fleet.call("/v1/chat/completions", body)[1]["usage"]["completion_tokens"] == 4
        assert fleet.total("generated_tokens", "decode") == 3


def test_the_wheel_has_every_file_of_every_package(tmp_path):
    packages = [
        path.parent for pattern in ("baton", "*/baton_*", "*/*/baton_*") for path in ROOT.glob(f"{pattern}/__init__.py")
    ]
    expected = {
        path.relative_to(package.parent).as_posix()
        for package in packages
        for path in package.rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    with ZipFile(build_wheel(tmp_path)) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.full
def test_the_wheel_holds_everything(tiny_model, tmp_path):
    environment = tmp_path / "venv"
    venv.create(environment, with_pip=True)
    subprocess.run([environment / "bin/pip", "install", "-q", "--no-deps", build_wheel(tmp_path)], check=True)
    # Borrow the dependencies. That folder's own .pth files, which point at the checkout, are not read.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    check_that_it_chats(environment, tiny_model)


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_with_only_the_declared_dependencies(tmp_path, source):
    environment = tmp_path / "venv"
    venv.create(environment, with_pip=True)
    target = build_wheel(tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([environment / "bin/pip", "install", "-q", "-c", ROOT / "constraints.txt", target], check=True)
    check_that_it_chats(environment)
