"""How a worker says what it serves, so that a router can open the same tokenizer and config."""

import json
from dataclasses import asdict, fields, replace
from pathlib import Path

import xxhash

from baton.checkpoint.files import Checkpoint, read_text
from baton.checkpoint.parse.vision import PROCESSOR_FILES as IMAGE_FILES
from baton.checkpoint.pooling import FILES as POOLING_FILES
from baton.config.engine import ModelChoice
from baton.rpc import worker_pb2 as pb

_READ_AT_THE_EDGE = [
    *("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *POOLING_FILES,
    *IMAGE_FILES,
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
    files = [path for pattern in _READ_AT_THE_EDGE for path in sorted(checkpoint.folder.glob(pattern))]
    texts = {str(path.relative_to(checkpoint.folder)): read_text(path) for path in files}
    given, config = checkpoint.given, checkpoint.config
    tasks = [config.generates, asdict(config.pooling) if config.pooling else None]
    parts = [checkpoint.tokenizer_digest, texts, given.mm_processor_kwargs or {}, given.max_images, tasks]
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True).encode())


def _pinned(name: str, folder: Path) -> tuple[str, str | None]:
    is_folder = Path(name).expanduser().absolute() == folder
    return (str(folder), None) if is_folder else (name, _commit(folder))


def _commit(folder: Path) -> str | None:
    return folder.name if folder.parent.name == "snapshots" else None
