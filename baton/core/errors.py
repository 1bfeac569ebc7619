"""Errors whose message is meant for the user, and is shown without a traceback."""


class BatonError(Exception):
    """Something that the user can put right. The message is one line that says how."""


class InvalidRequest(BatonError, ValueError):
    """A request that cannot be served. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


def context_length_exceeded(limit: int, detail: str, param: str = "prompt") -> InvalidRequest:
    # Clients match on "maximum context length is" or on "prompt is too long" to know that they should trim.
    message = f"This model's maximum context length is {limit} tokens, and the prompt is too long: {detail}."
    return InvalidRequest(message, param, "context_length_exceeded")


def answer_too_long(limit: int, prompt_len: int, wanted: int, param: str) -> InvalidRequest:
    # It has neither that code nor those words, since trimming the prompt would not help.
    room = f"of this model's {limit} tokens, the prompt's {prompt_len} leave {limit - prompt_len} for the answer"
    return InvalidRequest(f"{param} is too large at {wanted}: {room}.", param)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for use inside a one-line message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
