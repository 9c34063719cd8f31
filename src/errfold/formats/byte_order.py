"""Detecting raw numbers that are read in the wrong byte order."""

from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

_SAMPLE_COUNT = 16
_ITEMS_PER_SAMPLE = 256
_MAX_PLAUSIBLE_MAGNITUDE = 1e20  # its inverse is the minimum


def is_probably_byte_swapped(file: BinaryIO, dtype: np.dtype, count: int) -> bool:
    """Return whether a sample of the next `count` numbers is plausible only if byte-swapped."""
    start = file.tell()
    samples = []
    for sample_index in range(_SAMPLE_COUNT):
        file.seek(start + count * sample_index // _SAMPLE_COUNT * dtype.itemsize)
        samples.append(file.read(_ITEMS_PER_SAMPLE * dtype.itemsize))
    file.seek(start)
    # Each value counts once, so that a frequent fill value does not decide the result.
    bits = np.unique(np.frombuffer(b"".join(samples), f"V{dtype.itemsize}"))
    with np.errstate(all="ignore"):
        exponents = _compute_exponents(bits.view(dtype))
        swapped_exponents = _compute_exponents(bits.view(dtype.newbyteorder()))
    if not exponents.size:
        return False
    if dtype.kind != "f":
        # Swapping makes the varying low byte the high byte. Few values need a larger difference.
        return bool(exponents.mean() - swapped_exponents.mean() > 4 + 3 / exponents.size)
    max_exponent = np.log2(_MAX_PLAUSIBLE_MAGNITUDE)
    outlier_count = np.sum(abs(exponents) > max_exponent)
    swapped_outlier_count = np.sum(abs(swapped_exponents) > max_exponent)
    return bool(outlier_count > exponents.size / 4 and swapped_outlier_count < outlier_count / 4)


def _compute_exponents(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return log2 of the magnitudes of floats, or of integers' distances from their median."""
    centre = np.median(values) if values.dtype.kind != "f" and values.size > 1 else 0
    exponents = np.log2(abs(values.astype(float) - centre))
    return exponents[np.isfinite(exponents)]
