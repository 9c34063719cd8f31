"""A table from integer keys to consecutive codes: direct-indexed if they are dense, else hashed."""

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.key_kernels import get_direct_encode_kernel, get_hash_encode_kernel
from errfold.runtime.buffers import allocate_aligned, ensure_capacity, get_scratch_buffer
from errfold.runtime.options import OPTIONS

Codes = NDArray[np.int32]

MAX_KEYS = 1 << 30
_MIN_CAPACITY = 1024


class KeyTable:
    """Assigns the codes 1, 2, ... to keys of `word_count` integers, in first-seen order."""

    def __init__(
        self, word_count: int = 1, capacity: int = _MIN_CAPACITY, expects_dense: bool = False
    ) -> None:
        """With `expects_dense`, even a few keys are indexed, so that any size needs one kernel."""
        self._min_direct_rows = 1 if expects_dense else OPTIONS.min_direct_table_rows
        self.word_count = word_count
        # The codes, indexed by `key - _min_key`. While this table exists, `_slots` is stale.
        self._direct_table: Codes | None = None
        self._min_key = 0
        self._is_sparse = word_count > 1
        slot_count = 2 << (capacity - 1).bit_length()  # the load factor is at most 1/2
        self._slots = allocate_aligned((slot_count * (word_count + 1),), np.int64)
        self._stored_keys = allocate_aligned(((slot_count // 2 + 1) * word_count,), np.int64)

    @classmethod
    def from_keys(
        cls, keys: NDArray[np.integer], word_count: int = 1, spare_capacity: int = _MIN_CAPACITY
    ) -> "KeyTable":
        """Return a table of the distinct `keys`, with capacity for `spare_capacity` more."""
        keys = np.require(keys, keys.dtype.newbyteorder("="), ["C", "A"])
        key_count = keys.size // word_count
        table = cls(word_count, key_count + spare_capacity)
        if key_count:
            unused = np.empty(key_count, np.int32)
            encode = get_hash_encode_kernel(keys.dtype, word_count)
            encode(keys, 0, table._slots, table._stored_keys, unused, unused)
        return table

    def __len__(self) -> int:
        return int(self._stored_keys[0])

    def __reduce__(self) -> tuple[object, ...]:
        return KeyTable.from_keys, (self.keys, self.word_count)

    @property
    def keys(self) -> NDArray[np.int64]:
        """The keys, in the order of their codes."""
        return self._stored_keys[self.word_count : (len(self) + 1) * self.word_count]

    def take_keys(self, codes: NDArray[np.integer]) -> NDArray[np.int64]:
        """Return a row of words for each code, and a row of zeros for code 0."""
        keys = self._stored_keys.reshape(-1, self.word_count).take(codes, axis=0)
        keys[codes == 0] = 0
        return keys

    def encode(self, keys: NDArray[np.integer], codes: Codes) -> Codes:
        """Fill `codes`, and return the first row of each new key, in a scratch buffer."""
        keys = np.require(keys, keys.dtype.newbyteorder("="), ["C", "A"])
        first_rows = get_scratch_buffer("first rows", codes.shape, np.int32)
        initial_count = len(self)
        if (
            self._direct_table is None
            and not self._is_sparse
            and codes.size >= self._min_direct_rows
        ):
            self._build_direct_table(keys)
        row = 0
        while True:
            outputs = self._stored_keys, codes, first_rows[len(self) - initial_count :]
            if self._direct_table is None:
                encode = get_hash_encode_kernel(keys.dtype, self.word_count)
                row = encode(keys, row, self._slots, *outputs)
            else:
                encode = get_direct_encode_kernel(keys.dtype)
                row = encode(keys, row, self._direct_table, *outputs, self._min_key)
            if row == codes.size:
                return first_rows[: len(self) - initial_count]
            if len(self) >= MAX_KEYS:
                raise InputError("more than {max_keys:,} distinct labels", max_keys=MAX_KEYS)
            if self._direct_table is not None and len(self) + 1 == self._stored_keys.size:
                self._stored_keys = ensure_capacity(self._stored_keys, len(self) + 2)
            elif self._direct_table is None or not self._build_direct_table(keys):
                self._grow_hash_table()

    def _build_direct_table(self, keys: NDArray[np.integer]) -> bool:
        """Build a direct-index table that also covers `keys`, or return False if too sparse."""
        if keys.itemsize == 8:
            keys = keys.view(np.int64)
        stored_keys = self.keys
        min_key = int(stored_keys.min(initial=int(keys.min())))
        max_key = int(stored_keys.max(initial=int(keys.max())))
        max_size = min(
            OPTIONS.max_direct_entries_per_key * (keys.size + stored_keys.size), MAX_KEYS
        )
        self._is_sparse = max_key - min_key > max_size
        if self._is_sparse:
            self._direct_table = None
            return False
        margin = (max_key - min_key) // 2 + 16  # so that monotonic keys cause few reallocations
        self._min_key = max(min_key - margin, -(2**63))
        size = min(max_key + margin, 2**63 - 1) - self._min_key + 2
        self._direct_table = allocate_aligned((size,), np.int32)
        self._direct_table[stored_keys - self._min_key] = np.arange(1, stored_keys.size + 1)
        return True

    def _grow_hash_table(self) -> None:
        growth_factor = 8 if len(self) < 1 << 18 else 2
        spare_capacity = max(len(self) * (growth_factor - 1), _MIN_CAPACITY)
        larger = self.from_keys(self.keys, self.word_count, spare_capacity)
        self._slots = larger._slots
        self._stored_keys = larger._stored_keys
