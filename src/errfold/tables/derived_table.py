"""A table that was computed from another, and is held in memory."""

from collections.abc import Hashable

import numpy as np

from errfold.tables.frame_tables import split_in_memory_columns
from errfold.tables.table import Chunk, ColumnRequest, Table, TablePartition


class DerivedTable(Table):
    """NumPy arrays, and `EncodedLabels` that keep the types that they have in `source`."""

    rows: int

    def __init__(self, source: Table, columns: dict[Hashable, object], row_count: int) -> None:
        self._source = source
        self._columns = columns
        self.library = source.library
        self.names = list(columns)
        self.rows = row_count

    def get_in_memory_columns(self, request: ColumnRequest) -> Chunk:
        return {name: self._columns[name] for name in request.columns}

    def split_partitions(self, request: ColumnRequest) -> list[TablePartition]:
        return split_in_memory_columns(self.get_in_memory_columns(request), self.rows)

    def get_type(self, name: Hashable) -> object:
        column = self._columns.get(name)
        return column.dtype if isinstance(column, np.ndarray) else self._source.get_type(name)

    def is_text(self, name: Hashable) -> bool:
        return not isinstance(self._columns.get(name), np.ndarray) and self._source.is_text(name)
