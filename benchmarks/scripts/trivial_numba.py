"""The least that any Numba program does."""

import numba
import numpy as np


@numba.njit(cache=True)
def get_first(values):
    return values[0]


get_first(np.ones(20))
