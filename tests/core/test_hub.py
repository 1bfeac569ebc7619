"""Fetching a model with the hub's real client, from a small hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from baton import LLM, BatonError
from baton.checkpoint.files import open_checkpoint
from baton.config.engine import ModelChoice
from tests.support.images import save_vision_model
from tests.support.tiny import edit_json, save_tiny_model

NAME = "baton/tiny"
COMMITS = {"main": "a" * 40, "v2": "b" * 40}


class Hub(ThreadingHTTPServer):
    def __init__(self, folders):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folders, self.token, self.fetched = folders, None, []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        kind, revision, *file = self.path.partition("?")[0].partition(f"{NAME}/")[2].split("/")
        commit = COMMITS.get(revision, revision)
        if not (folder := self.server.folders.get(commit)):
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif kind == "revision":
            self.answer(200, json.dumps({"id": NAME, "sha": commit}).encode())
        elif kind == "tree":
            files = [{"type": "file", "path": p.name, "size": p.stat().st_size, "oid": "0"} for p in folder.iterdir()]
            self.answer(200, json.dumps(files).encode())
        elif self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            self.server.fetched += file
            content = folder.joinpath(*file).read_bytes()
            self.answer(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    main, v2 = shutil.copytree(tiny_model, tmp_path / "main"), tmp_path / "v2"
    save_tiny_model(v2, num_hidden_layers=1, shard_size="100KB")
    for name in ("pytorch_model.bin", "modeling_tiny.py", "consolidated.safetensors"):
        (v2 / name).write_text("never wanted")
    with Hub({COMMITS["main"]: main, COMMITS["v2"]: v2}) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        template = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "a stranger's")
        yield server
        server.shutdown()


def test_a_revision_is_fetched_with_its_shards_and_no_code_or_pickle(hub):
    checkpoint = open_checkpoint(NAME, weights=True, revision="v2")
    assert (checkpoint.config.num_layers, open_checkpoint(NAME, weights=False).config.num_layers) == (1, 2)
    assert len(checkpoint.weight_files) > 1
    assert {name for name in hub.fetched if not name.endswith((".json", ".jinja"))} == {*checkpoint.weight_names}


def test_the_image_processor_is_fetched_and_offline_a_cache_without_it_serves_text(hub, tmp_path, monkeypatch):
    hub.folders[COMMITS["main"]] = save_vision_model(tmp_path / "vision", "Gemma3")
    open_checkpoint(ModelChoice(NAME, language_model_only=True), weights=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(NAME, weights=True).config.vision is None
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert open_checkpoint(NAME, weights=True).config.vision


def test_an_unknown_revision(hub):
    with pytest.raises(BatonError, match="no branch, tag or commit 'v3'; check --revision"):
        LLM(NAME, revision="v3")


def test_a_gated_model_needs_hf_token(hub, monkeypatch):
    hub.token = "the owner's"
    with pytest.raises(BatonError, match=r"is gated.*HF_TOKEN"):
        open_checkpoint(NAME, weights=True)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert open_checkpoint(NAME, weights=True).weight_files


def test_offline_the_cache_serves_what_it_has(hub, monkeypatch):
    files = open_checkpoint(NAME, weights=True, revision="v2").weight_files
    open_checkpoint(NAME, weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.folders.clear()
    assert open_checkpoint(NAME, weights=True, revision="v2").weight_files == files
    with pytest.raises(BatonError, match="HF_HUB_OFFLINE is set"):
        open_checkpoint(NAME, weights=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["TinyForCausalLM"], "auto_map": {"AutoModel": "modeling_tiny.Tiny"}},
        {"rope_parameters": {"rope_type": "longrope"}},
        {"quantization_config": {"quant_method": "bitsandbytes"}},
    ],
    ids=str,
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, changes):
    edit_json(hub.folders[COMMITS["main"]] / "config.json", **changes)
    with pytest.raises(BatonError, match="not supported"):
        LLM(NAME)
    assert "config.json" in hub.fetched
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize("shard", ["pytorch_model.bin", "../main/model.safetensors", "*.safetensors"])
def test_an_index_may_name_only_safetensors_files_of_its_own(hub, shard):
    edit_json(hub.folders[COMMITS["v2"]] / "model.safetensors.index.json", weight_map={"lm_head.weight": shard})
    with pytest.raises(BatonError, match="not a safetensors file beside it"):
        open_checkpoint(NAME, weights=True, revision="v2")
