"""The sums from which every breakdown is derived, and the breakdown of one key."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from errfold.engine.aggregator import Aggregator
from errfold.engine.chunking import split_regions
from errfold.engine.collectors import Collectors
from errfold.engine.job import Job
from errfold.grouping.values import Labels
from errfold.kernels.spec import WEIGHT
from errfold.metrics.definition import Definition
from errfold.metrics.errors import ABS_ERROR, ABS_TRUTH, ERROR, SQUARED_ERROR
from errfold.metrics.finalize import finalize
from errfold.metrics.plan import build_plan
from errfold.metrics.terms import FixedSlot, Total
from errfold.plots.keys import Key
from errfold.report.pairs import Floats, KeyRole, Pairs
from errfold.report.text import format_key_labels
from errfold.sources.batch import open_arrays
from errfold.state.aggregation import AggregationState

# Without `finish`, a score would be a view of the state, which finalizing may set to NaN.
TOTAL_WEIGHT = Definition("_weight", FixedSlot(WEIGHT), finish=copy.copy)
_TOTALS = [TOTAL_WEIGHT] + [
    Definition(f"_{term.name}", Total(term), finish=copy.copy)
    for term in (ERROR, ABS_ERROR, SQUARED_ERROR, ABS_TRUTH)
]


@dataclasses.dataclass(frozen=True)
class Sums:
    """Weighted sums, each of the shape (groups, models). They add up, unlike means."""

    count: Floats
    weight: Floats
    error: Floats
    abs_error: Floats
    squared_error: Floats
    abs_truth: Floats

    def __len__(self) -> int:
        return len(self.count)

    def transform(self, function: Callable[[Floats], Floats]) -> Sums:
        return Sums(*[function(getattr(self, field.name)) for field in dataclasses.fields(self)])

    def take(self, groups: NDArray[np.integer | np.bool_] | slice) -> Sums:
        return self.transform(lambda values: values[groups])

    def select_model(self, model: int) -> Sums:
        """Return the sums of one model, as vectors."""
        return self.transform(lambda values: values[:, model])

    def add_blocks(self, starts: NDArray[np.integer] | list[int]) -> Sums:
        """Add up the consecutive groups from each of `starts` to the next."""
        return self.transform(lambda values: np.add.reduceat(values, starts))

    def add_groups(self, parents: NDArray[np.integer], parent_count: int) -> Sums:
        """Add up the groups that share an index in `parents`. The sums must be vectors."""
        return self.transform(lambda values: np.bincount(parents, values, parent_count))

    def pool(self) -> Sums:
        return self.transform(lambda values: values.sum(axis=0))

    @property
    def bias(self) -> Floats:
        return divide(self.error, self.weight)

    @property
    def mae(self) -> Floats:
        return divide(self.abs_error, self.weight)

    @property
    def mse(self) -> Floats:
        return divide(self.squared_error, self.weight)

    @property
    def rmse(self) -> Floats:
        return np.sqrt(self.mse)

    @property
    def error_share(self) -> Floats:
        return divide(self.squared_error, self.squared_error.sum(axis=0))

    @property
    def row_share(self) -> Floats:
        return divide(self.count, self.count.sum(axis=0))


def concatenate_sums(parts: list[Sums]) -> Sums:
    names = [field.name for field in dataclasses.fields(Sums)]
    return Sums(*[np.concatenate([getattr(part, name) for part in parts]) for name in names])


def divide(numerator: Floats | float, denominator: Floats | float) -> Floats:
    """Divide without a warning, since a group may have no weight."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.divide(numerator, denominator)


class SumAccumulator:
    """An `Accumulator` of `Sums` that keeps one aggregator open, on the caller's thread.

    `Accumulator.update` plans partitions and merges their states for each chunk, which would take
    longer than the sums do.
    """

    def __init__(self) -> None:
        self._job = Job(build_plan(_TOTALS, nan_policy="omit"))
        self._state: AggregationState | None = None
        self._aggregator: Aggregator | None = None

    def add(self, pairs: Pairs, by: object) -> None:
        if not len(pairs):
            return
        plan = self._job.plan
        models = dict(enumerate(pairs.predictions))
        batch = open_arrays(plan, pairs.truth, models, pairs.weights, by=by)
        if self._state is None:
            self._state = AggregationState(plan.build_state_layout(len(models), batch.grouping))
        if self._aggregator is None:
            self._aggregator = Aggregator(self._job, Collectors(self._job), self._state)
        for region in split_regions(batch):
            self._aggregator.add_chunk(batch, region)

    def merge(self, other: SumAccumulator) -> None:
        state, other_state = self._flush(), other._flush()
        if state is None:
            self._state = other_state
        elif other_state is not None:
            state.merge(other_state)

    def _flush(self) -> AggregationState | None:
        if self._aggregator is not None:
            self._aggregator.close()
            self._aggregator = None
        return self._state

    def read(self) -> tuple[Sums, Labels | None]:
        """Return the sums so far, and the sorted labels of `by`."""
        state = self._flush()
        assert state is not None
        scores = finalize(self._job.plan, state)
        arrays = [scores.counts["count"], *(scores.values[total.name] for total in _TOTALS)]
        sums = Sums(*[np.nan_to_num(array.astype(float)) for array in arrays])
        model_count = state.layout.model_count
        sums = sums.transform(lambda values: values.reshape(-1, model_count))
        return sums, scores.groups[0].unpack_strings() if scores.groups else None


@dataclasses.dataclass(eq=False)
class Breakdown:
    """The sums of each group of one key, in the order of its labels."""

    name: str
    role: KeyRole | Literal["row", "size"]
    labels: dict[str, Labels]  # a row for each group
    sums: Sums
    regular_sums: Sums  # without the outliers
    sample_groups: NDArray[np.intp] | None = None  # of each pair of `Analysis.sample`

    @property
    def is_horizon(self) -> bool:
        return self.role == "horizon" or (self.role, self.name) == ("by", "horizon")

    @functools.cached_property
    def ordered_key(self) -> Key | None:
        """The key of the groups other than null, which is last, or None if they have no order."""
        (name, labels), *others = self.labels.items()
        if others or self.role in ("series", "series_column"):
            return None
        key = Key(name, labels.take(~labels.get_null_mask()), np.zeros(0, np.intp))
        return key if len(key) > 1 and key.positions is not None else None

    def format_labels(self, groups: NDArray[np.integer] | list[int]) -> list[str]:
        return format_key_labels(
            {name: column.take(groups) for name, column in self.labels.items()}
        )

    def split_blocks(self, max_count: int) -> NDArray[np.intp]:
        """Return the first group of each of at most `max_count` blocks of the ordered groups."""
        assert self.ordered_key is not None
        group_count = len(self.ordered_key)
        block_count = min(max_count, group_count)
        return np.arange(block_count) * group_count // block_count

    def add_blocks(self, starts: NDArray[np.integer]) -> Sums:
        """Return the sums of blocks of the ordered groups, without the outliers."""
        assert self.ordered_key is not None
        return self.regular_sums.take(slice(len(self.ordered_key))).add_blocks(starts)
