"""Representing masked or absent values as NaN, to which `nan_policy` applies."""

import numpy as np
from numpy.typing import NDArray

from errfold.sources.numbers import convert_to_loadable, has_huge_values


def fill_with_nan(
    name: str, values: NDArray[np.generic], is_missing: NDArray[np.bool_]
) -> NDArray[np.generic]:
    """Return a copy of `values` with NaN where `is_missing`, which broadcasts to them."""
    if values.dtype.kind in "iu" and has_huge_values(np.where(is_missing, 0, values)):
        values = values.astype(object)  # float64 would round them before they are validated
    elif values.dtype.kind in "biu":
        values = values.astype(np.float64)
    elif values.dtype.kind == "O":
        values = values.copy()
    else:
        values = convert_to_loadable(name, values).copy(order="K")
    np.copyto(np.asarray(values), np.nan, where=is_missing)
    return values


def unmask_prediction(
    name: str, prediction: NDArray[np.generic], is_dropped: NDArray[np.bool_] | None = None
) -> NDArray[np.generic]:
    """Return a plain array with NaN where masked. Pairs that `is_dropped` cause no copy."""
    mask = np.ma.getmask(prediction)
    values = np.asarray(prediction)
    if mask is np.ma.nomask or not np.any(mask if is_dropped is None else mask > is_dropped):
        return values
    return fill_with_nan(name, values, np.asarray(mask))
