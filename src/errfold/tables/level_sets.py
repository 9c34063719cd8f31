"""Which quantile levels, or how many members, a model of a long table has in each `by` group."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError


@dataclasses.dataclass(frozen=True)
class ColumnSets:
    """The distinct sets of columns that one model has, and the set of each forecast."""

    masks: NDArray[np.bool_]  # as [set, column]
    set_indices: NDArray[np.intp]  # as [forecast]

    def get_expected(self, column: int) -> NDArray[np.bool_]:
        """Return which forecasts must have a value in `column`."""
        return self.masks[:, column].take(self.set_indices)


def find_column_sets(
    is_missing: NDArray[np.bool_], group_indices: NDArray[np.intp], ignores_point: bool
) -> ColumnSets:
    """Give each group the columns that any of its forecasts has.

    `is_missing` is indexed as [column, forecast]. With `ignores_point`, the last column holds point
    predictions, and is left out of each group that has quantiles.
    """
    masks = np.zeros((group_indices.max() + 1, len(is_missing)), bool)
    for column, is_row_missing in enumerate(is_missing):
        masks[group_indices[~is_row_missing], column] = True
    if ignores_point:
        masks[:, -1] &= ~masks[:, :-1].any(axis=1)
    # A group without this model gets another group's columns, so its forecasts count as missing.
    is_present = masks.any(axis=1)
    masks[~is_present] = masks[is_present.argmax()]
    masks, set_of_group = np.unique(masks, axis=0, return_inverse=True)
    return ColumnSets(masks, set_of_group.take(group_indices))


def validate_level_counts(
    columns: Sequence[object], is_missing: NDArray[np.bool_], column_sets: ColumnSets
) -> None:
    """Raise if a level or member is so rare that `nan_policy="omit"` would drop most forecasts."""
    counts = np.empty(column_sets.masks.shape, np.int64)
    for column, is_row_missing in enumerate(is_missing):
        set_indices = column_sets.set_indices[~is_row_missing]
        counts[:, column] = np.bincount(set_indices, minlength=len(counts))
    max_counts = np.where(column_sets.masks, counts, 0).max(axis=1)
    is_rare = column_sets.masks & (2 * counts < max_counts[:, None])
    if is_rare.any():
        set_index, column = np.argwhere(is_rare)[0]
        raise InputError(
            "{column!r} has only {count:,} of {max_count:,} forecasts, so most would be omitted: "
            "drop its rows, or if the levels or member counts differ between models or groups, "
            "name their column with {model=} or {by=}",
            column=columns[column],
            count=counts[set_index, column],
            max_count=max_counts[set_index],
        )
