"""The kernel that converts datetime64 and timedelta64 values to floats."""

from math import nan

import numpy as np
from numpy.typing import NDArray

from errfold.kernels.compiler import kernel
from errfold.kernels.signatures import FLOATS, INTEGERS

_NOT_A_TIME = np.iinfo(np.int64).min


@kernel(
    INTEGERS,
    float,
    FLOATS,
    argument_check=lambda counts, _, ticks: counts.size == ticks.size,
)
def scale_times(counts: NDArray[np.int64], factor: float, ticks: NDArray[np.float64]) -> None:
    """Write `counts * factor` to `ticks`, with NaN for NaT."""
    for row in range(counts.size):
        ticks[row] = nan if counts[row] == _NOT_A_TIME else counts[row] * factor
