"""A table from pairs of codes to consecutive codes: a matrix if they are dense, else hashed."""

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.key_kernels import encode_dense_pairs
from errfold.grouping.key_table import MAX_KEYS, Codes, KeyTable
from errfold.runtime.buffers import allocate_aligned, ensure_capacity, get_scratch_buffer
from errfold.runtime.options import OPTIONS

_LOW_MASK = 0xFFFFFFFF


class PairTable:
    """Assigns the codes 1, 2, ... to pairs. A pair's key is `left << 32 | right`."""

    def __init__(self, keys: NDArray[np.int64] | None = None) -> None:
        self._hash_table = KeyTable() if keys is None else KeyTable.from_keys(keys)
        # While `_matrix` exists, it and the attributes below replace `_hash_table`.
        self._matrix: Codes | None = None
        self._keys = np.zeros(0, np.int64)
        self._pair_count = 0
        self._used_shape = (0, 0)

    def __len__(self) -> int:
        return len(self._hash_table) if self._matrix is None else self._pair_count

    def __reduce__(self) -> tuple[object, ...]:
        return PairTable, (self.keys,)

    @property
    def keys(self) -> NDArray[np.int64]:
        """The keys, in the order of their codes."""
        return self._hash_table.keys if self._matrix is None else self._keys[: self._pair_count]

    def encode(self, left_codes: Codes, right_codes: Codes) -> None:
        """Overwrite `left_codes` with the code of each pair."""
        # Building a matrix is linear in the stored pairs, so the input must be at least as long.
        if self._matrix is not None or left_codes.size >= max(
            OPTIONS.min_pair_matrix_rows, len(self)
        ):
            self._resize_matrix(left_codes, right_codes)
        keys = get_scratch_buffer("paired codes", left_codes.shape, np.int64)
        if self._matrix is None:
            np.left_shift(left_codes, 32, out=keys, dtype=np.int64)
            keys |= right_codes
            self._hash_table.encode(keys, left_codes)
            return
        old_count = self._pair_count
        new_count = encode_dense_pairs(left_codes, right_codes, self._matrix, old_count, keys)
        self._keys = ensure_capacity(self._keys, old_count + new_count)
        self._keys[old_count : old_count + new_count] = keys[:new_count]
        self._pair_count += new_count

    def _resize_matrix(self, left_codes: Codes, right_codes: Codes) -> None:
        """Make `_matrix` cover these pairs, or use the hash table if it would be mostly empty."""
        keys = self.keys
        if self._matrix is None:
            self._used_shape = _get_bounding_shape(keys >> 32, keys & _LOW_MASK)
        input_shape = _get_bounding_shape(left_codes, right_codes)
        row_count, column_count = map(max, self._used_shape, input_shape)
        self._used_shape = row_count, column_count
        old_rows, old_columns = (0, 0) if self._matrix is None else self._matrix.shape
        if row_count <= old_rows and column_count <= old_columns:
            return
        max_size = min(
            OPTIONS.max_matrix_entries_per_pair * (keys.size + left_codes.size), MAX_KEYS // 4
        )
        if row_count * column_count > max_size:
            if self._matrix is not None:
                self._hash_table = KeyTable.from_keys(keys)
                self._matrix = None
            return
        shape = _grow_length(old_rows, row_count), _grow_length(old_columns, column_count)
        matrix = allocate_aligned(shape, np.int32)
        if self._matrix is None:
            self._keys = keys.copy()
            self._pair_count = keys.size
            matrix[keys >> 32, keys & _LOW_MASK] = np.arange(1, keys.size + 1)
        else:
            matrix[:old_rows, :old_columns] = self._matrix
        self._matrix = matrix


def _get_bounding_shape(
    left_codes: NDArray[np.integer], right_codes: NDArray[np.integer]
) -> tuple[int, int]:
    return int(left_codes.max(initial=0)) + 1, int(right_codes.max(initial=0)) + 1


def _grow_length(length: int, min_length: int) -> int:
    """At least double a `length` below `min_length`, which keeps reallocations few."""
    return length if length >= min_length else max(min_length, 2 * length)
