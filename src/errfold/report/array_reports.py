"""`build_report`."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TypedDict, Unpack

import numpy as np

from errfold.accumulator import Accumulator
from errfold.api import evaluate
from errfold.cuda.placement import has_device_array
from errfold.engine.axes import get_kept_axes, resolve_axis_names
from errfold.engine.dask_blocks import open_block, remove_data, split_blocks
from errfold.engine.job import CallOptions
from errfold.engine.variables import map_variables
from errfold.errors import InputError
from errfold.metrics.plan import DEFAULT_MAX_INDICES, Axis, Metrics, NanPolicy, Plan, build_plan
from errfold.metrics.scale import Scale
from errfold.output.coordinates import Coordinates
from errfold.output.frames import Columns
from errfold.report.analysis import analyze_scan, list_calibrations
from errfold.report.captured_warnings import capture_warnings
from errfold.report.leaderboard import Attempt, build_leaderboard
from errfold.report.pairs import KeyReader, KeyRole, build_series_keys
from errfold.report.report import Report, create_report, join_reports
from errfold.report.scan import Scan
from errfold.report.sums import TOTAL_WEIGHT
from errfold.runtime.libraries import get_library_name, import_optional
from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import Region, RegionGrid, get_full_region
from errfold.runtime.threads import resolve_thread_count
from errfold.sources.batch import Batch, Operand, open_arrays
from errfold.sources.dask_columns import is_dask_collection
from errfold.sources.datasets import Arguments, split_datasets
from errfold.sources.distributions import has_quantiles
from errfold.sources.named_arrays import is_dataset
from errfold.sources.time_coordinates import get_time_unit
from errfold.streams import get_chunk_arguments

_SCANNED_ARGUMENTS = ("sample_weight", "climatology", "by", "series")


class CommonOptions(TypedDict, total=False):
    nan_policy: NanPolicy
    max_indices: int | None
    worst: int | None
    threads: int | None
    progress: bool
    confidence: float | None
    baseline: object
    horizon: int | None
    scale: Scale | None
    sample_weight: object
    lag_points: object
    climatology: object
    by: object
    series: object


class ArrayOptions(CommonOptions, total=False):
    axis: Axis


def build_report(
    y_true: object, y_pred: object = None, metrics: Metrics = None, **options: Unpack[ArrayOptions]
) -> Report:
    """Find where the error is, and return a `Report` to show or to save.

    Args:
        y_true, y_pred, metrics: As in `evaluate`. Without `y_pred`, `y_true` is an iterable of
            chunks, as in `evaluate_chunks`, which is read once.
        options: Those of `evaluate`. Each key of `by`, and each axis that `axis` keeps, is broken
            down by itself. `worst` is the number of pairs to list.

    >>> import numpy as np
    >>> import errfold as ef
    >>> y = np.arange(1000.0)
    >>> p = y + np.cos(y)
    >>> p[7] = 99
    >>> print(ef.build_report(y, p).findings[0])
    1 of 1,000 pairs holds 94% of the squared error. It is at index 7, where 7 was predicted as 99.
    """
    plan, call_options, arguments = split_options(metrics, options)
    if y_pred is None:
        return _build_stream_report(y_true, plan, call_options, arguments)
    if is_dataset(y_true):
        variables = split_datasets({"y_true": y_true, "y_pred": y_pred, **arguments})
        return create_variables_report(plan, call_options, variables)
    return create_array_report(plan, call_options, y_true, y_pred, **arguments)


def split_options(
    metrics: Metrics, options: Mapping[str, object]
) -> tuple[Plan, CallOptions, dict[str, object]]:
    """Return the plan, the options of the call, and the remaining arguments."""
    arguments = dict(options)
    plan_options = {"axis": None, "nan_policy": "raise", "max_indices": DEFAULT_MAX_INDICES}
    for name in (*plan_options, "worst"):
        if name in arguments:
            plan_options[name] = arguments.pop(name)  # type: ignore[assignment]
    call_options = {}
    for name in ("progress", "confidence", "baseline", "horizon"):
        if name in arguments:
            call_options[name] = arguments.pop(name)
    threads = resolve_thread_count(arguments.pop("threads", None))  # type: ignore[arg-type]
    plan = build_plan(metrics, **plan_options)  # type: ignore[arg-type]
    return plan, CallOptions(threads, **call_options), arguments  # type: ignore[arg-type]


def create_variables_report(
    plan: Plan, options: CallOptions, variables: Mapping[str, Arguments]
) -> Report:
    """Report on each variable by itself, since their errors have different units."""

    def report_variable(variable_plan: Plan, arguments: Arguments) -> Report:
        return create_array_report(variable_plan, options, **arguments)

    return join_reports(map_variables(plan, variables, report_variable))


def create_array_report(
    plan: Plan,
    options: CallOptions,
    y_true: object,
    y_pred: object,
    **arguments: object,
) -> Report:
    """`arguments` has the other data arguments of `evaluate`, such as `by`."""
    pooled_arguments = remove_by(plan, arguments)

    def score(attempt: Attempt) -> Columns:
        result = evaluate(
            y_true,
            y_pred,
            attempt.plan.options["metrics"],
            nan_policy=plan.options["nan_policy"],
            max_indices=plan.max_indices,
            threads=options.threads,
            progress=options.progress,
            confidence=attempt.options.confidence,
            baseline=options.baseline,
            horizon=options.horizon,
            **pooled_arguments,  # type: ignore[arg-type]
        )
        if np.size(result.count) > len(result.models or [None]):
            raise InputError("a report takes no {sample_weight} with a dimension of its own")
        return result.columns()

    has_series = pooled_arguments.get("series") is not None
    leaderboard = build_leaderboard(score, plan, options, has_series, is_rereadable=True)
    batch, keys, unit = _open_batch(plan, y_true, y_pred, arguments)
    scan = Scan(keys, plan, options.threads)
    if not has_device_array(batch):
        for part, region in _iter_regions(batch):
            scan.add_region(part, region)
    unlabelled = dataclasses.replace(batch, labels=[])
    analysis = analyze_scan(scan, lambda: _iter_regions(unlabelled))
    inputs = _list_paths([y_true, y_pred, *arguments.values()])
    return create_report(plan, leaderboard, analysis, list_calibrations(scan), unit, inputs=inputs)


def remove_by(plan: Plan, arguments: Mapping[str, object]) -> dict[str, object]:
    """A scale belongs to the groups of `by` if there is no `series`, so they become the series."""
    pooled = dict(arguments)
    by = pooled.pop("by", None)
    scale = pooled.get("scale")
    is_labelled = isinstance(scale, Scale) and np.ndim(scale.mae) > 0
    if plan.scaled and is_labelled and pooled.get("series") is None:
        pooled["series"] = by
    return pooled


def _open_batch(
    plan: Plan, y_true: object, y_pred: object, arguments: Mapping[str, object]
) -> tuple[Batch, list[KeyReader], str | None]:
    """Return the batch with a label column for each key, the keys, and the data's unit."""
    metric = "acc" if plan.needs_climatology else TOTAL_WEIGHT  # only acc takes a climatology
    scan_plan = build_plan(metric, nan_policy="omit", has_quantiles=has_quantiles(y_pred))
    scanned = {name: arguments.get(name) for name in _SCANNED_ARGUMENTS}
    batch = open_arrays(scan_plan, y_true, y_pred, **scanned)  # type: ignore[arg-type]
    plan, coordinates = resolve_axis_names(plan, batch)
    grouping = batch.grouping
    keys = []
    for column, name in zip(grouping.by, grouping.get_names(grouping.by), strict=True):
        default_name = (coordinates and coordinates.group) or "group"
        keys.append(KeyReader([str(default_name if name is None else name)], [column]))
    if grouping.series:
        names = [str(name or "series") for name in grouping.get_names(grouping.series)]
        keys += build_series_keys(names, grouping.series, keys)

    labels = list(batch.labels)
    kept_axes = get_kept_axes(plan, len(batch.shape))
    if batch.grid:
        coordinates = batch.grid.get_result_coordinates(tuple(range(len(batch.dims))), {})
    for axis, length in enumerate(batch.shape):
        name = str(batch.dims[axis]) if batch.dims else f"index_{axis}"
        coordinate = coordinates.variables.get(name) if coordinates else None
        role = _choose_axis_role(coordinates, name) if coordinates and coordinate else "by"
        is_key = axis in kept_axes or (role != "by" and length > 1)
        if is_key and name not in [key.name for key in keys]:
            values = coordinate.labels.to_array() if coordinate else np.arange(length)
            shape = tuple(length if other == axis else 1 for other in range(len(batch.shape)))
            keys.append(KeyReader([name], [len(labels)], role))
            labels.append(Operand(name, values.reshape(shape), shape))
    return (
        dataclasses.replace(batch, labels=labels),
        keys,
        coordinates.unit if coordinates else None,
    )


def _choose_axis_role(coordinates: Coordinates, name: str) -> KeyRole:
    labels = coordinates.variables[name].labels
    kind = labels.values.dtype.kind
    if kind == "M" or get_library_name(labels.example) == "cftime":
        return "time"
    has_time_unit = kind in "iuf" and get_time_unit(coordinates.attrs[name].get("units"))
    return "horizon" if kind == "m" or has_time_unit else "by"


def _iter_regions(batch: Batch) -> Iterator[tuple[Batch, Region]]:
    if any(is_dask_collection(operand.data) for operand in batch):
        batch = batch.unstack()
        for region, parts in split_blocks(batch):
            blocks = import_optional("dask", "dask").compute(*parts)
            yield from _iter_regions(open_block(remove_data(batch), region, blocks))
        return
    column_count = sum(forecast.size or 1 for forecast in batch.forecasts or ())
    size = 2 * OPTIONS.max_chunk_rows // (1 + max(column_count, len(batch.predictions)))
    full_region = get_full_region(batch.shape)
    min_shape = batch.get_min_region_shape()
    for region in RegionGrid.from_size(full_region, size, batch.order, min_shape):
        yield batch, region


def _list_paths(values: Iterable[object]) -> list[str]:
    """Return the paths, and the files of memory maps, among `values` and their mappings."""
    paths = []
    for value in values:
        if isinstance(value, dict):
            paths += _list_paths(value.values())
        elif isinstance(value, np.memmap) and value.filename:
            paths.append(os.fspath(value.filename))
        elif isinstance(value, str | os.PathLike):
            paths.append(os.fspath(value))
    return paths


def _build_stream_report(
    chunks: object, plan: Plan, options: CallOptions, arguments: dict[str, object]
) -> Report:
    if not isinstance(chunks, Iterable) or hasattr(chunks, "shape") or isinstance(chunks, str):
        raise TypeError("build_report needs y_pred, unless y_true is an iterable of chunks")
    scale = arguments.pop("scale", None)
    if options.horizon is not None or any(value is not None for value in arguments.values()):
        raise InputError(
            "an iterable of chunks takes no {horizon}, and has its weights and labels in each chunk"
        )
    items = itertools.starmap(get_chunk_arguments, enumerate(chunks))
    first_item = next(items, None)
    if first_item is None:
        raise InputError("the input is empty: the iterable has no chunks")
    if is_dataset(first_item["y_true"]):
        raise InputError("a report on chunks covers one variable: pass DataArrays, not Datasets")
    scan: Scan | None = None
    unit = None

    def score(attempt: Attempt) -> Columns:
        nonlocal scan, unit
        accumulator = Accumulator(
            attempt.plan.options["metrics"],
            scale=scale,  # type: ignore[arg-type]
            nan_policy=plan.options["nan_policy"],
            max_indices=plan.max_indices,
            threads=options.threads,
        )
        first_index = 0
        for item in itertools.chain([first_item], items):
            item = _match_order(item, first_item)
            pooled = remove_by(plan, {**item, "scale": scale})
            del pooled["scale"]
            accumulator.update(**pooled)
            with capture_warnings():
                batch, keys, unit = _open_batch(plan, item["y_true"], item["y_pred"], item)
            if not batch.size:
                continue
            scan = scan or Scan(keys, plan, options.threads)
            _bind_keys(scan.keys, keys)
            for part, region in _iter_regions(batch):
                scan.add_region(part, region, first_index)
            first_index += batch.size
        if scan is None:
            raise InputError("the input is empty: the chunks have no pairs")
        return accumulator.result(
            confidence=options.confidence, baseline=options.baseline
        ).columns()

    has_series = remove_by(plan, {**first_item, "scale": scale}).get("series") is not None
    leaderboard = build_leaderboard(score, plan, options, has_series, False)
    assert scan is not None
    return create_report(plan, leaderboard, analyze_scan(scan, None), list_calibrations(scan), unit)


def _match_order(item: Mapping[str, object], first: Mapping[str, object]) -> dict[str, object]:
    """List the models and the keys of a chunk in the order of the first chunk."""
    ordered = dict(item)
    for name, value in item.items():
        expected = first.get(name)
        if type(value) is dict and type(expected) is dict and value.keys() == expected.keys():
            ordered[name] = {key: value[key] for key in expected}
    return ordered


def _bind_keys(keys: Iterable[KeyReader], chunk_keys: list[KeyReader]) -> None:
    """Point `keys` at a chunk's label columns. The report drops a key of its own that one lacks."""
    chunk_keys_by_name = {key.name: key for key in chunk_keys}
    expected_names = [key.name for key in keys if key.role == "by"]
    actual_names = [key.name for key in chunk_keys if key.role == "by"]
    if actual_names != expected_names:
        raise InputError(
            "every chunk needs the same {by}, but one has {actual} and the first {expected}",
            actual=actual_names,
            expected=expected_names,
        )
    for key in keys:
        if key.name in chunk_keys_by_name:
            key.columns = chunk_keys_by_name[key.name].columns
        else:
            key.is_dropped = True
