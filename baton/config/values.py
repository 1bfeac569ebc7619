"""Settings' values as people write them, and every problem of a set of them at once."""

import json
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, TypeVar

from baton.core.errors import BatonError

Settings = TypeVar("Settings")

COUNTS = ("--max-model-len", "--max-num-batched-tokens")
"""The flags whose numbers may have a suffix."""

_COUNT = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)([kmgKMG])")
_URL_PASSWORD = re.compile(r"(?<=://)\S*@")


def without_passwords(text: str) -> str:
    return _URL_PASSWORD.sub("***@", text)


def quoted(value: object) -> str:
    """For a message. Only its first word, since a slip in quoting can put the rest of a command line in a value."""
    first, *rest = without_passwords(str(value)).split() or [""]
    return repr(f"{first:.40}" + " ..." * bool(rest))


def read_count(name: str, text: str) -> int | None:
    """As in vLLM, 32k is 32,000 and 32K is 32,768, and a length of auto or -1 is the default: the most that fits."""
    if name == "--max-model-len" and text.strip().lower() in ("auto", "-1"):
        return None
    if found := _COUNT.fullmatch(text.strip()):
        number, suffix = found.groups()
        return int(Decimal(number) * (1000 if suffix.islower() else 1024) ** (1 + "kmg".index(suffix.lower())))
    try:
        return int(text)
    except ValueError:
        raise BatonError(f"{name} must be a whole number, such as 8192, 8K or 8k, not {quoted(text)}.") from None


def read_json(name: str, text: str, kind: type) -> Any:
    """`kind` is dict or list. An error never quotes the text, which may hold a password."""
    try:
        value, cause = json.loads(text), ""
    except (ValueError, RecursionError) as error:
        value, cause = None, f" ({error})"
    if not isinstance(value, kind):
        example = """object, like '{"name": 1}'""" if kind is dict else """list, like '["a", "b"]'"""
        raise BatonError(f"{name} must be a JSON {example}{cause}.")
    return value


def is_json_object(value: object) -> bool:
    try:
        return json.dumps(value, sort_keys=True).startswith("{")
    except (TypeError, ValueError):
        return False


def as_tuple(value: Any) -> tuple[Any, ...]:
    """For a setting that takes one value or several."""
    return tuple(value) if isinstance(value, list | tuple) else () if value is None else (value,)


def build(kind: Callable[..., Settings], values: Mapping[str, Any], problems: list[str]) -> Settings | None:
    """Settings stop at their first problem. So the value that it names is left out, and the others are tried again."""
    try:
        return kind(**values)
    except BatonError as error:
        problems.append(str(error))
        names = (word.replace("-", "_") for word in re.findall(r"--([\w-]+)", str(error)))
        if blamed := next((name for name in names if name in values), None):
            build(kind, {name: value for name, value in values.items() if name != blamed}, problems)
        return None
