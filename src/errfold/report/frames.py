"""The report's numbers as tidy columns, and as a mapping of frames."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from errfold.errors import UndefinedSMAPEWarning
from errfold.grouping.values import Labels, to_object_array
from errfold.output.frames import CONVERTERS, Columns
from errfold.report.analysis import Analysis, Calibration
from errfold.report.findings import rank_regressions
from errfold.report.leaderboard import Leaderboard
from errfold.report.sums import Breakdown
from errfold.runtime.libraries import is_installed

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    type Frame = pd.DataFrame | pl.DataFrame | pa.Table


class Frames(Mapping[str, "Frame"]):
    """Converts a table when it is looked up, so that saving a report needs no frame library."""

    def __init__(self, tables: dict[str, Columns], library: str | None) -> None:
        self.columns_by_table = tables
        self._library = library

    def __getitem__(self, name: str) -> Frame:
        library = self._library or ("pandas" if is_installed("pandas") else "polars")
        return CONVERTERS[library](self.columns_by_table[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns_by_table)

    def __len__(self) -> int:
        return len(self.columns_by_table)

    def __repr__(self) -> str:
        return f"<tables {', '.join(map(repr, self))}>"


def build_tables(
    leaderboard: Leaderboard,
    analysis: Analysis | None,
    calibrations: list[Calibration],
    worst_count: int,
) -> dict[str, Columns]:
    order = leaderboard.rank_models()
    tables = {
        "leaderboard": {name: column.take(order) for name, column in leaderboard.columns.items()}
    }
    models = leaderboard.models if "model" in leaderboard.columns else None
    if analysis is not None:
        tables["worst"] = _build_worst_table(analysis, models, worst_count)
        if analysis.outlier_count:
            sums = analysis.regular_total.pool().take(order)
            tables["without_outliers"] = _join_columns(
                {},
                models,
                [order],
                count=[sums.count.astype(np.int64)],
                bias=[sums.bias],
                mae=[sums.mae],
                rmse=[sums.rmse],
            )
        for breakdown in analysis.breakdowns:
            name = "size" if breakdown.role == "size" else "_".join(breakdown.labels)
            tables[_make_unique(f"by_{name}", tables)] = _build_key_table(breakdown, models)
        for series in analysis.list_breakdowns("series"):
            if leaderboard.baseline is not None:
                tables["regressions"] = _build_regression_table(series, leaderboard)
    for warning in leaderboard.warnings:
        if isinstance(warning, UndefinedSMAPEWarning):
            tables["undefined"] = {"index": Labels(warning.indices)}
    if calibrations:
        tables["calibration"] = _join_columns(
            {},
            models,
            [np.full(len(item.levels), item.model) for item in calibrations],
            level=[item.levels for item in calibrations],
            calibration=[item.fractions for item in calibrations],
        )
    return tables


def _build_worst_table(analysis: Analysis, models: list[str] | None, worst_count: int) -> Columns:
    """List each model's worst pairs, and all its outliers if they are more."""
    pairs = []
    shares = []
    is_outlier = []
    for ranked in analysis.worst:
        rows = np.arange(min(max(worst_count, ranked.outlier_count), len(ranked.pairs)))
        pairs.append(ranked.pairs.take(rows))
        shares.append(ranked.error_shares[rows])
        is_outlier.append(rows < ranked.outlier_count)
    keys: Columns = {}
    for index, key in enumerate(analysis.keys):
        if not key.is_dropped:
            keys |= key.decode(np.concatenate([part.groups[index] for part in pairs]))
    return _join_columns(
        keys,
        models,
        [np.full(len(part), model) for model, part in enumerate(pairs)],
        index=[part.indices for part in pairs],
        y_true=[part.truth for part in pairs],
        y_pred=[part.predictions[model] for model, part in enumerate(pairs)],
        error_share=shares,
        is_outlier=is_outlier,
    )


def _build_key_table(breakdown: Breakdown, models: list[str] | None) -> Columns:
    """List each model's groups by descending error share, or bins, times and horizons in order."""
    sums = breakdown.sums
    group_count, model_count = sums.count.shape
    model_indices = np.repeat(np.arange(model_count), group_count)
    groups = np.argsort(-sums.squared_error, axis=0, kind="stable").T.ravel()
    values = {
        "count": sums.count.astype(np.int64),
        "row_share": sums.row_share,
        "error_share": sums.error_share,
        "bias": sums.bias,
        "mae": sums.mae,
        "rmse": sums.rmse,
    }
    if breakdown.role in ("size", "row", "time") or breakdown.is_horizon:
        groups = np.tile(np.arange(group_count), model_count)
    if breakdown.role not in ("size", "row"):
        values["error_share_without_outliers"] = breakdown.regular_sums.error_share
    return _join_columns(
        {name: labels.take(groups) for name, labels in breakdown.labels.items()},
        models,
        [model_indices],
        **{name: [array[groups, model_indices]] for name, array in values.items()},
    )


def _build_regression_table(series: Breakdown, leaderboard: Leaderboard) -> Columns:
    baseline = leaderboard.baseline
    assert baseline is not None
    ranked = [rank_regressions(series, model, baseline) for model in range(len(leaderboard.models))]
    groups = np.concatenate(ranked)
    model_indices = np.repeat(np.arange(len(ranked)), [len(part) for part in ranked])
    return _join_columns(
        {name: labels.take(groups) for name, labels in series.labels.items()},
        leaderboard.models,
        [model_indices],
        count=[series.sums.count[groups, baseline].astype(np.int64)],
        baseline_mae=[series.sums.mae[groups, baseline]],
        mae=[series.sums.mae[groups, model_indices]],
    )


def _join_columns(
    keys: Columns,
    models: list[str] | None,
    model_indices: Sequence[ArrayLike],
    **values: Sequence[ArrayLike],
) -> Columns:
    """Return the keys, the model and the values, each of which is given in consecutive parts."""
    columns: Columns = {}
    if models is not None:
        columns["model"] = Labels(to_object_array(models)[np.concatenate(model_indices)])
    for name, parts in values.items():
        columns[name] = Labels(np.concatenate(parts))
    return {_make_unique(name, columns): labels for name, labels in keys.items()} | columns


def _make_unique(name: str, taken: Mapping[str, object]) -> str:
    while name in taken:
        name += "_"
    return name
