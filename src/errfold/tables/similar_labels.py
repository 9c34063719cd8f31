"""Detecting labels that differ only in case, which in a spreadsheet are often typing errors."""

from collections.abc import Hashable, Iterable

from errfold.errors import SimilarLabelsWarning, warn_caller
from errfold.grouping.index import LabelIndex
from errfold.tables.table import Table


def warn_of_similar_labels(table: Table, indexes: Iterable[tuple[Hashable, LabelIndex]]) -> None:
    """Warn of the first column that has such labels. A column may come with several indexes."""
    labels_by_column: dict[Hashable, dict[str, None]] = {}
    for name, index in indexes:
        if table.is_text(name) and (labels := index.get_labels().unpack_strings()).is_text:
            labels_by_column.setdefault(name, {}).update(dict.fromkeys(labels.values[1:].tolist()))
    for name, column in labels_by_column.items():
        duplicate_count = len(column) - len(set(map(str.casefold, column)))
        if not duplicate_count:
            continue
        first_by_key: dict[str, str] = {}
        for text in column:
            if (first := first_by_key.setdefault(text.casefold(), text)) != text:
                suffix = f", as do {duplicate_count - 1:,} more" if duplicate_count > 1 else ""
                problem = f"{first!r} and {text!r} in column {name!r} differ only in case{suffix}"
                warn_caller(SimilarLabelsWarning(f"{problem}, and are treated as different labels"))
                return
