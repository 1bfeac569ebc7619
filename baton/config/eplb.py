"""The fields of --eplb-config."""

from dataclasses import asdict, dataclass
from typing import Any

from baton.core.errors import BatonError


@dataclass(frozen=True)
class EplbConfig:
    """The names are vLLM's. docs/parallelism.md describes each."""

    window_size: int = 1000
    step_interval: int = 3000
    num_redundant_experts: int = 0
    log_balancedness: bool = False


def parse_eplb_config(given: Any) -> EplbConfig:
    if not isinstance(given, dict):
        raise BatonError('--eplb-config must be an object, like {"num_redundant_experts": 8}.')
    defaults = asdict(EplbConfig())
    for key, value in given.items():
        if key not in defaults:
            raise BatonError(f"--eplb-config has no key {key!r:.40}; it takes {', '.join(defaults)}.")
        least = int(bool(defaults[key]))
        if type(value) is not type(defaults[key]) or value < least:
            expected = "true or false" if isinstance(defaults[key], bool) else f"a whole number, {least} or more"
            raise BatonError(f"--eplb-config: {key} must be {expected}, not {value!r:.40}.")
    return EplbConfig(**given)
