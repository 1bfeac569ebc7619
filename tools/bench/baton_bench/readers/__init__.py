"""Workload files, as people save them."""

import gzip
import io
import json
import re
import zlib
from pathlib import Path

from baton.core.errors import BatonError, first_line
from baton.core.host.terminal import printable
from baton_bench.config import user_path
from baton_bench.readers.records import BadLine, Record, csv_records, json_records, prompt_records
from baton_bench.readers.rows import Row, to_rows

_TITLE_LINES = 20
_JSON_START = re.compile(r'^[ \t]*(?=\{\s*["\'}]|\[\s*(\{|"|\]\s*\Z))', re.MULTILINE)
_FENCED = re.compile(r"```\w*\n(.*\n)```\s*", re.DOTALL)
# Joining files with `cat` or `copy` leaves each one's BOM, and an end-of-file mark.
_LEFTOVERS = re.compile(r"^\ufeff+|\x1a+\Z", re.MULTILINE)
_JSON_SUFFIXES, _CSV_SUFFIXES = {".json", ".jsonl", ".ndjson"}, {".csv", ".tsv"}


def read_rows(path: str, dataset_name: str, block_size: int) -> tuple[list[Row], list[str]]:
    """A file's requests, in order of arrival, and what its user should know of them."""
    file = user_path(path)
    try:
        suffix = Path(file.name.lower().removesuffix(".gz")).suffix
        records, bare_unit = _records(_read_text(file), dataset_name, suffix)
        rows, passed_over = to_rows(records, bare_unit, block_size)
    except BadLine as error:
        raise BatonError(printable(f"{path}, line {error.line}: {error}.")) from error
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise BatonError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}.") from error
    if not rows:
        raise BatonError(f"{path} holds no requests{': no conversation has a question' * bool(passed_over)}.")
    if not passed_over:
        return rows, []
    share = f"{len(passed_over):,} of the file's {len(rows) + len(passed_over):,} conversations"
    return rows, [f"Passed over for want of a question: {share}, the first at line {passed_over[0]}."]


def _read_text(file: Path) -> str:
    data = file.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    # Bytes of an old code page do no harm in a title or a spare column, so only a prompt is refused for them.
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "surrogateescape").read()
    text = _LEFTOVERS.sub("", text)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadLine(line, "this is not text; unpack the file, or save it as CSV or JSON")
    if fenced := _FENCED.fullmatch(text):
        return "\n" + fenced[1]
    return text


def _records(text: str, dataset_name: str, suffix: str) -> tuple[list[Record], str | None]:
    """Also the unit of a time that is a bare number, where the format has one."""
    if dataset_name == "prompts" or not text.strip():
        return prompt_records(text), None
    is_json = dataset_name in ("sharegpt", "mooncake") or (dataset_name == "auto" and suffix in _JSON_SUFFIXES)
    is_csv = dataset_name == "azure" or (dataset_name == "auto" and suffix in _CSV_SUFFIXES)
    head = text[:100_000]
    start = _JSON_START.search(head)
    title = head[: start.start()].strip() if start else head
    if start and dataset_name != "azure" and (not title or (is_json and title.count("\n") < _TITLE_LINES)):
        if re.search(r'"\s*:.*\}', title):  # a first record that has lost its beginning is no title
            return json_records(text, 0), "ms"
        return json_records(text, start.start()), "ms"
    if is_json:
        return json_records(text, 0), "ms"
    if (records := csv_records(text, _TITLE_LINES, one_column=is_csv)) is not None:
        return records, None
    lines = [line for line in head.split("\n")[:_TITLE_LINES] if line.strip()]
    if is_csv or 2 * sum(bool(re.fullmatch(r"[\d\s\"./:TZ+-]+([,;\t][\d\s\".]+)+", line)) for line in lines) > len(
        lines
    ):
        raise BadLine(1, "no header names the columns ContextTokens and GeneratedTokens, or a column of prompts")
    if start and 2 * sum(line.lstrip().startswith('{"') for line in lines) > len(lines):
        return json_records(text, start.start()), "ms"
    return prompt_records(text), None
