import json
import os
import re
import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import LLM, BatonError, SamplingParams
from baton.checkpoint.files import open_checkpoint
from baton.kernels.reference import ReferenceOps
from baton.layers.weights import shards
from baton.models.loader import load_model
from tests.support.tiny import EOS, VOCAB_SIZE, edit_json, forcing, save_tiny_model


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def test_a_missing_tensor_is_named(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(BatonError, match=r"no tensor model\.layers\.1\.mlp\.up_proj\.weight"):
        LLM(folder)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, path.stat().st_size - 1)])
def test_a_missing_or_truncated_shard_is_named(tmp_path, damage):
    shard = sorted(save_tiny_model(tmp_path, shard_size="100KB").glob("*.safetensors"))[1]
    damage(shard)
    with pytest.raises(BatonError, match=shard.name):
        LLM(tmp_path)


def test_a_config_that_does_not_fit_the_tensors_is_refused(folder):
    edit_json(folder / "config.json", intermediate_size=101)
    with pytest.raises(BatonError, match=r"gate_proj.weight is \[100, 60\], but config.json implies \[101, 60\]"):
        LLM(folder)


def test_a_pickle_is_never_loaded(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(BatonError, match=r"model\.safetensors is missing"):
        LLM(folder)


def test_a_large_tensor_is_read_in_pieces_and_a_file_that_shrinks_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "READ_BYTES", 100)
    path, tensor = tmp_path / "model.safetensors", torch.randn(33, 7)
    save_file({"a": torch.ones(3), "b": tensor}, path)
    stored = shards.list_tensors([path])["b"]
    assert torch.equal(stored.read(), tensor)
    os.truncate(path, path.stat().st_size - 1)
    assert torch.equal(stored.read(slice(5, 32)), tensor[5:32])
    with pytest.raises(BatonError, match=r"truncated.*ends inside b"):
        stored.read()


def test_shards_are_read_at_once(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, num_hidden_layers=12, shard_size="500KB")
    read, both_reading, paths = shards.StoredTensor.read, threading.Barrier(2, timeout=60), set()

    def read_together(self, *args):
        if self.name.endswith("q_proj.weight"):
            both_reading.wait()
            paths.add(self.path)
        return read(self, *args)

    monkeypatch.setattr(shards.StoredTensor, "read", read_together)
    assert len(load_model(open_checkpoint(str(tmp_path), weights=True), ReferenceOps()).layers) == 12
    assert len(paths) > 1


def test_only_the_positions_that_can_be_used_take_memory(folder, tiny_llm):
    edit_json(folder / "config.json", max_position_embeddings=2**40)
    request = [5] * 30, SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)
    assert (
        LLM(folder, dtype="float32", max_model_len=40).generate(*request)[0].outputs
        == tiny_llm.generate(*request)[0].outputs
    )


def test_the_log_times_each_phase(folder, caplog):
    caplog.set_level("INFO", "baton")
    LLM(folder)
    assert re.findall(r"(\w[\w ]+) in \d+\.\d s", "\n".join(caplog.messages)) == ["Loaded the weights", "Warmed up"]


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_broken_file_is_one_line(folder, name):
    (folder / name).write_text("{broken")
    with pytest.raises(BatonError, match=name) as refusal:
        LLM(folder)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(folder, tiny_llm, encoding):
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    chat = [{"role": "user", "content": "hi"}], SamplingParams(seed=0)
    assert LLM(folder, dtype="float32").chat(*chat)[0].outputs == tiny_llm.chat(*chat)[0].outputs


def test_every_eos_id_stops(folder):
    edit_json(folder / "config.json", eos_token_id=[10, 11])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 12}))
    llm = LLM(folder)
    for token in (10, 11, 12, EOS):
        [answer] = llm.generate([50], SamplingParams(**forcing([20, token, 21])), use_tqdm=False)[0].outputs
        assert (answer.token_ids, answer.finish_reason) == ([20, token], "stop")


def test_padding_ids_are_never_sampled(tmp_path):
    llm = LLM(save_tiny_model(tmp_path, vocab_size=2 * VOCAB_SIZE))
    params = SamplingParams(temperature=100, max_tokens=200, ignore_eos=True, seed=0)
    assert 0.9 * VOCAB_SIZE < max(llm.generate("a", params, use_tqdm=False)[0].outputs[0].token_ids) < VOCAB_SIZE


def test_dummy_weights_need_no_file_and_are_the_same_each_time(folder):
    (folder / "model.safetensors").unlink()
    params = SamplingParams(seed=0, ignore_eos=True)
    first, second = (LLM(folder, load_format="dummy").generate("a", params, use_tqdm=False) for _ in range(2))
    assert first == second
    assert len(set(first[0].outputs[0].token_ids)) > 1


def test_yarn_pasted_beside_rope_parameters_keeps_their_base(folder):
    edit_json(folder / "config.json", rope_parameters={"rope_theta": 1e6}, rope_scaling={"type": "yarn", "factor": 4})
    assert open_checkpoint(str(folder), weights=False).config.layers[0].rope.theta == 1e6


def test_a_quantization_that_config_json_does_not_mention_is_refused(folder):
    (folder / "hf_quant_config.json").write_text("{}")
    with pytest.raises(BatonError, match="modelopt"):
        open_checkpoint(str(folder), weights=False)
