"""Tidy columns as text, HTML, JSON and CSV. Each format escapes labels."""

import functools
import io
import math
from collections.abc import Callable, Iterable

import numpy as np

from errfold.grouping.values import Labels, to_object_array
from errfold.metrics.scores import SUFFIXES, get_suffixes
from errfold.output.frames import Columns, get_key_names, get_metric_names

PREVIEW_ROWS = 20
_LOW_PRECISION_COLUMNS = ("skill", "skill_low", "skill_high", "p")

# A spreadsheet evaluates a field that starts with one of these as a formula.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def format_text(columns: Columns, max_rows: float = math.inf) -> str:
    columns = _stack_metrics(columns)
    texts = _format_for_display(columns, max_rows)
    # A preview of a single row of scores is transposed.
    if len(texts[0]) == 2 and max_rows < math.inf and "count" in columns:
        texts = [list(row) for row in zip(*texts, strict=True)]
        left_aligned = [True, False]
    else:
        left_aligned = [labels.is_text for labels in columns.values()]
    fields = []
    for is_left_aligned, column in zip(left_aligned, texts, strict=True):
        width = max(map(len, column))
        fields.append(f"%-{width}s" if is_left_aligned else f"%{width}s")
    template = "  ".join(fields)
    return "\n".join((template % row).rstrip() for row in zip(*texts, strict=True))


def format_html(columns: Columns) -> str:
    import html

    def format_row(texts: Iterable[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts) + "</tr>"

    header, *rows = zip(*_format_for_display(_stack_metrics(columns), PREVIEW_ROWS), strict=True)
    body = "".join(format_row(row, "td") for row in rows)
    # The classes stop notebooks from typesetting the text between two dollar signs.
    return (
        '<table class="tex2jax_ignore mathjax_ignore">'
        f"<thead>{format_row(header, 'th')}</thead><tbody>{body}</tbody></table>"
    )


def format_json(columns: Columns) -> str:
    import json

    def format_value(item: object) -> str:
        return "null" if isinstance(item, float) and not math.isfinite(item) else json.dumps(item)

    def format_key(item: object) -> str:  # infinity must stay distinct from the null label
        return json.dumps(str(item) if item in (math.inf, -math.inf) else item)

    key_names = _get_label_names(columns)
    texts = []
    fields = []
    for name, column in columns.items():
        texts.append(
            _format_column(column, format_key if name in key_names else format_value, repr)
        )
        fields.append(json.dumps(str(name)).replace("%", "%%") + ": %s")
    template = "{" + ", ".join(fields) + "}"
    return "[\n" + ",\n".join([template % row for row in zip(*texts, strict=True)]) + "\n]"


def format_csv(columns: Columns) -> str:
    import csv

    def format_field(item: object) -> str:
        is_formula = isinstance(item, str) and item.lstrip(" ").startswith(_FORMULA_PREFIXES)
        # The writer quotes a carriage return only if its line terminator has one, and it would
        # quote an empty field that is alone in its row.
        text = io.StringIO()
        csv.writer(text).writerow([f"'{item}" if is_formula else item, ""])
        return text.getvalue().removesuffix(",\r\n")

    texts = [_format_column(column, format_field, repr) for column in columns.values()]
    header = ",".join(map(format_field, columns))
    return "\n".join([header, *map(",".join, zip(*texts, strict=True))])


FORMATS = {"table": format_text, "json": format_json, "csv": format_csv}


def _get_label_names(columns: Columns) -> list[str]:
    """Return the columns whose values are labels, which are never rounded."""
    if "count" in columns:
        return get_key_names(columns)
    return [name for name, column in columns.items() if column.values.dtype != np.float64]


def _format_column(
    column: Labels, format_item: Callable[[object], str], format_float: Callable[[float], str]
) -> list[str]:
    """Format a column that may have millions of rows, calling `format_item` once per label.

    `format_float` is a faster function that must agree with `format_item` on finite floats.
    """
    values = column.values
    if values.dtype != np.float64:
        items = column.to_plain()
        text_by_item = {item: format_item(item) for item in set(items)}
        return list(map(text_by_item.__getitem__, items))
    texts = list(map(format_float, values.tolist()))
    special_rows = np.flatnonzero(~np.isfinite(values) | column.get_null_mask())
    # The cache is keyed by text, because NaN does not equal itself.
    format_special = functools.cache(
        lambda text: format_item(None if text == "None" else float(text))
    )
    for row, item in zip(special_rows.tolist(), column.take(special_rows).to_plain(), strict=True):
        texts[row] = format_special(str(item))
    return texts


def _stack_metrics(columns: Columns) -> Columns:
    """If there are interval or skill columns, give each metric its rows, to limit the width."""
    if "count" not in columns:  # the table is not a result
        return columns
    metrics = get_metric_names(columns)
    present = {end for name in metrics for end in get_suffixes(name) if name + end in columns}
    suffixes = [suffix for suffix in SUFFIXES if suffix in present]
    if not suffixes:
        return columns
    row_count = len(columns["count"].values)
    metric_header = "metric_" if "metric" in columns else "metric"
    stacked = {metric_header: Labels(np.repeat(to_object_array(metrics), row_count))}
    rows = np.tile(np.arange(row_count), len(metrics))
    for name in (*get_key_names(columns), "count", "omitted"):
        stacked[name] = columns[name].take(rows)
    for suffix in ("", *suffixes):
        values = []
        is_absent = []
        for name in metrics:
            column = columns.get(name + suffix) if suffix in ("", *get_suffixes(name)) else None
            values.append(np.zeros(row_count) if column is None else column.values)
            is_absent.append(column is None)
        header = suffix.removeprefix("_") or "value"
        if header in stacked:
            header += "_"
        stacked[header] = Labels(np.concatenate(values), np.repeat(is_absent, row_count))
    return stacked


def _format_number(value: object, digits: int = 6) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    text = f"{value:.{digits}g}"
    return f"{value:.0f}" if "e+" in text and abs(value) < 1e15 else text


def format_printable(label: object) -> str:
    text = "null" if label is None else str(label)
    return text if text.isprintable() else repr(text)  # a terminal interprets control characters


def _format_for_display(columns: Columns, max_rows: float) -> list[list[str]]:
    """Return each column's header and values. Beyond `max_rows`, the middle rows are elided."""
    row_count = len(next(iter(columns.values())).values)
    head_count = int(max_rows) // 2 if row_count > max_rows else 0
    rows = np.r_[:head_count, row_count - head_count : row_count] if head_count else slice(None)
    key_names = _get_label_names(columns)
    formatted = []
    for name, column in columns.items():
        format_item: Callable[[object], str] = _format_number
        if name in key_names:
            format_item = format_printable
        elif name in _LOW_PRECISION_COLUMNS and "value" in columns:
            format_item = functools.partial(_format_number, digits=3)
        texts = _format_column(column.take(rows), format_item, format_item)
        if head_count:
            texts.insert(head_count, "...")
        formatted.append([format_printable(name), *texts])
    return formatted
