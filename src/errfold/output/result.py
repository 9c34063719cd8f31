"""The result of an evaluation."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl
    import xarray as xr

    from errfold.grouping.values import Labels
    from errfold.output.coordinates import Coordinates
    from errfold.output.frames import Columns
    from errfold.output.worst_pairs import Worst


class Undefined(NamedTuple):
    """How many pairs a metric is undefined for, and where they are. See `Result.undefined`.

    Attributes:
        count: The exact number of such pairs.
        indices: The first `max_indices` of their positions, counted from 0 in C order.

    >>> import warnings
    >>> import errfold as ef
    >>> with warnings.catch_warnings(action="ignore"):
    ...     result = ef.evaluate([10, 0], [30, 0], "smape")
    >>> result.undefined["smape"]
    Undefined(count=1, indices=array([1]))
    """

    count: int  # type: ignore[assignment]
    indices: NDArray[np.int64]


class Result(Mapping[str, Any]):
    """What `evaluate` returns: a read-only mapping from each metric's name to its score.

    A score is a float, or an array with a value for each group, index along the kept axes, and
    model. A result prints as a table, also in notebooks, and can be pickled.

    >>> import errfold as ef
    >>> result = ef.evaluate([1, 2, 3], [1, 1, 1], "mae", by=["a", "a", "b"])
    >>> result
    group  count  omitted  mae
    a          2        0  0.5
    b          1        0    2
    >>> result["mae"]
    array([0.5, 2. ])
    """

    __slots__ = ("_coordinates", "_counts", "_labels", "_models", "_undefined", "_values", "_worst")

    def __init__(
        self,
        values: dict[str, Any],
        counts: dict[str, Any],
        undefined: dict[str, Undefined],
        labels: dict[Any, Labels] | None = None,  # the key is None if `by` was one array
        models: tuple[Any, ...] | None = None,
        coordinates: Coordinates | None = None,
        worst: Worst | None = None,
    ) -> None:
        self._values = values
        self._counts = counts
        self._undefined = undefined
        self._labels = labels
        self._models = models
        self._coordinates = coordinates
        self._worst = worst

    @property
    def count(self) -> Any:
        """The number of pairs scored, in the shape of the metrics.

        >>> import errfold as ef
        >>> result = ef.evaluate([1, 2, 3], [1, 1, 1], "mae", by=["a", "a", "b"])
        >>> result.count
        array([2, 1])
        """
        return self._counts["count"]

    @property
    def omitted(self) -> Any:
        """The number of pairs masked or dropped by `nan_policy`, in the shape of the metrics.

        >>> import errfold as ef
        >>> ef.evaluate([1, None], [2, 2], "mae", nan_policy="omit").omitted
        1
        """
        return self._counts["omitted"]

    @property
    def undefined(self) -> Mapping[str, Undefined]:
        """An `Undefined` under "smape", "mape" and "crossed" (for quantiles), where they apply.

        >>> import warnings
        >>> import errfold as ef
        >>> with warnings.catch_warnings(action="ignore"):
        ...     result = ef.evaluate([10, 0], [30, 0], "smape")
        >>> result.undefined["smape"].count
        1
        """
        return MappingProxyType(self._undefined)

    @property
    def worst(self) -> Any:
        """With `worst=k`, the `WorstPairs`, or a mapping from each model to its own. Else None.

        >>> import errfold as ef
        >>> ef.evaluate([1, 5, 2], [0, 2, 2], "rmse", worst=2).worst.indices
        array([1, 0])
        """
        return self._worst

    @property
    def groups(self) -> Any:
        """The sorted labels of `by`, with null last, or None. If `by` was a mapping, so is this.

        >>> import errfold as ef
        >>> result = ef.evaluate([1, 2, 3], [1, 1, 1], "mae", by=["a", "a", "b"])
        >>> result.groups.tolist()
        ['a', 'b']
        """
        arrays = {name: column.to_array() for name, column in self._unpack_labels().items()}
        return arrays.get(None, arrays or None)

    @property
    def models(self) -> tuple[Any, ...] | None:
        """The names along the last axis, if `y_pred` was a mapping.

        >>> import errfold as ef
        >>> ef.evaluate([1, 2], {"old": [0, 0], "new": [1, 1]}, "mae").models
        ('old', 'new')
        """
        return self._models

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __reduce__(self) -> tuple[object, ...]:
        return Result, (
            self._values,
            self._counts,
            self._undefined,
            self._labels,
            self._models,
            self._coordinates,
            self._worst,
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        if isinstance(other, Result) and self._list_keys() != other._list_keys():
            return False
        if self.keys() != other.keys():
            return False
        return all(np.array_equal(self[name], other[name]) for name in self)

    def __repr__(self) -> str:
        from errfold.output import rendering

        return rendering.format_text(self.columns(), max_rows=rendering.PREVIEW_ROWS)

    def _repr_html_(self) -> str:
        from errfold.output import rendering

        return rendering.format_html(self.columns())

    def to_pandas(self) -> pd.DataFrame:
        """Return a pandas frame with one row for each group and model.

        >>> import errfold as ef
        >>> result = ef.evaluate([1, 2, 3], [1, 1, 1], "mae", by=["a", "a", "b"])
        >>> result.to_pandas()
          group  count  omitted  mae
        0     a      2        0  0.5
        1     b      1        0  2.0
        """
        from errfold.output import frames

        return frames.to_pandas(self.columns()).copy()  # it must not share memory with the result

    def to_polars(self) -> pl.DataFrame:
        """Return a Polars frame with one row for each group and model.

        >>> import errfold as ef
        >>> result = ef.evaluate([1, 2, 3], [1, 1, 1], "mae", by=["a", "a", "b"])
        >>> result.to_polars().rows()
        [('a', 2, 0, 0.5), ('b', 1, 0, 2.0)]
        """
        from errfold.output import frames

        return frames.to_polars(self.columns())

    def to_xarray(self) -> xr.Dataset:
        """Return a Dataset over the kept dimensions, or with one for each key of `by`.

        >>> import errfold as ef
        >>> result = ef.evaluate([1, 2, 3], [1, 1, 1], "mae", by=["a", "a", "b"])
        >>> result.to_xarray()["mae"].sel(group="b").item()
        2.0
        """
        from errfold.output import datasets, frames

        values = frames.collect_values(self._values, self._counts)
        return datasets.to_xarray(values, self._get_group_keys(), self._models, self.coordinates())

    def _list_keys(self) -> tuple[object, ...]:
        keys = self._labels or {}
        if not keys and self._coordinates:
            keys = self._coordinates.keys()
        return {name: column.to_plain() for name, column in keys.items()}, self._models

    def _get_group_keys(self) -> Columns:
        default_name = "group"
        if self._coordinates and self._coordinates.group:
            default_name = self._coordinates.group
        labels = self._labels or {}
        return {default_name if name is None else name: labels[name] for name in labels}

    def _unpack_labels(self) -> dict[Any, Labels]:
        # Creating a Python string for each label can take longer than scoring, so it is deferred.
        self._labels = {
            name: column.unpack_strings() for name, column in (self._labels or {}).items()
        }
        return self._labels

    def coordinates(self) -> Coordinates:
        """Return the dimensions and coordinates of the kept axes. For internal use."""
        shape = () if self._labels else self._get_group_shape()
        sizes = {f"index_{axis}": length for axis, length in enumerate(shape)}
        from errfold.output.coordinates import Coordinates

        return self._coordinates or Coordinates(sizes, {}, {}, {})

    def _get_group_shape(self) -> tuple[int, ...]:
        shape = np.shape(self.count)
        return shape if self._models is None else shape[:-1]

    def columns(self) -> Columns:
        """Return tidy columns. For internal use."""
        keys = self._get_group_keys() or self.coordinates().keys()
        from errfold.output import frames

        if self._models is not None:
            keys = frames.add_model_key(keys, self._models, math.prod(self._get_group_shape()))
        return frames.build_columns(keys, self._values, self._counts)
