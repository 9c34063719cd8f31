"""`--require`: conditions that every row must meet."""

import operator
import re
from typing import NamedTuple

import numpy as np

from errfold.errors import InputError
from errfold.grouping.matching import format_label
from errfold.metrics.scores import SUFFIXES, get_suffixes
from errfold.output.frames import Columns, get_key_names

_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_CONDITION = re.compile(
    r"\s*(?P<abs>abs\s*\(\s*)?(?P<column>[\w.-]+)\s*(?(abs)\)\s*)(?P<comparison><=|>=|==|<|>)"
    r"\s*(?P<limit>[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*"
)


def get_source_metric(column: str) -> str | None:
    """Return the metric that a result's `column` is computed from."""
    if column in ("count", "omitted"):
        return None
    for suffix in ("_undefined", *reversed(SUFFIXES)):
        name = column.removesuffix(suffix)
        if name != column and suffix in ("_undefined", *get_suffixes(name)):
            return name
    return column


class Requirement(NamedTuple):
    column: str
    comparison: str
    limit: float
    is_absolute: bool  # as in abs(bias)

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        if not (match := _CONDITION.fullmatch(text)):
            raise InputError(
                "--require {text!r} is not a condition such as 'wape<=35' or 'abs(bias)<2'",
                text=text,
            )
        return cls(match["column"], match["comparison"], float(match["limit"]), bool(match["abs"]))

    @property
    def metric(self) -> str | None:
        return get_source_metric(self.column)

    def validate_names_metric(self, metric_names: list[str]) -> None:
        """Reject a heading such as `skill`, under which the text table stacks all the metrics."""
        suffix = "" if self.column == "value" else f"_{self.column}"
        if suffix in ("", *SUFFIXES) and self.column not in metric_names:
            columns = " or ".join(name + suffix for name in metric_names)
            raise InputError(
                "--require names {column!r} without its metric: use {columns}",
                column=self.column,
                columns=columns,
            )

    def describe_failure(self, columns: Columns, baseline: str | None) -> str | None:
        """Describe the rows that fail, if any. NaN always fails, and the baseline is exempt."""
        if self.column not in columns:
            raise InputError(
                "--require names {column!r}, which is not a column of the result (skill and "
                "p-values need --baseline, and intervals --confidence)",
                column=self.column,
            )
        values = columns[self.column].values
        operand = self.column
        if self.is_absolute:
            values = abs(values)
            operand = f"abs({self.column})"
        is_checked = np.array([str(model) != baseline for model in columns["model"].to_plain()])
        if not is_checked.any():
            raise InputError("the baseline is the only model, so --require would check nothing")
        failed_rows = np.flatnonzero(
            is_checked & ~_COMPARISONS[self.comparison](values, self.limit)
        )
        if not failed_rows.size:
            return None
        first_row = ", ".join(
            f"{name}={format_label([columns[name]], failed_rows[0])}"
            for name in (*get_key_names(columns), self.column)
        )
        condition = f"{operand}{self.comparison}{self.limit:.15g}"
        return (
            f"{condition} fails for {failed_rows.size:,} of {is_checked.sum():,} rows, "
            f"first for {first_row}"
        )
