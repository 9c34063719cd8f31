"""Detecting a pivot table's layout, which writes a label only in the first row of its group."""

import itertools
from collections.abc import Hashable, Sequence

from errfold.errors import InputError
from errfold.tables.table import Table

_MIN_EMPTY_COUNT = 4


def validate_repeated_labels(table: Table, series: Sequence[Hashable]) -> None:
    """Raise if the first rows have each series' label once, followed by empty fields.

    The rows without a label would otherwise be averaged as one more series.
    """
    names = [name for name in series if table.has_column(name) and table.is_text(name)]
    if not names:
        return
    for name, labels in table.head(names).items():
        has_label = [label is not None for label in labels]
        if has_label.count(False) < _MIN_EMPTY_COUNT or not has_label[0]:
            continue
        present = [label for label in labels if label is not None]
        are_separated = not any(map(all, itertools.pairwise(has_label)))
        if are_separated and len(set(present)) == len(present):
            raise InputError(
                "the series column {name!r} has {label!r} only in the first row of its group, as a "
                "pivot table does: repeat each label in all of its rows",
                name=name,
                label=labels[0],
            )
