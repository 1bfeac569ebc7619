"""Compiles grammars for one tokenizer. The router does so to check them, and a worker to follow them."""

import functools
import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from baton.checkpoint.files import Checkpoint, read_json
from baton.core.errors import BatonError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_REMEMBERED_GRAMMARS = 32
_PLAIN_WORDS = {
    "NoExtensionBias": "no text fits it",
    "panic: assertion failed: grammar.symbols.len()": "it is too big",
    "oneOf constraints are not supported": "a value may fit more than one of its branches",
}
# llguidance's own are for far smaller grammars, and most are only met in mid-answer. An optional property is four items
# of a row, and a long enum takes much fuel. A worker also limits the time that a mask takes.
_LIMITS = {"max_items_in_row": 20_000, "step_max_items": 500_000, "step_lexer_fuel": 2_000_000}
# llguidance recurses through a grammar without limit. Nested brackets are the worst, at 1 KiB of stack for each byte.
_LEAST_STACK, _STACK_PER_BYTE = 2**23, 2**11
_stack_size_lock = threading.Lock()

Result = TypeVar("Result")


class GrammarError(BatonError):
    """The message is the cause alone, for the caller to put after a field's name."""


class GrammarCompiler:
    """Safe to use from several threads. Compiling releases the GIL."""

    def __init__(self, checkpoint: Checkpoint, *, sandboxed: bool = False) -> None:
        """A `sandboxed` process is one that a grammar may end, by overflowing its stack."""
        self._checkpoint, self._sandboxed = checkpoint, sandboxed
        self._remembered = functools.lru_cache(_REMEMBERED_GRAMMARS)(self.compile)

    def warm_up(self) -> None:
        """Indexing the vocabulary holds the GIL for up to a second, so a service does it before it has streams."""
        try:
            self.tokenizer  # noqa: B018
        except GrammarError:
            return  # a request with a grammar will be told

    @functools.cached_property
    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if not (eos := sorted(self._checkpoint.eos_token_ids)):
            raise GrammarError("this model names no EOS token to end an answer with")
        try:
            described = read_json(self._checkpoint.tokenizer_file) | {"truncation": None, "padding": None}
            return LLTokenizer(json.dumps(described), eos_token=eos)
        except (BatonError, ValueError) as error:
            raise GrammarError(f"this model's tokenizer does not work with grammars ({error})") from error

    def start(self, grammar: str) -> "LLMatcher":
        """A matcher of the caller's own, at the grammar's beginning."""
        return self._remembered(grammar).deep_copy()

    def compile(self, grammar: str) -> "LLMatcher":
        return self._with_stack(self._compile, grammar)

    def problem(self, grammar: str) -> str:
        """Why it does not compile, or nothing. Far quicker than compiling, since it leaves out the vocabulary."""
        from llguidance import LLMatcher

        return _cause(self._with_stack(LLMatcher.validate_grammar, grammar))

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False, **_LIMITS)  # type: ignore[arg-type]
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some grammars fail only here, and most of a large one's cost is here too
        if matcher.is_error():
            raise GrammarError(_cause(matcher.get_error()))
        return matcher

    def _with_stack(self, work: Callable[[str], Result], grammar: str) -> Result:
        """On a thread whose stack no grammar of that length can overflow. Only the part that is used takes memory."""
        if self._sandboxed:
            return work(grammar)
        with ThreadPoolExecutor(1, "compile") as thread:
            with _stack_size_lock:
                usual = threading.stack_size(_LEAST_STACK + (len(grammar) * _STACK_PER_BYTE >> 20 << 20))
                try:
                    future = thread.submit(work, grammar)
                except RuntimeError as error:
                    raise GrammarError("there is too little memory to compile it") from error
                finally:
                    threading.stack_size(usual)
            return future.result()


def _cause(error: str) -> str:
    cause = " ".join(error.partition("<non-verbose")[0].partition("<backtrace>")[0].split())
    return next((words for start, words in _PLAIN_WORDS.items() if cause.startswith(start)), f"{cause:.400}")
