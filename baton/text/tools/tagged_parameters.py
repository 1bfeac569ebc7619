"""Arguments as one tag for each, such as `<parameter=key>value</parameter>`.

A string stands bare, so only the tool's schema tells 12 from "12", unless the tag itself says.
"""

import re
from collections.abc import Mapping
from typing import Any

from baton.text.grammar import GrammarWriter, literal
from baton.text.message import Message
from baton.text.scanner import Reading, Scanner, words
from baton.text.schemas.schema import unenforceable
from baton.text.tools.bare_strings import BareStrings
from baton.text.tools.interface import Tool, to_json
from baton.text.tools.parameters import Parameters, Signature, Value, as_json

_FLAG = "{is_string}"
_UNLISTED = Value([True], Tool("", {}))


class Named:
    """A name between two runs of markup."""

    def __init__(self, before: str, after: str) -> None:
        self.before, self.after = before, after
        self.ends = '<>\n"' if after.startswith('"') else "<>\n"
        self.first_word = next(iter(words(before)), "")
        self._end, self._before, self._after = re.compile(f"[{self.ends}]"), words(before), words(after)

    def read(self, text: Scanner) -> Reading[str]:
        """Nothing unless all of the markup is there."""
        name: list[str] = []
        is_whole = (yield from text.accept_all(self._before)) and (yield from text.up_to(self._end, name.append))
        return "".join(name) if is_whole and (yield from text.accept_all(self._after)) else ""

    def write(self, name: str) -> str:
        return self.before + re.sub("[<>]", "", name) + self.after  # or a bracket could complete a special token


class TaggedParameters:
    def __init__(self, form: str, *, unclosed_before: tuple[str, ...] = ()) -> None:
        """`form` is one parameter as the model writes it, with `{key}`, `{value}` and perhaps `{is_string}`.

        `unclosed_before` is what ends a value too, for a model that sometimes forgets to.
        """
        before, self._between, self._after = self.tags = tuple(re.split(r"\{key\}|\{value\}", form))
        after_key, flag, after_flag = self._between.partition(_FLAG)
        self._key, self._after_flag = Named(before, after_key), words(after_flag) if flag else None
        self.first_word = self._key.first_word
        self._closer, self._unclosed_before = self._after.strip(), unclosed_before
        self._ends = tuple(dict.fromkeys((self._after.rstrip(), self._closer)))

    def outline(self, tool: Tool) -> dict[str | None, Value]:
        parameters = Parameters(tool.parameters)
        names = {name: None for properties in parameters.properties for name in properties}
        return {name: Value(parameters.schemas(name), tool) for name in (None, *names)}

    def read(self, text: Scanner, message: Message, outline: Any) -> Reading[bool]:
        values, before = outline or {None: _UNLISTED}, "{"
        while (yield from text.comes(self.first_word)):
            text.taken = []
            if not (key := (yield from self._key.read(text))):
                break
            is_string = None
            if self._after_flag is not None:
                is_string = yield from text.accept("true")
                if not (yield from text.accept_all(["false"] * (not is_string) + self._after_flag)):
                    break
            text.taken = None
            message.add_arguments(f"{before}{literal(key)}: ")
            if not (yield from self._read_value(text, message, values.get(key, values[None]), is_string)):
                return False
            before = ", "
        message.add_arguments("{}" if before == "{" else "}")
        return True

    def grammar(self, writer: GrammarWriter, tools: list[Tool]) -> list[str]:
        strings = BareStrings(writer, self._closer)
        return [self._signature_grammar(writer, strings, tool) for tool in tools]

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            Named(self._key.before, self._before_value(is_string := isinstance(value, str))).write(str(key))
            + (value if is_string else to_json(value))
            + self._after
            for key, value in arguments.items()
        )

    def _before_value(self, is_string: bool) -> str:
        return self._between.replace(_FLAG, to_json(is_string))

    def _read_value(self, text: Scanner, message: Message, value: Value, is_string: bool | None) -> Reading[bool]:
        if self._between.endswith("\n") and (yield from text.peek()) == "\n":
            text.take(1)
        ends = self._ends if value.is_strict else self._ends + self._unclosed_before
        if is_string or (is_string is None and value.is_bare and not value.is_nullable):
            message.add_arguments('"')  # streamed, since it may be a whole file
            end = yield from text.until(ends, lambda piece: message.add_arguments(literal(piece)[1:-1]))
            message.add_arguments('"' if end else "")
        else:
            pieces: list[str] = []
            end = yield from text.until(ends, pieces.append)
            spelled, convert = "".join(pieces), value.as_json if is_string is None else as_json
            message.add_arguments(convert(spelled) if end else spelled)
        if end in self._unclosed_before:
            text.ahead = end + text.ahead
        return bool(end)

    def _signature_grammar(self, writer: GrammarWriter, strings: BareStrings, tool: Tool) -> str:
        signature, as_given = Signature(writer, tool, self._key.ends), Parameters(tool.parameters)
        closing = self._after.rstrip()
        spacing = writer.tag(self._after.removeprefix(closing))

        def head(name: str | None, *, is_string: bool) -> str:
            before, after = self._key.before, self._before_value(is_string)
            if name is None:
                return writer.enclosed(before, signature.other_keys, after)
            return writer.tag(before, name, after)

        def parameter(name: str | None) -> str:
            node = signature.node(name)
            # The reader goes by the schema as it was given, since a call that has no grammar has no other.
            if not (written := Value(as_given.schemas(name), tool)).is_bare:
                return (
                    f"({head(name, is_string=False)} {writer.json(signature.schema, node)} {writer.tag(self._after)})"
                )
            text = strings.fitting(signature.schema, node)
            if not text and tool.strict:
                raise unenforceable(tool.field, f"at {node.path:.200}, no value fits")
            is_free = text in (strings.any, "") and not writer.has_token(closing)
            value = writer.text_until(self._closer) if is_free else writer.enclosed("", text or strings.any, closing)
            options = [f"{head(name, is_string=True)} {value}"]
            if written.is_nullable:
                options.append(f"{head(name, is_string=False)} {writer.tag('', 'null', closing)}")
            return f"(({' | '.join(options)}) {spacing})"

        listed = [parameter(name) + "?" * (not is_required) for name, is_required in signature.is_required.items()]
        return " ".join([*listed, f"{parameter(None)}*"] if signature.other_keys else listed)
