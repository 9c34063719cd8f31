"""`errfold score` on files of arrays."""

import argparse
import contextlib
from typing import NamedTuple

from errfold.cli.array_resolution import ArrayLocation, ArrayResolver
from errfold.cli.array_weights import build_area_weights
from errfold.cli.binning import apply_bins
from errfold.cli.dates import assign_valid_times, drop_scalar_dates
from errfold.cli.flags import BinnedName
from errfold.cli.outputs import CommandResult, build_array_result, needs_grouped_scores
from errfold.engine.array_call import score_arrays
from errfold.engine.job import CallOptions
from errfold.errors import InputError
from errfold.metrics.plan import Plan
from errfold.metrics.scale import Scale
from errfold.report.captured_warnings import capture_warnings
from errfold.runtime.threads import parallel_map
from errfold.sources.datasets import Arguments
from errfold.sources.distributions import Ensemble, Quantiles
from errfold.sources.units import get_shared_units
from errfold.sources.valid_time import is_truth_lookup


class _Variable(NamedTuple):
    arguments: Arguments  # of `score_arrays`
    model: str  # the name of the first model
    units: str | None
    resolver: ArrayResolver  # its files close when it is unreferenced


def score_array_files(
    plan: Plan, call_options: CallOptions, options: argparse.Namespace
) -> CommandResult:
    if options.pred_axis is not None and not (options.levels or options.ensemble):
        raise InputError("{pred_axis} needs {levels} or {ensemble}")
    with contextlib.ExitStack() as stack:
        variables = {
            name: _open_variable(variable_options, stack, call_options.threads)
            for name, variable_options in _split_variables(options).items()
        }
        first = next(iter(variables.values()))
        arguments = {name: variable.arguments for name, variable in variables.items()}
        scored = arguments
        if not needs_grouped_scores(options):
            from errfold.report.array_reports import remove_by

            scored = {name: remove_by(plan, item) for name, item in arguments.items()}
        if len(variables) == 1:
            result, snapshot = score_arrays(plan, call_options, **next(iter(scored.values())))  # type: ignore[arg-type]
        else:
            from errfold.engine.variables import score_variables

            result, snapshot = score_variables(plan, call_options, scored)
        report = None
        if options.report is not None:
            from errfold.report.array_reports import create_array_report, create_variables_report

            with capture_warnings():  # `score_arrays` has emitted them
                if len(variables) == 1:
                    report = create_array_report(plan, call_options, **first.arguments)
                else:
                    report = create_variables_report(plan, call_options, arguments)
    units = first.units if len(variables) == 1 else None
    command_result = build_array_result(result, first.model)
    return command_result._replace(units=units, snapshot=snapshot, report=report)


def _split_variables(options: argparse.Namespace) -> dict[str, argparse.Namespace]:
    """Return the options as if each --true had been given alone, with its --pred."""
    names = options.variables
    if len(names) == 1:
        return {names[0]: options}
    predictions = options.pred or names
    if len(set(names)) != len(names) or len(predictions) != len(names):
        raise InputError(
            "each {true} must name another variable, with either no {pred} or one for each"
        )
    variables = {}
    for name, prediction in zip(names, predictions, strict=True):
        variables[name] = argparse.Namespace(**vars(options) | {"true": name, "pred": [prediction]})
    return variables


def _open_variable(
    options: argparse.Namespace, stack: contextlib.ExitStack, threads: int
) -> _Variable:
    finder = ArrayResolver(options, stack)
    models = finder.find_models()
    # A checkpoint does not store a single file's name, which may differ from run to run.
    is_unnamed = len(models) == 1 and not options.names and not finder.names_models_by_array
    locations = {"y_true": finder.truth}
    for name, location in models.items():
        locations["y_pred" if is_unnamed else f"y_pred[{name!r}]"] = location

    units_by_array = {}
    for role, location in locations.items():
        # With several variables, a message begins with the name of the one that it is about.
        has_one_variable = len(options.variables) == 1
        options.file_names[role] = str(location) if has_one_variable else location.array_file.path
        units_by_array[str(location)] = location.array_file.units(location.name)
    units = get_shared_units(units_by_array)

    predictions = _open_arrays(locations, threads)
    truth = predictions.pop("y_true")
    if options.any_date:
        truth, predictions = drop_scalar_dates(truth, predictions)
    if options.time_is:
        predictions = assign_valid_times(predictions, options.time_is)
    is_lookup = is_truth_lookup({"y_true": truth, **predictions})
    for location in models.values() if is_lookup else [finder.truth]:
        options.scored_arrays.append((location.array_file.path, location.name))
    forecasts = [_wrap_distribution(array, options) for array in predictions.values()]
    arguments: Arguments = {
        "y_true": truth,
        "y_pred": forecasts[0] if is_unnamed else dict(zip(models, forecasts, strict=True)),
        "by": _open_labels(finder, options.by, "by"),
        "series": _open_labels(finder, options.series, "series"),
        "scale": _compute_scale(finder, options),
    }
    for role in ("sample_weight", "lag_points", "climatology"):
        if (name := getattr(options, role)) is not None:
            arguments[role] = finder.open_auxiliary_array(name, role, are_numbers=True)
    if options.area_weights:
        arguments["sample_weight"] = build_area_weights(
            [truth, *predictions.values()], arguments.get("sample_weight")
        )
    return _Variable(arguments, next(iter(models)), units, finder)


def _open_arrays(locations: dict[str, ArrayLocation], threads: int) -> dict[str, object]:
    """Open the arrays in parallel, since opening a compressed one decompresses it."""
    roles = list(locations)

    def open_array(index: int, _: object) -> object:
        return locations[roles[index]].open(roles[index])

    return dict(zip(roles, parallel_map(open_array, len(roles), threads), strict=True))


def _wrap_distribution(array: object, options: argparse.Namespace) -> object:
    if options.levels:
        return Quantiles(array, options.levels.split(","), axis=options.pred_axis)
    return Ensemble(array, options.pred_axis) if options.ensemble else array


def _open_labels(finder: ArrayResolver, names: list[str] | None, role: str) -> object:
    """Return a mapping from column name to labels, or the unnamed labels of a single file."""
    if not names:
        return None
    columns = {}
    for name in dict.fromkeys(names):
        key = finder.get_column_name(name)
        values = finder.open_auxiliary_array(name, f"{role} {name}", isinstance(name, BinnedName))
        columns[str(name if key in columns else key)] = apply_bins(name, values)
    if len(columns) == 1 and finder.is_file(names[0]):
        return next(iter(columns.values()))
    return columns


def _compute_scale(finder: ArrayResolver, options: argparse.Namespace) -> Scale | None:
    if options.train is None:
        if options.train_series or options.season != 1:
            raise InputError(
                "{season} and {train_series} describe the history, so they need {train}"
            )
        return None
    history, series = finder.open_history()
    from errfold.history.arrays import naive_scale

    return naive_scale(history, season=options.season, series=series)
