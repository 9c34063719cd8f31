"""Checkpoint files. docs/streaming.md describes the format."""

import contextlib
import hashlib
import io
import json
import math
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from errfold.engine.axes import get_stream_shape
from errfold.errors import InputError
from errfold.grouping.groups import Grouping
from errfold.grouping.serialization import Arrays, deserialize_labels, serialize_labels
from errfold.grouping.values import Labels
from errfold.kernels.selection import COLUMN_COUNT
from errfold.messages import Hint
from errfold.metrics.plan import Metrics, Plan, build_plan
from errfold.metrics.registry import find_custom_metric
from errfold.metrics.scale import Scale
from errfold.output.coordinates import Coordinates
from errfold.percentiles.sketch import Sketch, remap_page_keys
from errfold.state.aggregation import AggregationState, get_state_rows
from errfold.state.time_ranges import TimeRanges
from errfold.state.undefined_indices import UndefinedIndices
from errfold.state.worst_pairs import Candidates, WorstCollector, find_worst_collector

FORMAT = "errfold-accumulator"
VERSION = 3

# The identities of the files that supplied a run's rows, or a random one if it had no files.
Run = frozenset[str]
# The quantile levels of each model, which are empty for a point prediction or an ensemble.
ModelLevels = tuple[tuple[float, ...], ...]
_JsonObject = dict[str, Any]


class Snapshot(NamedTuple):
    """The complete state of an accumulator."""

    plan: Plan
    scale: Scale | None
    state: AggregationState | None
    row_shape: tuple[int, ...]
    models: tuple[Any, ...] | None
    warned_counts: dict[str, int]
    coordinates: Coordinates | None = None
    untyped_columns: tuple[
        Any, ...
    ] = ()  # label columns that were read as text, having no declared type
    levels: ModelLevels = ()  # empty without quantiles, or if an older checkpoint lacks them
    runs: tuple[Run, ...] = ()
    has_updates: bool = False  # whether some pairs came from `update`, and so are in no run yet
    weight_flags: tuple[str, ...] | None = None  # those given to the command; None if unknown


class Summary(NamedTuple):
    runs: tuple[Run, ...]
    metrics: list[str]
    units: str | None
    worst: int | None


def write(file: BinaryIO, snapshot: Snapshot, units: str | None = None) -> None:
    header, arrays = _serialize_snapshot(snapshot)
    header["units"] = units or (snapshot.coordinates and snapshot.coordinates.unit)
    with zipfile.ZipFile(file, "w") as archive:
        # A bare name would be dated SOURCE_DATE_EPOCH, which may precede ZIP's first year, 1980.
        archive.writestr(zipfile.ZipInfo("header.json"), json.dumps(header))
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read_summary(path: str) -> Summary:
    """Return a checkpoint's runs, metric names, units and `worst`, without reading its arrays."""
    with open(path, "rb") as file, _wrap_parse_errors(path):
        header = _read_header(zipfile.ZipFile(file))
        runs = _read_runs(header, file)
        options = header.get("options", {})
        return Summary(runs, options.get("metrics", []), header.get("units"), options.get("worst"))


def read(
    path: str | os.PathLike[str],
    metrics: Metrics,
    only: Sequence[str] | None = None,
    max_worst: int | None = None,
) -> Snapshot:
    """Read a checkpoint. `metrics` supplies the custom ones.

    `only` selects some of its metrics, and `max_worst` limits its worst pairs, to none if it is 0.
    """
    with open(path, "rb") as file, _wrap_parse_errors(path):
        archive = zipfile.ZipFile(file)
        header = _read_header(archive)
        is_newer = header["version"] > VERSION
        identities = dict(header.get("own_metrics", {}))
        runs = _read_runs(header, file)
        arrays = {} if is_newer else _read_arrays(archive)
    if is_newer:
        raise InputError(
            "{path} has checkpoint version {version}, from a newer errfold; this one reads up to "
            "version {max_version}: upgrade errfold",
            path=path,
            version=header["version"],
            max_version=VERSION,
        )
    if only is not None:
        header["options"]["metrics"] = only
        identities = {name: identity for name, identity in identities.items() if name in only}
    custom_metrics = _match_custom_metrics(path, identities, metrics)
    with _wrap_parse_errors(path):
        options = header["options"]
        options["metrics"] = [custom_metrics.get(name, name) for name in options["metrics"]]
        if max_worst is not None:
            options["worst"] = min(options.get("worst") or 0, max_worst) or None
        flags = header.get("weight_flags")
        weight_flags = None if flags is None else tuple(flags)
        return _deserialize_snapshot(header, arrays)._replace(runs=runs, weight_flags=weight_flags)


def _match_custom_metrics(
    path: object, identities: Mapping[str, _JsonObject], metrics: Metrics
) -> dict[str, object]:
    """Return the metric in `metrics` that matches each of the stored `identities`, by name."""
    given = build_plan(metrics).custom.values() if metrics else ()
    bases = {(metric.base or metric).name: metric.base or metric for metric in given}
    available = {name: match for name in identities if (match := find_custom_metric(name, bases))}
    for name, identity in identities.items():
        if name not in available:
            raise InputError(
                "{path} was saved with the Metric {name!r}, whose code it does not store: {hint}",
                path=path,
                name=name,
                hint=Hint(
                    python="pass it, as in load(path, metrics=[...])",
                    command="name it with --metrics, as in package.module:cost",
                ),
            )
        if not are_same_metric(identity, available[name].identity):
            raise InputError(
                "{path} was saved with a different Metric {name!r}: its terms, their constants or "
                "its finish have changed",
                path=path,
                name=name,
            )
    return {name: available[name] for name in identities}


def are_same_metric(first: _JsonObject | None, second: _JsonObject | None) -> bool:
    """Compare two custom metrics' identities: by values, and in one Python version also by code."""
    assert first is not None
    assert second is not None
    if first["python"] == second["python"] and first["code"] != second["code"]:
        return False
    first_values = np.array(first["values"], float)
    second_values = np.array(second["values"], float)
    return first_values.shape == second_values.shape and np.allclose(
        first_values, second_values, rtol=1e-12, atol=0, equal_nan=True
    )


def _read_header(archive: zipfile.ZipFile) -> _JsonObject:
    header = json.loads(archive.read("header.json"))
    if header["format"] != FORMAT:
        raise ValueError(f"its format is {header['format']!r}")
    return header


def _read_arrays(archive: zipfile.ZipFile) -> Arrays:
    arrays: Arrays = {}
    for name in archive.namelist():
        if name.endswith(".npy"):
            content = archive.read(name)  # `zipfile` checks the CRC only on reading a whole member
            arrays[name.removesuffix(".npy")] = np.load(io.BytesIO(content))
    return arrays


def _read_runs(header: _JsonObject, file: io.BufferedReader) -> tuple[Run, ...]:
    if not header.get("state"):  # without pairs, nothing can be counted twice
        return ()
    file.seek(0)
    # An older file lists no runs, but its digest still identifies a copy of it.
    runs = header.get("runs") or [hashlib.file_digest(file, "sha256").hexdigest()[:32]]
    return tuple(frozenset(run.split()) for run in runs)


@contextlib.contextmanager
def _wrap_parse_errors(path: object) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError:  # as for pandas, if the labels are its periods
        raise
    except Exception as error:  # parsing corrupt bytes can raise any exception
        raise InputError(
            "{path} is truncated, corrupt or not a checkpoint ({error_class}: {error})",
            path=path,
            error_class=type(error).__name__,
            error=error,
        ) from None


def _serialize_snapshot(snapshot: Snapshot) -> tuple[_JsonObject, Arrays]:
    plan = snapshot.plan
    arrays: Arrays = {}
    header: _JsonObject = {
        "format": FORMAT,
        "version": VERSION,
        "options": plan.options | {"metrics": plan.names},
        "levels": snapshot.levels,
        "runs": [" ".join(sorted(run)) for run in snapshot.runs],
        "weight_flags": snapshot.weight_flags,
        "own_metrics": {name: metric.identity for name, metric in plan.custom.items()},
        "row_shape": snapshot.row_shape,
        "models": snapshot.models,
        "warned": snapshot.warned_counts,
        "scale": None,
        "state": None,
        "coordinates": snapshot.coordinates and snapshot.coordinates.serialize(arrays),
    }
    if (scale := snapshot.scale) is not None:
        header["scale"] = {
            "labels": _serialize_columns("scale", scale.labels, arrays),
            "names": scale.names,
        }
        arrays["scale"] = np.array([scale.mae, scale.rmse])
    if snapshot.state is not None:
        header["state"] = _serialize_state(snapshot.state, plan, snapshot.untyped_columns, arrays)
    return header, arrays


def _serialize_state(
    state: AggregationState, plan: Plan, untyped: Sequence[object], arrays: Arrays
) -> _JsonObject:
    """Add the arrays of `state` to `arrays`, and return its header entry."""
    grouping = state.layout.grouping
    groups = state.get_used_groups()
    labels = [] if state.groups is None else state.groups.get_labels(groups)
    entry = {
        "size": state.size,
        "sums": plan.layout.names,
        "grouping": (grouping.by, grouping.series),
        "cutoff": grouping.cutoff,
        "untyped": untyped,
        "names": grouping.names,
        "labels": _serialize_columns("cell", labels, arrays),
    }
    rows = get_state_rows(groups, state.layout.model_count)
    arrays["sums"] = state.sums[rows]
    if state.time_ranges and grouping.cutoff:
        entry["time_kind"] = state.time_ranges.kind
        arrays["time_ranges"] = state.time_ranges.ranges[groups]
    for kind, indices in state.undefined_indices.items():
        arrays[f"{kind}_indices"] = indices.to_array()
    if state.sketch is not None:
        stored_rows = np.zeros(state.row_count, np.int32)
        stored_rows[rows] = np.arange(rows.size)
        arrays["sketch_pages"], arrays["sketch_counts"] = state.sketch.get_pages(stored_rows)
    if collector := find_worst_collector(state.collectors):
        models = range(state.layout.model_count)
        entry["worst_totals"] = [str(collector.get_candidates(model).total) for model in models]
        for model in models:
            arrays[f"worst_pairs_{model}"] = collector.sort_pairs(model)
    return entry


def _deserialize_snapshot(header: _JsonObject, arrays: Arrays) -> Snapshot:
    plan = build_plan(**header["options"])
    row_shape = tuple(header["row_shape"])
    models = tuple(header.get("models") or ()) or None
    coordinates = None
    if entry := header.get("coordinates"):
        coordinates = Coordinates.deserialize(entry, arrays)
    scale = None
    if (entry := header["scale"]) is not None:
        labels = _deserialize_columns("scale", entry["labels"], arrays)
        mae, rmse = arrays["scale"] if labels else arrays["scale"].tolist()
        scale = Scale(mae, rmse, labels, entry.get("names"))
    state = None
    untyped = ()
    if (entry := header["state"]) is not None:
        shape = get_stream_shape(plan, row_shape, coordinates)
        state = _deserialize_state(entry, arrays, plan, len(models) if models else 1, shape)
        untyped = tuple(entry.get("untyped", ()))
    levels = tuple(map(tuple, header.get("levels", ())))
    warned = header["warned"]
    return Snapshot(plan, scale, state, row_shape, models, warned, coordinates, untyped, levels)


def _deserialize_state(
    entry: _JsonObject, arrays: Arrays, plan: Plan, model_count: int, shape: tuple[int, ...]
) -> AggregationState:
    by, series = map(tuple, entry["grouping"])
    grouping = Grouping(by, series, tuple(entry.get("cutoff", ())), tuple(entry.get("names", ())))
    layout = plan.build_state_layout(model_count, grouping)
    sums = arrays["sums"]
    groups = np.arange(len(sums) // layout.model_count, dtype=np.int32)
    if not layout.grouping.column_count and groups.size != math.prod(shape):
        raise ValueError(f"it has sums for {groups.size:,} groups, but the result shape {shape}")
    state = AggregationState(layout, 1 if layout.grouping.column_count else groups.size)
    if state.groups is not None:
        groups = state.groups.encode(_deserialize_columns("cell", entry["labels"], arrays))
        state.ensure_group_capacity()
    # Sums are matched by name, so their order is not part of the format.
    names = entry["sums"]
    slots = [names.index(name) for name in plan.layout.names]
    compensation_slots = [len(names) + slot for slot in slots]
    rows = get_state_rows(groups, layout.model_count)
    state.sums[rows] = sums[:, slots + compensation_slots]
    state.size = entry["size"]
    if "time_ranges" in arrays:
        state.time_ranges = TimeRanges(kind=entry["time_kind"])
        state.time_ranges.ensure_capacity(state.row_count // layout.model_count)
        state.time_ranges.ranges[groups] = arrays["time_ranges"]
    for kind in plan.layout.undefined:
        indices = UndefinedIndices.with_limit(plan.index_limit)
        state.undefined_indices[kind] = indices.with_indices(arrays[f"{kind}_indices"])
    if state.sketch is not None:
        page_keys = remap_page_keys(arrays["sketch_pages"], rows)
        state.sketch = Sketch.from_pages(page_keys, arrays["sketch_counts"])
    if plan.worst:
        state.collectors = [_deserialize_worst(entry["worst_totals"], arrays, plan.worst)]
    return state


def _deserialize_worst(totals: list[str], arrays: Arrays, limit: int) -> WorstCollector:
    by_model = {}
    for model, text in enumerate(totals):
        pairs = arrays[f"worst_pairs_{model}"][:limit].astype(np.int64).reshape(-1, COLUMN_COUNT)
        total = float(text) if text in ("nan", "inf") else Fraction(text)
        by_model[model] = Candidates((pairs,), total)
    return WorstCollector(limit, by_model)


def _serialize_columns(prefix: str, columns: list[Labels], arrays: Arrays) -> list[Any]:
    return [
        serialize_labels(f"{prefix}_{{}}_{index}", column, arrays)
        for index, column in enumerate(columns)
    ]


def _deserialize_columns(prefix: str, entries: list[Any], arrays: Arrays) -> list[Labels]:
    return [
        deserialize_labels(f"{prefix}_{{}}_{index}", entry, arrays)
        for index, entry in enumerate(entries)
    ]
