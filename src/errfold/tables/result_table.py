"""The scores of a table as tidy columns."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.index import LabelIndex, rank_labels
from errfold.grouping.matching import infer_integer_labels
from errfold.grouping.text_order import is_plain_text, rank_untyped_text
from errfold.grouping.values import Labels
from errfold.metrics.scores import Scores
from errfold.output import frames
from errfold.output.worst_pairs import Worst, build_worst_columns
from errfold.tables.table import Table

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    from errfold.output.frames import InputDtype


class ResultTable(NamedTuple):
    columns: frames.Columns
    library: str
    types: Mapping[Hashable, "InputDtype"]
    worst: Worst | None = None

    def to_frame(self) -> "pd.DataFrame | pl.DataFrame | pa.Table":
        return frames.CONVERTERS[self.library](self.columns, self.types)

    def to_worst_frame(self) -> "pd.DataFrame | pl.DataFrame | pa.Table":
        assert self.worst is not None
        return frames.CONVERTERS[self.library](build_worst_columns(self.worst))


def build_result_table(
    scores: Scores, table: Table, by: Mapping[Hashable, Hashable], models: list[Hashable]
) -> ResultTable:
    """`by` maps the name of each key in the result to its column in `table`."""
    untyped_names = [name for name, column in by.items() if table.is_text(column)]
    columns = build_result_columns(scores, list(by), untyped_names, models)
    types = {name: table.get_type(column) for name, column in by.items()}
    return ResultTable(columns, table.library, types)


def build_result_columns(
    scores: Scores,
    by: list[Hashable],
    untyped_names: Sequence[Hashable],
    models: Sequence[Hashable],
) -> frames.Columns:
    """Return a row for each group and model. A `by` column named `model` replaces the model key.

    The columns in `untyped_names` were read as text from a CSV file, and may hold integers.
    """
    groups = dict(zip(by, scores.groups, strict=True))
    groups |= {name: infer_integer_labels(groups[name]) for name in untyped_names}
    keys: dict[Any, Labels] = {name: labels for name, labels in groups.items() if name != "model"}
    keys = frames.add_model_key(keys, models, scores.counts["count"].size // len(models))
    keys["model"] = groups.get("model", keys["model"])
    columns = frames.build_columns(keys, scores.values, scores.counts)
    if any(
        not is_plain_text(groups[name]) for name in untyped_names
    ):  # as text, 10 sorted before 2
        order = np.lexsort(
            [_rank_rows(groups[name], name in untyped_names) for name in reversed(by)]
        )
        order = np.ravel(order[:, None] * len(models) + np.arange(len(models)))
        columns = {name: column.take(order) for name, column in columns.items()}
    return columns


def _rank_rows(labels: Labels, is_untyped: bool) -> NDArray[np.int64]:
    index = LabelIndex()
    codes = index.factorize(labels)
    compute_ranks = rank_untyped_text if is_untyped else rank_labels
    return compute_ranks(index.get_labels())[codes]
