"""The tables and the columns that a call names."""

from collections.abc import Hashable
from typing import NamedTuple

from errfold.tables.derived_keys import DerivedKey
from errfold.tables.model_columns import ModelColumns
from errfold.tables.table import Table


class ColumnNames(NamedTuple):
    """The columns that a call names. `time` and `cutoff` are inferred if it omits them."""

    truth: Hashable
    models: list[ModelColumns]
    weights: dict[str, Hashable]  # and the climatology, keyed by the parameter's name
    by: list[Hashable]
    series: list[Hashable]
    time: Hashable
    cutoff: Hashable
    on: list[Hashable]
    model: Hashable
    quantile: Hashable
    cluster: Hashable = None
    ignores_time: bool = False  # the caller passed time=False
    member: Hashable = None

    @property
    def predictions(self) -> list[Hashable]:
        return [column for model in self.models for column in model.columns]

    @property
    def is_long(self) -> bool:
        return bool(deduplicate_names(self.model, self.quantile, self.member))

    @property
    def labels(self) -> list[Hashable]:
        """The columns of `by` and `series` that are read, rather than derived from others."""
        names = deduplicate_names(*self.by, *self.series)
        return [name for name in names if not isinstance(name, DerivedKey)]

    @property
    def keys(self) -> list[Hashable]:
        """The columns that match a series to its history."""
        names = self.series or self.labels
        return [name for name in names if name != self.cutoff]


class Tables(NamedTuple):
    forecasts: Table
    actuals: Table | None
    train: Table | None


def deduplicate_names(*names: Hashable) -> list[Hashable]:
    return [name for name in dict.fromkeys(names) if name is not None]
