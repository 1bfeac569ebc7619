"""What the router knows of its model. It has no weights."""

from typing import Any

from baton.checkpoint.files import Checkpoint
from baton.checkpoint.generation_config import sampling_defaults
from baton.checkpoint.grammar import GrammarCompiler
from baton.text.chat import ChatTemplate
from baton.text.grammar import GrammarWriter
from baton.text.tokenizer import Tokenizer
from baton.text.turn import Turn
from baton_router.config import RouterConfig


class ServedModel:
    def __init__(self, name: str, checkpoint: Checkpoint, config: RouterConfig) -> None:
        self.name, self.vocab_size, self.tokenizer_digest = name, checkpoint.vocab_size, checkpoint.tokenizer_digest
        self.tokenizer = Tokenizer(checkpoint)
        self.template = ChatTemplate(
            self.tokenizer, config.chat_template, config.tool_call_parser, config.reasoning_parser
        )
        self.chat_stop_token_ids = sorted(self.template.stop_token_ids - checkpoint.eos_token_ids)
        self.sampling_defaults: dict[str, Any] = (
            sampling_defaults(checkpoint) if config.generation_config == "auto" else {}
        )
        self._grammars = GrammarCompiler(checkpoint)
        self._grammars.warm_up()

    def grammar(self, turn: Turn) -> str:
        """Checked, or empty if the turn is free."""
        return turn.grammar(GrammarWriter(self.tokenizer, self._grammars)) if turn.needs_grammar else ""
