"""Merging the checkpoints of saved runs."""

import argparse
import contextlib
import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from errfold.accumulator import SnapshotMerger
from errfold.custom_metric import Metric
from errfold.engine import checkpoint
from errfold.engine.checkpoint import Snapshot
from errfold.errors import InputError
from errfold.grouping.groups import GroupIndex
from errfold.messages import Message
from errfold.output.coordinates import Coordinate
from errfold.state.aggregation import AggregationState
from errfold.state.time_ranges import TimeRanges


class _ForecastTimes:
    """The first and last time that the merged runs forecast for each series, cutoff and group."""

    def __init__(self) -> None:
        self._groups: GroupIndex | None = None
        self._ranges = TimeRanges()

    def add_snapshot(self, snapshot: Snapshot) -> bool:
        """Return whether `snapshot` provably repeats a forecast, which a scaled metric forbids."""
        state = snapshot.state
        plan = snapshot.plan
        # The ranges include omitted rows, which a later run may score.
        if not plan.scaled or any(plan.omissions):
            return False
        if state is None or state.groups is None or state.time_ranges is None:
            return False
        if self._groups is None:
            self._groups = GroupIndex(len(state.groups.indexes))
        sources = state.get_used_groups()
        targets = self._groups.map_groups(state.groups, sources)
        self._ranges.ensure_capacity(len(self._groups))
        earlier = self._ranges.ranges[targets]
        later = state.time_ranges.ranges[sources]
        is_repeated = (earlier[:, :, None] == later[:, None, :]) & np.isfinite(later[:, None, :])
        self._ranges.merge(state.time_ranges, sources, targets)
        return bool(is_repeated.any())


def merge_checkpoints(
    paths: Sequence[str],
    custom_metrics: Sequence[Metric],
    only: Sequence[str] | None,
    max_worst: int | None,
) -> Snapshot:
    """Merge the checkpoints in `paths`, as `checkpoint.read` selects from each."""
    first = checkpoint.read(paths[0], custom_metrics, only, max_worst)
    forecast_times = _ForecastTimes()
    forecast_times.add_snapshot(first)
    merger = SnapshotMerger(first)
    coordinates = first.coordinates
    weight_flags = first.weight_flags
    for path in paths[1:]:
        snapshot = checkpoint.read(path, custom_metrics, only, max_worst)
        coordinates = coordinates or snapshot.coordinates
        snapshot = _transpose_snapshot(snapshot, coordinates.sizes if coordinates else {})
        repeats_forecast = False
        with contextlib.suppress(ValueError):  # `merger` reports runs that are incompatible
            repeats_forecast = forecast_times.add_snapshot(snapshot)
        try:
            merger.add_snapshot(snapshot)
            weight_flags = _merge_weight_flags(weight_flags, snapshot.weight_flags)
        except ValueError as error:
            if "counted twice" in str(error):
                raise InputError(
                    "{path} holds a run that is already in {earlier_path}, or one that shares a "
                    "file with it, so those rows would be counted twice",
                    path=path,
                    earlier_path=_find_overlap(snapshot, paths),
                ) from None
            cause = _add_merge_advice(error, snapshot)
            raise InputError(
                "{path} is incompatible with the runs before it: {cause}", path=path, cause=cause
            ) from None
        if repeats_forecast:
            raise InputError(
                "{path} has a forecast with the series, cutoff and time of one in an earlier run, "
                "so it would be counted twice: if it replaces that run, leave the earlier one out",
                path=path,
            )
    return merger.get_total()._replace(weight_flags=weight_flags)


def get_weight_flags(options: argparse.Namespace) -> tuple[str, ...]:
    """Return the flags that weight a run. Every run of a merge must have the same ones."""
    values = {"--area-weights": options.area_weights, "--sample-weight": options.sample_weight}
    return tuple(flag for flag, value in values.items() if value is not None)


def _merge_weight_flags(
    earlier: tuple[str, ...] | None, later: tuple[str, ...] | None
) -> tuple[str, ...] | None:
    if earlier is None:
        return later
    if later is not None and later != earlier:
        raise InputError(
            "it was scored with {later}, but they were scored with {earlier}",
            later=" and ".join(later) or "no weights",
            earlier=" and ".join(earlier) or "no weights",
        )
    return earlier


def _find_overlap(snapshot: Snapshot, paths: Sequence[str]) -> str:
    """Return the first checkpoint that shares an identity with `snapshot`."""
    identities = set[str]().union(*snapshot.runs)
    return next(
        path
        for path in paths
        if any(run & identities for run in checkpoint.read_summary(path).runs)
    )


def _add_merge_advice(error: ValueError, snapshot: Snapshot) -> Message:
    """Return a merge error with the advice that applies to saved runs, if there is any."""
    if isinstance(error, InputError) and error.parameters == ("metrics",):
        return Message(
            "{error}; to merge those that all have, name them with --metrics, without --save",
            error=error,
        )
    if isinstance(error, InputError) and error.parameters == ("worst",):
        return Message("{error}; such runs merge only without --save", error=error)
    if not ("labels of different kinds" in str(error) and snapshot.state):
        return Message("{error}", error=error)
    grouping = snapshot.state.layout.grouping
    flags = []
    for flag, columns in [("--by", grouping.by), ("--series", grouping.series)]:
        for name in grouping.get_names(columns):
            flags.append(flag if name is None else f"{flag} {name}")
    return Message(
        "in {flags}, {error}: labels from CSV are text, and those from Parquet or arrays keep "
        "their type, so score every run from one file format",
        flags=" or ".join(flags) or "--cutoff",
        error=error,
    )


def _transpose_snapshot(snapshot: Snapshot, sizes: dict[str, int]) -> Snapshot:
    """Transpose a run's groups to the dimension order of `sizes`, if only the order differs."""
    coordinates = snapshot.coordinates
    state = snapshot.state
    if not (coordinates and state):
        return snapshot
    if coordinates.sizes != sizes or list(coordinates.sizes) == list(sizes):
        return snapshot

    def get_source_indices(dims: Sequence[str]) -> NDArray[np.intp]:
        """Return the original flat index of each item of a transposed array along `dims`."""
        shape = [sizes[dim] for dim in dims]
        order = [dims.index(dim) for dim in sizes if dim in dims]
        return np.arange(math.prod(shape)).reshape(shape).transpose(order).ravel()

    variables = {}
    for name, (dims, labels) in coordinates.variables.items():
        ordered_dims = tuple(dim for dim in sizes if dim in dims)
        variables[name] = Coordinate(ordered_dims, labels.take(get_source_indices(dims)))
    targets = np.argsort(get_source_indices(list(coordinates.sizes))).astype(np.int32)
    return snapshot._replace(
        state=state.move_groups(AggregationState(state.layout, targets.size), targets),
        coordinates=dataclasses.replace(coordinates, sizes=sizes, variables=variables),
    )
