"""Computing the operands of terms from a model's quantiles or members, a chunk at a time."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from errfold.errors import DifferentLevelsWarning, InputError, warn_caller
from errfold.kernels.sorting_networks import build_sorting_network, get_tile_size
from errfold.kernels.vectors import LANES
from errfold.messages import Hint, Message
from errfold.metrics.plan import Plan
from errfold.metrics.terms import (
    ENSEMBLE_SUMMARIES,
    VARIANCES,
    WIS_PARTS,
    EventFraction,
    Level,
    Summary,
)
from errfold.runtime.buffers import get_scratch_buffer
from errfold.sources import summary_kernels as kernels
from errfold.sources.distributions import (
    FLOAT_TYPES,
    LEVEL_TOLERANCE,
    Forecast,
    Stack,
    format_levels,
)
from errfold.sources.numbers import mark_inexact_integers

_SUMMARY_ROWS: dict[Any, int] = {
    Summary.PINBALL: kernels.LOSS,
    Summary.SYMMETRIC_PINBALL: kernels.LOSS,
    Summary.CROSSED: kernels.CROSSING,
    Summary.MEMBERS_PINBALL: kernels.LOSS,
    Summary.FAIR_PINBALL: kernels.FAIR_LOSS,
    Summary.VARIANCE: kernels.VARIANCE,
    Summary.INFLATED_VARIANCE: kernels.VARIANCE,
    Summary.RANK: kernels.RANK,
}
_SYMMETRIC_SUMMARIES = {Summary.SYMMETRIC_PINBALL, *WIS_PARTS}
_LEVEL_AVERAGES = {Summary.PINBALL, *_SYMMETRIC_SUMMARIES}
_ORDERED_SUMMARIES = {Summary.MEMBERS_PINBALL, Summary.FAIR_PINBALL}
_NO_NETWORK = np.zeros((0, 2), np.int64)

type Operands = tuple[NDArray[Any], list[NDArray[Any]]]  # the point prediction, and the others

# For each size, the indices that repeat so few forecasts to fill one vector.
_PADDING_INDICES = [np.arange(LANES) % max(size, 1) for size in range(LANES)]


def validate_forecasts(plan: Plan, forecasts: Sequence[Forecast]) -> None:
    forecasts = [subset for forecast in forecasts for subset in forecast.subsets or [forecast]]
    for forecast in forecasts:
        _validate_forecast(plan, forecast)
    averaging_metrics = [
        metric.name for metric in plan.metrics if _LEVEL_AVERAGES & {*plan.get_sources(metric)}
    ]
    if not averaging_metrics:
        return
    by_levels = {_round_levels(forecast): forecast for forecast in forecasts}
    if len(by_levels) > 1:
        first, second, *_ = by_levels.values()
        warning = DifferentLevelsWarning(
            "{metric} averages over levels that differ, so its scores do not compare: {first}, and "
            "{second}",
            metric=averaging_metrics[0],
            first=_describe_levels(first),
            second=_describe_levels(second),
        )
        warn_caller(warning)


def _round_levels(forecast: Forecast) -> tuple[float, ...]:
    return tuple(round(level, 10) for level in forecast.levels or ())


def _validate_forecast(plan: Plan, forecast: Forecast) -> None:
    """Raise if a metric needs an operand that `forecast` cannot provide."""
    if plan.worst and (requirement := _find_unmet_requirement(forecast, "p")):
        raise InputError("{worst} needs {requirement}", requirement=requirement)
    for metric in plan.metrics:
        for source in plan.get_sources(metric):
            if requirement := _find_unmet_requirement(forecast, source):
                raise InputError(
                    "{metric} needs {requirement}", metric=metric.name, requirement=requirement
                )


def _find_unmet_requirement(forecast: Forecast, source: object) -> Message | None:
    name, levels = forecast.name, forecast.levels
    if source in ENSEMBLE_SUMMARIES or isinstance(source, EventFraction):
        needs_two_members = source in (Summary.FAIR_PINBALL, *VARIANCES)
        if not forecast.columns or levels is not None:
            advice = ""
            if levels is None and not needs_two_members:
                advice = "; a point prediction is an ensemble of one: Ensemble([p], axis=0)"
            return Message(
                "{ensemble} (in a long table, {member=}), and {name:argument} is not one{advice}",
                ensemble=Hint(python="an errfold.Ensemble", command="--ensemble"),
                name=name,
                advice=Hint(python=advice),
            )
        if forecast.size == 1 and needs_two_members:
            return Message("two members or more, and {name:argument} has one", name=name)
    elif source == "p":
        if forecast.point is None and levels and _find_level(levels, 0.5) is None:
            return Message(
                "a point prediction or the 0.5 quantile, but {actual}",
                actual=_describe_levels(forecast),
            )
    elif levels is None:
        if source != Summary.CROSSED and not getattr(source, "or_point", False):
            return Message(
                "quantiles ({quantiles}, columns such as ets-lo-80, or in a long table "
                "{quantile=}), and {name:argument} has none",
                quantiles=Hint(python="errfold.Quantiles", command="--levels"),
                name=name,
            )
    elif isinstance(source, Level) and _find_level(levels, source.level) is None:
        return Message(
            "the quantile at {level}, but {actual}", level=source, actual=_describe_levels(forecast)
        )
    elif source in _SYMMETRIC_SUMMARIES and not _are_symmetric(levels):
        advice = ""
        if forecast.point is not None and _find_level(levels, 0.5) is None:
            advice = "; if its point column is the median, copy it as in ets-median"
        return Message(
            "symmetric levels with a median, but {actual}{advice}",
            actual=_describe_levels(forecast),
            advice=advice,
        )
    return None


def summarise_forecast(
    plan: Plan, forecast: Forecast, columns: list[NDArray[Any]], truth: NDArray[Any], model: int
) -> Operands:
    """Return a model's point prediction and the plan's other operands. All have one shape.

    An operand that is an argument of the call, such as the climatology, gets a placeholder.
    """
    if forecast.subset_column is not None:
        return _summarise_subsets(plan, forecast, columns, truth, model)
    shape, sources = truth.shape, plan.layout.others
    if not forecast.columns:
        point = columns[forecast.point or 0]
        zeros = np.broadcast_to(0.0, shape)
        return point, [point if isinstance(source, Level) else zeros for source in sources]
    summariser = get_summariser(plan, forecast.levels, forecast.size, forecast.point is not None)
    if forecast.stack:
        return summariser.summarise_stack(forecast.stack, truth, model)
    indices = [*forecast.columns, *([] if forecast.point is None else [forecast.point])]
    return summariser.summarise_columns(
        [_flatten_column(columns[index], shape) for index in indices], truth, model
    )


def _summarise_subsets(
    plan: Plan,
    forecast: Forecast,
    columns: list[NDArray[np.float64]],
    truth: NDArray[np.float64],
    model: int,
) -> tuple[NDArray[np.float64], list[NDArray[np.float64]]]:
    """Summarise each row of a table over the levels that its group has."""
    assert forecast.subset_column is not None
    subset_indices = columns[forecast.subset_column].astype(np.intp)
    order = np.argsort(subset_indices, kind="stable")
    ends = np.bincount(subset_indices).cumsum()
    operands = np.empty((1 + len(plan.layout.others), truth.size))
    for subset, rows in zip(forecast.subsets, np.split(order, ends[:-1]), strict=False):
        if not rows.size:
            continue
        selected = [columns[index][rows] for index in subset.columns]
        if subset.point is not None:
            selected.append(columns[subset.point][rows])
        point_index = None if subset.point is None else subset.size
        reindexed = subset._replace(point=point_index, columns=range(subset.size))
        point, others = summarise_forecast(plan, reindexed, selected, truth[rows], model)
        operands[:, rows] = [point, *others]
    return operands[0], list(operands[1:])


class Summariser:
    """Summarises the forecasts of one plan that have these `levels`, or `count` members."""

    def __init__(
        self, plan: Plan, levels: tuple[float, ...] | None, count: int, has_point: bool
    ) -> None:
        _validate_forecast(
            plan, Forecast("y_pred", count if has_point else None, range(count), levels)
        )
        self._sources = sources = plan.layout.others
        self._levels = levels and np.array(levels)
        self._count = count
        self._quantile_columns: list[int] = []  # which terms take unchanged
        if levels is None:
            needs_order = not _ORDERED_SUMMARIES.isdisjoint(sources)
            self._network = build_sorting_network(count) if needs_order else _NO_NETWORK
            needs_losses = needs_order or any(source in VARIANCES for source in sources)
            self._flags = int(needs_losses), int(Summary.RANK in sources)
            events = [source for source in sources if isinstance(source, EventFraction)]
            self._thresholds = np.array(events, np.float64).reshape(-1, 2)
            rows = {event: row for row, event in enumerate(events, kernels.FIRST_EVENT)}
            self._rows = _SUMMARY_ROWS | rows
            return
        self._middle = count if has_point else _find_level(levels, 0.5) or 0
        level_indices = {
            source: _find_level(levels, source.level) or 0
            for source in sources
            if isinstance(source, Level)
        }
        self._quantile_columns = [*dict.fromkeys(level_indices.values())]
        self._rows = _SUMMARY_ROWS | {
            source: kernels.FIRST_COPY + self._quantile_columns.index(index)
            for source, index in level_indices.items()
        }
        self._copied = np.array(self._quantile_columns, np.int64)
        self._needs_wis_parts = any(source in WIS_PARTS for source in sources)

    def summarise_stack(self, stack: Stack, truth: NDArray[Any], model: int) -> Operands:
        values, indices = stack
        values = values.reshape(-1, self._count) if truth.ndim > 1 else values
        if truth.size < LANES:
            values = values.take(_PADDING_INDICES[truth.size], 0)
        table = _build_address_table(indices, values.strides).copy()
        table[:, 0] += values.ctypes.data
        is_contiguous = values.strides[0] == values.itemsize
        quantile_views = (
            [values[:, indices[index]] for index in self._quantile_columns]
            if is_contiguous
            else None
        )
        return self._run_kernel(table, values.dtype, quantile_views, truth, model)

    def summarise_columns(
        self, columns: list[NDArray[Any]], truth: NDArray[Any], model: int
    ) -> Operands:
        if not have_one_float_type(columns):
            columns = [*map(_convert_to_floats, columns)]
        if truth.size < LANES:
            columns = [column[_PADDING_INDICES[truth.size]] for column in columns]
        table = np.array([(column.ctypes.data, column.strides[0]) for column in columns])
        quantile_views = [columns[index] for index in self._quantile_columns]
        are_contiguous = all(column.flags.c_contiguous for column in quantile_views)
        dtype = columns[0].dtype
        return self._run_kernel(
            table, dtype, quantile_views if are_contiguous else None, truth, model
        )

    def _run_kernel(
        self,
        table: NDArray[np.int64],
        dtype: np.dtype,
        quantile_views: list[NDArray[Any]] | None,
        truth: NDArray[Any],
        model: int,
    ) -> Operands:
        """If `quantile_views` is None, the kernel also copies the quantiles that terms take."""
        y = np.ascontiguousarray(truth, np.float64).ravel()
        y = y.take(_PADDING_INDICES[y.size]) if y.size < LANES else y
        derived: dict[Hashable, NDArray[np.float64]] = {}  # operands that are no row of `out`
        if self._levels is None:
            shape = kernels.FIRST_EVENT + len(self._thresholds), y.size
            out = get_scratch_buffer(("summary", model), shape, np.float64)
            tile = get_scratch_buffer("tile", (get_tile_size(self._count),), np.float64)
            kernel = kernels.get_members_kernel(dtype)
            kernel(table, self._network, self._thresholds, *self._flags, y, tile, out)
            if self._thresholds.size:
                out[kernels.FIRST_EVENT :] /= self._count
            if Summary.CROSSED in self._sources:
                derived[Summary.CROSSED] = np.zeros(y.size)
            if Summary.INFLATED_VARIANCE in self._sources:
                with np.errstate(over="ignore"):
                    inflated = out[kernels.VARIANCE] * (1 + 1 / self._count)
                derived[Summary.INFLATED_VARIANCE] = inflated
        else:
            copied = self._copied if quantile_views is None else self._copied[:0]
            out = get_scratch_buffer(
                ("summary", model), (kernels.FIRST_COPY + copied.size, y.size), np.float64
            )
            kernels.get_quantiles_kernel(dtype)(table, self._levels, self._middle, copied, y, out)
            if self._needs_wis_parts:
                parts = get_scratch_buffer(("wis", model), (len(WIS_PARTS), y.size), np.float64)
                kernels.get_wis_parts_kernel(dtype)(table, self._levels, y, parts)
                derived.update(zip(WIS_PARTS, parts, strict=True))
        row_count = len(out)
        size = truth.size
        operands = []
        for source in ("p", *self._sources):
            row = self._rows.get(source, kernels.POINT)
            if source in derived:
                values = derived[source][:size]
            elif row < row_count:
                values = out[row, :size]
            else:
                values = (quantile_views or [])[row - row_count][:size]
            operands.append(values if truth.ndim == 1 else values.reshape(truth.shape))
        return operands[0], operands[1:]


get_summariser = functools.lru_cache(maxsize=64)(Summariser)


@functools.lru_cache(maxsize=64)
def _build_address_table(indices: Sequence[int], strides: tuple[int, int]) -> NDArray[np.int64]:
    """Return the table of a stack's columns, relative to the base address 0."""
    return np.array([(index * strides[1], strides[0]) for index in indices])


def have_one_float_type(columns: Iterable[NDArray[Any]]) -> bool:
    first, *others = {column.dtype for column in columns}
    return not others and first in FLOAT_TYPES


def _flatten_column(column: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    return (column if column.shape == shape else np.broadcast_to(column, shape)).reshape(-1)


def _convert_to_floats(column: NDArray[Any]) -> NDArray[np.float64]:
    """As in the kernels, infinity marks an integer that float64 would round."""
    floats = column.astype(np.float64, copy=False)
    return (
        np.where(mark_inexact_integers(column), np.inf, floats)
        if column.dtype.kind in "iu"
        else floats
    )


def _find_level(levels: tuple[float, ...], level: float) -> int | None:
    for index, candidate in enumerate(levels):
        if abs(candidate - level) < LEVEL_TOLERANCE:
            return index
    return None


def _are_symmetric(levels: tuple[float, ...]) -> bool:
    pairs = zip(levels, levels[::-1], strict=True)
    return len(levels) % 2 == 1 and all(abs(a + b - 1) < 2 * LEVEL_TOLERANCE for a, b in pairs)


def _describe_levels(forecast: Forecast) -> Message:
    levels = format_levels(forecast.levels or ())
    return Message("{name:argument} has the levels {levels}", name=forecast.name, levels=levels)
