"""Compiles grammars for one tokenizer. The router does so to check them, and a worker to follow them."""

import functools
import json
from typing import TYPE_CHECKING

from baton.checkpoint.files import Checkpoint, read_json
from baton.core.errors import BatonError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_REMEMBERED_GRAMMARS = 32
_PLAIN_WORDS = {"NoExtensionBias": "no text fits it"}


class GrammarError(BatonError):
    """The message is the cause alone, for the caller to put after a field's name."""


class GrammarCompiler:
    """Safe to use from several threads. Compiling releases the GIL."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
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
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # some grammars fail only here, and most of a large one's cost is here too
        if matcher.is_error():
            cause = " ".join(matcher.get_error().partition("<non-verbose")[0].partition(" Enable '")[0].split())
            raise GrammarError(_PLAIN_WORDS.get(cause, f"{cause:.400}"))
        return matcher
