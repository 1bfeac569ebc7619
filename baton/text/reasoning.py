"""How each family of models sets its reasoning apart from its answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from baton.text.grammar import GrammarWriter
from baton.text.parsers import Parsers, choose
from baton.text.tools import harmony


class Thinking(Enum):
    NEVER = auto()
    MAYBE = auto()
    BEGUN = auto()
    """The prompt has the opening tag."""


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    label: str = ""
    """A word after the opener that is no part of the reasoning."""
    lead: str = ""
    gap: str = ""
    """Terminals for what the model writes before the opener, and between the closer and its answer."""
    is_reserved: bool = False
    """The tags are never prose, so they count in the middle of an answer too."""
    stays_in_text: bool = False
    """With its tags, for clients that send back only an answer's text."""
    has_channels: bool = False
    """The whole turn is in Harmony's messages, whether or not it may call."""
    efforts: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The template's own words for the values of `reasoning_effort` that it does not know."""

    @property
    def tags(self) -> tuple[str, ...]:
        return harmony.Harmony.tags if self.has_channels else (self.opener, self.closer)

    def variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """With the switch under each name that templates have for it."""
        switch = given.get("enable_thinking")
        own: dict[str, Any] = {} if switch is None else {"thinking": switch}
        effort = given.get("reasoning_effort", "none" if switch is False else None)
        if isinstance(effort, str) and effort in self.efforts:
            return own | dict(given) | {"reasoning_effort": self.efforts[effort]}
        return own | dict(given)

    def after(self, prompt: str, continued: str) -> Thinking:
        """Where a prompt leaves off. `continued` is the text of the message that the answer goes on with."""
        ending = prompt.rstrip()
        if ending.endswith(self.opener + self.label) or continued.rfind(self.opener) > continued.rfind(self.closer):
            return Thinking.BEGUN
        return Thinking.NEVER if continued or ending.endswith(self.closer) else Thinking.MAYBE

    def grammar(self, writer: GrammarWriter, thinking: Thinking) -> str:
        """For what may come before the answer."""
        if thinking is Thinking.NEVER:
            return ""
        rest = writer.text_until(self.closer) + (f" {self.gap}?" if self.gap else "")
        lead = f"{self.lead}? " if self.lead else ""
        return rest if thinking is Thinking.BEGUN else f"({lead}{writer.tag(self.opener)} {rest})?"


THINK_TAGS = ReasoningFormat("<think>", "</think>", gap=r"/\n{1,2}/")
THOUGHT_CHANNEL = ReasoningFormat("<|channel>", "<channel|>", label="thought", is_reserved=True)
CHANNELS = ReasoningFormat(
    harmony.ANALYSIS,
    harmony.END,
    has_channels=True,
    efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
)
_HUNYUAN = replace(
    THINK_TAGS, efforts={"none": "no_think", "minimal": "low"} | dict.fromkeys(("medium", "xhigh", "max"), "high")
)
_THINKERS = "qwen3 deepseek_r1 deepseek_v3 deepseek_v4 kimi_k2 minimax_m2 nemotron_v3 nano_v3 mimo step3p5"

_FORMATS: Parsers[ReasoningFormat] = [
    ("openai_gptoss", (harmony.ANALYSIS,), CHANNELS),
    ("gemma4", ("<channel|>",), THOUGHT_CHANNEL),
    ("seed_oss", ("</seed:think>",), replace(THINK_TAGS, opener="<seed:think>", closer="</seed:think>")),
    ("hy_v3", ("</think", ":opensource"), replace(_HUNYUAN, opener="<think:opensource>", closer="</think:opensource>")),
    ("hy_v3", ("</think>", "no_think", "<tool_sep>"), _HUNYUAN),
    ("glm45 ling3 poolside_v1", ("</think>", "<arg_key>"), replace(THINK_TAGS, lead='"\\n"')),
    (_THINKERS, ("</think>",), THINK_TAGS),
    ("mistral", ("[/THINK]",), ReasoningFormat("[THINK]", "[/THINK]")),
    ("minimax_m2_append_think", None, replace(THINK_TAGS, stays_in_text=True)),
]


def choose_reasoning(template: str, name: str | None) -> ReasoningFormat | None:
    """By vLLM's name for its parser, or else by the tags that the chat template mentions."""
    return choose(_FORMATS, template, name)
