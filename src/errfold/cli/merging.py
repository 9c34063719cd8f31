"""`errfold merge`."""

import argparse
import dataclasses

from errfold.accumulator import finalize_saved_state
from errfold.cli.metric_names import get_metric_name, parse_metrics
from errfold.cli.output_paths import validate_output_paths
from errfold.cli.outputs import CommandResult, OutputWriter, build_array_result
from errfold.cli.paths import validate_distinct_paths
from errfold.cli.saved_runs import merge_checkpoints
from errfold.cli.worst_pairs import name_single_model
from errfold.engine import checkpoint
from errfold.engine.axes import get_stream_shape
from errfold.engine.checkpoint import Snapshot
from errfold.engine.worst_results import finalize_worst
from errfold.errors import InputError, format_choices
from errfold.metrics.scores import get_suffixes
from errfold.output import reporting
from errfold.output.result import Undefined
from errfold.runtime.arguments import validate_integer
from errfold.sources.units import get_shared_units
from errfold.state.spilled_indices import SpilledIndices
from errfold.tables.result_table import build_result_columns

_DEFAULT_MODEL = "pred"  # a run of one prediction file stores no model name


def run(options: argparse.Namespace) -> int:
    validate_distinct_paths(options.files)
    # Only --save may replace an input, which is how a running total grows.
    output_paths = {}
    for name in ("undefined", "plot"):
        if path := getattr(options, name):
            output_paths[f"--{name}"] = path
    validate_output_paths(output_paths, options.files)
    with OutputWriter(options, inputs=()) as writer:
        metrics = parse_metrics(options.metrics or ())
        units_by_path = {}
        metrics_by_path = {}
        for path in options.files:
            contents = checkpoint.read_summary(path)
            units_by_path[path] = contents.units
            metrics_by_path[path] = contents.metrics
            _validate_worst_saved(options.worst, contents.worst, path)
        units = get_shared_units(units_by_path)

        names = [get_metric_name(metric) for metric in metrics] or list(
            metrics_by_path[options.files[0]]
        )
        names += writer.get_extra_metrics(names)
        have_different_metrics = len(set(map(frozenset, metrics_by_path.values()))) > 1
        names_to_read = None
        # With --save, every metric is read, since the others would be lost permanently.
        if have_different_metrics and metrics and options.save is None:
            _validate_metrics_saved(names, metrics_by_path)
            names_to_read = names
        custom_metrics = [metric for metric in metrics if not isinstance(metric, str)]
        max_worst = (options.worst or 0) if options.save is None else None
        snapshot = merge_checkpoints(options.files, custom_metrics, names_to_read, max_worst)
        _validate_metrics_saved(names, metrics_by_path)
        writer.validate_no_runs_lost(snapshot.runs)
        result = _finalize_snapshot(snapshot, names, options, writer.spilled)
        return writer.write(result._replace(units=units, snapshot=snapshot))


def _validate_metrics_saved(names: list[str], metrics_by_path: dict[str, list[str]]) -> None:
    for path, saved_names in metrics_by_path.items():
        for name in names:
            if name not in saved_names:
                raise InputError(
                    "{name} was not among the {metrics} of {path}{choices}",
                    name=name,
                    path=path,
                    choices=format_choices(saved_names),
                )


def _validate_worst_saved(count: int | None, saved_count: int | None, path: str) -> None:
    if count is not None and validate_integer("worst", count, minimum=1) > (saved_count or 0):
        raise InputError(
            "{worst} is {count:,}, but {path} holds {saved} worst pairs: save the runs with at "
            "least that {worst}",
            count=count,
            path=path,
            saved=f"only {saved_count:,}" if saved_count else "no",
        )


def _finalize_snapshot(
    snapshot: Snapshot,
    metric_names: list[str],
    options: argparse.Namespace,
    spilled: SpilledIndices | None,
) -> CommandResult:
    plan = snapshot.plan
    state = snapshot.state
    models = snapshot.models
    if state is None:
        raise InputError("the checkpoints hold no pairs")
    scores = finalize_saved_state(
        plan, snapshot.scale, state, models, options.confidence, options.baseline
    )
    undefined = reporting.collect_undefined(scores, state.undefined_indices)
    if spilled:
        _spill_indices(undefined, plan.index_limit, spilled)
    reporting.warn_undefined_pairs(plan, undefined)
    reporting.warn_undefined_scores(scores)
    values = {}
    for name in metric_names:
        for suffix in ("", *get_suffixes(name)):
            if name + suffix in scores.values:
                values[name + suffix] = scores.values[name + suffix]
    scores = dataclasses.replace(scores, values=values)
    grouping = state.layout.grouping
    by = grouping.get_names(grouping.by)
    worst = finalize_worst(state.collectors, models)
    if snapshot.untyped_columns or "model" in by:
        names = models or [_DEFAULT_MODEL]
        columns = build_result_columns(scores, by, snapshot.untyped_columns, names)
        return CommandResult(columns, worst=name_single_model(worst, _DEFAULT_MODEL))
    shape = get_stream_shape(plan, snapshot.row_shape, snapshot.coordinates)
    result = reporting.build_result(
        scores, undefined, shape, models, by, snapshot.coordinates, worst
    )
    return build_array_result(result, _DEFAULT_MODEL)


def _spill_indices(undefined: dict[str, Undefined], limit: float, spilled: SpilledIndices) -> None:
    for kind, (count, indices) in undefined.items():
        # With several models, `count` includes an index once for each of them.
        if limit <= indices.size < count:
            raise InputError(
                "{kind} is undefined for {count:,} pairs, but a checkpoint keeps only the first "
                "{limit:,} positions: for {undefined}, save the runs with {max_indices='all'}",
                kind=kind,
                count=count,
                limit=limit,
            )
        if indices.size:
            spilled.add(kind, indices)
