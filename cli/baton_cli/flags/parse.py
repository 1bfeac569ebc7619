"""Finds a command's settings, and all that is wrong with them.

cyclopts declares the flags, converts plain values and prints the help. Its own parser would stop at the first
problem, guess at names and quote keys, and it lacks vLLM's forms.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_origin

from cyclopts import App, Argument, ArgumentCollection

from baton.config.engine import ModelChoice
from baton.config.values import build, quoted
from baton.config.vllm import SHORT_FLAGS, VLLM_FLAGS, VLLM_VALUES
from baton.core.errors import BatonError
from baton_cli.flags.convert import choices, convert, plain_type
from baton_cli.flags.models import INHERITED, read_model
from baton_cli.flags.sources import CONFIG, load_config, read_environment
from baton_cli.flags.words import MODEL, MODELS, Flag, Given, Takes, read_words, with_trailing_model

_SERVICES = ("serve", "prefill", "decode", "router")
_DECLARED: dict[object, ArgumentCollection] = {}


class UsageError(BatonError):
    def __init__(self, problems: Sequence[str], command: Sequence[str]) -> None:
        self.lines = [*dict.fromkeys(problems), f"See `{' '.join(['baton', *command])} --help`."]
        super().__init__(" ".join(self.lines))


@dataclass(frozen=True)
class Call:
    function: Callable[..., object]
    arguments: dict[str, Any]
    notes: list[str]
    """A line to log for each flag that has no effect."""
    doubtful: str
    """A word that no message may quote."""


def parse(app: App, words: Sequence[str], environment: Mapping[str, str]) -> Call:
    chain, apps, rest = app.parse_commands(words)
    if not (function := (command := apps[-1]).default_command):
        raise UsageError([f"give a command: {', '.join(name for name in command if name[0] != '-')}."], chain)
    arguments = _declared(command)
    own = {argument.name: argument for argument in arguments if not argument.children}
    has_model = any(argument.hint is ModelChoice for argument in arguments)
    own_flags = _own_flags(own)
    flags = (_vllm_flags() if has_model else {}) | own_flags | {CONFIG.name: CONFIG}
    flags |= {short: flags[name] for short, name in SHORT_FLAGS.items() if name in flags}

    line = read_words(rest, flags, has_model=has_model)
    files = [load_config(path, flags) for each in line.given if each.flag == CONFIG for path in each.values]
    if has_model and not any(each.flag.name in (MODEL, MODELS) for file in files for each in file.given):
        line = with_trailing_model(line, flags[MODEL], lambda word: os.path.exists(os.path.expanduser(word)))  # noqa: PTH110, PTH111
    given = [*read_environment(environment, own_flags), *(each for part in (*files, line) for each in part.given)]
    listed = [each for each in given if each.flag.name == MODELS]
    texts = [text for each in listed if each.source == listed[-1].source for text in each.values]
    further = [read_model(text, number, flags) for number, text in enumerate(texts, 1)]
    problems = [problem for part in (*files, line, *further) for problem in part.problems]
    problems += [_unknown(app, name) for part in (*files, line, *further) for name in part.unknown]
    problems += [f"{MODELS} needs a value."] * any(not each.values for each in listed)

    given = [each for each in given if each.flag.name != MODELS]
    inherited = [each for each in given if each.flag.name in INHERITED]
    if further and not any(each.flag.name == MODEL for each in given):
        given += further.pop(0).given
    bound, notes = _bind(given, arguments, flags, problems)
    if further:
        models = [_bind(inherited + each.given, arguments, flags, problems) for each in further]
        bound["models"], notes = tuple(own for own, _ in models), notes + [note for _, own in models for note in own]
        problems += _name_clashes([each["model"] for each in (bound, *bound["models"]) if each["model"]])
    if problems:
        raise UsageError(problems, chain)
    return Call(function, bound, notes, line.doubtful)


def _bind(
    given: list[Given], arguments: ArgumentCollection, flags: Mapping[str, Flag], problems: list[str]
) -> tuple[dict[str, Any], list[str]]:
    """The command's arguments, and the notes."""
    own = {argument.name: argument for argument in arguments if not argument.children}
    if "--decode" in own:
        given = _spread_data_parallel(given, flags, problems)
    values, notes = _values(given, own, problems)
    problems += [f"{name} is required." for name, argument in own.items() if argument.required and name not in values]
    bound = {}
    for argument in arguments:
        if argument.children:
            fields = {child.keys[0]: values[child.name] for child in argument.children if child.name in values}
            bound[argument.field_info.name] = build(argument.hint, fields, problems)
        elif not argument.keys and argument.name in values:
            bound[argument.field_info.name] = values[argument.name]
    return bound, notes


def _name_clashes(models: Sequence[ModelChoice]) -> list[str]:
    names = [name for model in models for name in model.names]
    twice = [name for name in names if names.count(name) > 1]
    return [f"two models are named {quoted(name)}; give each its own --served-model-name." for name in twice]


def _declared(command: App) -> ArgumentCollection:
    """cyclopts takes tens of milliseconds for each command, and every unknown flag is looked for in four."""
    if command.default_command not in _DECLARED:
        _DECLARED[command.default_command] = command.assemble_argument_collection()
    return _DECLARED[command.default_command]


def _own_flags(own: Mapping[str, Argument]) -> dict[str, Flag]:
    flags: dict[str, Flag] = {}
    for name, argument in own.items():
        kind = get_origin(plain_type(argument.hint)) or plain_type(argument.hint)
        takes = {bool: Takes.NOTHING, tuple: Takes.SEVERAL, dict: Takes.JSON}.get(kind, Takes.ONE)
        takes = Takes.JSON if name in ("--speculative-config", "--extra-body") else takes
        flags |= {spelling: Flag(name, takes, spelling in argument.negatives) for spelling in argument.names}
    return flags


def _vllm_flags() -> dict[str, Flag]:
    flags = {}
    for name, vllm in VLLM_FLAGS.items():
        if vllm.is_switch:
            flags[f"--no-{name[2:]}"] = Flag(name, Takes.NOTHING, is_negated=True)
        takes = Takes.NOTHING if vllm.is_switch else Takes.SEVERAL if vllm.takes_several else Takes.JSON
        flags[name] = Flag(name, takes)
    return flags


def _unknown(app: App, name: str) -> str:
    homes = [
        f"`baton {service}`"
        for service in _SERVICES
        if any(name in argument.names for argument in _declared(app[service]))
    ]
    return f"{name} is not for this command, but for {' or '.join(homes)}." if homes else f"{name} is not a flag."


def _spread_data_parallel(given: list[Given], flags: Mapping[str, Flag], problems: list[str]) -> list[Given]:
    """vLLM's replicas are decode workers, which compute their own prompts unless --prefill is given too."""
    sizes = [each for each in given if each.flag.name == "--data-parallel-size"]
    if not sizes:
        return given
    if any(each.flag.name == "--decode" and each.values != sizes[-1].values for each in given):
        problems.append("--data-parallel-size and --decode are the same number; give one of them.")
    decode = replace(sizes[-1], flag=flags["--decode"], source="--data-parallel-size")
    return [Given(flags["--prefill"], ("0",)), *(each for each in given if each not in sizes), decode]


def _values(
    given: Sequence[Given], own: Mapping[str, Argument], problems: list[str]
) -> tuple[dict[str, Any], list[str]]:
    """Those of the command's own flags, and a note for each of vLLM's."""
    histories: dict[str, list[Given]] = {}
    for each in given:
        histories.setdefault(each.flag.name, []).append(each)
    values, notes = {}, []
    for name, history in histories.items():
        last = history[-1]
        try:
            if name not in own and name in VLLM_FLAGS:
                notes.append(_check_vllm_flag(last))
            elif name in VLLM_VALUES and last.values and last.values[0] not in choices(own[name].hint):
                notes.append(_check_vllm_value(name, last.values[0], choices(own[name].hint)))
            else:
                values[name] = convert(history, own[name].hint if name in own else str)
        except BatonError as error:
            problems.append(f"{last.source}: {error}" if last.source else str(error))
    return values, notes


def _check_vllm_flag(given: Given) -> str:
    name, is_switch = given.flag.name, given.flag.takes is Takes.NOTHING
    value = convert([given], bool) if is_switch else " ".join(given.values)
    note = VLLM_FLAGS[name].check(f"--no-{name[2:]}" if given.flag.is_negated else name, value)
    if not (is_switch or given.values):
        raise BatonError(f"{name} needs a value.")
    return note


def _check_vllm_value(name: str, value: str, allowed: Sequence[str]) -> str:
    vllm = VLLM_VALUES[name]
    if value in (vllm.harmless or ()):
        return f"{name} {value} has no effect: weights are read from Transformers' safetensors files in one way"
    raise BatonError(f"{name} {quoted(value)} is not supported: {vllm.text}, or give one of {', '.join(allowed)}.")
