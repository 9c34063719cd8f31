"""Rules for shapes and strides, which the fast path shares with the general one."""

from typing import Any

from numpy.typing import NDArray

from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import Shape


def is_read_in_place(vector: NDArray[Any]) -> bool:
    """Return whether a strided kernel is faster than a copy. Larger strides are memory-bound."""
    step, remainder = divmod(vector.strides[0], vector.itemsize)
    return vector.size >= OPTIONS.min_strided_length and step in (-1, 1, 2, 3, 4) and not remainder


def broadcasts_to(shape: Shape, full_shape: Shape) -> bool:
    """Return whether `shape` broadcasts to `full_shape`, which has as many dimensions."""
    return all(length in (1, expected) for length, expected in zip(shape, full_shape, strict=True))


def is_column_and_vector(first: Shape, second: Shape) -> bool:
    return (len(first) == 1 and second == (*first, 1)) or (
        len(second) == 1 and first == (*second, 1)
    )
