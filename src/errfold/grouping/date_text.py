"""Parsing date strings that are not ISO 8601, with dateutil, in one field order per column."""

import datetime
import functools
import re
from collections.abc import Iterable, Sequence

from errfold.errors import InputError
from errfold.grouping.matching import parse_number, parse_time
from errfold.runtime.libraries import import_optional

# "explicit" is for dates whose order is unambiguous, from a leading year or a month name.
_FIELD_ORDERS = ("dmy", "mdy", "ymd", "explicit")

_MAX_LENGTH = 64
_TIME_OF_DAY = (
    r"\d\d?:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:\s?[AaPp][Mm])?(?: ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?))?"
)
_DATE_AND_TIME = re.compile(rf"([A-Za-z0-9 ,./-]+?)(?:(?:,? +|T)({_TIME_OF_DAY}))?")
_NUMERIC_DATE = re.compile(r"(?:[A-Za-z]{3,9},? )?\d\d?([-/.]) ?\d\d?\1 ?(?:\d\d){1,2}")
_MONTH_NAME = re.compile(r"(?i)(?<![a-z])(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)")
_ISO_WEEK = re.compile(r"\d{4}-?W\d\d")
_LEADING_YEAR_OR_MONTH = re.compile(r"\d{4}([-/.])\d\d?(?:\1\d\d?)?|\d\d?[-/.]\d{4}|\d{8}")


def find_field_orders(texts: Iterable[str], orders: Sequence[str] = _FIELD_ORDERS) -> list[str]:
    """Return those of `orders` in which all `texts` parse as dates."""
    remaining = list(orders)
    for text in texts:
        remaining = [order for order in remaining if convert_to_iso(text, order)]
        if not remaining:
            break
    return remaining


def convert_to_iso(text: str, order: str) -> str | None:
    """Return `text` as an ISO date, with any time of day, or None if it is no date in `order`."""
    text = text.strip()
    if parse_time(text):
        return text if order == "explicit" else None
    match = _DATE_AND_TIME.fullmatch(text) if len(text) <= _MAX_LENGTH else None
    if match is None or parse_number(text.lstrip("0")) is not None:
        return None
    date_text, time_text = match.groups()
    date = _parse_date(date_text, order)
    if date is None or time_text is None:
        return date
    time = _parse_time_of_day(time_text)
    return f"{date}T{time}" if time and len(date) == len("2024-01-31") else None


def validate_time_format(time_format: str) -> None:
    example = datetime.datetime(2001, 2, 3, tzinfo=datetime.UTC)
    has_year = isinstance(time_format, str) and re.search("%[YyGFDcx]", time_format)
    if not has_year or convert_with_format(example.strftime(time_format), time_format) is None:
        raise InputError(
            "{time_format} must be a strptime format with a year, such as '%d/%m/%Y', not "
            "{value!r}",
            value=time_format,
        )


def convert_with_format(text: str, time_format: str) -> str | None:
    """Return `text` in ISO format, or None if it does not match the strptime `time_format`."""
    try:
        parsed = datetime.datetime.strptime(text.strip(), time_format)
    except (ValueError, re.error):
        return None
    return parsed.isoformat().removesuffix("T00:00:00")


@functools.lru_cache(maxsize=1 << 15)
def _parse_date(text: str, order: str) -> str | None:
    if order == "explicit" and _ISO_WEEK.fullmatch(text):
        try:
            return datetime.date.fromisoformat(text).isoformat()  # the week's Monday
        except ValueError:
            return None
    if order == "explicit":
        matches_pattern = _MONTH_NAME.search(text) or _LEADING_YEAR_OR_MONTH.fullmatch(text)
    else:
        matches_pattern = _NUMERIC_DATE.fullmatch(text)
    fields = re.findall(r"\d+", text)
    if not matches_pattern or not fields:
        return None
    date = _call_dateutil(text, dayfirst=order == "dmy", yearfirst=order == "ymd")
    if date is None:
        return None
    # dateutil swaps out-of-range fields and uses defaults for absent ones: reject both.
    values = {"d": date.day, "m": date.month, "y": date.year % 100, "Y": date.year}
    values["n"] = int(date.strftime("%Y%m%d"))
    if order != "explicit":
        layouts = [order, order.replace("y", "Y")]
    elif _MONTH_NAME.search(text):
        layouts = ["dY", "dy", "Yd", "Y"]
    else:
        layouts = ["Ymd", "Ym", "mY", "n"]
    numbers = [int(field) for field in fields]
    for layout in layouts:
        if numbers != [values[code] for code in layout]:
            continue
        if "y" in layout and len(fields[layout.index("y")]) != 2:
            continue
        has_day = "d" in layout or layout == "n"
        return date.date().isoformat() if has_day else f"{date.year:04}-{date.month:02}"
    return None


@functools.lru_cache(maxsize=1 << 17)
def _parse_time_of_day(text: str) -> str | None:
    parsed = _call_dateutil(" ".join(text.replace("UTC", "Z").split()))
    return None if parsed is None else parsed.isoformat().partition("T")[2]


def _call_dateutil(text: str, **options: bool) -> datetime.datetime | None:
    parser = import_optional("dateutil.parser", "tables")
    try:
        parsed: datetime.datetime = parser.parse(
            text, default=datetime.datetime(1, 1, 1), **options
        )
    except (ValueError, OverflowError):
        return None
    return parsed
