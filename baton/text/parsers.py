"""vLLM's names for the parsers of calls and of reasoning, and how one is chosen."""

from typing import Literal, TypeVar

ToolParser = Literal[
    "hermes", "qwen3_coder", "qwen3_xml", "llama3_json", "mistral", "gemma4", "deepseek_v3", "deepseek_v31",
    "deepseek_v32", "deepseek_v4", "kimi_k2", "glm45", "glm47", "minimax_m2", "openai", "lfm2", "pythonic",
    "nemotron_json", "seed_oss", "hy_v3", "ling3", "mimo", "poolside_v1", "step3p5",
]  # fmt: skip
ReasoningParser = Literal[
    "qwen3", "deepseek_r1", "gemma4", "deepseek_v3", "deepseek_v4", "kimi_k2", "glm45", "minimax_m2",
    "minimax_m2_append_think", "openai_gptoss", "nemotron_v3", "nano_v3", "mistral", "seed_oss", "hy_v3", "ling3",
    "mimo", "poolside_v1", "step3p5",
]  # fmt: skip

Format = TypeVar("Format")
Parsers = list[tuple[str, tuple[str, ...] | None, Format]]
"""Names, all that a chat template has in it if it writes the format, and the format."""


def choose(parsers: Parsers[Format], template: str, name: str | None) -> Format | None:
    """The first that the template shows. A name narrows them down, and stands for its last if none is shown."""
    named = [(clues, format) for names, clues, format in parsers if not name or name in names.split()]
    shown = (format for clues, format in named if clues and all(clue in template for clue in clues))
    return next(shown, named[-1][1] if name else None)
