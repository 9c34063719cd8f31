"""`errfold score` on Parquet and CSV files."""

import argparse

from errfold.cli.binning import apply_bins
from errfold.cli.hierarchy_flags import score_hierarchy_files
from errfold.cli.outputs import CommandResult, needs_grouped_scores
from errfold.engine.job import CallOptions
from errfold.errors import InputError
from errfold.metrics.plan import Plan
from errfold.runtime.patterns import parse_pattern
from errfold.sources.distributions import validate_levels

TABLE_FLAGS = (
    "actuals on model quantile member time time_format cutoff cluster gaps encoding decimal"
).split()
_SHARED_FLAGS = "sample_weight lag_points climatology series train season".split()


def score_table_files(
    plan: Plan, call_options: CallOptions, options: argparse.Namespace
) -> CommandResult:
    from errfold.tables.table_call import TableArguments, score_table

    if not options.true or not options.pred:
        raise InputError(
            "a table needs {true} COLUMN and {pred} COLUMN, and files of raw numbers need {dtype}"
        )
    keywords = {}
    for name in (*_SHARED_FLAGS, *TABLE_FLAGS):
        if (value := getattr(options, name)) is not None:
            keywords[name] = value
    if options.by:
        keywords["by"] = [apply_bins(name, str(name)) for name in options.by]
    arguments = TableArguments(options.files, options.true, _build_models(options), **keywords)
    if options.hierarchy or options.trim_leading_zeros:
        return score_hierarchy_files(plan, call_options, arguments, options)
    report = None
    if options.report is None:
        result, snapshot = score_table(plan, call_options, arguments)
    else:
        from errfold.report.table_reports import score_table_with_report

        result, snapshot, report = score_table_with_report(
            plan, call_options, arguments, needs_grouped_scores(options)
        )
    return CommandResult(result.columns, snapshot=snapshot, worst=result.worst, report=report)


def _build_models(options: argparse.Namespace) -> object:
    """Return the `y_pred` argument of `evaluate_table`."""
    if not options.levels:
        columns = [parse_pattern(name) for name in options.pred]
        return {"ensemble": columns} if options.ensemble else columns
    levels = options.levels.split(",")
    if len(levels) != len(options.pred):
        raise InputError(
            "{levels} has {level_count} levels, for {column_count} {pred} columns: give one column "
            "for each level, in the same order",
            level_count=len(levels),
            column_count=len(options.pred),
        )
    return {"quantiles": dict(zip(validate_levels(levels), options.pred, strict=True))}
