"""The values of `format` that Baton knows."""

_HEX = "[0-9a-fA-F]"
_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:([0-5][0-9]|60)(\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"


def _some_of(units: str) -> str:
    """One or more of a duration's units, in their order."""
    each = [f"[0-9]+{unit}" for unit in units]
    return f"({'|'.join(first + ''.join(f'({later})?' for later in each[at + 1 :]) for at, first in enumerate(each))})"


def _groups(least: int, most: int) -> str:
    """Of an IPv6 address."""
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}){'?' * (not least)}" if most else ""


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str, padding: str) -> str:
    return f"({digit}{{4}})*({digit}{{2}}(==){padding}|{digit}{{3}}={padding})?"


BUILT_IN = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P({_some_of('YMD')}(T{_some_of('HMS')})?|T{_some_of('HMS')}|[0-9]+W)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"{_ATOM}(\.{_ATOM})*@({_LABEL}(\.{_LABEL})*|\[{_IPV4}\])",
    "ipv4": _IPV4,
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(count, count)}::{_groups(0, 7 - count)}" for count in range(8))]),
    "uuid": _uuid(_HEX, _HEX),
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~!$&'()*+,;=:@/?#\[\]-]|%{_HEX}{{2}})*",
}
"""llguidance enforces these in JSON. The regexes are for the formats of calls in which a string is not JSON."""

AS_PATTERNS = {f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)}
AS_PATTERNS |= dict.fromkeys(("base64", "byte"), _base64("[A-Za-z0-9+/]", ""))
AS_PATTERNS |= {"base64url": _base64("[A-Za-z0-9_-]", "?"), "ipvanyaddress": f"{_IPV4}|{BUILT_IN['ipv6']}"}
"""Pydantic's and OpenAPI's."""

ANY_STRING = ("path", "file-path", "directory-path", "binary", "password", "unknown")
"""They say what a string is for, and not how it is spelled."""
