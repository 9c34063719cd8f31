"""The attributes with which the CF conventions mark missing values and pack the others."""

import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike, NDArray

from errfold.errors import InputError

PACKING_ATTRIBUTES = ("scale_factor", "add_offset")
CF_ATTRIBUTES = (
    *PACKING_ATTRIBUTES,
    *"_Unsigned _FillValue missing_value valid_range valid_min valid_max".split(),
)

# NetCDF's `_FillValue` for a variable without one. Bytes have too few values to reserve one.
NETCDF_DEFAULT_FILL_VALUES = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


class InvalidAttributeError(InputError):
    """A CF attribute that must be numeric is not."""


class CFDecoder:
    """Converts stored numbers to the values that they encode, with NaN for missing ones."""

    def __init__(
        self, dtype: np.dtype, attributes: Mapping[str, object], missing_fill: ArrayLike = ()
    ) -> None:
        """`missing_fill` is a further missing value, from the format's own metadata."""
        self._stored_dtype = self._view_dtype = dtype.newbyteorder("=")
        if dtype.kind in "iu" and "_Unsigned" in attributes:
            text = np.ravel(np.asarray(attributes["_Unsigned"])).astype(str)[0]
            kind = "u" if text.strip().lower() in ("true", "1") else "i"
            self._view_dtype = np.dtype(f"{kind}{dtype.itemsize}")

        scale, offset = (_parse_numbers(attributes, name) for name in PACKING_ATTRIBUTES)
        self._is_packed = bool(scale.size or offset.size)
        self._scale = float(scale[0]) if scale.size else 1.0
        self._offset = float(offset[0]) if offset.size else 0.0
        self._coefficients = _compute_coefficients(self._scale, self._offset)

        # A stored value is missing if any of these comparisons is true.
        self._comparisons: list[tuple[np.ufunc, np.number]] = []
        for markers in (
            np.ravel(missing_fill),
            _parse_numbers(attributes, "_FillValue"),
            _parse_numbers(attributes, "missing_value"),
        ):
            for marker in markers:
                self._add_comparison(np.equal, marker)
        valid_range = _parse_numbers(attributes, "valid_range")
        if valid_range.size == 2:
            minimum, maximum = valid_range[:1], valid_range[1:]
        else:
            minimum = _parse_numbers(attributes, "valid_min")
            maximum = _parse_numbers(attributes, "valid_max")
        for compare, limits in ((np.less, minimum), (np.greater, maximum)):
            for limit in limits:
                self._add_limit(compare, limit)

    def decode(self, block: ArrayLike) -> NDArray[np.generic]:
        """Decode a block that was just read. It may be overwritten."""
        if not (self._is_packed or self._comparisons or self._view_dtype != self._stored_dtype):
            return np.asarray(block)
        values = np.asarray(block, self._stored_dtype).view(self._view_dtype)
        masks = [compare(values, operand) for compare, operand in self._comparisons]
        if self._is_packed:
            multiplier, addend, divisor = self._coefficients
            values = np.asarray(np.multiply(values, multiplier, dtype=float))
            if addend:
                values += addend
            if divisor != 1:
                values /= divisor
        for mask in masks:
            if mask.any():
                values = np.require(values, None if values.dtype.kind == "f" else float, "W")
                np.putmask(values, mask, np.nan)
        return values

    def is_missing(self, stored_value: ArrayLike) -> bool:
        return bool(np.isnan(self.decode(np.array(stored_value, ndmin=1))).all())

    def _add_limit(self, compare: np.ufunc, limit: np.number) -> None:
        is_unpacked = limit.dtype.kind == "f" and self._stored_dtype.kind != "f"
        if is_unpacked and self._is_packed and self._scale:
            # Pack the limit as the values were packed, so that rounding excludes none of them.
            limit = np.rint((float(limit) - self._offset) / self._scale)
            if self._scale < 0:
                compare = np.greater if compare is np.less else np.less
        self._add_comparison(compare, limit)

    def _add_comparison(self, compare: np.ufunc, operand: np.number) -> None:
        if self._stored_dtype.kind == "f":  # a float64 such as 1e20 means the nearest float32
            with np.errstate(over="ignore"):
                operand = operand.astype(self._stored_dtype)
        elif self._view_dtype != self._stored_dtype and operand.dtype.kind != "f":
            operand = operand.astype(self._stored_dtype).view(self._view_dtype)
        if not np.isnan(operand) and (compare, operand) not in self._comparisons:
            self._comparisons.append((compare, operand))


def _compute_coefficients(scale: float, offset: float) -> tuple[float, float, float]:
    """Return (a, b, c) such that a stored x unpacks to (x * a + b) / c.

    If they are integers, only the division rounds, so 30 with the `scale` 0.01 unpacks to 0.3.
    """
    if not (math.isfinite(scale) and math.isfinite(offset)):
        return scale, offset, 1.0
    exact_scale, exact_offset = _recover_fraction(scale), _recover_fraction(offset)
    divisor = math.lcm(exact_scale.denominator, exact_offset.denominator)
    multiplier, addend = exact_scale * divisor, exact_offset * divisor
    if max(abs(multiplier), abs(addend)) > 2**53 or divisor > 2**53:
        return float(exact_scale), float(exact_offset), 1.0
    return float(multiplier), float(addend), float(divisor)


@np.errstate(over="ignore")
def _recover_fraction(value: float) -> Fraction:
    """Return the short decimal or the 1/n that rounds to `value`, or else its shortest decimal."""
    # The attribute's dtype is no guide, since Zarr's JSON widens a float32 to float64.
    float_type = np.float32 if float(np.float32(value)) == value else np.float64
    candidates = [Fraction(f"{value:.6g}")]  # float32 preserves 6 significant digits
    if 0 < abs(value) < 1:
        candidates.append(Fraction(1, round(1 / Fraction(value))))
    for candidate in candidates:
        if float(float_type(float(candidate))) == value:
            return candidate
    return Fraction(repr(value))


def _parse_numbers(attributes: Mapping[str, object], name: str) -> NDArray[np.number]:
    value = attributes.get(name)
    numbers = np.ravel(np.asarray([] if value is None else value))
    try:
        return numbers if numbers.dtype.kind in "iuf" else numbers.astype(float)
    except (TypeError, ValueError):
        raise InvalidAttributeError(
            "its attribute {name} must be numeric, got {value!r}", name=name, value=value
        ) from None
