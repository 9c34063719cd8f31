"""Labelling a scale for a checkpoint, and merging the scales of two runs."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.groups import GroupIndex
from errfold.grouping.key_table import Codes
from errfold.grouping.matching import format_label
from errfold.messages import Hint
from errfold.metrics.scale import GroupScale, Scale
from errfold.state.aggregation import AggregationState

# A history that is split into different chunks may round differently.
_RELATIVE_TOLERANCE = 1e-13
_SCALES_DIFFER = Hint(
    python="cannot merge accumulators whose scales differ",
    command="the runs differ in the history of --train",
)


def label_scale(scale: GroupScale, state: AggregationState) -> Scale:
    """Key `scale` by series and cutoff labels, since group indices are valid only in `state`."""
    grouping = state.layout.grouping
    columns = list(dict.fromkeys([*(grouping.series or grouping.by), *grouping.cutoff]))
    if state.groups is None or not columns:
        return Scale(scale.mae.item(0), scale.rmse.item(0))
    labels = state.groups.get_packed_labels(scale.group_indices)
    group_index = GroupIndex(len(columns))
    codes = group_index.encode([labels[column] for column in columns])
    values = np.array([scale.mae, scale.rmse])
    return _build_scale(group_index, codes, values, grouping.get_names(columns))


def merge_scales(first: Scale | None, second: Scale | None) -> Scale | None:
    """Return a scale for the series of both. Their values must agree on the common series."""
    if first is second:
        return first
    if first is None or second is None or not _have_same_keys(first, second):
        if first == second:
            return first
        raise InputError(
            "{problem}: {first!r} and {second!r}",
            problem=_SCALES_DIFFER,
            first=first,
            second=second,
        )
    group_index = GroupIndex(len(first.labels))
    first_codes = group_index.encode(first.labels)
    second_codes = group_index.encode(second.labels)
    first_values = np.array([first.mae, first.rmse])
    second_values = np.array([second.mae, second.rmse])

    _, first_rows, second_rows = np.intersect1d(
        first_codes, second_codes, assume_unique=True, return_indices=True
    )
    first_common = first_values[:, first_rows]
    second_common = second_values[:, second_rows]
    is_close = np.isclose(first_common, second_common, _RELATIVE_TOLERANCE, 0, equal_nan=True)
    if not is_close.all():
        index = is_close.all(axis=0).argmin()
        raise InputError(
            "{problem}: the series {label} has the naive errors {first} and {second}. Use the "
            "same history for both, or add a cutoff column to the table of forecasts",
            problem=_SCALES_DIFFER,
            label=format_label(first.labels, first_rows[index]),
            first=first_common[:, index].tolist(),
            second=second_common[:, index].tolist(),
        )
    codes = np.concatenate([first_codes, second_codes])
    return _build_scale(group_index, codes, np.hstack([first_values, second_values]), first.names)


def _have_same_keys(first: Scale, second: Scale) -> bool:
    """Return whether both scales are labelled, by the same columns."""
    if not first.labels or len(first.labels) != len(second.labels):
        return False
    return list(first.names or ()) == list(second.names or ())


def _build_scale(
    group_index: GroupIndex,
    codes: Codes,
    values: NDArray[np.float64],
    names: Sequence[Hashable] | None,
) -> Scale:
    """Build a scale, sorted by label, from the first [mae, rmse] column of `values` per code."""
    distinct_codes, first_rows = np.unique(codes, return_index=True)
    sorted_codes, _ = group_index.sort(distinct_codes, range(len(group_index.indexes)))
    mae, rmse = values[:, first_rows[np.searchsorted(distinct_codes, sorted_codes)]]
    return Scale(mae, rmse, group_index.get_labels(sorted_codes), names)
