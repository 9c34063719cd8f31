"""The data arguments of one call, validated against each other."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.groups import Grouping
from errfold.kernels.loading import is_loadable
from errfold.messages import Hint, Message
from errfold.metrics.plan import Plan
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.libraries import get_library_name
from errfold.runtime.options import OPTIONS
from errfold.runtime.regions import Region, Shape, get_region_shape
from errfold.sources.alignment import validate_alignment
from errfold.sources.arrays import open_column
from errfold.sources.bins import Binner, split_bins
from errfold.sources.climatology import CLIMATOLOGY
from errfold.sources.dask_columns import open_dask_columns
from errfold.sources.distributions import AXIS_ADVICE, Forecast, split_distributions
from errfold.sources.label_columns import open_label_column
from errfold.sources.segmented_column import SegmentedColumn, get_segmented_columns
from errfold.sources.shapes import broadcasts_to, is_column_and_vector
from errfold.sources.summaries import have_one_float_type, validate_forecasts

if TYPE_CHECKING:
    from errfold.sources.grid import Grid


_FIRST_ITEM = slice(0, 1)


class _Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


class Operand(NamedTuple):
    """One argument. `shape` has the batch's dimensions, with 1 where the argument is broadcast."""

    name: str
    data: Any
    shape: Shape
    binner: Binner | None = None  # if `data` holds numbers whose bins are the labels

    def clip_region(self, region: Region) -> Region:
        return tuple(
            [
                bounds if size > 1 else _FIRST_ITEM
                for bounds, size in zip(region, self.shape, strict=True)
            ]
        )

    def read(self, region: Region) -> Any:
        """Return the values in `region`, not yet broadcast."""
        region = self.clip_region(region)
        dimension_count = len(self.data.shape)
        if dimension_count == len(region) and isinstance(self.data, np.ndarray):
            return self.data[region]
        data_region = (*region, _FIRST_ITEM)[:dimension_count]
        values = self.data[data_region]
        if isinstance(values, tuple | list):  # labels, whose count `LabelIndex` validates
            return values
        values = np.asanyarray(values)
        validate_block_shape(self.name, values.shape, get_region_shape(data_region))
        return values.reshape(get_region_shape(region))


def validate_block_shape(name: str, actual: Shape, declared: Shape) -> None:
    """Kernels do not check bounds, so the shape that a library declares must be verified."""
    if actual != declared:
        raise InputError(
            "{name:argument} gave a block of the shape {actual} where it had declared {declared}: "
            "its chunk sizes are wrong, or it changed while it was being read",
            name=name,
            actual=actual,
            declared=declared,
        )


@dataclasses.dataclass
class Batch:
    """Operands of one shape, and the offset of that shape in the whole input."""

    truth: Operand
    predictions: list[Operand]
    weights: Operand | None
    others: list[Operand]  # further values of each pair, which some terms take
    labels: list[Operand]  # those of the grouping, optionally followed by a table's time
    grouping: Grouping
    origin_offset: Shape
    full_shape: Shape
    models: tuple[Any, ...] | None = None  # their names, if `y_pred` was a mapping
    forecasts: list[Forecast] | None = None  # None if each prediction is a separate model
    preceding_count: int = 0  # the pair count of earlier updates, which messages add to positions
    reports_row_numbers: bool = False  # messages also give the row number in a table
    grid: Grid | None = None  # if the dimensions have names
    dims: tuple[Any, ...] = ()  # those names, which are sent to workers without the grid
    truth_is_gathered: bool = False  # at the forecast's valid times, as each chunk is read

    def __post_init__(self) -> None:
        reference = self.truth
        if reference.shape != self.full_shape:  # it may be broadcast, but some prediction is not
            reference = max([reference, *self.predictions], key=_rank_by_size)
        if self.truth_is_gathered:
            # The truth is assembled chunk by chunk in any order, so the forecast's layout decides.
            reference = max([*self.predictions, reference], key=_rank_by_size)
        self.shape = reference.shape
        if self.weights and self.dims:  # they may have dimensions that the data lacks
            self.shape = np.broadcast_shapes(self.shape, self.weights.shape)
        self.size = math.prod(self.shape)
        self.order = _get_memory_order(reference)
        self.has_only_runs = len(self.labels) == 1 and bool(
            self.grouping.cluster and getattr(self.labels[0].data, "edges", ())
        )
        self.in_c_order = self.order == tuple(sorted(self.order))

    @property
    def model_count(self) -> int:
        return len(self.forecasts or self.predictions)

    @property
    def numbers(self) -> list[Operand]:
        return [self.truth, *self.predictions, *filter(None, [self.weights]), *self.others]

    @functools.cached_property
    def segmented(self) -> list[SegmentedColumn] | None:
        """The numbers, if some have segments or nulls and kernels can read all without a copy."""
        if self.forecasts or self.others or len(self.shape) > 1:
            return None
        return get_segmented_columns(
            [operand.data for operand in self.numbers], self.weights is not None
        )

    def unstack(self) -> Batch:
        """Return an equivalent batch in which each quantile and member is a separate operand."""
        if not any(forecast.stack for forecast in self.forecasts or ()):
            return self
        predictions: list[Operand] = []
        forecasts = []
        for forecast in self.forecasts or ():
            first = len(predictions)
            if forecast.point is not None:
                predictions.append(self.predictions[forecast.point])
                forecasts.append(forecast._replace(point=first))
                continue
            if forecast.stack:
                columns = forecast.name_columns(forecast.stack.columns()).items()
                predictions += (Operand(name, column, self.shape) for name, column in columns)
            else:
                predictions += (self.predictions[index] for index in forecast.columns)
            forecasts.append(forecast._replace(columns=range(first, len(predictions)), stack=None))
        return dataclasses.replace(self, predictions=predictions, forecasts=forecasts)

    def __iter__(self) -> Iterator[Operand]:
        return iter([*self.numbers, *self.labels])

    def with_operands(self, operands: Iterable[Operand]) -> Batch:
        """Return a copy with other operands, which are given in the order of iteration."""
        remaining = iter(operands)
        return dataclasses.replace(
            self,
            truth=next(remaining),
            predictions=[next(remaining) for _ in self.predictions],
            weights=self.weights and next(remaining),
            others=[next(remaining) for _ in self.others],
            labels=[*remaining],
        )

    def get_min_region_shape(self) -> Shape:
        """Return the shape of the smallest region that can be read efficiently."""
        min_shape = [1] * len(self.shape)
        for operand in self:
            chunks = getattr(operand.data, "chunks", None) or ()
            if not chunks and len(min_shape) == 1:
                continue
            joint = [*map(max, min_shape, (*chunks, *[1] * len(min_shape)))]
            # A region that covers chunks along different axes could exhaust memory.
            if math.prod(joint) <= max(math.prod(chunks), OPTIONS.max_joint_region_size):
                min_shape = joint
            if len(min_shape) > 1 and not chunks and operand.shape == self.shape:
                fastest_axis = _get_memory_order(operand)[-1]
                if fastest_axis != self.order[-1]:
                    min_shape[fastest_axis] = max(
                        min_shape[fastest_axis], OPTIONS.min_transposed_length
                    )
        if self.grid and any(getattr(operand.data, "chunks", None) for operand in self.predictions):
            count = len(self.grid.weight_dims)  # one read of a file's chunk serves all their labels
            min_shape[:count] = self.shape[:count]
        return tuple(min_shape)

    def split_at_clusters(self, region: Region) -> list[Region]:
        """Split `region` between the jackknife's runs, if those are the only labels."""
        if not self.has_only_runs:
            return [region]
        start, stop = region[0].start, region[0].stop
        edges = self.labels[0].data.edges
        inside = edges[bisect.bisect_right(edges, start) : bisect.bisect_left(edges, stop)]
        return [(slice(*pair),) for pair in itertools.pairwise([start, *inside, stop])]

    def is_direct(self) -> bool:
        """Return whether kernels can read every operand without a copy."""
        member_indices = _get_member_indices(self.forecasts)
        for index, (_, data, shape, _) in enumerate(self.numbers, -1):  # the truth is at -1
            if index < 0 and shape == self.shape and self.truth_is_gathered:
                continue  # a chunk is a view or one copy, for which large chunks are faster too
            if (
                type(data) is not np.ndarray
                or data.size != self.size
                or not is_loadable(data.dtype)
            ):
                return False
            array = data.reshape(self.shape).transpose(self.order)
            is_strided_member = index in member_indices and _has_one_stride(array)
            if not array.flags.c_contiguous and not is_strided_member:
                return False
        if not member_indices:
            return True
        return have_one_float_type(self.predictions[index].data for index in member_indices)

    def get_first_index(self, region: Region) -> int:
        index = 0
        for bounds, offset, length in zip(region, self.origin_offset, self.full_shape, strict=True):
            index = index * length + bounds.start + offset
        return index

    def to_input_indices(
        self, region: Region, order: Shape, local_indices: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Convert flat indices within `region`, in `order`, to C-order indices in the input."""
        sizes = get_region_shape(region)
        offsets = self.get_first_index(region)
        for axis in reversed(order[1:]):
            local_indices, axis_indices = np.divmod(local_indices, sizes[axis])
            offsets = offsets + axis_indices * math.prod(self.full_shape[axis + 1 :])  # type: ignore[assignment]
        indices = local_indices * math.prod(self.full_shape[order[0] + 1 :])
        indices += offsets
        return indices


def open_arrays(
    plan: Plan,
    y_true: object,
    y_pred: object,
    sample_weight: object = None,
    lag_points: object = None,
    by: object = None,
    series: object = None,
    order: Sequence[Hashable] = (),
    climatology: object = None,
) -> Batch:
    """Validate the data arguments of a call. `order` is the dimension order of earlier chunks."""
    if isinstance(y_pred, Mapping) and get_library_name(y_pred) in ("xarray", "h5py"):
        raise InputError(
            "{y_pred} is a {type_name}, which holds several variables: pass one of its "
            "variables, two Datasets, or dict(y_pred) if each is a model of the same quantity",
            type_name=type(y_pred).__name__,
        )
    predictions, models = name_columns("y_pred", y_pred, is_optional=False)
    y_true = _open_path("y_true", y_true)
    sample_weight = _open_path("sample_weight", sample_weight)
    predictions, forecasts = split_distributions(predictions, y_true)
    grid = None
    if type(y_true) is not np.ndarray or type(y_pred) is not np.ndarray:
        from errfold.sources.grid import build_grid

        grid = build_grid({"y_true": y_true, **predictions}, order)
    by, by_binners = split_bins("by", by, grid is not None)
    series, series_binners = split_bins("series", series, grid is not None)
    if grid:
        by = grid.name_label_list("by", by)
        series = grid.name_label_list("series", series)
        grid.add_weight_dimensions(sample_weight)
        if grid.weight_dims and (by is not None or series is not None):
            by = grid.add_weight_keys(by)
    if plan.lagged and forecasts:
        raise InputError("{metric} is for point predictions alone", metric=plan.lagged[0])
    if forecasts or plan.needs_distributions:
        forecasts = forecasts or [Forecast(name, index) for index, name in enumerate(predictions)]
        validate_forecasts(plan, forecasts)
    by, by_names = name_columns("by", by)
    series, series_names = name_columns("series", series)
    columns = tuple(range(len(by) + len(series)))
    key_names: tuple[Any, ...] = ()
    if by_names or series_names:
        key_names = (*(by_names or [None] * len(by)), *(series_names or [None] * len(series)))
    grouping = Grouping(columns[: len(by)], columns[len(by) :], (), key_names)
    plan.validate_arguments(
        sample_weight is not None, lag_points is not None, climatology is not None, grouping
    )
    plan.validate_key_names(by_names or (), has_models=models is not None)
    weights = {} if sample_weight is None else {"sample_weight": sample_weight}
    others = {} if lag_points is None else {"lag_points": lag_points}
    if climatology is not None:
        others[CLIMATOLOGY] = _open_path(CLIMATOLOGY, climatology)
    arguments = {**weights, **others, **by, **series}
    if arguments or type(y_true) is not np.ndarray or type(y_pred) is not np.ndarray:
        arguments = validate_alignment(y_true, predictions, arguments)
    arguments = open_dask_columns({"y_true": y_true, **predictions, **arguments})
    predictions = {name: arguments[name] for name in predictions}
    weights = {name: arguments[name] for name in weights}
    labels = {name: arguments[name] for name in by | series}
    others = {name: arguments[name] for name in others}
    truth = ("y_true", arguments["y_true"])
    binners = by_binners | {len(by) + index: binner for index, binner in series_binners.items()}
    batch = assemble_batch(
        truth, predictions, weights, labels, grouping, others, forecasts, grid, binners
    )
    batch.models = models
    if grid and grid.pairing and plan.nan_policy == "raise" and batch.size:
        grid.pairing.validate_truth_coverage(grid.dims, grid.shape)
    if plan.lagged and batch.shape[1:] not in ((), (1,)):
        raise InputError(
            "{metric} needs input of shape (n,) or (n, 1), not {shape}",
            metric=plan.lagged[0],
            shape=batch.shape,
        )
    return batch


def name_columns(
    argument: str, value: object, is_optional: bool = True
) -> tuple[dict[str, Any], tuple[Any, ...] | None]:
    """Return an argument's arrays under the names that messages use, and a mapping's keys."""
    if value is None and is_optional:
        return {}, None
    if type(value) is np.ndarray or not isinstance(value, Mapping):
        return {argument: _open_path(argument, value)}, None
    if not value:
        raise InputError(
            "{argument:argument} is an empty mapping: give it at least one array", argument=argument
        )
    keys = tuple(key.item() if isinstance(key, np.generic) else key for key in value)
    for key in keys:
        if not isinstance(key, str | int | float):
            raise TypeError(f"the keys of {argument} must be strings or numbers, not {key!r:.60}")
    columns = {
        f"{argument}[{key!r}]": value[original_key]
        for key, original_key in zip(keys, value, strict=True)
    }
    return {name: _open_path(name, column) for name, column in columns.items()}, keys


def _open_path(name: str, value: object) -> object:
    """Open an array file before the grid is built, which needs its dimension names."""
    if not isinstance(value, str | os.PathLike):
        return value
    from errfold.sources.array_opening import open_if_array_file

    return open_if_array_file(name, os.fspath(value))


def assemble_batch(
    truth: tuple[str, Any],
    predictions: Mapping[str, Any],
    weights: Mapping[str, Any],
    labels: Mapping[str, Any],
    grouping: Grouping,
    others: Mapping[str, Any] = MappingProxyType({}),
    forecasts: list[Forecast] | None = None,
    grid: Grid | None = None,
    binners: Mapping[int, Binner] = MappingProxyType({}),  # by index in `labels`
) -> Batch:
    """Build a batch from named values. `weights` has at most one."""

    def open_operand(
        name: str,
        value: object,
        pair: Callable[..., Operand] = _pair_broadcast,
        is_label: bool = False,
    ) -> Operand:
        if grid and (aligned := grid.align_argument(name, value, is_label)) is not None:
            return Operand(name, aligned, tuple(aligned.shape) or (1,))
        data = (open_label_column if is_label else open_column)(name, value)
        if grid and data.shape:
            grid.validate_positional_argument(name)
        return pair(reference, name, data)

    if grid:
        reference = Operand(grid.name, grid, grid.shape or (1,))
        truth_operand = open_operand(*truth, _pair_exactly)
    else:
        data = open_column(*truth)
        reference = truth_operand = Operand(truth[0], data, tuple(data.shape) or (1,))
    member_indices = _get_member_indices(forecasts)
    prediction_operands = []
    for index, (name, value) in enumerate(predictions.items()):
        pair: Callable[..., Operand] = _pair_member if index in member_indices else _pair_exactly
        prediction_operands.append(open_operand(name, value, pair))
    # The weights precede the labels, which may name their coordinates.
    weight_operand = next((open_operand(name, value) for name, value in weights.items()), None)
    label_operands = []
    for index, (name, value) in enumerate(labels.items()):
        operand = open_operand(name, value, is_label=index not in binners)
        label_operands.append(operand._replace(binner=binners.get(index)))
    return Batch(
        truth_operand,
        prediction_operands,
        weight_operand,
        [open_operand(name, value) for name, value in others.items()],
        label_operands,
        grouping,
        origin_offset=(0,) * len(reference.shape),
        full_shape=reference.shape,
        forecasts=forecasts,
        grid=grid,
        dims=grid.dims if grid else (),
        truth_is_gathered=bool(grid and grid.pairing and grid.pairing.is_gathered),
    )


def _get_member_indices(forecasts: list[Forecast] | None) -> set[int]:
    """Return the indices of the predictions that are members or quantiles."""
    return {index for forecast in forecasts or () for index in forecast.columns}


def _rank_by_size(operand: Operand) -> float:
    """An empty operand ranks first, since it makes the whole batch empty."""
    return math.prod(operand.shape) or math.inf


def _pair_exactly(truth: Operand, name: str, data: _Shaped, advice: Message | str = "") -> Operand:
    shape = tuple(data.shape)
    if not shape:
        return Operand(name, data, (1,) * len(truth.shape))
    if shape != truth.shape and not is_column_and_vector(shape, truth.shape):
        raise InputError(
            "{truth:argument} has the shape {truth_shape} but {name:argument} has {shape}: they "
            "must match{advice}",
            truth=truth.name,
            truth_shape=tuple(truth.data.shape),
            name=name,
            shape=shape,
            advice=advice,
        )
    return Operand(name, data, truth.shape)


_pair_member = functools.partial(_pair_exactly, advice=AXIS_ADVICE)  # or a quantile


def _pair_broadcast(truth: Operand, name: str, data: _Shaped) -> Operand:
    shape = tuple(data.shape) or (1,) * len(truth.shape)
    if is_column_and_vector(shape, truth.shape):
        shape = truth.shape
    if len(shape) != len(truth.shape):
        advice = Message(
            "give it as many dimensions, with length 1 where it repeats{example}",
            example=Hint(python=", as in w[:, None]"),
        )
    elif not broadcasts_to(shape, truth.shape):
        advice = Message("each length must match, or be 1")
    else:
        return Operand(name, data, shape)
    raise InputError(
        "{name:argument} has the shape {shape} but {truth:argument} has {truth_shape}: {advice}",
        name=name,
        shape=shape,
        truth=truth.name,
        truth_shape=truth.shape,
        advice=advice,
    )


def _has_one_stride(array: NDArray[Any]) -> bool:
    axes = [
        (size, stride) for size, stride in zip(array.shape, array.strides, strict=True) if size > 1
    ]
    return all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))


def _get_memory_order(operand: Operand) -> Shape:
    """Return the axes from the slowest in memory to the fastest. Those of length 1 come first."""
    data, shape = operand.data, operand.shape
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    if len(axes) < 2:
        return tuple(range(len(shape)))
    if isinstance(data, np.ndarray):
        axes.sort(key=lambda axis: -(abs(data.strides[axis]) or math.inf))
    elif isinstance(data, LazyArray) and data.fortran_order:
        axes.reverse()
    if axes == sorted(axes):
        return tuple(range(len(shape)))
    return (*(axis for axis, length in enumerate(shape) if length <= 1), *axes)
