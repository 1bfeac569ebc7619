"""A command line's words as flags and their values. No message here holds a word that may be a key."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

MODEL, MODELS = "--model", "--models"

_FLAG = re.compile(r"--?[A-Za-z]")
_PLAIN_NAME = re.compile(r"--[a-z][a-z0-9-]{0,60}|-[a-z]{1,3}")
_SECRET = re.compile(r"keys?$|secret|password|token$|^--kv$")
_RUN_TOGETHER = re.compile(r"--(api-key|worker-secret|secret|hf-token).")
# Of the hub's models that have no owner in their name, Baton runs only these.
_OWNERLESS = re.compile(r"(distil)?gpt2(-\w+)?")


class Takes(Enum):
    NOTHING, ONE, SEVERAL, JSON = range(4)


@dataclass(frozen=True)
class Flag:
    name: str
    takes: Takes
    is_negated: bool = False
    """It is the --no- form of a switch."""


@dataclass(frozen=True)
class Given:
    flag: Flag
    values: tuple[str, ...]
    keys: tuple[str, ...] = ()
    """What follows the dots in `--flag.key.key`."""
    source: str = ""
    """The variable or the file that holds it."""


@dataclass
class Reading:
    given: list[Given] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    doubtful: str = ""
    """The word that was taken for MODEL, if it may instead be a part of a key."""


def split_name(spelling: str) -> tuple[str, tuple[str, ...]]:
    """Underscores stand for dashes, but not in the keys after a dot."""
    name, *keys = spelling.split(".")
    return name.replace("_", "-"), tuple(keys)


def is_safe_to_show(unknown: str) -> bool:
    return bool(_PLAIN_NAME.fullmatch(unknown)) and not _RUN_TOGETHER.match(unknown)


def read_words(words: Sequence[str], flags: Mapping[str, Flag], *, has_model: bool) -> Reading:
    """`flags` has every spelling. If the command `has_model`, the first word that belongs to no flag is MODEL.

    Words right after that one are further models, where the command takes them.
    """
    reading, previous, lacked_value = Reading(), "", False
    for position, word, after in _groups(words):
        spelling, equals, value = re.sub(r"^-O(?=\w)", "-O=", word).partition("=")
        (name, keys), after_secret = split_name(spelling), _SECRET.search(previous)
        if flag := flags.get(name):
            count = 0 if equals else _count(flag, after)
            values, after = (value,) if equals else after[:count], after[count:]
            reading.given.append(Given(flag, tuple(values), keys))
        elif word not in ("", "--"):
            if is_safe_to_show(name) and not (after_secret and (lacked_value or not name.startswith("--"))):
                reading.unknown.append(name)
            else:
                reading.problems.append(
                    f"argument {position} is not a flag; if it is a value that begins with a dash, write --flag=VALUE."
                )
                name = name if _SECRET.search(name) else previous
            values, after = (value,) if equals else after, []
        else:
            name, values = previous, ("",)
        previous, lacked_value = name, not values
        if after and has_model and not any(each.flag.name == MODEL for each in reading.given):
            reading.given.append(Given(flags[MODEL], (after.pop(0),)))
            reading.doubtful = _doubtful(name, reading.given[-1].values[0])
            if after and MODELS in flags and not reading.doubtful:
                reading.given.append(Given(flags[MODELS], tuple(after)))
                after = []
        if after:
            where = f"after {name}" if name in flags else "after the command"
            reading.problems.append(f"there is a word too many {where}; quote a value that has spaces.")
    return reading


def with_trailing_model(reading: Reading, model: Flag, exists: Callable[[str], bool]) -> Reading:
    """In `--api-key KEY MODEL` the last word is no second key. It is MODEL, if there is no other and it can be one."""
    if any(each.flag == model for each in reading.given):
        return reading
    for index, each in reversed(list(enumerate(reading.given))):
        *others, last = each.values or ("",)
        if others and (exists(last) or _OWNERLESS.fullmatch(last) or ("/" in last and "://" not in last)):
            given = [*reading.given, Given(model, (last,))]
            given[index] = replace(each, values=tuple(others))
            return replace(reading, given=given, doubtful=_doubtful(each.flag.name, last))
    return reading


def _doubtful(flag_before: str, model: str) -> str:
    return model if _SECRET.search(flag_before) or " --" in model else ""


def _groups(words: Sequence[str]) -> list[tuple[int, str, list[str]]]:
    """Each word that looks like a flag, with its position and the plain words after it. The first stands for none."""
    groups: list[tuple[int, str, list[str]]] = [(0, "", [])]
    for position, word in enumerate(words, 1):
        if groups[-1][1] != "--" and (word == "--" or _FLAG.match(word)):
            groups.append((position, word, []))
        else:
            groups[-1][2].append(word)
    return groups


def _count(flag: Flag, after: Sequence[str]) -> int:
    if flag.takes is Takes.NOTHING:
        return int(bool(after) and after[0].lower() in ("true", "false"))
    return len(after) if flag.takes is Takes.SEVERAL else 1
