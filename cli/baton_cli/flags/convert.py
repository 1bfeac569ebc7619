"""What was given for one flag, as the value that its setting takes."""

import json
from collections.abc import Sequence
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import cyclopts

from baton.config.values import COUNTS, quoted, read_count, read_json
from baton.core.errors import BatonError
from baton_cli.flags.sources import VERBATIM
from baton_cli.flags.words import Given, Takes

_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}


def plain_type(hint: Any) -> Any:
    """Without its `| None`."""
    return get_args(hint)[0] if get_origin(hint) in (Union, UnionType) else hint


def choices(hint: Any) -> tuple[str, ...]:
    return get_args(plain_type(hint)) if get_origin(plain_type(hint)) is Literal else ()


def convert(history: Sequence[Given], hint: Any) -> Any:
    """The last time that a flag is given counts, but a list may be given in pieces, and JSON a key at a time."""
    last, name = history[-1], history[-1].flag.name
    if last.flag.takes is not Takes.NOTHING and not last.values:
        raise BatonError(f"{name} needs a value.")
    if last.flag.takes is Takes.JSON:
        is_text = plain_type(hint) is str
        if is_text and not last.keys:
            return last.values[0]
        return json.dumps(_object(history)) if is_text else _object(history)
    if any(each.keys for each in history):
        raise BatonError(f"{name} takes no JSON, so its name takes no dots.")
    if last.flag.takes is Takes.NOTHING:
        return _scalar(name, bool, last.values[0] if last.values else "true") != last.flag.is_negated
    if last.flag.takes is Takes.ONE:
        return read_count(name, last.values[0]) if name in COUNTS else _scalar(name, hint, last.values[0])
    texts = [text for each in history if each.source == last.source for text in each.values]
    if name not in VERBATIM:
        lists = (read_json(name, text, list) if text.startswith("[") else [text] for text in texts)
        texts = [str(item) for items in lists for item in items]
    return tuple(_scalar(name, get_args(plain_type(hint))[0], text) for text in texts)


def _scalar(name: str, hint: Any, text: str) -> Any:
    try:
        return cyclopts.convert(hint, [text])
    except cyclopts.CycloptsError:
        expected = _EXPECTED.get(plain_type(hint), f"one of {', '.join(choices(hint))}")
        raise BatonError(f"{name} must be {expected}, not {quoted(text)}.") from None


def _object(history: Sequence[Given]) -> dict[str, Any]:
    whole: dict[str, Any] = {}
    for each in history:
        if not each.values:
            raise BatonError(f"{each.flag.name} needs a value for each of its keys.")
        if not each.keys:
            whole = read_json(each.flag.name, each.values[0], dict)
            continue
        *path, key = each.keys
        inner = whole
        for step in path:
            if not isinstance(inner.get(step), dict):
                inner[step] = {}
            inner = inner[step]
        if key.endswith("+"):  # vLLM's way to add to a list
            before = inner.get(key[:-1])
            inner[key[:-1]] = [*(before if isinstance(before, list) else []), *map(_item, each.values[0].split(","))]
        else:
            inner[key] = _item(each.values[0])
    return whole


def _item(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text
