"""How a worker says what it serves, so that a router can open the same tokenizer and config."""

import json
from collections.abc import Iterable
from dataclasses import asdict, fields, replace
from pathlib import Path

import xxhash

from baton.checkpoint.files import Checkpoint, read_text
from baton.checkpoint.parse.vision import PROCESSOR_FILES as IMAGE_FILES
from baton.checkpoint.pooling import FILES as POOLING_FILES
from baton.config.engine import ModelChoice
from baton.rpc import worker_pb2 as pb

_MODEL_FILES = ["config.json", "generation_config.json", *POOLING_FILES]
_TOKENIZER_FILES = [
    *("tokenizer_config.json", "special_tokens_map.json", "processor_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
]


def describe(checkpoint: Checkpoint) -> pb.Hello:
    """The part of a Hello that is about its model's files. A branch may move, so a hub model is named by its commit."""
    given = checkpoint.given
    model, revision = _pinned(given.model, checkpoint.folder)
    choice = replace(given, model=model, revision=revision, served_model_name=given.names, download_dir=None)
    if checkpoint.other_tokenizer:
        tokenizer, revision = _pinned(given.tokenizer or given.model, checkpoint.other_tokenizer)
        choice = replace(choice, tokenizer=tokenizer, tokenizer_revision=revision)
    return pb.Hello(
        model=given.name,
        aliases=given.names[1:],
        choice=json.dumps(asdict(choice)),
        revision=_commit(checkpoint.folder),
        tokenizer_digest=checkpoint.tokenizer_digest,
        text_digest=text_digest(checkpoint),
    )


def announced_choice(hello: pb.Hello) -> ModelChoice:
    """Less the settings that only a later release has."""
    settings = json.loads(hello.choice)
    return ModelChoice(**{each.name: settings[each.name] for each in fields(ModelChoice) if each.name in settings})


def announced_names(hello: pb.Hello) -> list[str]:
    return [*filter(None, [hello.model]), *hello.aliases]


def text_digest(checkpoint: Checkpoint) -> str:
    """Of what turns a request into tokens and parameters, wherever its files lie."""
    given, config = checkpoint.given, checkpoint.config
    texts = [_texts(checkpoint.folder, _MODEL_FILES), _texts(checkpoint.tokenizer_folder, _TOKENIZER_FILES)]
    tasks = [config.generates, asdict(config.pooling) if config.pooling else None]
    parts: list[object] = [checkpoint.tokenizer_digest, texts, checkpoint.overrides, tasks]
    if config.vision:  # only then are these files downloaded
        parts += [_texts(checkpoint.folder, IMAGE_FILES), given.mm_processor_kwargs or {}, given.max_images]
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True).encode())


def _texts(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    return {str(path.relative_to(folder)): read_text(path) for pattern in patterns for path in folder.glob(pattern)}


def _pinned(name: str, folder: Path) -> tuple[str, str | None]:
    is_folder = Path(name).expanduser().absolute() == folder
    return (str(folder), None) if is_folder else (name, _commit(folder))


def _commit(folder: Path) -> str | None:
    return folder.name if folder.parent.name == "snapshots" else None
