"""The fields of --profiler-config."""

from dataclasses import dataclass, fields
from typing import Any

from baton.core.errors import BatonError

_KINDS = {str: "text", bool: "true or false", int: "a whole number, 0 or more"}


@dataclass(frozen=True)
class ProfilerConfig:
    """The names are vLLM's. docs/gpu.md describes each."""

    profiler: str = "torch"
    torch_profiler_dir: str = ""
    torch_profiler_with_stack: bool = True
    torch_profiler_record_shapes: bool = False
    torch_profiler_with_memory: bool = False
    torch_profiler_with_flops: bool = False
    max_iterations: int = 0


def parse_profiler_config(given: Any) -> ProfilerConfig:
    if not isinstance(given, dict):
        raise BatonError('--profiler-config must be an object, like {"torch_profiler_dir": "traces"}.')
    kinds = {field.name: type(field.default) for field in fields(ProfilerConfig)}
    for key, value in given.items():
        if key not in kinds:
            raise BatonError(f"--profiler-config has no key {key!r:.40}; it takes {', '.join(kinds)}.")
        if type(value) is not kinds[key] or (type(value) is int and value < 0):
            raise BatonError(f"--profiler-config: {key} must be {_KINDS[kinds[key]]}, not {value!r:.40}.")
    config = ProfilerConfig(**given)
    if config.profiler != "torch":
        raise BatonError(f"--profiler-config: profiler must be torch, not {config.profiler!r:.40}.")
    if not config.torch_profiler_dir or "://" in config.torch_profiler_dir:
        raise BatonError("--profiler-config needs a torch_profiler_dir, which is a folder on the worker's host.")
    return config
