"""The name under which an engine stores KV. Two engines share it only if their KV for the same tokens is the same."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

from baton.checkpoint.files import Checkpoint
from baton.checkpoint.model_config import WHOLE_CONTEXT
from baton.checkpoint.rope_config import RopeConfig
from baton.config.engine import EngineConfig
from baton.core.cache_spec import BLOCK_SIZE, FP8_KV
from baton.core.host.machine import cache_folder
from baton.stores.value import FORMAT_VERSION

_SHA256 = re.compile("[0-9a-f]{64}")
# Their keys follow from the listed sizes alone. Of other families, all that the text model's config says counts.
_PLAIN = (*(f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe")), "GPT2LMHeadModel")
_NO_BEARING = {"transformers_version", "_name_or_path", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id"}
_HEAD_KEYS = ("eagle_config", "eagle_aux_hidden_state_layer_ids")


def kv_namespace(checkpoint: Checkpoint, config: EngineConfig, head: Checkpoint | None = None) -> str:
    """`head` is an EAGLE or MTP head, whose KV is part of each block."""
    name = _digest(checkpoint, config, head)
    if checkpoint.config.has_own_family:
        return name
    # Another release of Transformers may lay a key out otherwise.
    return hashlib.sha256(f"{name} {version('transformers').split('.')[:2]}".encode()).hexdigest()[:32]


def _digest(checkpoint: Checkpoint, config: EngineConfig, head: Checkpoint | None = None) -> str:
    # Spelled out, so that a new field of the config cannot rename the blocks that users have stored.
    model, first = checkpoint.config, next(iter(checkpoint.config.attention.values()))
    identity = {
        "format": FORMAT_VERSION,
        "block_size": BLOCK_SIZE,
        "kv_dtype": config.kv_dtype,
        "architecture": model.architecture,
        "sizes": [model.vocab_size, model.hidden_size, model.intermediate_size, model.num_layers],
        "heads": [model.num_heads, first.num_kv_heads, first.head_dim],
        "biases": [
            bool(model.settings.get(key, checkpoint.raw_config.get(key))) or model.has_learned_positions
            for key in ("attention_bias", "mlp_bias")
        ],
        "norm_eps": model.norm_eps,
        "rope": _rope(first.rope) if first.rope else None,
        "weights": f"dummy {model.dtype}" if config.dummy_weights else _digests(checkpoint.weight_files),
    }
    if config.kv_dtype == FP8_KV:  # which otherwise says what the model computes in
        identity["dtype"] = replace(config, kv_cache_dtype="auto").kv_dtype
    if sliding := [index for index, layer in model.attention.items() if layer.window < WHOLE_CONTEXT]:
        identity["window"] = [model.attention[sliding[0]].window, sliding]
    if not model.has_own_family:
        identity["model_impl"] = "transformers"
    if (
        not model.has_own_family
        or model.architecture not in _PLAIN
        or (first.rope and first.rope.partial_rotary_factor < 1)
    ):
        text = checkpoint.raw_config.get("text_config") or checkpoint.raw_config
        identity["config"] = json.dumps({key: text[key] for key in text.keys() - _NO_BEARING}, sort_keys=True)
    if experts := model.experts:
        identity["experts"] = [
            experts.count,
            experts.active,
            experts.intermediate_size,
            experts.normalize,
            experts.layers,
        ]
    if model.fp8:
        identity["fp8"] = model.fp8.block
    if formats := model.formats:
        rules = [[name.pattern, s and [s.kind, s.group, s.symmetric, s.actorder]] for name, s in formats.rules]
        identity["formats"] = [formats.packing, rules]
    if checkpoint.overrides:
        identity["hf_overrides"] = json.dumps(checkpoint.overrides, sort_keys=True)
    if head:
        identity["head"] = [kv_namespace(head, config), [head.raw_config.get(key) for key in _HEAD_KEYS]]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]


def weights_identity(checkpoint: Checkpoint, config: EngineConfig) -> str:
    """The same for engines that are the same model, whatever type they compute in and whatever drafts for them."""
    return _digest(checkpoint, replace(config, dtype="float32", kv_cache_dtype="auto"))


def _rope(rope: RopeConfig) -> list[object]:
    blend = [rope.beta_slow, rope.beta_fast, rope.original_max_len]
    own = {"llama3": blend, "yarn": [*blend, rope.attention_factor, rope.truncate]}
    return [rope.rope_type, rope.theta, rope.factor, *own.get(rope.rope_type, [])]


def _digests(files: list[Path]) -> list[str]:
    with ThreadPoolExecutor(8, "hash") as pool:
        return sorted(pool.map(_sha256, files))


def _sha256(path: Path) -> str:
    # The hub's cache names a large file by its SHA-256. That name may itself be a link, to one with another hash.
    blob, path = path.readlink() if path.is_symlink() else path, path.resolve()
    for each in (blob, path):
        if each.parent.name == "blobs" and _SHA256.fullmatch(each.name):
            return each.name
    # Any write changes ctime, which unlike mtime cannot be set back.
    status = path.stat()
    return _hash_file(path, repr((str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)))


@cache
def _hash_file(path: Path, state: str) -> str:
    memo = cache_folder("digests") / hashlib.sha256(state.encode()).hexdigest()
    with suppress(OSError, ValueError):
        if _SHA256.fullmatch(digest := memo.read_text()):
            return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):
        memo.write_text(digest)
    return digest
