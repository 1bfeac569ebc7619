"""From a file's text to records whose fields have one name each, however the file spells them."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

_SPELLINGS = {
    "time": "timestamp time datetime arrival arrivaltime arrivedat",
    "date": "date",
    "input": "contexttokens inputlength inputlen inputtokens prompttokens promptlen requesttokens numprefilltokens",
    "output": "generatedtokens outputlength outputlen outputtokens completiontokens responsetokens numdecodetokens "
    "maxtokens",
    "hashes": "hashids",
    "prompt": "prompt prompts",
    "turns": "conversations conversation messages",
}
_FIELDS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_TIME_UNITS = {"s": "s", "sec": "s", "seconds": "s", "ms": "ms", "us": "us", "ns": "ns", "days": "days", "utc": None}
_BETWEEN_VALUES = re.compile(r"(?:[\s,]+|(?:#|//).*)*")


class BadLine(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    fields: dict[str, Any]
    """Under the keys of `_SPELLINGS`, and `unit` where the name of the time gives one."""


def prompt_records(text: str) -> list[Record]:
    lines = enumerate(text.split("\n"), start=1)
    return [Record(number, {"prompt": line.rstrip()}) for number, line in lines if line.strip()]


def json_records(text: str, position: int) -> list[Record]:
    """Objects one after another or in an array. They are decoded one by one, so that each has a line."""
    decode, records = json.JSONDecoder(object_pairs_hook=tuple, strict=False).raw_decode, []
    line, counted, in_array = 1, 0, False
    while (position := _skip(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if text[position] == ("]" if in_array else "["):
            in_array, position = not in_array, position + 1
            continue
        try:
            value, position = decode(text, position)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}" if error.lineno > line else f"column {error.colno}"
            raise BadLine(line, f"this is not JSON ({error.msg.removesuffix(' at')} at {where})") from error
        except (RecursionError, ValueError) as error:
            raise BadLine(line, "this JSON is nested too deeply, or has a number that is too long") from error
        if in_array and isinstance(value, str):
            value = (("prompt", value),)
        if not isinstance(value, tuple):
            raise BadLine(line, f"a request must be a JSON object, not {value!r:.40}")
        records.append(_record(line, value))
    if in_array:
        raise BadLine(text.rstrip().count("\n") + 1, "the file ends before its array does")
    return records


def csv_records(text: str, title_lines: int, *, one_column: bool) -> list[Record] | None:
    """None if no header is found."""
    lines = io.StringIO(text).readlines()
    for skipped, delimiter in itertools.product(range(min(title_lines, len(lines))), ",;\t| "):
        header = next(csv.reader([lines[skipped][:10_000]], delimiter=delimiter, skipinitialspace=True), [])
        names = {_field(cell)[0] for cell in header}
        has_prompts = "prompt" in names and delimiter != " " and (one_column or len(names - {None}) > 1)
        if has_prompts or {"input", "output"} <= names:
            return _csv_body(lines, skipped + 1, header, delimiter)
    return None


def _csv_body(lines: list[str], above: int, header: list[str], delimiter: str) -> list[Record]:
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    columns = max(index for index, cell in enumerate(header) if _field(cell)[0]) + 1
    records, line = [], above + 1
    try:
        for cells in reader:
            is_comment = (
                cells and cells[0].startswith("#") and _field(header[0])[0] != "prompt" and len(cells) < columns
            )
            if any(map(str.strip, cells)) and cells != header and not is_comment:
                if len(cells) < columns or any(map(str.strip, cells[len(header) :])):
                    raise BadLine(line, f"it has {len(cells)} cells, and the header has {len(header)}")
                records.append(_record(line, zip(header, cells, strict=False)))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise BadLine(line, f"its quotes do not pair up ({error})") from error
    return records


def _record(line: int, pairs: Iterable[tuple[str, Any]]) -> Record:
    fields: dict[str, Any] = {}
    keys: dict[str, str] = {}
    for key, value in pairs:
        name, unit = _field(key)
        if name is None or value is None or (isinstance(value, str) and not value.strip()):
            continue
        if fields.setdefault(name, value) != value and value is not fields[name]:
            raise BadLine(line, f"{keys[name]!r:.40} and {key!r:.40} mean the same, and differ; keep one of them")
        keys[name] = key
        if unit:
            fields["unit"] = unit
    return Record(line, fields)


@lru_cache(maxsize=1024)
def _field(key: str) -> tuple[str | None, str | None]:
    """The field that a key or a header's cell names, and the unit of a time."""
    plain = re.sub(r"[^a-z0-9]", "", key.lower())
    if name := _FIELDS.get(plain) or _FIELDS.get(plain.removesuffix("tokens")):
        return (None if name == "prompt" and plain not in _FIELDS else name), None
    for suffix, unit in _TIME_UNITS.items():
        if _FIELDS.get(plain.removesuffix(suffix)) == "time":
            return "time", unit
    return None, None


def _skip(text: str, position: int) -> int:
    match = _BETWEEN_VALUES.match(text, position)
    return match.end() if match else position
