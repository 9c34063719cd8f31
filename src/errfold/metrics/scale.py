"""The denominators of MASE and RMSSE, and matching them to groups."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.groups import GroupIndex, Grouping
from errfold.grouping.matching import Lookup, format_label
from errfold.grouping.values import Labels
from errfold.messages import Hint, Parameter
from errfold.metrics.plan import Plan
from errfold.metrics.terms import Numeric


class Scale:
    """The errors of the seasonal-naive forecast on a history. Get one from `naive_scale`.

    Attributes:
        mae, rmse: Floats, or arrays with a value for each of the sorted labels in `series`. They
            are NaN where the history is too short.

    >>> import errfold as ef
    >>> ef.naive_scale([1, 3, 5])
    Scale(mae=2.0, rmse=2.0)
    """

    cause = ""  # why it is undefined for some groups, if that is known

    def __init__(
        self,
        mae: Numeric,
        rmse: Numeric,
        labels: Sequence[Labels] = (),
        names: Sequence[Any] | None = None,
    ) -> None:
        # Floats or arrays, depending on `labels`. A union would force every caller to narrow it.
        self.mae: Any = mae
        self.rmse: Any = rmse
        self.labels = list(labels)
        self.names = names
        self._lookup = Lookup(self.labels)

    @property
    def series(self) -> Any:
        """The sorted labels of the series, or None. If `series` was a mapping, so is this.

        >>> import errfold as ef
        >>> ef.naive_scale([1, 2, 5, 9], series=["b", "b", "a", "a"]).series.tolist()
        ['a', 'b']
        """
        if self.names:
            arrays = [column.to_array() for column in self.labels]
            return dict(zip(self.names, arrays, strict=True))
        return self.labels[0].to_array() if self.labels else None

    def __reduce__(self) -> tuple[object, ...]:
        return Scale, (self.mae, self.rmse, self.labels, self.names)

    def __repr__(self) -> str:
        series = f"series={self.series!r}, " if self.labels else ""
        return f"Scale({series}mae={self.mae!r}, rmse={self.rmse!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Scale):
            return NotImplemented
        if not np.array_equal([self.mae, self.rmse], [other.mae, other.rmse], equal_nan=True):
            return False
        return self._list_labels() == other._list_labels()

    def _list_labels(self) -> list[list[object]]:
        return [column.to_plain() for column in self.labels]


class GroupScale(NamedTuple):
    """A scale for the groups of one aggregation state."""

    group_indices: NDArray[Any]  # sorted
    mae: NDArray[np.float64]
    rmse: NDArray[np.float64]
    cause: str


def get_group_scales(
    scale: Scale | GroupScale,
    group_index: GroupIndex | None,
    grouping: Grouping,
    groups: NDArray[np.integer],
) -> tuple[Numeric, Numeric]:
    """Return `mae` and `rmse` for `groups`. A `Scale` is matched on `series`, or else on `by`."""
    if isinstance(scale, GroupScale):
        row_by_group = np.zeros(scale.group_indices[-1] + 1, np.int64)
        row_by_group[scale.group_indices] = np.arange(scale.group_indices.size)
        rows = row_by_group[groups]
        return scale.mae[rows], scale.rmse[rows]
    if not scale.labels:
        return scale.mae, scale.rmse
    assert group_index is not None
    all_labels = group_index.get_packed_labels(groups)
    labels = [all_labels[column] for column in _get_label_columns(scale, grouping)]
    rows = scale._lookup.find_rows(labels)
    unmatched = np.flatnonzero(rows < 0)
    if unmatched.size:
        raise create_no_history_error(labels, unmatched)
    return scale.mae[rows], scale.rmse[rows]


def _get_label_columns(scale: Scale, grouping: Grouping) -> list[int]:
    """Return the label columns that identify a series, with the cutoff if `scale` has one."""
    columns = grouping.series or grouping.by
    if grouping.cutoff and scale.names:
        with_cutoff = _order_by_names(scale, grouping, [*columns, *grouping.cutoff])
        if with_cutoff is not None:
            return with_cutoff
    kept_columns = list(columns)
    if len(columns) > len(scale.labels):
        kept_columns = [column for column in columns if column not in grouping.cutoff]
    return _order_by_names(scale, grouping, kept_columns) or kept_columns


def _order_by_names(scale: Scale, grouping: Grouping, columns: list[int]) -> list[int] | None:
    """Return `columns` in the order of `scale.names`, or None if their names are not those."""
    column_by_name = dict(zip(grouping.get_names(columns), columns, strict=True))
    if not scale.names or set(scale.names) != set(column_by_name):
        return None
    return [column_by_name[name] for name in scale.names]


def create_no_history_error(
    labels: Sequence[Labels], rows: NDArray[np.integer], argument: str = "scale"
) -> InputError:
    """Return the error for the `rows` of `labels` that the parameter `argument` does not cover."""
    return InputError(
        "{source} has no history for the label {label}{others}",
        source=Hint("scale", "--train") if argument == "scale" else Parameter(argument),
        label=format_label(labels, rows[0]),
        others=f" and {rows.size - 1:,} more" if rows.size > 1 else "",
    )


def validate_scale(plan: Plan, scale: object, grouping: Grouping | None = None) -> None:
    if scale is None:
        if plan.scaled:
            raise InputError(
                "{name} needs {history}",
                name=plan.scaled[0],
                history=Hint(
                    python="scale=errfold.naive_scale(training values)",
                    command="--train, a file of the history",
                ),
            )
        return
    if not isinstance(scale, Scale):
        raise TypeError(
            f"scale must be the result of errfold.naive_scale, got {type(scale).__name__}"
        )
    if not scale.labels or not plan.scaled or grouping is None:
        return
    if len(_get_label_columns(scale, grouping)) != len(scale.labels):
        raise InputError(
            "{source} has a value for each series: pass their labels as {series} or {by}",
            source=Hint(python="scale", command="with --train-series, the scale"),
        )
