"""From records to requests, with every value checked."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from baton_bench.config import MAX_TOKENS
from baton_bench.readers.records import BadLine, Record
from baton_bench.readers.times import seconds_from_start

_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'’\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?")  # noqa: RUF001
_ZERO_DECIMALS = re.compile(r"\d+[.,]0+")
_ASKERS, _ANSWERERS = {"human", "user"}, {"gpt", "assistant", "chatgpt", "bing", "bard", "model"}
_OTHERS = {"system", "developer", "tool", "function", "function_call", "observation"}
_LENGTHS = {"input": "the prompt's length", "output": "the answer's length"}


@dataclass(frozen=True, slots=True)
class Row:
    time: float | None
    prompt_tokens: int | None
    output_tokens: int | None
    text: str | None
    answer: str | None
    prefix_ids: tuple[int, ...]


def to_rows(records: list[Record], bare_unit: str | None, block_size: int) -> tuple[list[Row], list[int]]:
    """Also the lines of the conversations that have no question. ShareGPT has many, which are passed over."""
    exchanges = [*map(_with_first_exchange, records)]
    passed_over = [record.line for record, exchange in zip(records, exchanges, strict=True) if not exchange]
    records = [each for each in exchanges if each]
    inputs, outputs = _lengths(records, "input"), _lengths(records, "output")
    rows = []
    for record, time, prompt, output in zip(
        records, seconds_from_start(records, bare_unit), inputs, outputs, strict=True
    ):
        text = _text(record, "prompt")
        if text is None and prompt is None:
            raise BadLine(record.line, "it has neither a prompt nor its length (input_length or ContextTokens)")
        if text is None and output is None:
            raise BadLine(record.line, "the answer's length (output_length or GeneratedTokens) is missing")
        if prompt == 0:
            raise BadLine(record.line, "the prompt's length is 0")
        output = 1 if output == 0 else output  # traces leave out an EOS that came first
        rows.append(Row(time, prompt, output, text, _text(record, "answer"), _prefix_ids(record, prompt, block_size)))
    return sorted(rows, key=lambda row: row.time or 0.0), passed_over


def _with_first_exchange(record: Record) -> Record | None:
    """A conversation's first question that is not blank, and its answer."""
    if "turns" not in record.fields:
        return record
    turns = record.fields["turns"]
    found: dict[str, Any] = {}
    if not isinstance(turns, list) or not all(isinstance(turn, tuple) for turn in turns):
        raise BadLine(record.line, "a conversation must be a list of objects")
    for pairs in turns:
        turn = {key.lower(): value for key, value in pairs}
        speaker, words = turn.get("from", turn.get("role")), turn.get("value", turn.get("content", turn.get("text")))
        if not isinstance(speaker, str) or not turn.keys() & {"value", "content", "text", "tool_calls"}:
            raise BadLine(record.line, 'each turn needs "from" and "value", or "role" and "content"')
        if (speaker := speaker.strip().lower()) not in _ASKERS | _ANSWERERS | _OTHERS:
            raise BadLine(
                record.line, f"a turn is from {speaker!r:.40}, not from human, user, gpt, assistant or system"
            )
        if isinstance(words, list):
            words = "".join(str(dict(part).get("text", "")) for part in words if isinstance(part, tuple))
        if speaker in (_ANSWERERS if found else _ASKERS) and words and str(words).strip():
            found["answer" if found else "prompt"] = words
            if "answer" in found:
                break
    return replace(record, fields=record.fields | found) if found else None


def _text(record: Record, name: str) -> str | None:
    if (text := record.fields.get(name)) is None:
        return None
    if not isinstance(text, str):
        raise BadLine(record.line, f"the {name} must be text, not {text!r:.40}")
    if re.search("[\udc80-\udcff]", text):
        raise BadLine(record.line, f"the {name} is not UTF-8 or UTF-16; save the file as UTF-8")
    return re.sub("[\ud800-\udfff]", "\ufffd", text)  # scraped text is sometimes cut inside an emoji


def _lengths(records: list[Record], name: str) -> list[int | None]:
    values = [record.fields.get(name) for record in records]
    cells = [str(value).strip() for value in values if value is not None]
    # Lengths are whole, so 1.313 has a thousands mark. Only its column can tell what 1.000 is.
    has_decimals = all(_ZERO_DECIMALS.fullmatch(cell) for cell in cells)
    undecided = has_decimals and all(re.fullmatch(r"\d{1,3}[.,]000", cell) for cell in cells)
    lengths: list[int | None] = []
    for record, value in zip(records, values, strict=True):
        if undecided and value is not None:
            raise BadLine(
                record.line, f"{value!r} may have decimals or a thousands mark; write lengths as plain digits"
            )
        length = None if value is None else _whole(value, has_decimals=has_decimals)
        if value is not None and not (length is not None and 0 <= length <= MAX_TOKENS):
            raise BadLine(record.line, f"{_LENGTHS[name]} must be a whole number of tokens, not {value!r:.40}")
        lengths.append(length)
    return lengths


def _whole(value: Any, *, has_decimals: bool) -> int | None:
    if isinstance(value, str):
        value = value.strip()
        if not has_decimals and (grouped := _GROUPED.fullmatch(value)):
            value = value.replace(grouped[1], "")
        with suppress(ValueError):
            value = float(value.replace(",", "."))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) is int else None


def _prefix_ids(record: Record, prompt_tokens: int | None, block_size: int) -> tuple[int, ...]:
    ids = record.fields.get("hashes", [])
    if isinstance(ids, str):
        with suppress(ValueError, RecursionError):
            ids = json.loads(ids)
    wholes = [_whole(each, has_decimals=True) for each in ids] if isinstance(ids, list) else [None]
    if None in wholes:
        raise BadLine(record.line, f"hash_ids must be a list of whole numbers, not {ids!r:.40}")
    if (
        wholes
        and prompt_tokens
        and not prompt_tokens // block_size <= len(wholes) <= math.ceil(prompt_tokens / block_size)
    ):
        cause = f"{len(wholes)} hash_ids do not fit {prompt_tokens} tokens in blocks of {block_size}"
        raise BadLine(record.line, f"{cause}; if the trace has other blocks, give --trace-block-size")
    return tuple(each for each in wholes if each is not None)
