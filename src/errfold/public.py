"""The names that `errfold` exports. Each module is imported when one of its names is first used."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from errfold.accumulator import Accumulator as Accumulator
    from errfold.api import evaluate as evaluate
    from errfold.api import wrmse as wrmse
    from errfold.custom_metric import Metric as Metric
    from errfold.engine.ranks import rank_histogram as rank_histogram
    from errfold.errors import BadValueError as BadValueError
    from errfold.errors import CrossedQuantilesWarning as CrossedQuantilesWarning
    from errfold.errors import InputError as InputError
    from errfold.errors import UndefinedMAPEWarning as UndefinedMAPEWarning
    from errfold.errors import UndefinedMetricWarning as UndefinedMetricWarning
    from errfold.errors import UndefinedSMAPEWarning as UndefinedSMAPEWarning
    from errfold.history.arrays import naive_scale as naive_scale
    from errfold.metrics.scale import Scale as Scale
    from errfold.output.result import Result as Result
    from errfold.output.result import Undefined as Undefined
    from errfold.output.worst_pairs import WorstPairs as WorstPairs
    from errfold.plots.figure import plot as plot
    from errfold.report.array_reports import build_report as build_report
    from errfold.report.report import Report as Report
    from errfold.report.table_reports import build_table_report as build_table_report
    from errfold.sources.array_opening import open_array as open_array
    from errfold.sources.bins import Bins as Bins
    from errfold.sources.distributions import Ensemble as Ensemble
    from errfold.sources.distributions import Quantiles as Quantiles
    from errfold.streams import evaluate_chunks as evaluate_chunks
    from errfold.tables.evaluate import evaluate_table as evaluate_table
    from errfold.tables.hierarchy import evaluate_hierarchy as evaluate_hierarchy

_MODULE_BY_NAME = {
    "Accumulator": "errfold.accumulator",
    "BadValueError": "errfold.errors",
    "Bins": "errfold.sources.bins",
    "CrossedQuantilesWarning": "errfold.errors",
    "Ensemble": "errfold.sources.distributions",
    "InputError": "errfold.errors",
    "Metric": "errfold.custom_metric",
    "Quantiles": "errfold.sources.distributions",
    "Report": "errfold.report.report",
    "Result": "errfold.output.result",
    "Scale": "errfold.metrics.scale",
    "Undefined": "errfold.output.result",
    "UndefinedMAPEWarning": "errfold.errors",
    "UndefinedMetricWarning": "errfold.errors",
    "UndefinedSMAPEWarning": "errfold.errors",
    "WorstPairs": "errfold.output.worst_pairs",
    "build_report": "errfold.report.array_reports",
    "build_table_report": "errfold.report.table_reports",
    "evaluate": "errfold.api",
    "evaluate_chunks": "errfold.streams",
    "evaluate_hierarchy": "errfold.tables.hierarchy",
    "evaluate_table": "errfold.tables.evaluate",
    "naive_scale": "errfold.history.arrays",
    "open_array": "errfold.sources.array_opening",
    "plot": "errfold.plots.figure",
    "rank_histogram": "errfold.engine.ranks",
    "wrmse": "errfold.api",
}


def get_public_object(name: str) -> object:
    if name in _MODULE_BY_NAME:
        return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
    # The registry supplies `mae`, `rmse` and the other functions for one metric.
    from errfold.api import FUNCTIONS

    if name == "__all__":
        return [*_MODULE_BY_NAME, *FUNCTIONS]
    if name not in FUNCTIONS:
        raise AttributeError(f"module 'errfold' has no attribute {name!r}")
    return FUNCTIONS[name]
