"""What `LLM` takes besides prompts and sampling parameters. The names are vLLM's."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    """`LLM` reads an adapter once, so give a new id when its files have changed."""
    lora_path: str | os.PathLike[str]
    """A folder that PEFT saved, or a hub name."""


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    dimensions: int | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
