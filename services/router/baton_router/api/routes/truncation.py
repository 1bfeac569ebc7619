"""The Responses API's `truncation: "auto"`: a chat that is too long loses its oldest messages."""

from baton.core.errors import InvalidRequest
from baton_router.api.parsing.bodies import Json
from baton_router.api.routes.chat import ChatBody
from baton_router.model import ServedModel

# A chat that is more times too long than this is not counted, which keeps each try cheap.
_MOST_COUNTED = 2


def truncated(chat: ChatBody, model: ServedModel, max_len: int) -> ChatBody:
    """Its opening instructions and its last message stay. If those alone are too long, the first tokens go too."""
    wanted, length = model.capped(chat.max_completion_tokens or chat.max_tokens), _length(chat, model, max_len)
    if length + (wanted or 1) <= max_len or (room := max_len - (wanted or max_len // 8)) < 1:
        return chat
    opening = next((index for index, each in enumerate(chat.messages) if each["role"] != "system"), len(chat.messages))
    while length > room:
        rest = chat.messages[opening:]
        # Where that share falls short, the next count corrects it. Aiming a little low keeps the counts few.
        if len(kept := _newest(rest, [*map(chat.rough_size, rest)], 0.95 * room / length)) == len(rest):
            return chat.model_copy(update={"truncate_prompt_tokens": room})
        chat = chat.model_copy(update={"messages": chat.messages[:opening] + kept})
        length = _length(chat, model, max_len)
    return chat


def _newest(messages: list[Json], sizes: list[int], share: float) -> list[Json]:
    """Those that make up at most this share of the text, or else the fewest that keep a result with its call."""
    excess, start = (1 - share) * sum(sizes), 0
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            start = index
            if excess <= 0:
                break
        excess -= sizes[index]
    return messages[start:]


def _length(chat: ChatBody, model: ServedModel, max_len: int) -> int:
    try:
        return len(chat.prompt(model, _MOST_COUNTED * max_len).token_ids)
    except InvalidRequest as error:
        if error.code != "context_length_exceeded":
            raise
        return _MOST_COUNTED * max_len
