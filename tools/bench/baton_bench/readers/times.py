"""Arrival times in any spelling. Only the gaps between them matter."""

import itertools
import re
import warnings
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

from dateutil import parser

from baton_bench.readers.records import BadLine, Record

_SECONDS = {
    "days": Decimal(86400),
    "s": Decimal(1),
    "ms": Decimal("1e-3"),
    "us": Decimal("1e-6"),
    "ns": Decimal("1e-9"),
}
_UNIX_TIMES = (10**9, 4 * 10**9)
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d{1,2})?")
_YEAR_LAST = re.compile(r"(?<![\d:./-])(\d{1,2})([./-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_NO_DATE = datetime(1900, 1, 1)


def seconds_from_start(records: list[Record], bare_unit: str | None) -> list[float | None]:
    cells = [
        " ".join(str(each.fields[key]).strip() for key in ("date", "time") if key in each.fields) for each in records
    ]
    if not any(cells):
        return [None] * len(records)
    numeric = 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= sum(map(bool, cells))
    for record, cell in zip(records, cells, strict=True):
        if not cell:
            raise BadLine(record.line, "it has no timestamp, and other requests have one")
        if numeric != bool(_NUMBER.fullmatch(cell)):
            kind = "number" if numeric else "date and time"
            raise BadLine(record.line, f"the timestamp {cell!r:.40} is not a {kind}, as the others are")
    times = _numbers(records, cells, bare_unit) if numeric else _dates(records, cells)
    start = min(times)
    return [float(time - start) for time in times]


def _numbers(records: list[Record], cells: list[str], bare_unit: str | None) -> list[Decimal]:
    numbers = [Decimal(cell.replace(",", ".")) for cell in cells]
    low, high = _UNIX_TIMES
    as_unix = next((name for name in ("s", "ms", "us", "ns") if low <= numbers[0] * _SECONDS[name] <= high), None)
    times = []
    for record, number in zip(records, numbers, strict=True):
        if not (unit := record.fields.get("unit") or as_unix or bare_unit):
            advice = (
                "name the column `timestamp (s)`, `timestamp (ms)` or, for a spreadsheet's dates, `timestamp (days)`"
            )
            raise BadLine(record.line, f"the timestamp {number} has no unit; {advice}")
        times.append(number * _SECONDS[unit])
        if abs(times[-1] - times[0]) > low // 2:
            raise BadLine(record.line, f"the timestamp {number:.6g} is many years from the first one")
    return times


def _dates(records: list[Record], cells: list[str]) -> list[Decimal]:
    day_first = _is_day_first(records, cells)
    moments = [_moment(record.line, cell, day_first=day_first) for record, cell in zip(records, cells, strict=True)]
    for record, (before, moment) in zip(records[1:], itertools.pairwise(moments), strict=True):
        if (before.tzinfo is None) != (moment.tzinfo is None):
            raise BadLine(record.line, "some timestamps have a time zone and some have none")
        if (before.date() == _NO_DATE.date()) != (moment.date() == _NO_DATE.date()):
            raise BadLine(record.line, "some timestamps have a date and some have none")
        if moment.date() == _NO_DATE.date() and (before - moment).total_seconds() > 12 * 3600:
            raise BadLine(record.line, "the time goes back, perhaps past midnight; add the dates")
    aware = [moment.replace(tzinfo=moment.tzinfo or UTC) for moment in moments]
    return [Decimal(str((moment - aware[0]).total_seconds())) for moment in aware]


def _moment(line: int, cell: str, *, day_first: bool) -> datetime:
    if re.fullmatch(r"\d+:\d\d([.,]\d+)?", cell):
        raise BadLine(line, f"the timestamp {cell!r} has lost its date and its hours or seconds; export it whole")
    if ":" not in cell and not re.search(r"\dT\d", cell):
        raise BadLine(line, f"the timestamp {cell!r:.40} is not a date with a time of day")
    with suppress(ValueError):
        return datetime.fromisoformat(cell)
    try:
        with warnings.catch_warnings(action="error"):  # a zone's name that it does not know is only a warning
            moment: datetime = parser.parse(
                cell, default=_NO_DATE, dayfirst=day_first and bool(_YEAR_LAST.search(cell))
            )
            moment.utcoffset()
            return moment
    except (ValueError, ArithmeticError, Warning) as error:
        raise BadLine(line, f"cannot read the timestamp {cell!r:.40}; write it as 2023-11-16 18:15:46.68") from error


def _is_day_first(records: list[Record], cells: list[str]) -> bool:
    """Whether 01/02/2024 is in February. Within one day it makes no difference."""
    dates = [(record, found) for record, cell in zip(records, cells, strict=True) if (found := _YEAR_LAST.search(cell))]
    day_first = [(record, date) for record, date in dates if int(date[1]) > 12 or date[2] == "."]
    month_first = [(record, date) for record, date in dates if int(date[3]) > 12 and date[2] != "."]
    if day_first and month_first:
        (_, one), (record, other) = sorted([day_first[0], month_first[0]], key=lambda each: each[0].line)
        raise BadLine(record.line, f"{other[0]} and the earlier {one[0]} put day and month in different orders")
    days = {(int(date[1]), int(date[3]), date[4]) for _, date in dates}
    if dates and not (day_first or month_first) and (len(days) > 1 or len(dates) < len(records)):
        record, date = dates[0]
        raise BadLine(record.line, f"{date[0]} may have the day or the month first; write dates as 2023-11-16")
    return bool(day_first)
