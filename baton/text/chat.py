"""Chat messages to token ids, through the model's template."""

import inspect
import os
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from baton.checkpoint.files import read_text
from baton.core.errors import BatonError, InvalidRequest
from baton.core.request import Image
from baton.text.history import (
    Message,
    Turns,
    normalize,
    simpler_forms,
    with_instructions,
    with_one_system_turn,
    without_system_turns,
)
from baton.text.images import Attachments
from baton.text.reasoning import CHANNELS, THINK_TAGS, Thinking, choose_reasoning
from baton.text.template import ContentFormat, Template
from baton.text.tokenizer import Tokenizer
from baton.text.tools import choose_format
from baton.text.tools.harmony import Harmony
from baton.text.tools.json_calls import Hermes
from baton.text.tools.prompt import describe_tools, with_calls_as_text


@dataclass(frozen=True, kw_only=True)
class Chat:
    """All that goes into a prompt."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    """The answer goes on from the last message's last character."""
    attachments: Attachments | None = None
    """For a model that takes images. It may hold some already, whose marks are in the messages."""


@dataclass(frozen=True)
class ChatPrompt:
    token_ids: list[int]
    thinking: Thinking
    images: tuple[Image, ...] = ()


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        override: str | None = None,
        call_format: str | None = None,
        reasoning_format: str | None = None,
        *,
        content_format: ContentFormat = "auto",
        default_variables: Mapping[str, Any] | None = None,
        parses_calls: bool = False,
    ) -> None:
        """`override` is the path of a Jinja template, or the template itself. Formats go by vLLM's names.

        With `parses_calls`, a model whose own way of writing calls is unknown is asked to use one that can be parsed.
        """
        self._tokenizer, defaults = tokenizer, dict(default_variables or {})
        self._reserved = {*inspect.signature(tokenizer.pretrained.apply_chat_template).parameters} - {"documents"}
        self._reserved |= {"messages", "conversations", "self"}
        if taken := self._reserved.intersection(defaults):
            raise BatonError(f"--default-chat-template-kwargs cannot set {min(taken)}.")
        given = tokenizer.pretrained.chat_template if override is None else load_template(override)
        sources = given if isinstance(given, dict) else {"default": given}
        reasoning = choose_reasoning("".join(filter(None, map(sources.get, ("default", "tool_use")))), reasoning_format)
        added, source = tokenizer.added_token_ids, sources.get("tool_use") or sources.get("default") or ""
        self.call_format = choose_format(source, call_format, added) or Hermes(as_list=True)
        if reasoning is CHANNELS or isinstance(self.call_format, Harmony):  # neither can be read without the other
            reasoning, self.call_format = CHANNELS, Harmony()
        self.reasoning, self.thinks = reasoning or THINK_TAGS, reasoning is not None

        variables = self.reasoning.variables(defaults)
        make = partial(Template, tokenizer.pretrained, content_format=content_format, variables=variables)
        self._default = make(sources.get("default") or "")
        self._tool_use = make(sources["tool_use"]) if "tool_use" in sources else self._default
        self.source = self._default.source or None
        """Of the template for a chat without tools."""

        shows_tools = self._tool_use.shows_tools
        self._has_own_format = choose_format(source, call_format if shows_tools else None, added) is not None
        self._leaves_calls_to_template = self._has_own_format or (shows_tools and not parses_calls)
        self.stop_token_ids = {added[tag] for tag in self.call_format.stop_tags if tag in added}
        spellings = sorted(tokenizer.reserved_tokens.values(), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    def encode(self, chat: Chat, max_len: int) -> ChatPrompt:
        template = self._tool_use if chat.tools else self._default
        self._check(chat, template)
        # A message that spells a special token must not get to end its turn and forge another. Such spellings go
        # through the template in disguise, and are then encoded as the plain text that they are.
        disguise, call_id = _Disguise(self._special), self.call_format.call_id
        attach = chat.attachments.attach if chat.attachments else None
        turns = [normalize(each, f"messages[{index}]", call_id, attach) for index, each in enumerate(chat.messages)]
        tools = self.call_format.shown_tools(disguise.apply(list(chat.tools)))
        render = partial(
            template.render,
            tools=tools,
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            continue_final_message=bool(chat.continue_final_message),
            **disguise.apply(self.reasoning.variables(chat.variables)),
        )
        if attachments := chat.attachments:
            turns, render = attachments.read(turns, max_len), partial(attachments.render, render)
        text = self._render_any_form(self._fit(disguise.apply(turns), tools, template), render)
        restore = disguise.remove if disguise.used else None
        tokenize = partial(self._tokenizer.encode_chat, max_len=max_len, restore=restore)
        token_ids, images = attachments.encode(text, tokenize) if attachments else (tokenize(text), ())
        continued = turns[-1]["content"] if chat.continue_final_message else ""
        return ChatPrompt(token_ids, self.reasoning.after(text, continued), images)

    def _fit(self, turns: Turns, tools: list[Any], template: Template) -> Turns:
        """Whatever the template has no place for becomes text in a place that it has."""
        sets_format = bool(tools) and not self._leaves_calls_to_template
        if sets_format or not template.shows_tool_use(turns):
            # LFM2's template has a role for results, and expects a call in the assistant's text.
            keep_results = self._has_own_format and template.shows_results
            turns = with_calls_as_text(turns, self.call_format, keep_results=keep_results)
        if tools and (sets_format or not template.shows_tools):
            turns = with_instructions(turns, describe_tools([] if template.shows_tools else tools, self.call_format))
        if not template.shows_system:
            return without_system_turns(turns)
        return turns if template.shows_later_system else with_one_system_turn(turns)

    def _render_any_form(self, turns: Turns, render: Callable[[Turns], str]) -> str:
        forms = simpler_forms(turns)
        while True:
            try:
                return self.call_format.render(turns, render)
            except InvalidRequest:
                if not (turns := next(forms, [])):
                    raise

    def _check(self, chat: Chat, template: Template) -> None:
        if not template.source:
            message = "This model has no chat template; give one with --chat-template, or send a plain prompt."
            if "｜DSML｜" in self._tokenizer.added_token_ids:  # noqa: RUF001
                message += " DeepSeek publishes only Python code for it; llama.cpp has a template in models/templates."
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
