"""`build_table_report`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Hashable
from typing import Literal, Unpack

from errfold.engine.checkpoint import Snapshot
from errfold.engine.job import CallOptions
from errfold.grouping.values import Labels, to_object_array
from errfold.history.seasons import Season
from errfold.metrics.plan import Metrics, Plan
from errfold.output.frames import Columns
from errfold.report.analysis import Analysis, list_calibrations
from errfold.report.array_reports import CommonOptions, split_options
from errfold.report.captured_warnings import capture_warnings
from errfold.report.leaderboard import Attempt, Leaderboard, build_leaderboard
from errfold.report.report import Report, create_report
from errfold.report.table_scan import TableScanner
from errfold.runtime.libraries import get_library_name
from errfold.tables.files import DataFile, find_files
from errfold.tables.result_table import ResultTable
from errfold.tables.table_call import TableArguments, score_table


class TableOptions(CommonOptions, total=False):
    actuals: object
    on: object
    model: Hashable
    quantile: Hashable
    member: Hashable
    train: object
    time: Hashable
    cutoff: Hashable
    cluster: Hashable
    season: Season
    gaps: Literal["raise", "ignore"]
    encoding: str
    decimal: str | None
    time_format: str | None


def build_table_report(
    source: object,
    y_true: Hashable,
    y_pred: object,
    metrics: Metrics = None,
    **options: Unpack[TableOptions],
) -> Report:
    """Find where the error of a table's models is, and return a `Report` to show or to save.

    Args:
        source, y_true, y_pred, metrics: As in `evaluate_table`.
        options: Those of `evaluate_table`. Each key of `by` is broken down by itself, and so are
            the series, the time and the horizon. `worst` is the number of rows to list.

    >>> import polars as pl
    >>> import errfold as ef
    >>> table = pl.DataFrame({"store": ["a", "a", "b"], "y": [8, 12, 5], "lgbm": [8, 11, 7]})
    >>> report = ef.build_table_report(table, "y", "lgbm", by="store")
    >>> report.tables["by_store"].select("store", "error_share").rows()
    [('b', 0.8), ('a', 0.2)]
    """
    if "axis" in options:
        raise TypeError("a table takes no axis: name its keys with by")
    plan, call_options, arguments = split_options(metrics, options)
    table_arguments = TableArguments(source, y_true, y_pred, **arguments)  # type: ignore[arg-type]
    return create_table_report(plan, call_options, table_arguments)


def create_table_report(plan: Plan, options: CallOptions, arguments: TableArguments) -> Report:
    scanner = TableScanner(plan, options)

    def score(attempt: Attempt) -> Columns:
        nonlocal scanner
        scanner = TableScanner(
            plan,
            options,
            adds_keys=not attempt.is_minimal,
            limits_clusters=attempt.has_default_confidence and options.baseline is None,
        )
        observed = dataclasses.replace(arguments, observer=scanner)
        return score_table(attempt.plan, attempt.options, observed)[0].columns

    has_series = arguments.series is not None
    leaderboard = build_leaderboard(score, plan, options, has_series, _is_rereadable(arguments))
    leaderboard.averages_series = scanner.averages_series
    return _finish_report(plan, leaderboard, scanner, scanner.analyze(), arguments)


def score_table_with_report(
    plan: Plan, options: CallOptions, arguments: TableArguments, keeps_groups: bool
) -> tuple[ResultTable, Snapshot | None, Report]:
    """Return what `score_table` does, and a report. For a pipe, one pass gives both.

    Without `keeps_groups`, `by` applies to the report only.
    """
    scanner = TableScanner(plan, options, keeps_groups=keeps_groups)
    observed = dataclasses.replace(arguments, observer=scanner)
    if _is_rereadable(arguments):
        result, snapshot = score_table(plan, options, arguments if keeps_groups else observed)
        with capture_warnings():  # that call has emitted them
            pooled_options = options._replace(spilled=None, keeps_state=False)
            return result, snapshot, create_table_report(plan, pooled_options, arguments)
    with capture_warnings() as warnings:
        result, snapshot = score_table(plan, options, observed)
    analysis = scanner.analyze()
    if keeps_groups and arguments.by:
        leaderboard = Leaderboard(_pool_scores(scanner, analysis, result), options, warnings)
    else:
        leaderboard = Leaderboard(result.columns, options, warnings, scanner.averages_series)
    return result, snapshot, _finish_report(plan, leaderboard, scanner, analysis, arguments)


def _finish_report(
    plan: Plan,
    leaderboard: Leaderboard,
    scanner: TableScanner,
    analysis: Analysis | None,
    arguments: TableArguments,
) -> Report:
    inputs = []
    for source in (arguments.source, arguments.actuals, arguments.train):
        inputs += [file.path for file in _find_source_files(source)]
    calibrations = list_calibrations(scanner.scan)
    return create_report(
        plan, leaderboard, analysis, calibrations, library=scanner.library, inputs=inputs
    )


def _pool_scores(scanner: TableScanner, analysis: Analysis | None, result: ResultTable) -> Columns:
    """Return the leaderboard that the scan's sums give, for a result that `by` has split."""
    models = [str(model.name) for model in scanner.roles.models]
    columns = {"model": Labels(to_object_array(models))}
    for name in ("count", "omitted"):
        columns[name] = Labels(result.columns[name].values.reshape(-1, len(models)).sum(axis=0))
    if analysis is not None:
        total = analysis.total.pool()
        columns |= {
            "bias": Labels(total.bias),
            "mae": Labels(total.mae),
            "rmse": Labels(total.rmse),
        }
    return columns


def _find_source_files(source: object) -> list[DataFile]:
    if isinstance(source, str | os.PathLike):
        return find_files([source])
    return find_files(source) if isinstance(source, list | tuple) else []


def _is_rereadable(arguments: TableArguments) -> bool:
    """Return whether each table can be opened again. That is decided without opening any."""
    for source in (arguments.source, arguments.actuals, arguments.train):
        if isinstance(source, str | os.PathLike | list | tuple):
            if not all(file.version for file in _find_source_files(source)):
                return False
        elif source is not None and not _is_frame(source):
            return False
    return True


def _is_frame(source: object) -> bool:
    if get_library_name(source) == "pyarrow":
        return hasattr(source, "columns") or hasattr(source, "scanner")
    return bool(get_library_name(source)) or type(source).__name__ == "DuckDBPyRelation"
