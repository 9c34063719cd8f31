"""The sort order of string labels from an untyped source, such as a CSV file."""

import re
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.date_text import convert_to_iso, find_field_orders
from errfold.grouping.index import rank_labels
from errfold.grouping.matching import parse_number, parse_time
from errfold.grouping.values import Labels, to_object_array

_SECONDS_BY_UNIT = {
    r"w|weeks?": Decimal(604_800),
    r"d|days?": Decimal(86_400),
    r"h|hrs?|hours?": Decimal(3600),
    r"m|mins?|minutes?": Decimal(60),
    r"s|secs?|seconds?": Decimal(1),
    r"ms|milliseconds?": Decimal("1e-3"),
    r"[uµ]s|microseconds?": Decimal("1e-6"),
}
_NUMBER_PATTERN = r"[+-]?\d+(?:\.\d+)?"
_AMOUNT_PATTERN = rf"({_NUMBER_PATTERN}) ?({'|'.join(_SECONDS_BY_UNIT)})(?![a-z]),? ?"
_CLOCK_PATTERN = r"([+-]?)(\d+):(\d\d):(\d\d(?:\.\d+)?)"


def is_plain_text(labels: Labels) -> bool:
    """Return whether the first label shows that `labels` sort as strings, as ISO dates do."""
    if not labels.is_text:
        return False
    first = labels.example
    if first is None or parse_time(first):
        return True
    is_number = _parse_localized_number(first) is not None or _parse_duration(first) is not None
    return not is_number and not find_field_orders([first])


def rank_untyped_text(labels: Labels) -> NDArray[np.int64]:
    """Rank distinct labels by value if all are numbers, durations or dates, or else as strings."""
    if not labels.is_text or is_plain_text(labels):
        return rank_labels(labels)
    strings = labels.to_plain()
    valid_strings = [text for text in strings if text is not None]
    keys: list[object]
    if all(_parse_localized_number(text) is not None for text in valid_strings):
        keys = [text and (_parse_localized_number(text), text) for text in strings]
    elif all(_parse_duration(text) is not None for text in valid_strings):
        keys = [text and (_parse_duration(text), text) for text in strings]
    elif len(orders := find_field_orders(valid_strings)) == 1:
        keys = [text and (convert_to_iso(text, orders[0]), text) for text in strings]
    else:
        return rank_labels(labels)
    return rank_labels(Labels(to_object_array(keys), labels.nulls))


def _parse_duration(text: str) -> Decimal | None:
    """Return the seconds in text such as "2 days", "1 days 06:00:00", "1d 6h" or "P1DT6H"."""
    rest = text.lower()
    if iso_match := re.fullmatch(r"p([\d.wd]*)(?:t([\d.hms]+))?", rest):
        rest = "".join(iso_match.groups(""))
    if not rest:
        return None
    seconds = Decimal(0)
    while match := re.match(_AMOUNT_PATTERN, rest):
        for unit_pattern, unit_seconds in _SECONDS_BY_UNIT.items():
            if re.fullmatch(unit_pattern, match[2]):
                seconds += Decimal(match[1]) * unit_seconds
        rest = rest[match.end() :]
    if match := re.fullmatch(_CLOCK_PATTERN, rest):
        clock_seconds = 3600 * int(match[2]) + 60 * int(match[3]) + Decimal(match[4])
        return seconds - clock_seconds if match[1] == "-" else seconds + clock_seconds
    return None if rest else seconds


def _parse_localized_number(text: str) -> Decimal | None:
    return parse_number(text.replace(",", "."))
