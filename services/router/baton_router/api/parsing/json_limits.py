"""Valid JSON that Baton does not take, and which field of a body holds it."""

import re

from baton.core.errors import InvalidRequest

# Each takes 300 bytes once it is parsed, and a body has room for millions.
MAX_CONTAINERS = 2**18

_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?'
_KEY_OR_BRACKET = re.compile(rb"(%b)(\s*:)?|([\[{])|[\]}]" % _STRING, re.DOTALL)
_PLACE = re.compile(r"(.*) at line (\d+) column (\d+)")
_HALF_A_PAIR = "is not valid Unicode: it holds a lone surrogate"
_CAUSES = {
    "recursion limit exceeded": "is nested more than 200 levels deep",
    "number out of range": "holds a number with too many digits",
    "lone leading surrogate in hex escape": _HALF_A_PAIR,
    "unexpected end of hex escape": _HALF_A_PAIR,
}


def check_containers(data: bytes) -> None:
    if _count_openers(data) <= MAX_CONTAINERS:
        return
    # The start of such a body is enough to convict it, unless its brackets are text.
    for part in (data[: 8 * MAX_CONTAINERS], data):
        if _count_openers(re.sub(_STRING, b"", part, flags=re.DOTALL)) > MAX_CONTAINERS:
            raise InvalidRequest(f"The body has over {MAX_CONTAINERS} arrays and objects.", code="request_too_large")


def parser_limit(data: bytes, error: str) -> InvalidRequest | None:
    """None if the parser's error says that the body really is not JSON."""
    if not ((place := _PLACE.fullmatch(error)) and (cause := _CAUSES.get(place[1]))):
        return None
    *lines_before, _ = data.split(b"\n", int(place[2]) - 1)
    field = _field_at(data, sum(map(len, lines_before)) + len(lines_before) + int(place[3]))
    return InvalidRequest(f"{field or 'The body'} {cause}.", field)


def _count_openers(data: bytes) -> int:
    return data.count(b"[") + data.count(b"{")


def _field_at(data: bytes, offset: int) -> str | None:
    depth, field = 0, None
    for match in _KEY_OR_BRACKET.finditer(data, 0, offset):
        string, colon, opener = match.groups()
        if not string:
            depth += 1 if opener else -1
        elif colon and depth == 1:
            field = string[1:-1][:200].decode(errors="replace")
    return field
