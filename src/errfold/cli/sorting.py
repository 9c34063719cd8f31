"""`--sort` and `--top`."""

import numpy as np
from numpy.typing import NDArray

from errfold.cli.requirements import get_source_metric
from errfold.errors import InputError, create_unknown_name_error
from errfold.metrics.registry import get_metadata
from errfold.output.frames import Columns, get_key_names


def find_sort_metric(sort_column: str | None, metric_names: list[str]) -> str | None:
    """Return the metric that `sort_column` needs, if `metric_names` lacks it."""
    if sort_column is None or sort_column in metric_names:
        return None
    metric = get_source_metric(sort_column)
    if metric is None or metric in metric_names:
        return None
    if get_metadata(metric) is None:
        raise _create_column_error(sort_column, [*metric_names, "count", "omitted"])
    return metric


def _create_column_error(name: str, choices: list[str]) -> InputError:
    error = create_unknown_name_error("column of scores or counts", name, choices)
    return InputError("--sort: {error}", error=error)


def select_rows(columns: Columns, sort_column: str | None, max_rows: int | None) -> Columns:
    """Return the first `max_rows` rows, with the worst in `sort_column` first and NaN last."""
    rows: NDArray[np.intp] | slice = slice(max_rows)
    if sort_column is not None:
        rows = np.argsort(-_compute_losses(columns, sort_column), kind="stable")[rows]
    return {name: column.take(rows) for name, column in columns.items()}


def _compute_losses(columns: Columns, name: str) -> NDArray[np.float64]:
    """Return each value's distance from the best score, or the value itself if there is none."""
    from errfold.plots.values import Values

    key_names = get_key_names(columns)
    sortable_names = [column for column in columns if column not in key_names]
    if name not in sortable_names:
        raise _create_column_error(name, sortable_names)
    score_name, _, suffix = name.rpartition("_")
    if suffix in ("low", "high") and score_name in sortable_names:
        # The bound of an interval has the direction of its score, but may lie beyond the best.
        score = Values(columns, score_name, None)
        bounds = Values(columns, name, None).raw
        if score.best is None:
            return bounds
        if score.is_signed:
            return abs(bounds - score.best)
        return -bounds if (score.raw < score.best).any() else bounds
    return Values(columns, name, None).compute_losses()
