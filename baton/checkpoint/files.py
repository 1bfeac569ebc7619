"""A model's files, found in a folder or fetched from the Hugging Face hub."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from baton.checkpoint.fields import get
from baton.checkpoint.model_config import ModelConfig
from baton.checkpoint.parse import parse_model_config
from baton.config.engine import ModelChoice
from baton.core.errors import BatonError, first_line
from baton.core.host.phases import phase

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")
# An index must not lead out of its folder, or fetch a pickle or a pattern of files.
_SHARD_NAME = re.compile(r"(\w[\w.-]*/)*\w[\w .+-]*\.safetensors")
_WEIGHTS = "model.safetensors"
_MODELOPT_CONFIG = "hf_quant_config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_MEDUSA_WEIGHTS = "medusa_lm_head.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
# A multimodal checkpoint may keep its chat template only here, where a tokenizer does not look.
_PROCESSOR_FILES = ["chat_template.json", "processor_config.json"]
_TEXT_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    *_PROCESSOR_FILES,
]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    @cached_property
    def weight_names(self) -> list[str]:
        if (self.folder / _WEIGHTS).exists():  # as in Transformers, it goes before an index that was left beside it
            return [_WEIGHTS]
        if not (self.folder / _WEIGHT_INDEX).exists():
            return [_MEDUSA_WEIGHTS if "medusa_num_heads" in self.raw_config else _WEIGHTS]
        shards = read_json(self.folder / _WEIGHT_INDEX).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise BatonError(f"{self.folder / _WEIGHT_INDEX} has no valid weight_map; download the model again.")
        names = sorted(set(shards.values()))
        for name in names:
            if not _SHARD_NAME.fullmatch(name):
                raise BatonError(f"{self.folder / _WEIGHT_INDEX} names {name!r:.80}, not a safetensors file beside it.")
        return names

    @property
    def weight_files(self) -> list[Path]:
        return [_existing(self.folder / name) for name in self.weight_names]

    @property
    def tokenizer_file(self) -> Path:
        return _existing(self.folder / "tokenizer.json")

    @cached_property
    def tokenizer_digest(self) -> str:
        """Equal where token ids mean the same. Empty without a tokenizer."""
        return xxhash.xxh3_64_hexdigest(read_text(self.tokenizer_file).encode()) if self._has_tokenizer else ""

    @cached_property
    def vocab_size(self) -> int:
        """How many ids are real tokens. The model's own vocabulary may be padded past that."""
        return min(self.config.vocab_size, max(self.vocab.values(), default=self.config.vocab_size) + 1)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Every id that ends an answer. Each of the three files may name some that the others lack."""
        token = self._optional_json("tokenizer_config.json").get("eos_token")
        found: list[Any] = [self.vocab.get(str(token.get("content") if isinstance(token, dict) else token or ""))]
        config, generation = map(self._optional_json, ("config.json", "generation_config.json"))
        for fields in (config, get(config, "text_config", dict, {}), generation):
            ids = fields.get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        return frozenset(token for token in found if isinstance(token, int) and 0 <= token < self.vocab_size)

    def write_clean_copy(self, target: Path) -> None:
        """Its text files, checked and in plain UTF-8, for libraries that stumble over a BOM or name no file."""
        for path in {self.tokenizer_file, *filter(Path.exists, (self.folder / name for name in _TEXT_FILES))}:
            if path.suffix == ".json":
                read_json(path)
            (target / path.name).write_text(read_text(path), encoding="utf-8")
        own = target / "chat_template.jinja"
        if not (own.exists() or self._optional_json("tokenizer_config.json").get("chat_template")):
            templates = (self._optional_json(name).get("chat_template") for name in _PROCESSOR_FILES)
            if template := next((each for each in templates if isinstance(each, str)), ""):
                own.write_text(template, encoding="utf-8")

    @cached_property
    def vocab(self) -> dict[str, int]:
        if not self._has_tokenizer:
            return {}
        from tokenizers import Tokenizer

        text = read_text(self.tokenizer_file)
        try:
            return dict(Tokenizer.from_str(text).get_vocab())
        except Exception as error:  # the library raises nothing narrower
            raise BatonError(f"cannot read {self.tokenizer_file}: {first_line(error)}") from error

    @property
    def _has_tokenizer(self) -> bool:
        return (self.folder / "tokenizer.json").exists()

    def _optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).exists() else {}


def open_checkpoint(
    model: str,
    *,
    weights: bool,
    revision: str | None = None,
    parse: Callable[[dict[str, Any]], ModelConfig] = parse_model_config,
) -> Checkpoint:
    """Find `model`. One that Baton cannot run is refused before its weights are downloaded."""
    # Unlike Path's own methods, these do not raise for an unknown user or a name that is too long.
    local = Path(os.path.expanduser(model))  # noqa: PTH111
    on_hub = not os.path.isdir(local)  # noqa: PTH112
    if on_hub and (os.path.lexists(local) or not _HUB_NAME.fullmatch(model)):
        raise BatonError(f"the model {model!r} is not a folder or a hub name; give one like {ModelChoice.model}.")
    folder = (
        _download(model, [*_TEXT_FILES, _WEIGHT_INDEX, _MODELOPT_CONFIG, _ADAPTER_CONFIG], revision or None)
        if on_hub
        else local.absolute()
    )
    checkpoint = Checkpoint(folder, parse(read_json(folder / "config.json")))
    if (folder / _MODELOPT_CONFIG).exists():  # older versions say nothing in config.json
        raise BatonError("the quantization 'modelopt' is not supported; choose a model with fp8 or compressed-tensors.")
    if checkpoint.raw_config.get("transformers_weights") not in (None, _WEIGHTS, _WEIGHT_INDEX):
        raise BatonError(f"config.json: transformers_weights is not supported; name the weights {_WEIGHTS}.")
    if (folder / _ADAPTER_CONFIG).exists() and (on_hub or any(folder.glob("adapter_model.*"))):
        raise BatonError(f"{model} holds an adapter, which Baton would not apply; merge it, or move it out.")
    if on_hub and weights and not all((folder / name).exists() for name in checkpoint.weight_names):
        with phase("Downloaded the weights"):
            _download(model, checkpoint.weight_names, folder.name, progress=True)
    return checkpoint


def read_text(path: Path) -> str:
    """The file's text, in UTF-8 or in the UTF-16 that some Windows tools write, with plain newlines."""
    try:
        data = path.read_bytes()
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise BatonError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise BatonError(f"cannot read {path}: byte {error.start} is not UTF-8; save the file as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(_existing(path)))
    except (ValueError, RecursionError) as error:
        raise BatonError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise BatonError(f"{path} must hold a JSON object.")
    return content


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise BatonError(f"{path} is missing; a model needs config.json, tokenizer.json and safetensors weights.")
    return path


def _download(name: str, files: list[str], revision: str | None, *, progress: bool = False) -> Path:
    from huggingface_hub import constants, errors, snapshot_download
    from tqdm.auto import tqdm

    class Silent(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    try:
        bars = None if progress else Silent
        return Path(snapshot_download(name, revision=revision, allow_patterns=files, tqdm_class=bars))
    except errors.GatedRepoError as error:
        raise BatonError(f"the model {name!r} is gated; accept its terms on the hub and set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise BatonError(f"the model {name!r} has no branch, tag or commit {revision!r}; check --revision.") from error
    except errors.RepositoryNotFoundError as error:
        raise BatonError(f"no folder or hub model is named {name!r}; check the name, or set HF_TOKEN.") from error
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        if constants.HF_HUB_OFFLINE:
            missing = f"the cache lacks files of {name!r} at {revision or 'main'}"
            raise BatonError(f"{missing}, and HF_HUB_OFFLINE is set; unset it for one start.") from error
        advice = "check the name and the network, or give a folder"
        raise BatonError(f"cannot get the model {name!r}; {advice} ({first_line(error)})") from error
