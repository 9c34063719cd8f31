"""Types for the annotations of CUDA kernels. Import them only under TYPE_CHECKING."""

from typing import Any, Protocol

import numpy as np

from errfold.runtime.regions import Shape


class Pointer[Item](Protocol):
    """A kernel argument of Numba's type `CPointer`. The host passes an address."""

    def __getitem__(self, index: int | np.integer, /) -> Item: ...

    def __setitem__(self, index: int | np.integer, value: Item, /) -> None: ...


# For each operand, a pointer to items of its dtype, or the value of a constant.
type Sources = tuple[Pointer[Any] | float, ...]
# The shape of the groups and each operand's strides along it, then the same for a group's pairs.
type Layout = tuple[Shape, tuple[Shape, ...], Shape, tuple[Shape, ...]]
# The value of each operand at one pair.
type PairValues = tuple[float, ...]
# A column of integer labels: its items, its strides, its minimum, and the size of its range.
type LabelColumn = tuple[Pointer[int], Shape, int, int]
