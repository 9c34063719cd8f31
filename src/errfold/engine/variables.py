"""Scoring several variables, such as those of two xarray Datasets, one after another."""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from errfold.engine.array_call import score_arrays
from errfold.engine.axes import get_stream_shape
from errfold.engine.checkpoint import Snapshot
from errfold.engine.job import CallOptions
from errfold.errors import InputError, call_with_prefix
from errfold.grouping.groups import Grouping
from errfold.grouping.values import Labels
from errfold.metrics.plan import Plan, build_plan
from errfold.output.coordinates import Coordinates
from errfold.output.result import Result
from errfold.output.variables import VARIABLE, stack_coordinates, stack_results
from errfold.sources.datasets import Arguments, split_datasets
from errfold.sources.distributions import DISTRIBUTIONS
from errfold.sources.named_arrays import has_dimension_names
from errfold.state.aggregation import AggregationState


def score_datasets(plan: Plan, options: CallOptions, **arguments: object) -> Result:
    """Like `score_arrays`, for a truth that is a Dataset."""
    return score_variables(plan, options, split_datasets(arguments))[0]


def score_variables(
    plan: Plan, options: CallOptions, variables: Mapping[str, Arguments]
) -> tuple[Result, Snapshot | None]:
    """Call `score_arrays` with each variable's arguments, and join the results."""
    if options.spilled is not None:
        raise InputError("{undefined} lists the positions of one variable: give one {true}")
    scored = map_variables(
        plan,
        variables,
        lambda plan, arguments: score_arrays(plan, options, **arguments),  # type: ignore[arg-type]
    )
    result = stack_results({name: pair[0] for name, pair in scored.items()}, plan.max_indices)
    snapshots = {name: pair[1] for name, pair in scored.items() if pair[1] is not None}
    return result, stack_snapshots(plan, snapshots) if snapshots else None


def aggregate_datasets(
    plan: Plan, arguments: Arguments, aggregate: Callable[[Plan, Arguments], Snapshot | None]
) -> Snapshot | None:
    """Join the snapshots that `aggregate` gives for the variables of one chunk of a stream."""
    outputs = map_variables(plan, split_datasets(arguments), aggregate)
    snapshots = {name: snapshot for name, snapshot in outputs.items() if snapshot is not None}
    return stack_snapshots(plan, snapshots) if snapshots else None


def map_variables[Output](
    plan: Plan, variables: Mapping[str, Arguments], function: Callable[[Plan, Arguments], Output]
) -> dict[str, Output]:
    """Call `function` for each variable, in sorted order. `axis` may name what only some have."""
    if plan.scaled and len(variables) > 1:
        raise InputError(
            "{metric} needs a scale for each variable: score them separately", metric=plan.scaled[0]
        )
    if plan.worst:
        raise InputError("{worst} ranks the errors of one variable: score each separately")
    dims_by_variable = {name: _list_dimensions(variables[name]) for name in sorted(variables)}
    all_dims = set().union(*dims_by_variable.values())
    outputs = {}
    for name, dims in dims_by_variable.items():
        variable_plan = plan
        if plan.axis and plan.has_axis_names:
            axis = [dim for dim in plan.axis if dim in dims or dim not in all_dims]
            plan_options = plan.options
            plan_options["axis"] = axis
            variable_plan = build_plan(**plan_options)
        arguments = variables[name] | {"by": _drop_variable_key(variables[name].get("by"))}
        call = functools.partial(function, variable_plan, arguments)
        outputs[name] = call_with_prefix(f"variable {name!r}: ", call)
    return outputs


def stack_snapshots(plan: Plan, snapshots: Mapping[str, Snapshot]) -> Snapshot:
    """Return one snapshot, whose groups are those of `stack_results`."""
    by_variable = {}
    for name, snapshot in snapshots.items():
        shape = get_stream_shape(snapshot.plan, snapshot.row_shape, snapshot.coordinates)
        sizes = {f"index_{axis}": length for axis, length in enumerate(shape)}
        by_variable[name] = snapshot.coordinates or Coordinates(sizes, {}, {}, {})
    coordinates = stack_coordinates(by_variable)
    first = next(iter(snapshots.values()))
    assert first.state is not None
    layout = first.state.layout
    if not coordinates.sizes:
        group_name = (first.coordinates and first.coordinates.group) or "group"
        layout = layout._replace(grouping=_add_variable_column(layout.grouping, group_name))
    stacked = AggregationState(layout, math.prod(coordinates.sizes.values()))
    for index, (name, snapshot) in enumerate(snapshots.items()):
        state = snapshot.state
        assert state is not None
        group_count = state.row_count // layout.model_count
        group_map = np.arange(index * group_count, (index + 1) * group_count, dtype=np.int32)
        if stacked.groups is not None:
            groups = state.get_used_groups()
            labels = [] if state.groups is None else state.groups.get_packed_labels(groups)
            names = Labels(np.full(groups.size, name, object))
            group_map[groups] = stacked.groups.encode([names, *labels])
            stacked.ensure_group_capacity()
        stacked.merge(state, group_map=group_map, index_offset=stacked.size)
    plan = plan.with_quantiles(first.plan.has_quantiles)
    return first._replace(plan=plan, state=stacked, coordinates=coordinates)


def _add_variable_column(grouping: Grouping, group_name: str) -> Grouping:
    """Return the grouping with a new first column. `group_name` names an unnamed `by` column."""
    by = [group_name if name is None else name for name in grouping.get_names(grouping.by)]
    names = (VARIABLE, *by, *grouping.get_names(grouping.series))
    columns = tuple(range(len(names)))
    return Grouping(columns[: len(by) + 1], columns[len(by) + 1 :], names=names)


def _list_dimensions(value: object) -> set[object]:
    """Return the names of the dimensions of every array in `value`."""
    if isinstance(value, DISTRIBUTIONS):
        return _list_dimensions(value.values)
    if isinstance(value, Mapping):
        return set().union(*map(_list_dimensions, value.values()))
    return set(getattr(value, "dims", ())) if has_dimension_names(value) else set()


def _drop_variable_key(by: object) -> object:
    """`variable` is always a key, so naming it in `by` changes nothing."""

    def is_variable(item: object) -> bool:
        return isinstance(item, str) and item == VARIABLE

    if isinstance(by, Mapping):
        return {key: item for key, item in by.items() if not is_variable(item)} or None
    if isinstance(by, list | tuple):
        return [item for item in by if not is_variable(item)] or None
    return None if is_variable(by) else by
