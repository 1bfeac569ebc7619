"""--lora-modules."""

from collections.abc import Iterable

from baton.config.values import quoted, read_json
from baton.core.errors import BatonError

MAX_NAME_LENGTH = 256


def parse_lora_modules(entries: Iterable[object]) -> dict[str, str]:
    """Paths by name. As in vLLM, an entry is `name=path`, or JSON with those two keys."""
    paths: dict[str, str] = {}
    for entry in map(str, entries):
        name, _, path = entry.partition("=")
        if entry.lstrip().startswith("{"):
            fields = read_json("--lora-modules", entry, dict)
            name, path = fields.get("name", ""), fields.get("path", "")
        if not (is_adapter_name(name) and path and isinstance(path, str)):
            raise BatonError(f"--lora-modules takes name=path for each adapter, not {quoted(entry)}.")
        if paths.setdefault(name, path) != path:
            raise BatonError(f"--lora-modules has two adapters named {quoted(name)}.")
    return paths


def is_adapter_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()
