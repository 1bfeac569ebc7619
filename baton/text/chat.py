"""Chat messages to token ids, through the model's template."""

import inspect
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import jinja2

from baton.checkpoint.files import read_text
from baton.core.errors import BatonError, InvalidRequest, first_line
from baton.text.history import Message, normalize, simpler_forms
from baton.text.reasoning import THINK_TAGS, Thinking, choose_reasoning
from baton.text.tokenizer import Tokenizer
from baton.text.tools import choose_format


@dataclass(frozen=True, kw_only=True)
class Chat:
    """All that goes into a prompt."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    """The answer goes on from the last message's last character."""


@dataclass(frozen=True)
class ChatPrompt:
    token_ids: list[int]
    thinking: Thinking


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        override: str | None = None,
        call_format: str | None = None,
        reasoning_format: str | None = None,
        *,
        content_format: Literal["auto", "string", "openai"] = "auto",
        default_variables: Mapping[str, Any] | None = None,
    ) -> None:
        """`override` is the path of a Jinja template, or the template itself. Formats go by vLLM's names."""
        self._tokenizer = tokenizer
        self._override = None if override is None else load_template(override)
        source = self._override or tokenizer.pretrained.chat_template or ""
        source = "".join(source.values()) if isinstance(source, dict) else source
        self.call_format = choose_format(source, call_format)
        reasoning = choose_reasoning(source, reasoning_format)
        self.reasoning, self.thinks = reasoning or THINK_TAGS, reasoning is not None
        stop_tags = self.call_format.stop_tags if self.call_format else ()
        self.stop_token_ids = {tokenizer.added_token_ids[tag] for tag in stop_tags if tag in tokenizer.added_token_ids}
        self._exists = bool(source)
        self._reserved = {*inspect.signature(tokenizer.pretrained.apply_chat_template).parameters} - {"documents"}
        self._reserved |= {"messages", "conversations", "self"}
        self._as_parts, self._defaults = content_format == "openai", dict(default_variables or {})
        if taken := self._reserved.intersection(self._defaults):
            raise BatonError(f"--default-chat-template-kwargs cannot set {min(taken)}.")
        spellings = sorted(tokenizer.special_tokens.values(), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    def encode(self, chat: Chat, max_len: int) -> ChatPrompt:
        self._check(chat)
        # A message that spells a special token must not get to end its turn and forge another. Such spellings go
        # through the template in disguise, and are then encoded as the plain text that they are.
        disguise, call_id = _Disguise(self._special), self.call_format.call_id if self.call_format else str
        turns = [normalize(message, f"messages[{index}]", call_id) for index, message in enumerate(chat.messages)]
        text = self._render_any_form(chat, disguise.apply(turns), disguise)
        token_ids = self._tokenizer.encode_chat(text, max_len, disguise.remove if disguise.used else None)
        continued = turns[-1]["content"] if chat.continue_final_message else ""
        return ChatPrompt(token_ids, self.reasoning.after(text, continued))

    def _render_any_form(self, chat: Chat, turns: list[dict[str, Any]], disguise: "_Disguise") -> str:
        template, forms = partial(self._render, chat, disguise), simpler_forms(turns)
        while True:
            try:
                return self.call_format.render(turns, template) if self.call_format else template(turns)
            except InvalidRequest:
                if not (turns := next(forms, [])):
                    raise

    def _render(self, chat: Chat, disguise: "_Disguise", turns: list[dict[str, Any]]) -> str:
        if self._as_parts:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        try:
            text: str = self._tokenizer.pretrained.apply_chat_template(
                turns,
                tools=disguise.apply(list(chat.tools)) or None,
                chat_template=self._override,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=bool(chat.continue_final_message),
                tokenize=False,
                **self._defaults | disguise.apply(chat.variables),
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequest(f"The chat template refused messages: {first_line(error)}", "messages") from error
        return text

    def _check(self, chat: Chat) -> None:
        if not self._exists:
            message = "This model has no chat template; give one with --chat-template, or send a plain prompt."
            raise InvalidRequest(message, "messages")
        if not (chat.messages and isinstance(chat.messages, Sequence)):
            raise InvalidRequest("messages must hold at least one message.", "messages")
        if not isinstance(chat.variables, Mapping):
            raise InvalidRequest("chat_template_kwargs must be a dict.", "chat_template_kwargs")
        if taken := self._reserved.intersection(chat.variables):
            raise InvalidRequest(f"chat_template_kwargs cannot set {min(taken)}.", "chat_template_kwargs")


class _Disguise:
    def __init__(self, special: re.Pattern[str]) -> None:
        self.used = False
        self._special, self._mark = special, f"x{secrets.token_hex(8)}x"

    def apply(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(self._hide, value)
        if isinstance(value, Mapping):
            return {self.apply(key): self.apply(item) for key, item in value.items()}
        return [self.apply(item) for item in value] if isinstance(value, list) else value

    def remove(self, text: str) -> str:
        return re.sub(f"{self._mark}((?:[0-9a-f]{{2}})+)x", lambda match: bytes.fromhex(match[1]).decode(), text)

    def _hide(self, match: re.Match[str]) -> str:
        self.used = True
        return f"{self._mark}{match[0].encode().hex()}x"


def load_template(source: str) -> str:
    is_inline = "{{" in source or "{%" in source
    try:
        template = source if is_inline else read_text(Path(os.path.expanduser(source)))  # noqa: PTH111
    except BatonError as error:
        raise BatonError(f"--chat-template: {error}") from error
    if "messages" not in template:
        raise BatonError("--chat-template must be a Jinja template that writes out `messages`, or the path of one.")
    try:
        # Transformers adds the `generation` tag, which for this check may as well be a plain block.
        plain = re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", template)
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).compile(plain)
    except jinja2.TemplateSyntaxError as error:
        raise BatonError(f"--chat-template has a mistake on line {error.lineno}: {error.message}") from error
    return template
