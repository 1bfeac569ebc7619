"""`baton serve` with a vLLM user's flags, from the command line to the answers."""

import json
import shutil
import ssl
import subprocess
from contextlib import closing
from http.client import HTTPSConnection
from random import Random

import pytest

from baton_cli.pod.service import service_client
from baton_cli.pod.smoke import check
from tests.support.fleet import BATON, eventually, serve
from tests.support.oracle import Oracle
from tests.support.stores import server_program
from tests.support.tiny import edit_json, random_tokens

ROPE = {"rope_parameters": {"rope_type": "yarn", "factor": 4, "rope_theta": 500}}
PROMPT = random_tokens(100, seed=1)
CONFIG = """\
served-model-name: [chat, alias]
api-key: [first, other-key]
root_path: /llm
max-model-len: 1k
dtype: float32
swap-space: 4
"""


def certificate(path):
    """It signs itself, and has its key in the same file."""
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=DNS:localhost"
    command = [server_program("redis", "openssl"), *request.split(), "-keyout", path, "-out", path]
    subprocess.run(command, check=True, capture_output=True)
    return path


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    shutil.copytree(tiny_model, folder / "model", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    shutil.copytree(tiny_model, folder / "tokenizer", ignore=shutil.ignore_patterns("*.safetensors", "config.json"))
    (folder / "tokenizer/chat_template.jinja").write_text("{{ greeting }} {{ messages[0].content }}")
    (folder / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 9, "repetition_penalty": 99}')
    (folder / "serve.yaml").write_text(CONFIG)
    for name in ("router.pem", "client.pem"):
        certificate(folder / name)
    return folder


@pytest.fixture(scope="module")
def secured(folder):
    flags = "model --config serve.yaml --tokenizer tokenizer -dp 1 --seed 5 --generation-config . --block_size 128"
    flags += " --override-generation-config.repetition_penalty 1 --default-chat-template-kwargs.greeting Hello"
    flags += " --ssl-certfile router.pem --ssl-ca-certs client.pem --ssl-cert-reqs 2 --long-prefill-token-threshold 40"
    with serve(*flags.split(), "--hf-overrides", json.dumps(ROPE), cwd=folder, env={"VLLM_API_KEY": "third"}) as fleet:
        yield fleet
        assert "Traceback" not in fleet.log


@pytest.fixture(scope="module")
def post(secured, folder):
    context = ssl.create_default_context(cafile=folder / "router.pem")
    context.load_cert_chain(folder / "client.pem")

    def post(path, key="first", **body):
        with closing(HTTPSConnection("localhost", secured.port, context=context)) as connection:
            connection.request("POST", path, json.dumps(body), {"Authorization": f"Bearer {key}"})
            return json.load(connection.getresponse())

    return post


def test_the_seed_fixes_the_draws_of_requests_that_have_none(post):
    """It comes first, since every such request takes a draw."""

    def sample(**seed):
        return post("/v1/completions", prompt=PROMPT, top_k=0, temperature=2, ignore_eos=True, **seed)["choices"]

    draws, first, second = Random(5), sample(), sample()
    assert first == sample(seed=draws.getrandbits(64)) != second == sample(seed=draws.getrandbits(64))


def test_overrides_and_sampling_defaults_give_transformers_tokens(post, tiny_model, tiny_oracle, tmp_path):
    reply = post(
        "/llm/v1/completions", "other-key", model="alias", prompt=PROMPT, ignore_eos=True, return_token_ids=True
    )
    tokens = reply["choices"][0]["token_ids"]
    assert (reply["model"], len(tokens)) == ("chat", 9)
    edit_json(shutil.copytree(tiny_model, tmp_path / "edited") / "config.json", **ROPE)
    Oracle(tmp_path / "edited").check_greedy(PROMPT, tokens)
    with pytest.raises(AssertionError, match="differs"):
        tiny_oracle.check_greedy(PROMPT, tokens)


def test_the_other_tokenizers_template_gets_the_default_variables(post, tiny_tokenizer):
    for variables, text in [({}, "Hello you"), ({"greeting": "Bye"}, "Bye you")]:
        reply = post("/tokenize", messages=[{"role": "user", "content": "you"}], chat_template_kwargs=variables)
        assert b"".join(map(tiny_tokenizer.token_bytes, reply["tokens"])).decode() == text
        assert reply["max_model_len"] == 1000


def test_each_flag_without_effect_is_logged_once_and_no_key_is(secured, post):
    assert [secured.log.count(f"{name} has no effect") for name in ("--swap-space", "--block-size")] == [1, 1]
    assert f"ready at https://{secured.address}" in secured.log
    assert "other-key" not in secured.log
    assert post("/tokenize", "third", prompt="Hi")["error"]["code"] == "invalid_api_key"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--url https://localhost:{}/llm --tls-ca router.pem --tls-cert client.pem", "decode-0  ready"),
        pytest.param("--url https://localhost:{} --tls-ca router.pem", "may want --tls-cert", marks=pytest.mark.full),
        pytest.param("--url https://localhost:{}", "give its authority with --tls-ca", marks=pytest.mark.full),
        pytest.param("--url localhost:{}", "may want https://", marks=pytest.mark.full),
        pytest.param("--tls-ca serve.yaml", "must be PEM files", marks=pytest.mark.full),
    ],
)
def test_status_over_tls(secured, folder, flags, expected):
    command = [*BATON, "status", "--api-key", "first", *flags.format(secured.port).split()]
    assert (
        expected
        in subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout.decode()
    )


@pytest.mark.full
def test_replicas_of_split_workers_behind_tls_outlive_their_router(tiny_model, folder, monkeypatch):
    flags = ["-dp", 2, "-tp", 2, "--dtype", "float32", "--ssl-certfile", folder / "router.pem", "--threads", 1]
    flags += ["--tokenizer", folder / "tokenizer", "--hf-overrides", json.dumps(ROPE)]
    with serve(*flags, "--served-model-name", "chat", folder / "model", env={"VLLM_API_KEY": "key"}) as fleet:
        assert "Bearer $VLLM_API_KEY" in fleet.log
        [router] = [child for child in fleet.children() if child.cmdline()[-1] == "router"]
        router.kill()
        eventually(lambda: fleet.log.count("joined") == 4)
        monkeypatch.setenv("BATON_API_KEY", "key")
        hooks = service_client(f"https://{fleet.address}")
        assert check(hooks) == "chat answered, with 2 workers ready."
        assert [worker["id"] for worker in hooks.get("/fleet")["workers"]] == ["decode-0", "decode-1"]
        assert len(fleet.children()) == 5
