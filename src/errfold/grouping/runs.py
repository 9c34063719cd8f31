"""Run-length encoding of label columns. Runs are compared by label, without factorizing."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from errfold.grouping import packed_strings
from errfold.grouping.index import AnyLabels, KeyedLabels, LabelRuns, count_labels
from errfold.grouping.key_kernels import find_run_indices, get_changes_kernel
from errfold.grouping.key_table import Codes
from errfold.grouping.sorting import argsort_byte_rows
from errfold.grouping.sorting_kernels import add_to_hashes
from errfold.grouping.string_kernels import MIN_RUN_LENGTH
from errfold.grouping.values import Labels
from errfold.runtime.buffers import allocate_aligned, get_scratch_buffer


class NoRunsError(Exception):
    """The labels do not form runs, or have a type that only a `LabelIndex` can compare."""


def find_runs(
    columns: Iterable[AnyLabels], min_run_length: int = MIN_RUN_LENGTH
) -> tuple[Codes, list[Labels]]:
    """Return the rows at which any column changes, and each column's labels at those rows."""
    column_runs = [_encode_runs(column, min_run_length) for column in columns]
    starts = functools.reduce(merge_starts, (runs.starts for runs in column_runs))
    return starts, [_take_run_labels(runs, starts) for runs in column_runs]


def find_changes(keys: NDArray[Any], min_run_length: int = 1) -> Codes:
    """Return the indices of the rows of integer `keys` that differ from the previous row.

    Raise `NoRunsError` if the mean run is shorter than about `min_run_length`.
    """
    keys = np.require(keys, requirements=["C", "A"])
    keys = keys.view(f"u{keys.itemsize}").reshape(len(keys), -1)
    capacity = min(len(keys), len(keys) // min_run_length + 64) + 64
    starts = get_scratch_buffer("changes", (capacity,), np.int32)
    run_count = get_changes_kernel(keys.dtype, keys.shape[1])(keys.ravel(), starts)
    if not run_count:
        raise NoRunsError
    return starts[:run_count].copy()


def merge_starts(first: Codes, second: Codes) -> Codes:
    """Return the sorted union of two arrays of run starts."""
    starts = np.sort(np.concatenate([first, second]))
    return starts[find_changes(starts)]


def concatenate_labels(parts: Sequence[Labels]) -> Labels:
    """Concatenate run labels. Their types must be equal, except for the width of packed strings."""
    if len({(_get_label_type(part), part.zone) for part in parts}) > 1:
        raise NoRunsError
    nulls = None
    if any(part.nulls is not None and part.nulls.any() for part in parts):
        nulls = np.concatenate([part.get_null_mask() for part in parts])
    arrays = [part.values for part in parts]
    widest = max(arrays, key=lambda array: array.itemsize)
    values = allocate_aligned((sum(map(len, arrays)),), widest.dtype, np.empty)
    return Labels(np.concatenate(arrays, out=values), nulls, parts[0].zone)


def hash_labels(columns: Sequence[Labels]) -> NDArray[np.uint64]:
    hashes = np.zeros(len(columns[0].values), np.uint64)
    for column in columns:
        add_to_hashes(_to_words(column), hashes)
    return hashes


def argsort_labels(columns: Sequence[Labels]) -> tuple[NDArray[np.int64] | None, bool]:
    """Return the sort order, or None if the labels increase, and whether they are distinct."""
    values = columns[0].values
    if columns[0].nulls is None and values.dtype.kind != "S" and (values[1:] > values[:-1]).all():
        return None, True
    return argsort_byte_rows(_build_sort_keys(columns))


def _build_sort_keys(columns: Sequence[Labels]) -> NDArray[np.uint64]:
    """Return rows whose bytes sort in the order of the labels, with null last."""
    keys = []
    for column in columns:
        words = _to_words(column)
        kind = column.values.dtype.kind
        if kind == "u":
            words = words.byteswap()
        elif kind != "S":
            words = (words ^ np.uint64(1 << 63)).byteswap()  # negative values sort first
        if column.nulls is not None:
            keys.append(column.nulls[:, None].astype(np.uint64))
        keys.append(words)
    return np.hstack(keys) if len(keys) > 1 else keys[0]


def _get_label_type(labels: Labels) -> object:
    return "text" if labels.values.dtype.kind == "S" else labels.values.dtype


def _to_words(labels: Labels) -> NDArray[np.uint64]:
    """Return each label as a row of 64-bit words, which are 0 for null."""
    values = labels.values
    values = np.ascontiguousarray(values, np.int64 if values.itemsize < 8 else None)
    words = values.view(np.uint64).reshape(len(values), values.itemsize // 8)
    return words if labels.nulls is None else np.where(labels.nulls[:, None], np.uint64(0), words)


def _encode_runs(labels: AnyLabels, min_run_length: int) -> LabelRuns:
    """Return runs whose `heads` are `Labels` that can be compared bitwise."""
    row_count = count_labels(labels)
    if isinstance(labels, list):
        segments = [_encode_runs(segment, min_run_length) for segment in labels]
        return _concatenate_runs(segments, row_count)
    if isinstance(labels, LabelRuns):
        return labels._replace(heads=_to_comparable(labels.heads))
    if labels.order is not None or (isinstance(labels, Labels) and labels.values.dtype == object):
        raise NoRunsError
    keys = labels.values if isinstance(labels, Labels) else labels.keys
    if keys.dtype.kind == "S":
        keys = _to_words(Labels(keys))
    starts = find_changes(keys, min_run_length)
    if labels.nulls is not None:
        starts = merge_starts(starts, find_changes(labels.nulls))
    if isinstance(labels, Labels):
        return LabelRuns(starts, _to_comparable(labels.take(starts)), row_count)
    return LabelRuns(starts, _take_keyed_labels(labels, starts), row_count)


def _concatenate_runs(segments: list[LabelRuns], row_count: int) -> LabelRuns:
    offsets = np.cumsum([0, *(runs.row_count for runs in segments)], dtype=np.int32)
    starts = np.concatenate(
        [runs.starts + offset for runs, offset in zip(segments, offsets, strict=False)]
    )
    heads = concatenate_labels([cast("Labels", runs.heads) for runs in segments])
    is_new = np.zeros(starts.size, np.bool_)  # a run may continue in the next segment
    is_new[0] = True
    for words in _build_sort_keys([heads]).T:
        is_new[1:] |= words[1:] != words[:-1]
    changes = np.flatnonzero(is_new)
    return LabelRuns(starts[changes], heads.take(changes), row_count)


def _take_run_labels(runs: LabelRuns, rows: Codes) -> Labels:
    """Return the label at each of the sorted `rows`, which must include every run start."""
    heads = cast("Labels", runs.heads)
    if rows.size == runs.starts.size:
        return heads
    run_indices = np.empty(rows.size, np.int32)
    find_run_indices(runs.starts, rows, run_indices)
    return heads.take(run_indices)


def _take_keyed_labels(labels: KeyedLabels, rows: Codes) -> Labels:
    if labels.nulls is None:
        return _to_comparable(labels.take_labels(rows))
    nulls = labels.nulls[rows]
    if nulls.all():
        raise NoRunsError
    heads = _to_comparable(labels.take_labels(rows[~nulls])).take(np.cumsum(~nulls) - 1)
    return heads._replace(nulls=nulls | heads.get_null_mask())


def _to_comparable(labels: AnyLabels) -> Labels:
    """Return labels that own their memory, and are equal if and only if their bits are."""
    if not isinstance(labels, Labels):
        runs = _encode_runs(labels, 1)
        return _take_run_labels(runs, np.arange(runs.row_count, dtype=np.int32))
    values, nulls = labels.values, labels.nulls
    if values.dtype == object and isinstance(labels.example, str):
        strings = packed_strings.encode_utf8([text or "" for text in labels.to_array().tolist()])
        if max(map(len, strings)) <= packed_strings.MAX_PACKED_LENGTH:
            values = packed_strings.pack_bytes(strings)
    if values.dtype.kind not in "biuMmS" or not values.dtype.isnative or labels.order is not None:
        raise NoRunsError
    if values.dtype.kind in "Mm":
        nulls = np.isnat(values) | labels.get_null_mask()
    if nulls is not None and not nulls.any():
        nulls = None
    return Labels(values if values.base is None else values.copy(), nulls, labels.zone)
