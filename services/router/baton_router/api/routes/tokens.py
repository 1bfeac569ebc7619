"""The routes that only tokenize. They need no worker but for the context limit, and run off the event loop."""

from typing import Annotated

from pydantic import Field, StrictInt
from pydantic_core import to_jsonable_python

from baton.core.errors import InvalidRequest
from baton.core.request import Limits
from baton.text.prompts import longest_text
from baton_router.api.parsing.bodies import Body, Items, Json
from baton_router.api.routes.chat import ChatBody
from baton_router.api.routes.messages import MessagesBody
from baton_router.model import ServedModel

MAX_DETOKENIZED = 2**20


def tokenizer_info(model: ServedModel) -> Json:
    """The tokenizer's configuration, less the server's paths, with the chat template that is in use."""
    pretrained = model.tokenizer.pretrained
    config = {key: value for key, value in pretrained.init_kwargs.items() if not key.endswith(("_file", "_path"))}
    own = {"tokenizer_class": type(pretrained).__name__, "chat_template": model.template.source}
    info: Json = to_jsonable_python(config | pretrained.special_tokens_map | own, fallback=str)
    return info


class TokenizeBody(Body):
    """With `messages`, it takes every field of a chat that changes the prompt."""

    prompt: str | None = None
    messages: Items[Json] | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    def answer(self, model: ServedModel, max_len: int) -> Json:
        if self.messages is not None:
            chat = ChatBody.parse((self.model_extra or {}) | {"messages": self.messages})
            tokens = chat.prompt(model, max_len, must_fit=False).token_ids
        elif self.prompt is not None:
            with longest_text(max_len, must_fit=False) as longest:
                tokens = model.tokenizer.encode(self.prompt, longest, add_special_tokens=self.add_special_tokens)
        else:
            raise InvalidRequest("Give prompt or messages.", "prompt")
        spellings = model.tokenizer.pretrained.convert_ids_to_tokens(tokens) if self.return_token_strs else None
        return {"count": len(tokens), "max_model_len": max_len, "tokens": tokens, "token_strs": spellings}


class DetokenizeBody(Body):
    tokens: Annotated[Items[StrictInt], Field(max_length=MAX_DETOKENIZED)]

    def answer(self, model: ServedModel, max_len: int) -> Json:
        Limits(max_len, model.vocab_size).check_ids("tokens", self.tokens)
        return {"prompt": model.tokenizer.decode(self.tokens)}


class CountTokensBody(MessagesBody):
    def answer(self, model: ServedModel, max_len: int) -> Json:
        with self.as_chat(model) as chat:
            return {"input_tokens": len(chat.prompt(model, max_len, must_fit=False).token_ids)}
