"""`errfold score`."""

import argparse
import os
import sys

from errfold.cli.binning import validate_binned_names
from errfold.cli.hierarchy_flags import HIERARCHY_FLAGS
from errfold.cli.metric_names import get_metric_name, parse_metrics
from errfold.cli.outputs import OutputWriter
from errfold.cli.table_files import TABLE_FLAGS, score_table_files
from errfold.engine.job import CallOptions
from errfold.errors import InputError
from errfold.formats.detection import get_opener
from errfold.messages import Parameter
from errfold.metrics.plan import build_plan
from errfold.metrics.registry import DEFAULT_METRICS
from errfold.runtime.threads import resolve_thread_count

_PLAN_FLAGS = ("nan_policy", "max_indices")
_ARRAY_FLAGS = (
    "axis area_weights pred_axis train_series names shape offset time_is any_date trust_fill"
).split()
_FILE_FLAGS = "train_series sample_weight lag_points climatology".split()


def run(options: argparse.Namespace) -> int:
    options.scored_arrays = []  # `score_array_files` lists those that identify the run
    options.variables = options.true or [None]
    options.true = options.variables[0]
    has_arrays = options.dtype is not None or any(map(get_opener, options.files))
    _validate_flags(options, has_arrays)

    with OutputWriter(options, _list_input_paths(options, has_arrays)) as writer:
        # A checkpoint of one run may be replaced, but not a total of several.
        writer.validate_no_runs_lost((), max_lost=1)
        metrics = parse_metrics(options.metrics or DEFAULT_METRICS)
        metrics += writer.get_extra_metrics([get_metric_name(metric) for metric in metrics])
        plan_options = {name: getattr(options, name) for name in _PLAN_FLAGS if name in options}
        plan = build_plan(metrics, options.axis, worst=options.worst, **plan_options)
        call_options = CallOptions(
            threads=resolve_thread_count(options.threads),
            progress=sys.stderr.isatty() if options.progress is None else options.progress,
            confidence=options.confidence,
            baseline=options.baseline,
            horizon=options.horizon,
            spilled=writer.spilled,
            keeps_state=options.save is not None,
        )
        if has_arrays:
            from errfold.cli.array_files import score_array_files

            result = score_array_files(plan, call_options, options)
        else:
            result = score_table_files(plan, call_options, options)
        if result.snapshot:
            from errfold.cli.run_identity import identify_array_run, identify_table_run
            from errfold.cli.saved_runs import get_weight_flags

            identity = identify_array_run(options) if has_arrays else identify_table_run(options)
            weight_flags = get_weight_flags(options)
            snapshot = result.snapshot._replace(runs=(identity,), weight_flags=weight_flags)
            result = result._replace(snapshot=snapshot)
        return writer.write(result)


def _validate_flags(options: argparse.Namespace, has_arrays: bool) -> None:
    if options.levels and options.ensemble:
        raise InputError("give {levels} or {ensemble}, not both")
    validate_binned_names(options.by or [])
    if len(options.variables) > 1 and not has_arrays:
        raise InputError("{true} is given more than once, which is only for files of arrays")
    unsupported_flags = [*TABLE_FLAGS, *HIERARCHY_FLAGS] if has_arrays else _ARRAY_FLAGS
    for name in unsupported_flags:
        if getattr(options, name) is not None:
            raise InputError(
                "{flag} is only for {input_kind}",
                flag=Parameter(name),
                input_kind="tables" if has_arrays else "files of arrays",
            )


def _list_input_paths(options: argparse.Namespace, has_arrays: bool) -> list[str]:
    paths = [*options.files, *filter(None, [options.actuals, options.train])]
    if has_arrays:  # each of these flags names a file, or an array in one of the other files
        names = [getattr(options, flag) for flag in _FILE_FLAGS]
        names += [*(options.by or ()), *(options.series or ())]
        paths += [name for name in names if name and os.path.isfile(name)]
    return paths
