"""`LLM`'s keyword arguments, which are vLLM's flags with underscores."""

import logging
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, get_args, get_type_hints

from baton.config.engine import EngineConfig, ModelChoice, flag
from baton.config.values import COUNTS, build, read_count
from baton.config.vllm import VLLM_FLAGS, VLLM_VALUES
from baton.core.errors import BatonError

log = logging.getLogger(__name__)


def read_keywords(model: str | os.PathLike[str], keywords: Mapping[str, Any]) -> tuple[ModelChoice, EngineConfig]:
    """It logs those that have no effect, and raises one error with every problem."""
    owners = {field.name: kind for kind in (ModelChoice, EngineConfig) for field in fields(kind)}
    given: dict[type, dict[str, Any]] = {ModelChoice: {}, EngineConfig: {}}
    problems: list[str] = []
    for name, value in {"model": model, **keywords}.items():
        try:
            if vllm := VLLM_FLAGS.get(flag(name)) or (_lacks(name, value) and VLLM_VALUES[flag(name)]):
                if value is not None and value is not False:
                    log.warning("%s", vllm.check(name, value))
            elif name not in owners:
                raise BatonError(f"LLM has no setting {name!r}; docs/settings.md lists those that it has.")
            elif flag(name) in COUNTS and value is not None:
                given[owners[name]][name] = read_count(flag(name), str(value))
            else:
                given[owners[name]][name] = os.fspath(value) if isinstance(value, os.PathLike) else value
        except BatonError as error:
            problems.append(str(error))
    choice, config = (
        build(ModelChoice, given[ModelChoice], problems),
        build(EngineConfig, given[EngineConfig], problems),
    )
    if problems or not (choice and config):
        raise BatonError(" ".join(problems))
    return choice, config


def _lacks(name: str, value: object) -> bool:
    hint = flag(name) in VLLM_VALUES and get_type_hints(EngineConfig).get(name)
    return bool(hint) and value not in get_args(hint)
