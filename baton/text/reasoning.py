"""How each family of models sets its reasoning apart from its answer."""

from dataclasses import dataclass
from enum import Enum, auto

from baton.text.grammar import GrammarWriter, literal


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
    gap: str = ""
    """What the model writes between the closer and its answer."""
    is_reserved: bool = False
    """The tags are never prose, so they count in the middle of an answer too."""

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
        rest = writer.text_until(self.closer) + (f" {literal(self.gap)}?" if self.gap else "")
        return rest if thinking is Thinking.BEGUN else f"({writer.tag(self.opener)} {rest})?"


THINK_TAGS = ReasoningFormat("<think>", "</think>", gap="\n\n")
THOUGHT_CHANNEL = ReasoningFormat("<|channel>", "<channel|>", label="thought", is_reserved=True)
_BY_NAME = {"gemma4": THOUGHT_CHANNEL, "qwen3": THINK_TAGS, "deepseek_r1": THINK_TAGS}


def choose_reasoning(template: str, name: str | None) -> ReasoningFormat | None:
    """By vLLM's name for its parser, or else by the tags that the chat template mentions."""
    return _BY_NAME[name] if name else next((each for each in _BY_NAME.values() if each.closer in template), None)
