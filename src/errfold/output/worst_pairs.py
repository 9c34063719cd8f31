"""The worst pairs of a result."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from errfold.grouping.values import Labels, to_object_array
from errfold.output import rendering

if TYPE_CHECKING:
    from errfold.output.frames import Columns


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WorstPairs:
    """The pairs with the largest weighted squared errors, the worst first. See `Result.worst`.

    Attributes:
        indices: Their positions, counted from 0 in C order. Among equal errors, they ascend.
        y_true: Their true values, as float64.
        y_pred: Their predictions, as float64.
        error_share: Each pair's fraction of the weighted squared error of all the pairs. It is NaN
            if that total is below 1e-292 or not finite. Under "propagate", NaN errors rank first,
            then infinite ones. Squares that underflow still rank by their true size.

    >>> import errfold as ef
    >>> ef.evaluate([1, 5, 2], [0, 2, 2], "rmse", worst=2).worst
    index  y_true  y_pred  error_share
        1       5       2          0.9
        0       1       0          0.1
    """

    indices: NDArray[np.int64]
    y_true: NDArray[np.float64]
    y_pred: NDArray[np.float64]
    error_share: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.indices)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, WorstPairs):
            return NotImplemented
        arrays = zip(_get_arrays(self).values(), _get_arrays(other).values(), strict=True)
        return all(np.array_equal(first, second, equal_nan=True) for first, second in arrays)

    def __repr__(self) -> str:
        return rendering.format_text(build_worst_columns(self), rendering.PREVIEW_ROWS)

    def _repr_html_(self) -> str:
        return rendering.format_html(build_worst_columns(self))


class WorstPairsByModel(Mapping[Hashable, WorstPairs]):
    """A read-only mapping that prints as one table."""

    def __init__(self, by_model: Mapping[Hashable, WorstPairs]) -> None:
        self._by_model = by_model

    def __getitem__(self, model: Hashable) -> WorstPairs:
        return self._by_model[model]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._by_model)

    def __len__(self) -> int:
        return len(self._by_model)

    def __repr__(self) -> str:
        return rendering.format_text(build_worst_columns(self), rendering.PREVIEW_ROWS)

    def _repr_html_(self) -> str:
        return rendering.format_html(build_worst_columns(self))


type Worst = WorstPairs | WorstPairsByModel


def build_worst_columns(worst: Worst, max_count: int | None = None) -> Columns:
    """Return tidy columns of at most `max_count` pairs for each model."""
    if isinstance(worst, WorstPairs):
        return {name: Labels(array[:max_count]) for name, array in _get_arrays(worst).items()}
    tables = [build_worst_columns(pairs, max_count) for pairs in worst.values()]
    names = to_object_array([str(model) for model in worst])
    columns = {"model": Labels(np.repeat(names, [len(table["index"].values) for table in tables]))}
    for name in tables[0]:
        columns[name] = Labels(np.concatenate([table[name].values for table in tables]))
    return columns


def _get_arrays(worst: WorstPairs) -> dict[str, NDArray[np.int64] | NDArray[np.float64]]:
    return {
        "index": worst.indices,
        "y_true": worst.y_true,
        "y_pred": worst.y_pred,
        "error_share": worst.error_share,
    }
