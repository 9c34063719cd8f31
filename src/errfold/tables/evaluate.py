"""`evaluate_table`."""

from collections.abc import Hashable
from typing import Any, Literal

from errfold.engine.job import CallOptions
from errfold.history.seasons import Season
from errfold.metrics.plan import DEFAULT_MAX_INDICES, Metrics, NanPolicy, build_plan
from errfold.metrics.scale import Scale
from errfold.runtime.threads import resolve_thread_count
from errfold.tables.table_call import TableArguments, score_table


def evaluate_table(
    source: object,
    y_true: Hashable,
    y_pred: object,
    metrics: Metrics = None,
    *,
    sample_weight: Hashable = None,
    lag_points: Hashable = None,
    climatology: Hashable = None,
    by: object = None,
    series: object = None,
    actuals: object = None,
    on: object = None,
    model: Hashable = None,
    quantile: Hashable = None,
    member: Hashable = None,
    train: object = None,
    time: Hashable = None,
    cutoff: Hashable = None,
    season: Season = 1,
    gaps: Literal["raise", "ignore"] = "raise",
    scale: Scale | None = None,
    nan_policy: NanPolicy = "raise",
    max_indices: int | None = DEFAULT_MAX_INDICES,
    worst: int | None = None,
    threads: int | None = None,
    progress: bool = False,
    confidence: float | None = None,
    baseline: object = None,
    horizon: int | None = None,
    cluster: Hashable = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    time_format: str | None = None,
) -> Any:
    """Score one or more models, and return a row for each group and model.

    Args:
        source: A pandas, Polars, Arrow or Dask frame, a Polars LazyFrame, an Arrow stream, or a
            path, directory, glob or list of paths to Parquet, CSV or workbooks. The result is
            pandas for pandas or Dask, Arrow for Arrow, and otherwise Polars.
        y_true, sample_weight, lag_points, climatology: The name of a column.
        y_pred: The name of a column, or a list of names, beside which those named as in `ets-lo-80`
            are found. Or a mapping from each model to its column, to a mapping from level to
            column, or to a list of an ensemble's columns.
        by, series: The name of a column, or a list of names. `by` also takes `Bins` of a column, a
            part of a time such as "ds.month", and "horizon", which is the time less the cutoff. The
            parts are year, season, quarter, month, week (ISO 8601), date, day, dayofweek (Monday
            is 0), dayofyear, hour, minute, second, microsecond, time, days_in_month, days_in_year,
            is_leap_year, and is_month_start to is_year_end; a duration has days, seconds and
            microseconds. The result's column is `month`, unless two keys would share that name;
            a duration's part keeps its full name.
        actuals: A second table, with `y_true` and any weights or labels that `source` lacks.
        on: The columns on which rows match; by default, those of `series` and `time`.
        model: In a long table, the column that says which model each row is from.
        quantile: In a long table, the column that says which level each row is for.
        member: In a long table, the column that says which sample of an ensemble each row is.
        train: A table of the history, with the `y_true` and `series` (or else `by`) columns, for
            `mase` and `rmsse`; by default, `actuals`. The scale sees it only up to each cutoff, or
            without cutoffs, before each series' first scored time.
        time: The time column of every table; by default, the history's one of dates, or `ds`.
            False states that the history ends before the forecasts begin, so it is used whole.
        cutoff: The column of the last time that the model saw; by default, `cutoff`, if it exists.
        season: As in `naive_scale`.
        gaps: "ignore" counts a season in rows even where the times show that some are absent.
        encoding, decimal: How a CSV file is written. The decimal mark is needed only if its
            numbers are ambiguous.
        time_format: The `strptime` format of dates in text, such as "%d/%m/%Y". It is needed only
            if the order of day and month is ambiguous.
        metrics, scale, nan_policy, max_indices, threads, progress: As in `evaluate`.
        worst: How many rows with the largest weighted squared errors to find for each model. The
            call then returns two frames: the scores, and those rows.
        confidence, baseline, horizon: As in `evaluate`.
        cluster: A column whose values are independent of each other. Intervals and tests then
            leave those out in turn, instead of the series, the cutoffs or the times.

    >>> import polars as pl
    >>> import errfold as ef
    >>> table = pl.DataFrame({"actual": [8, 12], "arima": [9, 9], "lgbm": [8, 11]})
    >>> ef.evaluate_table(table, "actual", ["arima", "lgbm"], "wape").select("model", "wape").rows()
    [('arima', 20.0), ('lgbm', 5.0)]
    """
    plan = build_plan(metrics, None, nan_policy, max_indices, worst=worst)
    options = CallOptions(resolve_thread_count(threads), progress, confidence, baseline, horizon)
    arguments = TableArguments(
        source=source,
        y_true=y_true,
        y_pred=y_pred,
        sample_weight=sample_weight,
        lag_points=lag_points,
        climatology=climatology,
        by=by,
        series=series,
        actuals=actuals,
        on=on,
        model=model,
        quantile=quantile,
        member=member,
        train=train,
        time=time,
        cutoff=cutoff,
        cluster=cluster,
        season=season,
        gaps=gaps,
        scale=scale,
        encoding=encoding,
        decimal=decimal,
        time_format=time_format,
    )
    result_table, _ = score_table(plan, options, arguments)
    if worst is not None:
        return result_table.to_frame(), result_table.to_worst_frame()
    return result_table.to_frame()
