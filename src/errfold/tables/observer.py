"""The interface through which a report reads the table that a call has opened."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Protocol

from errfold.tables.column_names import ColumnNames, Tables
from errfold.tables.roles import Roles
from errfold.tables.table import Table


class TableObserver(Protocol):
    """A pipe can be opened only once, so an observer cannot open the tables itself."""

    def list_extra_keys(self, tables: Tables, names: ColumnNames) -> list[Hashable]:
        """Return derived keys to add to `by`, so that joins and pivots keep their columns."""

    def attach(self, table: Table, roles: Roles, time: Hashable) -> tuple[Table, Roles, Hashable]:
        """Return the table, the roles and the jackknife's time column that the call is to use."""
