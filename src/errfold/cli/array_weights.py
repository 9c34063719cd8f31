"""`--area-weights`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.regions import Region
from errfold.sources.batch import Operand
from errfold.sources.named_arrays import (
    NamedArray,
    get_coordinates,
    has_dimension_names,
    to_named_array,
)

if TYPE_CHECKING:
    from xarray import Variable


def build_area_weights(data: Iterable[object], sample_weight: object) -> NamedArray:
    """Return the cosine of the data's latitude, times `sample_weight` unless that is None."""
    import xarray

    latitude = _find_latitude(data)
    cosines = np.cos(np.deg2rad(latitude.values, dtype=np.float64))
    area = to_named_array("area_weights", xarray.DataArray(cosines, dims=latitude.dims))
    if sample_weight is None:
        return area
    if not has_dimension_names(sample_weight):
        raise InputError("with {area_weights}, {sample_weight} must be in NetCDF or Zarr")
    weights = to_named_array("sample_weight", sample_weight)
    sizes = dict(zip(weights.dims, weights.data.shape, strict=True))
    for dim, length in latitude.sizes.items():
        if sizes.get(dim, 1) not in (1, length):
            raise InputError(
                "the data has {length:,} values along {dim!r}, but {sample_weight} has {actual:,}",
                length=length,
                dim=dim,
                actual=sizes[dim],
            )
        sizes[dim] = length
    factors = [named.broadcast_to_dims(tuple(sizes)) for named in (weights, area)]
    first, second = (Operand("sample_weight", values, values.shape) for values in factors)

    def read(region: Region) -> NDArray[np.float64]:
        product: NDArray[np.float64] = first.read(region) * second.read(region)
        return product

    chunks = getattr(factors[0], "chunks", None)
    product = LazyArray(tuple(sizes.values()), read, chunks=chunks, thread_safe=True)
    return NamedArray(product, tuple(sizes), weights.origin, get_coordinates(weights))


def _find_latitude(data: Iterable[object]) -> Variable:
    """Return the first coordinate that its name or a CF attribute marks as the latitude."""
    for array in filter(has_dimension_names, data):
        variables: dict[str, Variable] = get_coordinates(array)
        for name, variable in variables.items():
            units = str(variable.attrs.get("units", "degrees"))
            is_latitude = (
                str(name).lower() in ("lat", "latitude")
                or variable.attrs.get("standard_name") == "latitude"
                or units == "degrees_north"
            )
            if not is_latitude:
                continue
            if not units.lower().startswith(("deg", "°")) or (abs(variable.values) > 90).any():
                raise InputError(
                    "{area_weights} needs the coordinate {name!r} in degrees, from -90 to 90",
                    name=name,
                )
            return variable
    raise InputError(
        "{area_weights} needs a coordinate of latitude: one named lat or latitude, or with the "
        "standard_name 'latitude' or the units 'degrees_north'"
    )
