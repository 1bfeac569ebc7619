"""The places other than the command line that can give a flag: a YAML file, and variables."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from baton.core.errors import BatonError
from baton_cli.config import ENV_PREFIX, SUPERVISED_SETTINGS
from baton_cli.flags.words import MODELS, Flag, Given, Reading, Takes, is_safe_to_show, split_name

CONFIG = Flag("--config", Takes.ONE)
VERBATIM = ("--api-key", "--served-model-name", MODELS)
"""Each of their values is one item, whatever spaces or brackets it has."""


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """It reads 1e6 as a number, as JSON and YAML 1.2 do."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?[0-9]+(\.[0-9]+)?[eE][-+]?[0-9]+$"), None)


def read_environment(environment: Mapping[str, str], flags: Mapping[str, Flag]) -> list[Given]:
    given = []
    if (key := environment.get("VLLM_API_KEY")) and "--api-key" in flags:
        given.append(Given(flags["--api-key"], (key,), source="VLLM_API_KEY"))
    for spelling, flag in flags.items():
        variable = ENV_PREFIX + spelling.lstrip("-").replace("-", "_").upper()
        if (text := environment.get(variable)) is not None:
            splits = flag.takes is Takes.SEVERAL and flag.name not in VERBATIM and not text.startswith("[")
            given.append(Given(flag, tuple(text.split() or ["[]"]) if splits else (text,), source=variable))
    return (
        given + read_settings(json.loads(environment.get(SUPERVISED_SETTINGS, "{}")), flags, SUPERVISED_SETTINGS).given
    )


def read_settings(settings: Mapping[str, Any], flags: Mapping[str, Flag], source: str) -> Reading:
    """A JSON object from flags' names, without their dashes, to their values."""
    reading = Reading()
    for key, value in settings.items():
        name, keys = split_name("--" + key.lstrip("-"))
        if not (flag := flags.get(name)):
            reading.unknown += [name] * is_safe_to_show(name)
            reading.problems += [f"{source} has a key that names no flag."] * (not is_safe_to_show(name))
        elif isinstance(value, list | dict) and flag.takes in (Takes.ONE, Takes.NOTHING) and not keys:
            reading.problems.append(f"{source}: {name} takes one value.")
        elif value is not None and (value != [] or flag.name not in VERBATIM):
            items = value if isinstance(value, list) and value and flag.takes is Takes.SEVERAL else [value]
            texts = tuple(item if isinstance(item, str) else json.dumps(item) for item in items)
            reading.given.append(Given(flag, texts, keys, source))
    return reading


def load_config(path: str, flags: Mapping[str, Flag]) -> Reading:
    try:
        return read_config(Path(path).expanduser().read_bytes(), path, flags)
    except (OSError, RuntimeError) as error:
        return Reading(problems=[f"--config: cannot read {path}: {getattr(error, 'strerror', error)}."])


def read_config(content: bytes, path: str, flags: Mapping[str, Flag]) -> Reading:
    """A mapping from flags' names, without their dashes, to their values."""
    reading = Reading()
    try:
        loader = _Loader(content)
        # An empty file is refused too, or one that was cut short would start a server with no key.
        if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
            raise BatonError("it must have a line for each flag, like `port: 8000`")
        loader.flatten_mapping(root)
        for key, node in root.value:
            name, keys = split_name("--" + str(key.value).strip().lstrip("-"))
            where = f"{path}, line {key.start_mark.line + 1}"
            if not (flag := flags.get(name)):
                is_safe = is_safe_to_show(name) and node.value != ""
                reading.unknown += [name] * is_safe
                reading.problems += [f"{where} names no flag."] * (not is_safe)
            elif flag == CONFIG:
                reading.problems.append(f"{where}: a config file cannot name another.")
            elif (values := _texts(loader, node, flag, is_json=bool(keys) or flag.takes is Takes.JSON)) is None:
                reading.problems.append(f"{where}: {name} takes plain values; quote one that has brackets or a colon.")
            elif values or name.endswith(("-key", "secret")):  # an empty key must not leave the server open
                reading.given.append(Given(flag, values, keys, path))
    except yaml.YAMLError as error:  # its own message quotes the line, which may hold a key
        mark = getattr(error, "problem_mark", None)
        advice = "look for a tab, an odd space or a missing quote"
        cause = f"at line {mark.line + 1}, column {mark.column + 1}; {advice}" if mark else "in UTF-8 or UTF-16"
        reading.problems.append(f"--config: {path} is not valid YAML {cause}.")
    except (BatonError, ValueError, TypeError, RecursionError) as error:
        cause = str(error) if isinstance(error, BatonError) else "it holds a value that JSON cannot"
        reading.problems.append(f"--config: cannot use {path}: {cause}.")
    return reading


def _texts(loader: Any, node: Any, flag: Flag, *, is_json: bool) -> tuple[str, ...] | None:
    """Plain values stay as they were typed, where YAML would make 1.1 of the name 1.10, and 83 of the key 0123."""
    if isinstance(node, yaml.ScalarNode):
        return () if node.tag.endswith(":null") else (node.value,)
    if flag.name == MODELS and isinstance(node, yaml.SequenceNode):
        return tuple(_further_model(loader, item) for item in node.value)
    if is_json:
        return (json.dumps(loader.construct_object(node, deep=True), default=str),)
    is_list = isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value)
    return tuple(item.value for item in node.value) if is_list and flag.takes is Takes.SEVERAL else None


def _further_model(loader: Any, node: Any) -> str:
    """A name, or a mapping as JSON."""

    def as_typed(node: Any) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [*map(as_typed, node.value)]
        is_text = isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null")
        return node.value if is_text else loader.construct_object(node, deep=True)

    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    if not isinstance(node, yaml.MappingNode):
        raise BatonError("each of its models must be a name, or have a line for each flag")
    loader.flatten_mapping(node)
    return json.dumps({str(key.value): as_typed(value) for key, value in node.value}, default=str)
