"""Kernels that sort and hash keys that are rows of bytes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from errfold.grouping.key_kernels import mix_bits
from errfold.kernels.checks import are_in_bounds
from errfold.kernels.compiler import kernel
from errfold.kernels.deferred import intrinsic, types
from errfold.kernels.signatures import INTEGERS, array_type, uint64

if TYPE_CHECKING:
    from collections.abc import Callable

    from llvmlite import ir
    from numba.core.typing import Signature
    from numpy.typing import NDArray

_BYTE_ROWS = array_type(np.uint8, 2)
_WORD_ROWS = array_type(np.uint64, 2)


@intrinsic
def _swap_bytes(_: object, word: types.Integer) -> tuple[Signature, Callable[..., ir.Value]]:
    return word(word), lambda _, builder, __, arguments: builder.bswap(arguments[0])


@kernel(_WORD_ROWS, argument_check=lambda keys: True)
def are_strictly_ascending(keys: NDArray[np.uint64]) -> bool:
    """Return whether each row of bytes, viewed as words, sorts after the previous row."""
    last_word = keys.shape[1] - 1
    for row in range(1, len(keys)):
        word = 0
        while word < last_word and keys[row, word] == keys[row - 1, word]:
            word += 1
        if _swap_bytes(keys[row, word]) <= _swap_bytes(keys[row - 1, word]):
            return False
    return True


@kernel(
    _WORD_ROWS,
    array_type(np.uint64),
    argument_check=lambda keys, masks: keys.shape[1] == masks.size,
)
def mark_varying_bits(keys: NDArray[np.uint64], masks: NDArray[np.uint64]) -> None:
    """Set the bits of `masks` in which any row of `keys` differs from the first."""
    for row in range(len(keys)):
        for word in range(masks.size):
            masks[word] |= keys[row, word] ^ keys[0, word]


def _check_digit_arguments(
    keys: NDArray[np.uint8],
    columns: NDArray[np.int64],
    digit_values: NDArray[np.int64],
    totals: NDArray[np.int64],
) -> bool:
    return (
        digit_values.shape == (columns.size, 256)
        and totals.size == len(keys)
        and are_in_bounds(columns, keys.shape[1])
    )


@kernel(
    _BYTE_ROWS,
    INTEGERS,
    array_type(np.int64, 2),
    INTEGERS,
    argument_check=_check_digit_arguments,
)
def add_digits(
    keys: NDArray[np.uint8],
    columns: NDArray[np.int64],
    digit_values: NDArray[np.int64],
    totals: NDArray[np.int64],
) -> None:
    """Add `digit_values[i, keys[row, columns[i]]]` to `totals[row]`, for every i and row."""
    for row in range(len(keys)):
        total = totals[row]
        for index in range(columns.size):
            total += digit_values[index, keys[row, uint64(columns[index])]]
        totals[row] = total


@kernel(
    _WORD_ROWS,
    array_type(np.uint64),
    argument_check=lambda keys, hashes: len(keys) == hashes.size,
)
def add_to_hashes(keys: NDArray[np.uint64], hashes: NDArray[np.uint64]) -> None:
    """Mix each row of `keys` into its hash. Zero padding does not change the hash."""
    for row in range(len(keys)):
        value = mix_bits(hashes[row] + keys[row, 0] + np.uint64(1))
        for word in range(1, keys.shape[1]):
            value = mix_bits(value + keys[row, word]) if keys[row, word] else value
        hashes[row] = mix_bits(value)
