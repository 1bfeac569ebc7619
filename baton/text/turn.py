"""What an assistant's turn may hold, as a grammar that enforces it and as a parser that takes it apart."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from baton.core.structured import StructuredOutputsParams
from baton.text.grammar import ANY_TEXT, GrammarWriter
from baton.text.message import Message, Piece, SecondCall
from baton.text.reasoning import THINK_TAGS, ReasoningFormat, Thinking
from baton.text.scanner import Reading, Scanner
from baton.text.stops import StopStrings
from baton.text.tools import harmony
from baton.text.tools.interface import CallFormat, Tool

__all__ = ["Thinking", "Turn", "TurnReader"]

# Text that begins neither as a call without its opener nor as a tag of Llama's does.
_NO_BARE_CALL = r"/\s*([^\%s<\s]|<[^|])(?s:.*)/"


@dataclass(frozen=True, kw_only=True)
class Turn:
    thinking: Thinking = Thinking.MAYBE
    reasoning: ReasoningFormat = THINK_TAGS
    call_format: CallFormat | None = None
    """None if no tool may be called."""
    tools: Mapping[str, Tool] = field(default_factory=dict)
    must_call: bool = False
    is_narrowed: bool = False
    """The prompt shows more tools than these."""
    parallel_calls: bool = True
    shape: StructuredOutputsParams | None = None
    """Of its text."""
    shape_field: str = "structured_outputs"
    outlines: Mapping[str, Any] = field(init=False, compare=False)
    """For each tool, what the format's parser needs to know of it."""

    def __post_init__(self) -> None:
        format = self.call_format
        object.__setattr__(
            self, "outlines", {name: format and format.outline(each) for name, each in self.tools.items()}
        )

    @property
    def needs_grammar(self) -> bool:
        return bool(
            self.shape or self.must_call or self.is_narrowed or any(tool.strict for tool in self.tools.values())
        )

    def grammar(self, writer: GrammarWriter) -> str:
        shaped = writer.structured(self.shape, self.shape_field) if self.shape and not self.must_call else ""
        format, tools = self.call_format, list(self.tools.values())
        calls = writer.rule(format.grammar(writer, tools, parallel=self.parallel_calls)) if format else ""
        start = (self._in_channels if self.reasoning.has_channels else self._in_text)(writer, shaped, calls)
        return writer.finish(start, "tools" if format else self.shape_field)

    def _in_text(self, writer: GrammarWriter, shaped: str, calls: str) -> str:
        options = [shaped] if shaped else []
        if format := self.call_format:
            if options or self.must_call or format.bare_start:
                options = options if options or self.must_call else [_NO_BARE_CALL % format.bare_start]
                lead = f"{format.lead}? " if format.lead else ""
                options.append(f"{lead}{writer.tag(format.opener)}{'?' * bool(format.bare_start)} {calls}")
            else:
                options = [ANY_TEXT, f"{writer.text_until(format.opener)} {calls}"]
        return f"{self.reasoning.grammar(writer, self.thinking)} ({' | '.join(options)})"

    def _in_channels(self, writer: GrammarWriter, shaped: str, calls: str) -> str:
        rest, is_free = writer.text_until(harmony.NEXT_MESSAGE), not (shaped or self.must_call)
        answer = "" if self.must_call else f"{shaped or ANY_TEXT} {harmony.ending(writer)}"
        if self.thinking is Thinking.NEVER:  # the prompt has begun the answer
            calls = calls and f"{rest if is_free else writer.tag(harmony.NEXT_MESSAGE)} {calls}"
            return " | ".join(filter(None, (answer, calls)))
        thought = rest if self.thinking is Thinking.BEGUN else f"({writer.tag(harmony.ANALYSIS)} {rest})?"
        preamble = f"({writer.tag(harmony.PREAMBLE)} {rest})?" if is_free else ""
        answer = answer and f"{writer.tag(harmony.FINAL)} {answer}"
        return f"{thought} {preamble} ({' | '.join(filter(None, (answer, calls)))})"


class TurnReader:
    """Stop strings apply to its text and its calls, and not to its reasoning."""

    def __init__(self, turn: Turn, stops: StopStrings | None = None) -> None:
        self.message = Message(has_tools=bool(turn.call_format), single_call=not turn.parallel_calls)
        self.tags = (*turn.reasoning.tags, *(turn.call_format.tags if turn.call_format else ()))
        self.is_over = False
        """It went on to a call that it may not make."""
        self.reasoning_tokens = 0
        self._turn, self._text, self.is_thinking = turn, Scanner(), turn.thinking is Thinking.BEGUN
        self._awaits_closer, self._stops = False, stops
        self._filter: StopStrings | None = None
        """The stop strings, while what arrives is known to be no reasoning."""
        self._reading: Reading[None] | None = self._read_channels() if turn.reasoning.has_channels else self._read()

    def feed(self, text: str) -> None:
        """One token's text."""
        if self._filter:
            text = self._filter.push(text)
        if not self._reading:
            self.message.add_text(text)
            return
        was_thinking = self.is_thinking
        self._text.ahead += text
        self._go_on()
        self.reasoning_tokens += was_thinking or self.is_thinking

    def end(self, rest: str = "") -> None:
        rest += self._filter.flush() if self._filter else ""
        self._text.ended = True
        if self._reading:
            self._text.ahead += rest
            self._go_on()
        elif not self.is_over:
            self.message.add_text(rest)
        self.message.end()

    def take_events(self) -> list[Piece]:
        unsent, self.message.unsent = self.message.unsent, []
        return unsent

    def _go_on(self) -> None:
        try:
            next(self._reading or iter(()))
        except StopIteration:  # the rest is text
            self._reading = None
            self.message.add_text(self._text.take(len(self._text.ahead)))
        except SecondCall:
            self._reading, self.is_over = None, True

    def _read(self) -> Reading[None]:
        turn = self._turn
        # Some models write the opening tag although their prompt has it.
        has_tag = turn.thinking is not Thinking.NEVER and (yield from self._accept_opener())
        if (has_tag or self.is_thinking) and turn.reasoning.stays_in_text:
            yield from self._read_reasoning_as_text()
        elif has_tag or self.is_thinking:
            yield from self._read_reasoning(has_tag=has_tag)
        else:
            self._begin_filtering()
        if format := turn.call_format:
            yield from self._read_calls(format)
        elif turn.reasoning.is_reserved and not turn.shape:
            yield from self._read_text(())

    def _accept_opener(self) -> Reading[bool]:
        text, stops = self._text, None if self.is_thinking else self._stops
        while stops and not (text.after_whitespace() or text.ended):
            if stops.occur_in(text.ahead):
                return False
            yield
        return (yield from text.accept(self._turn.reasoning.opener))

    def _begin_filtering(self) -> None:
        if stops := self._stops:
            self._filter = stops
            self._text.ahead = stops.push(self._text.ahead) + (stops.flush() if self._text.ended else "")

    def _end_filtering(self) -> None:
        self._filter = None
        if self._stops:
            self._text.ahead += self._stops.flush()

    def _read_channels(self) -> Reading[None]:
        turn, text, message = self._turn, self._text, self.message
        # A model may begin a message without ending the last. A grammar would not hold such a call to its schema.
        starts = () if turn.needs_grammar else harmony.HEADER_STARTS
        header = {Thinking.NEVER: harmony.Header(), Thinking.BEGUN: harmony.Header("analysis")}.get(turn.thinking)
        while header or (yield from text.peek()):
            header, was_thinking = header or (yield from harmony.read_header(text)), self.is_thinking
            name = header.function(turn.tools) if turn.call_format else ""
            self.is_thinking = header.channel == "analysis" and not name
            write = message.add_reasoning if self.is_thinking else message.add_text
            if message.parts and was_thinking == self.is_thinking:
                write("\n")
            elif message.parts:
                message.pass_tag()
            write(header.stray_text)
            if not self.is_thinking:
                self._begin_filtering()
            if name and turn.call_format:
                message.begin_call(name)
                yield from turn.call_format.read(text, message, turn.outlines)
            elif turn.shape and not self.is_thinking:  # which may well quote a tag
                return
            if (end := (yield from text.until((*harmony.ENDS, *starts), write))) in starts:
                text.ahead = f"{end}{text.ahead}"
            self._end_filtering()
            header = None

    def _read_reasoning_as_text(self) -> Reading[None]:
        reasoning, write = self._turn.reasoning, self.message.add_text
        self.is_thinking = True
        write(reasoning.opener)
        write((yield from self._text.until((reasoning.closer,), write)) or "")
        self.is_thinking = False
        self._begin_filtering()

    def _read_reasoning(self, *, has_tag: bool) -> Reading[None]:
        turn, text, message, stops = self._turn, self._text, self.message, self._stops
        self.is_thinking = True
        self._end_filtering()
        if stops and has_tag:
            stops.meet_tag(turn.reasoning.opener)
        message.pass_tag()
        if has_tag and turn.reasoning.label:
            yield from text.accept(turn.reasoning.label)
        # A grammar would not hold a call inside the reasoning to its schema.
        format, closer = turn.call_format, turn.reasoning.closer
        calls = (
            {format.opener: format.after_opener} if format and format.after_opener and not turn.needs_grammar else {}
        )
        while (tag := (yield from text.until((closer, *calls), message.add_reasoning))) and tag != closer:
            if (yield from text.comes(calls[tag])):
                text.ahead, self._awaits_closer = tag + text.ahead, True
                break
            message.add_reasoning(tag)
        self.is_thinking = False
        message.pass_tag()
        if stops:
            if tag == closer:
                stops.meet_tag(closer)
            while (yield from text.peek()) == "\n":  # these only set the tag apart
                text.take(1)
            self._begin_filtering()

    def _read_text(self, openers: tuple[str, ...]) -> Reading[str | None]:
        """Up to the opener of a call, which it returns, or to the end."""
        reasoning = self._turn.reasoning
        while True:
            tags = [reasoning.opener] * reasoning.is_reserved
            tags += [reasoning.closer] * (reasoning.is_reserved or self._awaits_closer)
            tag = yield from self._text.until((*openers, *tags), self.message.add_text)
            if tag == reasoning.opener:
                yield from self._read_reasoning(has_tag=True)
            elif tag == reasoning.closer:
                self._awaits_closer = False
            else:
                return tag

    def _read_calls(self, format: CallFormat) -> Reading[None]:
        text, message = self._text, self.message
        is_bare = bool(format.bare_start) and (yield from text.comes(format.bare_start))
        is_lenient = not self._turn.needs_grammar  # a grammar would not hold such a call to its schema
        openers = (format.opener, *([format.inner_opener] if format.inner_opener and is_lenient else []))
        # Text that has a shape may well quote a tag, so there a call can only come first.
        while is_bare or not self._turn.shape or (yield from text.comes(format.opener)):
            if not (opener := is_bare or (yield from self._read_text(openers))):
                return
            text.taken = [format.opener] if opener == format.opener else []
            if format.inner_opener and opener == format.inner_opener:
                text.ahead = format.inner_opener + text.ahead
            yield from format.read(text, message, self._turn.outlines)
            unused, text.taken, is_bare = "".join(text.taken or ()), None, False
            message.add_text(unused)  # what turned out to be no call
