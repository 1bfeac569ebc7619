"""A model's files, found in a folder or fetched from the Hugging Face hub."""

import io
import json
import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import xxhash

from baton.checkpoint.at_load import with_quantization
from baton.checkpoint.fields import Fields, get
from baton.checkpoint.model_config import ModelConfig
from baton.checkpoint.overrides import apply_overrides
from baton.checkpoint.parse.pooling import parse_with_pooling
from baton.checkpoint.parse.vision import PROCESSOR_FILES as IMAGE_FILES
from baton.checkpoint.parse.vision import with_vision
from baton.checkpoint.pooling import FILES as POOLING_FILES
from baton.checkpoint.quantization import parse_formats
from baton.checkpoint.tiktoken import RANKS, converted
from baton.config.engine import ModelChoice
from baton.core.errors import BatonError, first_line
from baton.core.host.phases import phase

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")
# An index must not lead out of its folder, or fetch a pickle or a pattern of files.
_SHARD_NAME = re.compile(r"(\w[\w.-]*/)*\w[\w .+-]*\.safetensors")
_WEIGHTS = "model.safetensors"
_MODELOPT_CONFIG = "hf_quant_config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MEDUSA_WEIGHTS = "medusa_lm_head.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"
# A multimodal checkpoint may keep its chat template only here, where a tokenizer does not look.
_PROCESSOR_FILES = ["chat_template.json", "processor_config.json"]
_TOKENIZERS = ["tokenizer.json", RANKS]
_TEXT_FILES = [
    "config.json",
    "generation_config.json",
    *_TOKENIZERS,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    *_PROCESSOR_FILES,
]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    other_tokenizer: Path | None = None
    """The folder of --tokenizer."""
    given: ModelChoice = field(default_factory=ModelChoice)
    """What it was opened with."""

    @property
    def choice(self) -> ModelChoice:
        """With which another process on this host opens the same, without asking the hub."""
        tokenizer = str(self.other_tokenizer) if self.other_tokenizer else None
        found: dict[str, Any] = dict.fromkeys(["revision", "tokenizer_revision"]) | {"served_model_name": ()}
        return replace(self.given, model=str(self.folder), tokenizer=tokenizer, **found)

    @property
    def overrides(self) -> Fields:
        return self.given.hf_overrides or {}

    @property
    def tokenizer_folder(self) -> Path:
        return self.other_tokenizer or self.folder

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        return apply_overrides(read_config(self.folder / "config.json"), self.overrides)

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
        folder = self.tokenizer_folder
        if (folder / RANKS).is_file() and not (folder / "tokenizer.json").exists():
            return converted(folder / RANKS, _optional_json(folder / "tokenizer_config.json"))
        return _existing(folder / "tokenizer.json")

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
        token = _optional_json(self.tokenizer_folder / "tokenizer_config.json").get("eos_token")
        found: list[Any] = [self.vocab.get(str(token.get("content") if isinstance(token, dict) else token or ""))]
        config, generation = self.raw_config, _optional_json(self.folder / "generation_config.json")
        for fields in (config, get(config, "text_config", dict, {}), generation):
            ids = fields.get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        return frozenset(token for token in found if isinstance(token, int) and 0 <= token < self.vocab_size)

    def write_clean_copy(self, target: Path) -> None:
        """Its text files, checked and in plain UTF-8, for libraries that stumble over a BOM or name no file."""
        source = self.tokenizer_folder
        for path in {self.tokenizer_file, *(path for pattern in _TEXT_FILES for path in source.glob(pattern))}:
            if path.suffix == ".json":
                read_json(path)
            copy = target / (path.relative_to(source) if path != self.tokenizer_file else path.name)
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(read_text(path), encoding="utf-8")
        # Beside additional templates, Transformers sees a default one only if that is a file too.
        if not (own := target / "chat_template.jinja").exists():
            holders = (_optional_json(source / name) for name in ("tokenizer_config.json", *_PROCESSOR_FILES))
            template = next(filter(None, (holder.get("chat_template") for holder in holders)), None)
            if isinstance(template, str):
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
        return any((self.tokenizer_folder / name).exists() for name in _TOKENIZERS)


def open_checkpoint(
    choice: ModelChoice | str,
    *,
    weights: bool,
    revision: str | None = None,
    parse: Callable[[dict[str, Any]], ModelConfig] | None = None,
) -> Checkpoint:
    """Find a model. One that Baton cannot run is refused before its weights are downloaded."""
    choice = ModelChoice(choice, revision=revision) if isinstance(choice, str) else choice
    model, overrides, download = choice.model, choice.hf_overrides or {}, partial(_download, choice.download_dir)
    on_hub = (local := _local_folder("model", model)) is None
    described_by = [*_TEXT_FILES, *POOLING_FILES, _WEIGHT_INDEX, _MODELOPT_CONFIG, ADAPTER_CONFIG]
    folder = local or download(model, described_by, choice.revision)
    if (folder / ADAPTER_CONFIG).exists() and (on_hub or any(folder.glob("adapter_model.*"))):
        raise _is_an_adapter(model, folder)
    raw = apply_overrides(read_config(folder / "config.json"), overrides)
    if on_hub and raw.get("vision_config") and choice.max_images:
        with suppress(BatonError):  # with no network, a cache that lacks them still serves text
            download(model, [*IMAGE_FILES], folder.name)

    def read(name: str, kind: type) -> Any:
        return _optional_json(folder / name, kind)

    config = parse(raw) if parse else with_vision(parse_with_pooling(raw, read, choice), raw, read, choice)
    checkpoint = Checkpoint(folder, with_quantization(config, choice.quantization), find_tokenizer(choice), choice)
    if checkpoint.raw_config.get("transformers_weights") not in (None, _WEIGHTS, _WEIGHT_INDEX):
        raise BatonError(f"config.json: transformers_weights is not supported; name the weights {_WEIGHTS}.")
    if on_hub and weights and not all((folder / name).exists() for name in checkpoint.weight_names):
        with phase("Downloaded the weights"):
            download(model, checkpoint.weight_names, folder.name, progress=True)
    return checkpoint


def find_adapter(name: str, download_dir: str | None) -> Path:
    return _local_folder("adapter", name) or _download(download_dir, name, [ADAPTER_CONFIG, ADAPTER_WEIGHTS], None)


def _is_an_adapter(name: str, folder: Path) -> BatonError:
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    base = base if isinstance(base, str) and base.isprintable() and 0 < len(base) < 256 else "BASE_MODEL"
    command = shlex.join(["baton", "serve", base, "--enable-lora", "--lora-modules", f"{Path(name).name}={name}"])
    return BatonError(f"{name} holds an adapter, which needs its base model; serve it with `{command}`.")


def find_tokenizer(choice: ModelChoice) -> Path | None:
    """The folder that --tokenizer and --tokenizer-revision name. None if that is the model's."""
    name, revision = choice.tokenizer or choice.model, choice.tokenizer_revision
    if name == choice.model and not revision:
        return None
    folder = _local_folder("tokenizer", name) or _download(choice.download_dir, name, _TEXT_FILES, revision)
    if not any((folder / each).is_file() for each in _TOKENIZERS):
        raise BatonError(f"the tokenizer {name!r} has no tokenizer.json; give --tokenizer one that has.")
    return folder


def read_config(file: Path) -> dict[str, Any]:
    """Older versions of ModelOpt say nothing in config.json, or leave there how the model was quantized before."""
    raw = read_json(file)
    if (path := file.parent / _MODELOPT_CONFIG).exists():
        settings = {"quantization_config": read_json(path) | {"quant_method": "modelopt"}}
        try:
            parse_formats(settings)
        except BatonError as error:
            raise BatonError(f"{_MODELOPT_CONFIG}: {str(error).removeprefix('config.json').lstrip(': ')}") from error
        raw |= settings
    return raw


def _local_folder(kind: str, name: str) -> Path | None:
    """None for a name on the hub."""
    # Unlike Path's own methods, these do not raise for an unknown user or a name that is too long.
    local = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.isdir(local):  # noqa: PTH112
        return local.absolute()
    if os.path.lexists(local) or not _HUB_NAME.fullmatch(name):
        raise BatonError(f"the {kind} {name!r} is not a folder or a hub name; give one like {ModelChoice.model}.")
    return None


def read_text(path: Path) -> str:
    """The file's text, in UTF-8 or in the UTF-16 that some Windows tools write, with plain newlines."""
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise BatonError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise BatonError(f"cannot read {path}: byte {error.start} is not UTF-8; save the file as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    content: dict[str, Any] = _optional_json(_existing(path))
    return content


def _optional_json(path: Path, kind: type = dict) -> Any:
    """It holds a dict or a list, and without the file that is empty."""
    try:
        content = json.loads(read_text(path)) if path.exists() else kind()
    except (ValueError, RecursionError) as error:
        raise BatonError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, kind):
        raise BatonError(f"{path} must hold a JSON {'object' if kind is dict else 'list'}.")
    return content


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise BatonError(f"{path} is missing; a model needs config.json, tokenizer.json and safetensors weights.")
    return path


def _download(cache: str | None, name: str, files: list[str], revision: str | None, *, progress: bool = False) -> Path:
    from huggingface_hub import constants, errors, snapshot_download
    from tqdm.auto import tqdm

    class Silent(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    try:
        bars = None if progress else Silent
        cache = cache and os.path.abspath(os.path.expanduser(cache))  # noqa: PTH100, PTH111
        return Path(
            snapshot_download(
                name, revision=revision or None, cache_dir=cache or None, allow_patterns=files, tqdm_class=bars
            )
        )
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
