"""A result as an xarray Dataset."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from errfold.errors import InputError
from errfold.grouping.values import Labels
from errfold.output import frames
from errfold.output.coordinates import Coordinate, Coordinates
from errfold.output.units import get_unit
from errfold.runtime.libraries import import_optional

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_MAX_DENSE_SIZE = 1 << 27


def to_xarray(
    values: Mapping[str, ArrayLike],
    groups: Mapping[str, Labels],
    models: tuple[Hashable, ...] | None,
    coordinates: Coordinates,
) -> xr.Dataset:
    """Build a Dataset from `values` over `groups`, or else over the dimensions of `coordinates`."""
    xarray = import_optional("xarray", "xarray")
    sizes = dict(coordinates.sizes)
    variables = dict(coordinates.variables)
    arrays = {name: np.array(value) for name, value in values.items()}
    if groups:
        sizes = {}
        indices = []
        for name, column in groups.items():
            labels, codes = frames.factorize_sorted(column)
            sizes[name] = len(labels.values)
            variables[name] = Coordinate((name,), labels)
            indices.append(codes)
        arrays = {name: _densify(array, tuple(indices), sizes) for name, array in arrays.items()}

    coords: dict[str, object] = {}
    for name, (coordinate_dims, labels) in variables.items():
        if name not in arrays:
            data = _convert_labels(labels, [sizes[dim] for dim in coordinate_dims])
            coords[name] = coordinate_dims, data, coordinates.attrs.get(name)
    dims = list(sizes)
    if models is not None:
        has_mixed_types = len(set(map(type, models))) > 1
        coords["model"] = ("model",), np.array(models, object if has_mixed_types else None), None
        dims.append("model")

    data_vars = {}
    for name, array in arrays.items():
        unit = get_unit(name, coordinates.unit)
        data_vars[name] = dims, array, {"units": unit} if unit else None
    dataset = xarray.Dataset(data_vars, coords)
    return dataset.set_index(coordinates.levels) if coordinates.levels else dataset


def _densify(
    values: NDArray[Any], indices: tuple[NDArray[np.intp], ...], sizes: dict[str, int]
) -> NDArray[Any]:
    """Scatter `values` over all combinations of labels. Absent ones get NaN, or a count of 0."""
    size = math.prod(sizes.values())
    if size > _MAX_DENSE_SIZE:
        raise InputError(
            "a Dataset over {sizes} would have {size:,} elements, for {group_count:,} groups: "
            "use to_pandas or to_polars",
            sizes=sizes,
            size=size,
            group_count=len(values),
        )
    fill_value = np.nan if values.dtype.kind == "f" else 0
    dense = np.full((*sizes.values(), *values.shape[1:]), fill_value, values.dtype)
    dense[indices] = values
    return dense


def _convert_labels(labels: Labels, shape: list[int]) -> NDArray[Any] | pd.Index:
    if len(shape) == 1 and (labels.values.dtype == object or labels.zone or labels.order):
        column = frames.build_pandas_column(labels)
        if not labels.is_text or labels.order:  # zones, categories and intervals need an index
            return import_optional("pandas", None).Index(column)
    return labels.to_array().reshape(shape).copy()
