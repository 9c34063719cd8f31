"""The array that `rank_histogram` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.output import datasets, frames
from errfold.output.coordinates import Coordinates
from errfold.output.result import Result

if TYPE_CHECKING:
    import xarray as xr

RANK = "rank"


class RankHistogram(np.ndarray[tuple[int, ...], np.dtype[np.float64]]):
    """Fractions of ranks along the last axis. Indexing the other axes keeps their labels."""

    _result: Result | None = None  # has the labels; None after `reshape` and similar methods
    _rows: NDArray[np.intp]  # each histogram's flat index in `_result`

    @property
    def groups(self) -> NDArray[np.generic] | dict[str, NDArray[np.generic]] | None:
        """Each histogram's labels of `by`, in the form of `Result.groups`."""
        groups = self._get_result().groups
        if isinstance(groups, dict):
            return {name: labels[self._rows] for name, labels in groups.items()}
        return None if groups is None else groups[self._rows]

    def to_xarray(self) -> xr.DataArray:
        """Return a DataArray with the dimensions of `Result.to_xarray`, followed by `rank`."""
        result = self._get_result()
        coordinates = result.coordinates()
        fractions = np.asarray(self)
        keys = {}
        all_rows = np.arange(np.size(result.count)).reshape(np.shape(result.count))
        if result.groups is not None or not np.array_equal(self._rows, all_rows):
            keys = get_key_columns(self)
            fractions = fractions.reshape(-1, self.shape[-1]) if keys else fractions.ravel()
            if coordinates.sizes:  # their coordinates do not describe a selection
                coordinates = Coordinates({}, {}, {}, coordinates.attrs)
        values = {str(rank): fractions[..., rank] for rank in range(self.shape[-1])}
        array = datasets.to_xarray(values, keys, None, coordinates).to_dataarray(RANK, "fraction")
        return array.assign_coords({RANK: range(len(values))}).transpose(..., RANK)

    def _get_result(self) -> Result:
        if self._result is None:
            raise InputError(
                "this array was derived from a rank histogram other than by indexing, so it has no "
                "labels: call to_xarray on the original"
            )
        return self._result

    def __getitem__(self, key: object) -> object:  # type: ignore[override]
        values = np.asarray(self)[key]  # type: ignore[call-overload]
        if self._result is None or np.shape(values)[-1:] != self.shape[-1:]:
            return values
        all_ranks = np.arange(self.shape[-1])
        rows, ranks = (
            np.broadcast_to(indices, self.shape)[key]  # type: ignore[call-overload]
            for indices in (self._rows[..., None], all_ranks)
        )
        has_whole_histograms = (ranks == all_ranks).all() and (rows == rows[..., :1]).all()
        return (
            _attach_labels(values, self._result, rows[..., 0]) if has_whole_histograms else values
        )

    def __reduce__(self) -> tuple[object, ...]:
        if self._result is None:
            return np.array, (np.asarray(self),)
        return _attach_labels, (np.asarray(self), self._result, self._rows)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __array_wrap__(  # type: ignore[override]
        self, array: NDArray[np.generic], context: object = None, return_scalar: bool = False
    ) -> object:
        """Arithmetic and reductions give plain arrays and scalars."""
        return array[()] if return_scalar else np.asarray(array)


def build_rank_histogram(result: Result) -> RankHistogram:
    """Stack a result that has the fraction of each rank as a metric."""
    fractions = np.stack(list(result.values()), axis=-1)
    rows = np.arange(np.size(result.count)).reshape(fractions.shape[:-1])
    return _attach_labels(fractions, result, rows)


def get_key_columns(histograms: object) -> frames.Columns:
    """Return the keys, with a row for each histogram. An array without labels has none."""
    if not isinstance(histograms, RankHistogram) or histograms._result is None:
        return {}
    columns = histograms._result.columns()
    rows = histograms._rows.ravel()
    return {name: columns[name].take(rows) for name in frames.get_key_names(columns)}


def _attach_labels(
    fractions: NDArray[np.float64], result: Result, rows: NDArray[np.intp]
) -> RankHistogram:
    histograms = fractions.view(RankHistogram)
    histograms._result = result
    histograms._rows = rows
    return histograms
