"""What the router knows of its model. It has no weights."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from baton.checkpoint.files import Checkpoint
from baton.checkpoint.generation_config import max_new_tokens, sampling_defaults
from baton.checkpoint.grammar import GrammarCompiler
from baton.core.errors import InvalidRequest
from baton.core.request import Adapter
from baton.rpc.served import text_digest
from baton.text.chat import Chat, ChatTemplate
from baton.text.grammar import GrammarWriter
from baton.text.images import image_rules
from baton.text.pooling import PoolingInputs
from baton.text.tokenizer import MAX_TOKENIZED, Tokenizer
from baton.text.turn import Turn
from baton_router.config import RouterConfig
from baton_router.preprocessing.budget import before_decoding, compiling
from baton_router.preprocessing.fetching import fetch_image


class ServedModel:
    adapter: Adapter | None = None

    def __init__(self, name: str, checkpoint: Checkpoint, config: RouterConfig, aliases: Sequence[str] = ()) -> None:
        self.names, self.text_digest, self.choice = (name, *aliases), text_digest(checkpoint), checkpoint.choice
        self.name, self.vocab_size, self.tokenizer_digest = name, checkpoint.vocab_size, checkpoint.tokenizer_digest
        self.tokenizer, self.eos_token_ids = Tokenizer(checkpoint), checkpoint.eos_token_ids
        self.template = ChatTemplate(
            self.tokenizer,
            config.chat_template,
            config.tool_call_parser,
            config.reasoning_parser,
            content_format=config.chat_template_content_format,
            parses_calls=True,
            default_variables=config.default_chat_template_kwargs,
        )
        self.chat_stop_token_ids = sorted(self.template.stop_token_ids - checkpoint.eos_token_ids)
        overrides = config.override_generation_config or {}
        self.sampling_defaults = sampling_defaults(checkpoint, config.generation_config, overrides)
        self.max_new_tokens = max_new_tokens(config.generation_config, overrides)
        self.generates, pooling = checkpoint.config.generates, checkpoint.config.pooling
        self.pooling = PoolingInputs(self.tokenizer, pooling, self.vocab_size) if pooling else None
        fetch = partial(fetch_image, config.allowed_media_domains)
        self.images = image_rules(checkpoint, self.tokenizer, fetch, before_decoding)
        self._grammars = GrammarCompiler(checkpoint, sandboxed=True)

    def warm_up(self) -> None:
        """Do once what every preprocessing process would otherwise do for its first request."""
        if not self.generates:
            return
        self._grammars.warm_up()
        with suppress(InvalidRequest):
            self.template.encode(Chat(messages=[{"role": "user", "content": "Hello"}]), MAX_TOKENIZED)

    def check_name(self, name: str | None) -> None:
        if name and name not in self.names:
            raise model_not_found(name, self.names)

    def capped(self, max_tokens: int | None) -> int | None:
        """A request's own limit, within the server's. No limit stays none."""
        return min(max_tokens, self.max_new_tokens) if max_tokens and self.max_new_tokens else max_tokens

    def grammar(self, turn: Turn) -> str:
        """Checked, or empty if the turn is free."""
        if not turn.needs_grammar:
            return ""
        with compiling(turn.shape_field if turn.shape else "tools"):
            return turn.grammar(GrammarWriter(self.tokenizer, self._grammars))


class RequestedModel(ServedModel):
    """A model as one request sees it: under the names that it has just now, with what its workers can do."""

    def __init__(self, base: ServedModel, names: tuple[str, ...], adapter: Adapter | None, has_tower: bool) -> None:
        vars(self).update(vars(base))
        self._base, self.name, self.names, self.adapter = base, names[0], names, adapter
        self.images = base.images if has_tower else None

    def __reduce__(self) -> tuple[object, ...]:
        """The base passes between processes by reference."""
        return RequestedModel, (self._base, self.names, self.adapter, bool(self.images))


def model_not_found(name: str, names: Sequence[str]) -> InvalidRequest:
    message = f"The model {name!r:.200} does not exist; this server has {', '.join(map(repr, names)):.2000}."
    return InvalidRequest(message, "model", "model_not_found")
