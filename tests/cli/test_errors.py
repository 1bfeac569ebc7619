"""Whatever stops a command is one line that says what to do."""

import os
import shutil
import socket
import subprocess

import pytest

from baton.core.host.network import reserve_port
from tests.support.fleet import BATON
from tests.support.tiny import edit_json


def fails_with(expected, *args, **env):
    command = [*BATON, *map(str, args)]
    environment = os.environ | {"BATON_PORT": str(reserve_port()), "BATON_HTTP_PORT": str(reserve_port())} | env
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    *progress, last = result.stderr.splitlines()
    assert result.returncode in (1, 2)
    assert last.startswith("baton: error: ")
    assert expected in last
    assert not any("Traceback" in line or expected in line for line in progress)
    return progress


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["serve", "--dtyp", "float32"], "error: --dtyp is not a flag. See `baton serve --help`"),
        (["serve", "--dtype", "int3"], "--dtype must be one of auto, "),
        (["serve", "--decode", "0"], "--decode must be a whole number, from 1 to 64"),
        (["serve", "--port", "70000"], "--port must be"),
        (["serve", "--max-num-seqs", "0"], "--max-num-seqs must be"),
        (["serve", "--kv", "memcached://127.0.0.1"], "--kv must begin with baton://"),
        (["decode", "--kv", "redis://127.0.0.1:port"], "--kv must have the form redis://"),
        (["kvstore", "--memory-size", "lots"], "--memory-size must be a whole number of bytes"),
        (["kvstore", "--memory-size", "9999TiB"], "is free; give less"),
        (
            [
                "kvstore",
                "--disk-path",
                "/dev/null/kv",
            ],
            "give --disk-path a folder",
        ),
        (["serve", "./no/such/folder"], "not a folder or a hub name"),
        (["serve", "--chat-template", "no.jinja"], "--chat-template: cannot read no.jinja"),
        (["serve", "--gpu-memory-utilization", "90"], "above 0 and at most 1"),
        (["prefill", "--kv-transfer", "store"], "needs --kv"),
        (["serve", "--api-key", ""], "--api-key must be printable"),
        (["decode", "--tls-cert", "a.pem"], "go together"),
        (["decode", "--tls-cert", __file__, "--tls-key", __file__], "must be a PEM certificate"),
        (["router", "--workers", "127.0.0.1:1", "--worker-tls-ca", __file__], "must be a file of PEM"),
        (["router"], "--workers"),
        (["router", "--workers", "nowhere"], "host:port"),
        (["status", "--url", "ftp://127.0.0.1"], "--url must begin with http"),
        (["sevre"], "give a command: serve, chat"),
    ],
    ids=str,
)
def test_a_wrong_flag(args, expected):
    assert fails_with(expected, *args) == []


def test_a_wrong_variable():
    assert fails_with("BATON_PREFILL", "serve", BATON_PREFILL="many") == []


def test_an_unknown_model():
    assert (
        fails_with("lacks files of 'nobody/no-such-model'", "serve", "nobody/no-such-model", HF_HUB_OFFLINE="1") == []
    )


def test_an_unknown_architecture(tiny_model, tmp_path):
    edit_json(shutil.copytree(tiny_model, tmp_path / "model") / "config.json", architectures=["Mamba"])
    assert fails_with("Baton serves only LlamaForCausalLM", "serve", tmp_path / "model") == []


@pytest.mark.parametrize(
    ("flags", "expected"),
    [(["--num-gpu-blocks-override", 10**10], "too little memory"), (["--max-model-len", 10**6], "give 32768 or less")],
)
def test_a_request_for_more_than_there_is(tiny_model, flags, expected):
    assert fails_with(expected, "serve", tiny_model, *flags) == []


@pytest.mark.parametrize("command", [["serve"], ["decode"], ["router", "--workers", "127.0.0.1:1"]], ids=str)
def test_a_busy_port(tiny_model, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert fails_with("choose another with --port", *command, tiny_model, "--port", taken.getsockname()[1]) == []


def test_a_busy_http_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert fails_with("choose another with --http-port", "kvstore", "--http-port", taken.getsockname()[1]) == []


def test_cuda_without_a_gpu(tiny_model):
    fails_with("--device cuda finds 0 GPUs", "serve", tiny_model, "--device", "cuda", "--prefill", 0)


def test_a_fault_that_every_worker_meets_is_said_once(tiny_model, tmp_path):
    os.truncate(shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors", 5000)
    fails_with("model.safetensors is truncated", "serve", tmp_path / "model")


@pytest.mark.parametrize("command", ["status", "chat"])
def test_no_router(command):
    assert fails_with("start one with `baton serve`", command, "--url", f"127.0.0.1:{reserve_port()}") == []
