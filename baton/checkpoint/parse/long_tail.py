"""An architecture with no family of its own."""

from baton.checkpoint.fields import Fields
from baton.checkpoint.model_config import ModelConfig
from baton.core.errors import BatonError


def parse_long_tail(raw: Fields) -> ModelConfig:
    raise BatonError(f"the architecture {raw.get('architectures')!r:.60} is not supported.")
