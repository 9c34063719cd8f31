"""Numbers and labels as a report shows them."""

import math
from collections.abc import Mapping

from errfold.grouping.values import Labels
from errfold.output.rendering import format_printable
from errfold.plots.keys import shorten_label

_MAX_LABEL_LENGTH = 60


def shorten_text(text: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Also replace control characters, such as line breaks, with escape sequences."""
    return shorten_label(text, max_length)


def _format_label(label: object) -> str:
    """Quote a label that is empty, or whose outer whitespace would be invisible."""
    needs_quotes = isinstance(label, str) and (not label or label != label.strip())
    return shorten_text(repr(label) if needs_quotes else format_printable(label))


def format_key_labels(columns: Mapping[str, Labels]) -> list[str]:
    """Return a text for each row of a key's columns."""
    texts = []
    for labels in columns.values():
        texts.append([_format_label(label) for label in labels.to_plain()])
    return [" / ".join(parts) for parts in zip(*texts, strict=True)]


def format_number(value: float, digits: int = 3) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if 10**digits - 0.5 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value + 0.0:,.{digits}g}"


def format_percent(fraction: float) -> str:
    """Keep two significant digits, and never round a part up to 100%."""
    percent = 100 * fraction
    if not math.isfinite(percent):
        return "NaN"
    if 99.95 <= percent < 100:
        return "over 99.9%"
    if 99.5 <= percent < 100:
        return f"{percent:.1f}%"
    if 0 < percent < 0.001:
        return "< 0.001%"
    return f"{format_number(percent, 2)}%"


def format_p_value(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.2g}"


def count_nouns(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def join_words(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
