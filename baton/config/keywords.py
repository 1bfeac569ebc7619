"""`LLM`'s keyword arguments, which are vLLM's flags with underscores."""

import logging
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, get_args, get_type_hints

from baton.config.engine import EngineConfig, ModelChoice, flag
from baton.config.sampling import SamplingConfig
from baton.config.values import COUNTS, build, read_count
from baton.config.vllm import VLLM_FLAGS, VLLM_VALUES
from baton.core.errors import BatonError

log = logging.getLogger(__name__)

_OWNERS = {field.name: kind for kind in (ModelChoice, EngineConfig, SamplingConfig) for field in fields(kind)}


def read_keywords(
    model: str | os.PathLike[str], keywords: Mapping[str, Any]
) -> tuple[ModelChoice, EngineConfig, SamplingConfig]:
    """It logs those that have no effect, and raises one error with every problem."""
    given: dict[type, dict[str, Any]] = {kind: {} for kind in _OWNERS.values()}
    problems: list[str] = []
    for name, value in {"model": model, **keywords}.items():
        try:
            if vllm := VLLM_FLAGS.get(flag(name)) or (_lacks(name, value) and VLLM_VALUES[flag(name)]):
                if value is not None and value is not False:
                    log.warning("%s", vllm.check(name, value))
            elif name == "allowed_media_domains":
                log.warning("%s has no effect: LLM fetches no images; give it data URLs or PIL images", name)
            elif name not in _OWNERS:
                raise BatonError(f"LLM has no setting {name!r}; docs/settings.md lists those that it has.")
            elif flag(name) in COUNTS and value is not None:
                given[_OWNERS[name]][name] = read_count(flag(name), str(value))
            else:
                given[_OWNERS[name]][name] = os.fspath(value) if isinstance(value, os.PathLike) else value
        except BatonError as error:
            problems.append(str(error))
    choice = build(ModelChoice, given[ModelChoice], problems)
    engine = build(EngineConfig, given[EngineConfig], problems)
    sampling = build(SamplingConfig, given[SamplingConfig], problems)
    if problems or not (choice and engine and sampling):
        raise BatonError(" ".join(problems))
    return choice, engine, sampling


def _lacks(name: str, value: object) -> bool:
    hint = flag(name) in VLLM_VALUES and get_type_hints(EngineConfig).get(name)
    return bool(hint) and value not in get_args(hint)
