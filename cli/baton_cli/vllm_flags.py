"""Flags that are accepted only so that vLLM's launch lines work."""

import logging
from dataclasses import dataclass

from baton.config.engine import flag

log = logging.getLogger(__name__)

_REASONS = {
    "enable_auto_tool_choice": "a model whose template writes tool calls may always choose to make one",
    "language_model_only": "only the text model of a checkpoint is ever loaded",
    "trust_remote_code": "Baton never runs a checkpoint's code",
}


@dataclass(frozen=True, kw_only=True)
class VllmFlags:
    enable_auto_tool_choice: bool = False
    """Has no effect, since it is always on."""
    language_model_only: bool = False
    """Has no effect, since only the text model of a multimodal checkpoint is ever loaded."""
    trust_remote_code: bool = False
    """Has no effect, since a checkpoint's code is never run."""

    def log_those_given(self) -> None:
        for name, reason in _REASONS.items():
            if getattr(self, name):
                log.warning("%s has no effect: %s", flag(name), reason)
