"""`Quantiles` and `Ensemble`: several predicted values for each truth, split into columns."""

import contextlib
import functools
import itertools
import os
import re
import threading
from collections.abc import Hashable, Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from errfold.errors import InputError, InputTypeError
from errfold.messages import Hint, Message
from errfold.runtime.lazy_array import LazyArray
from errfold.runtime.libraries import get_library_name
from errfold.runtime.regions import Region, Shape
from errfold.sources.arrays import open_column
from errfold.sources.named_arrays import NamedArray, has_dimension_names, is_dataset, to_named_array

MAX_COLUMNS = 100_000
FLOAT_TYPES = (np.dtype(np.float64), np.dtype(np.float32))  # which kernels read without a copy
LEVEL_TOLERANCE = 1e-9  # levels that differ by less are equal
_AXIS_OPTION = Hint(python="axis=", command="--pred-axis")
AXIS_ADVICE = Message(
    "; is the axis of the members or levels right ({option})?", option=_AXIS_OPTION
)

# The usual names of the dimension. "level" is excluded, since it is more often a pressure.
MEMBER_NAMES = re.compile(
    r"(ens(emble)?_?)?(mem(ber)?s?(_id)?|number)|ens(emble)?|reali[sz]ations?|draws?", re.I
)
_LEVEL_NAMES = re.compile(r"quantiles?(_level)?|percentiles?|q|tau", re.I)


type _ColumnKey = tuple[slice | int | EllipsisType, ...]


class _HasDimensions(Protocol):
    @property
    def dims(self) -> tuple[Hashable, ...]: ...


class Quantiles:
    """Predicted quantiles, to pass as `y_pred`. An interval is given as its two quantiles.

    Args:
        values: An array with the truth's shape and one more axis, along which lie the levels. Or a
            mapping from each level to its predictions.
        levels: The level of each quantile, from 0 to 1. Leave it out for a mapping, or for an
            xarray object whose coordinate along `axis` holds the levels.
        axis: The axis of the levels, by default the last. With xarray, it may be the name of a
            dimension, and by default is the one with a usual name, or the only one the truth lacks.

    >>> import errfold as ef
    >>> quantiles = ef.Quantiles([[4, 6, 8], [4, 6, 8]], levels=[0.1, 0.5, 0.9])
    >>> round(ef.wis([10, 3], quantiles), 3)
    2.433
    >>> ef.Quantiles({0.1: [4, 4], 0.9: [8, 8]})
    <Quantiles at 0.1, 0.9>
    """

    def __init__(
        self, values: object, levels: object = None, *, axis: int | str | None = None
    ) -> None:
        values = _open_named(values)
        self.values: Any = values
        self.axis = _find_default_axis(values, _LEVEL_NAMES) if axis is None else axis
        self.levels: tuple[float, ...] = ()
        if is_dataset(values):  # each variable becomes `Quantiles` of its own
            self.levels = () if levels is None else validate_levels(levels)
            return
        if levels is None and self.axis is None:
            return  # the truth's dimensions will determine the axis
        if levels is None and self.axis is not None and has_dimension_names(values):
            levels = _read_level_labels("the data of Quantiles", values, self.axis)
        if isinstance(values, Mapping) == (levels is not None):
            raise TypeError(
                "Quantiles takes an array and its levels, a DataArray with the levels as the "
                "coordinate along axis, or a mapping from level to array"
            )
        if isinstance(values, Mapping):
            levels = [*values]
            self.values = _SeparateColumns(values.values())
            self.axis = 0
        self.levels = validate_levels(levels)

    def __repr__(self) -> str:
        return f"<Quantiles at {format_levels(self.levels) or 'the levels of a coordinate'}>"


class Ensemble:
    """Equally likely predictions, called members, to pass as `y_pred`.

    Args:
        values: An array with the truth's shape and one more axis, along which lie the members. Or a
            list of the members' paths or xarray objects, or with `axis=0` of any arrays.
        axis: The axis of the members, by default the last. With xarray, it may be the name of a
            dimension, and by default is the one with a usual name, or the only one the truth lacks.

    >>> import errfold as ef
    >>> round(ef.crps([2], ef.Ensemble([[1, 3, 6]])), 3)
    0.889
    """

    def __init__(self, values: object, axis: int | str | None = None) -> None:
        values = _open_named(values)
        self.values: Any = values
        self.axis = _find_default_axis(values, MEMBER_NAMES) if axis is None else axis

    def __repr__(self) -> str:
        return f"<Ensemble along axis {self.axis!r}>"


DISTRIBUTIONS = (Quantiles, Ensemble)


class Stack(NamedTuple):
    """All of a model's quantiles or members in one array, which avoids a Python loop over them."""

    values: NDArray[Any]  # the quantiles or members are its last axis
    indices: tuple[int, ...] | range  # the indices along that axis, in ascending order of level

    def columns(self) -> list[NDArray[Any]]:
        return [self.values[..., index] for index in self.indices]


class Forecast(NamedTuple):
    """Which of a batch's columns of predictions belong to one model."""

    name: str  # for messages
    point: int | None
    columns: Sequence[int] = range(0)  # its quantiles in ascending order of level, or its members
    levels: tuple[float, ...] | None = None
    stack: Stack | None = None  # the batch then has only the first column
    # If its levels differ between rows: a forecast for each set of levels, and the column that
    # holds each row's index into those.
    subsets: tuple["Forecast", ...] = ()
    subset_column: int | None = None

    @property
    def size(self) -> int:
        return len(self.stack.indices if self.stack else self.columns)

    def name_columns(self, columns: Sequence[Any]) -> dict[str, Any]:
        """Return its first columns under the names that messages use."""
        if self.levels is None:
            return {
                f"member {index} of {self.name}": column for index, column in enumerate(columns)
            }
        pairs = zip(self.levels, columns, strict=False)
        return {f"{self.name} at level {level:.10g}": column for level, column in pairs}


def get_stack(
    distribution: Quantiles | Ensemble, shape: Shape
) -> tuple[Stack, tuple[float, ...] | None] | None:
    """Return a stack and its sorted levels, if the values are NumPy floats that match `shape`."""
    values = distribution.values
    axis = distribution.axis
    levels = getattr(distribution, "levels", None)
    is_plain = type(values) in (np.ndarray, np.memmap) and values.dtype in FLOAT_TYPES
    if not (is_plain and type(axis) is int and -values.ndim <= axis < values.ndim and shape):
        return None
    if (axis := axis % values.ndim) < values.ndim - 1:
        values = values.transpose(*range(axis), *range(axis + 1, values.ndim), axis)
    count = values.shape[-1]
    if values.shape[:-1] != shape or not 0 < count <= MAX_COLUMNS:
        return None
    if levels is None:
        return Stack(np.asarray(values), range(count)), None
    levels, order = _sort_levels(levels)
    return (Stack(np.asarray(values), order), levels) if len(levels) == count else None


@functools.lru_cache(maxsize=64)
def _sort_levels(levels: tuple[float, ...]) -> tuple[tuple[float, ...], tuple[int, ...]]:
    return tuple(sorted(levels)), tuple(sorted(range(len(levels)), key=levels.__getitem__))


class _SeparateColumns(list[Any]):
    """Columns that are separate arrays."""


def validate_levels(values: object) -> tuple[float, ...]:
    try:
        items = values if isinstance(values, list) else np.asarray(values)
        levels = tuple(float(str(item)) for item in items)  # through text, float32's 0.1 is 0.1
    except (TypeError, ValueError):
        raise InputError(
            "the levels of quantiles must be numbers, not {values!r:.80}", values=values
        ) from None
    if not levels:
        raise InputError("there are no levels: give at least one quantile")
    if outside := [level for level in levels if not 0 <= level <= 1]:
        raise InputError(
            "levels must lie between 0 and 1, unlike {outside}", outside=format_levels(outside)
        )
    if repeated := [a for a, b in itertools.pairwise(sorted(levels)) if b - a < LEVEL_TOLERANCE]:
        raise InputError(
            "levels must differ, but these are repeated: {repeated}",
            repeated=format_levels(repeated),
        )
    return levels


def format_levels(levels: Sequence[float]) -> str:
    texts = [f"{level:.10g}" for level in levels]
    return ", ".join(texts if len(texts) <= 30 else [*texts[:15], "...", *texts[-14:]])


def has_quantiles(y_pred: object) -> bool:
    models = y_pred.values() if type(y_pred) is dict or isinstance(y_pred, Mapping) else [y_pred]
    return any(isinstance(model, Quantiles) for model in models)


def split_distributions(
    models: dict[str, Any], truth: object
) -> tuple[dict[str, Any], list[Forecast] | None]:
    """Return each prediction column by name, and the forecasts if any model is a distribution."""
    if not any(isinstance(model, DISTRIBUTIONS) for model in models.values()):
        return models, None
    columns: dict[str, Any] = {}
    forecasts = []
    is_plain = get_library_name(truth) in ("numpy", "pandas", "polars") and not any(
        has_dimension_names(model.values if isinstance(model, DISTRIBUTIONS) else model)
        for model in models.values()
    )
    shape = getattr(truth, "shape", ()) if is_plain else ()
    for name, model in models.items():
        first = len(columns)
        if not isinstance(model, DISTRIBUTIONS):
            columns[name] = model
            forecasts.append(Forecast(name, first))
            continue
        if stacked := get_stack(model, shape):
            stack, levels = stacked
            model_columns = [stack.values[..., stack.indices[0]]]
        else:
            stack = None
            model_columns, levels = _split_distribution(name, model, truth)
        forecast = Forecast(name, None, range(first, first + len(model_columns)), levels, stack)
        forecasts.append(forecast)
        columns |= forecast.name_columns(model_columns)
    return columns, forecasts


def _split_distribution(
    name: str, distribution: Quantiles | Ensemble, truth: object
) -> tuple[list[Any], tuple[float, ...] | None]:
    """Return the members, or the quantiles and their levels in ascending order."""
    axis = distribution.axis
    if is_dataset(distribution.values):
        open_column(name, distribution.values)  # raises, since the truth is no Dataset
    if axis is None:
        axis = _find_extra_dimension(name, distribution.values, truth)
        if isinstance(distribution, Quantiles):
            distribution = Quantiles(distribution.values, distribution.levels or None, axis=axis)
    columns = split_columns(name, distribution.values, axis)
    if isinstance(distribution, Ensemble):
        return columns, None
    if len(columns) != len(distribution.levels):
        raise InputError(
            "{name:argument} has {count:,} quantiles along axis {axis!r}, but {level_count:,} "
            "levels: {levels}",
            name=name,
            count=len(columns),
            axis=axis,
            level_count=len(distribution.levels),
            levels=format_levels(distribution.levels),
        )
    _validate_level_labels(name, distribution, axis)
    levels, order = _sort_levels(distribution.levels)
    return [columns[index] for index in order], levels


def _open_named(values: object) -> object:
    """Open a path now if its format can name dimensions, since they decide the default axis."""
    if not isinstance(values, str | os.PathLike) or not os.path.exists(values):
        return values
    if os.fspath(values).lower().endswith((".npy", ".npz")):
        return values
    from errfold.sources.array_opening import open_array

    return open_array(values)


def _find_default_axis(values: Any, usual_names: re.Pattern[str]) -> int | str | None:
    """Return the last axis of plain data, or the one dimension that matches `usual_names`."""
    if isinstance(values, list | tuple) and values:
        first = values[0]
        if isinstance(first, str | os.PathLike) and os.path.exists(first):
            return 0
        if (
            has_dimension_names(first)
            and first.dims
            and _find_default_axis(first, usual_names) is None
        ):
            return 0  # each item is a whole member or quantile
    if not has_dimension_names(values):
        return None if is_dataset(values) else -1
    matches = [dim for dim in values.dims if isinstance(dim, str) and usual_names.fullmatch(dim)]
    return matches[0] if len(matches) == 1 else None


def _find_extra_dimension(name: str, values: _HasDimensions, truth: object) -> int | str:
    """Return the only dimension that the truth lacks."""
    shared = getattr(truth, "dims", ()) if has_dimension_names(truth) else ()
    extra = [dim for dim in values.dims if dim not in shared]
    if len(extra) != 1:
        raise InputError(
            "{name:argument} could have its members or levels along any of {dims}: name the "
            "dimension ({option})",
            name=name,
            dims=tuple(extra or values.dims),
            option=_AXIS_OPTION,
        )
    return extra[0] if isinstance(extra[0], str) else int(values.dims.index(extra[0]))


def _resolve_axis(name: str, values: _HasDimensions, axis: int | str) -> int:
    if isinstance(axis, str) and axis not in values.dims:
        raise InputError(
            "{name:argument} has no dimension {axis!r}, but only {dims}",
            name=name,
            axis=axis,
            dims=values.dims,
        )
    return values.dims.index(axis) if isinstance(axis, str) else axis


def _read_level_labels(name: str, values: Any, axis: int | str) -> tuple[float, ...] | None:
    """Return the labels along the axis of a frame or an xarray object, if they are levels."""
    if has_dimension_names(values):
        values = to_named_array(name, values).origin
        dim = values.dims[
            normalize_axis_index(_resolve_axis(name, values, axis), values.ndim, name)
        ]
        if dim not in getattr(values, "coords", ()):
            return None
        labels = values[dim].values
    elif hasattr(type(values), "columns") and axis in (1, -1):
        labels = values.column_names if get_library_name(values) == "pyarrow" else values.columns
    elif get_library_name(values) == "pandas" and hasattr(values, "index"):
        labels = values.index
    else:
        return None
    return _parse_levels([*labels])


def _parse_levels(labels: list[object]) -> tuple[float, ...] | None:
    """Return the levels in some labels, or in one component of a MultiIndex's tuples."""
    tuples = [label if isinstance(label, tuple) else (label,) for label in labels]
    candidates = []
    for component in zip(*tuples, strict=False):
        with contextlib.suppress(ValueError):  # names such as p10 are not levels
            candidates.append(validate_levels([*component]))
    # A component of 0 and 1 alone is more likely a positional index.
    return min(candidates, key=lambda levels: {*levels} <= {0, 1}, default=None)


def _validate_level_labels(name: str, quantiles: Quantiles, axis: int | str) -> None:
    """Raise if the labels of the data are levels that differ from `quantiles.levels`."""
    if (labels := _read_level_labels(name, quantiles.values, axis)) is None:
        return
    are_indices = {*labels} <= {0, 1}
    if not are_indices and not np.allclose(labels, quantiles.levels, rtol=0, atol=5e-4):
        raise InputError(
            "{name:argument} is labelled with the levels {labels}, but {levels} says {expected}: "
            "give them in the same order as the data",
            name=name,
            labels=format_levels(labels),
            expected=format_levels(quantiles.levels),
        )


def split_columns(name: str, values: Any, axis: int | str) -> list[Any]:
    """Return a view of each column, with its labels, so that those can be validated."""
    library = get_library_name(values)
    if isinstance(values, _SeparateColumns) or (axis == 0 and isinstance(values, list | tuple)):
        columns: list[Any] = [*map(_open_named, values)]
        _validate_column_count(name, len(columns))
        return columns
    if has_dimension_names(values):
        axis = _resolve_axis(name, values, axis)
        named = to_named_array(name, values)
        columns = split_columns(name, named.data, axis)
        dims = [*named.dims]
        del dims[axis]
        return [NamedArray(column, tuple(dims), named.origin) for column in columns]
    if isinstance(axis, str):
        raise InputTypeError(
            "{axis} of {name:argument} must be a number, {reason}",
            axis=Hint(python="the axis", command="--pred-axis"),
            name=name,
            reason=Hint(python="unless it is an xarray object", command="as no axis has a name"),
        )
    if hasattr(type(values), "columns") and axis in (1, -1):
        if hasattr(values, "iloc"):
            columns = [values.iloc[:, index] for index in range(len(values.columns))]
        else:
            columns = values.get_columns() if library == "polars" else values.columns
        _validate_column_count(name, len(columns))
        return columns
    source = open_column(name, values)
    axis = normalize_axis_index(axis, len(source.shape), name)
    _validate_column_count(name, source.shape[axis])
    keys: list[_ColumnKey] = [
        (*[slice(None)] * axis, index, ...) for index in range(source.shape[axis])
    ]
    if not isinstance(source, LazyArray):
        return [source[key] for key in keys]
    reader = _JointReader(source, axis)
    shape = source.shape[:axis] + source.shape[axis + 1 :]
    chunks = source.chunks and source.chunks[:axis] + source.chunks[axis + 1 :]
    reads = (functools.partial(reader.read, key) for key in keys)
    return [
        LazyArray(shape, read, source.fortran_order, chunks, thread_safe=True) for read in reads
    ]


def _validate_column_count(name: str, count: int) -> None:
    if not 0 < count <= MAX_COLUMNS:
        raise InputError(
            "{name:argument} has {count:,} values for each truth, but must have from 1 to "
            "{maximum:,}: is its axis the right one?",
            name=name,
            count=count,
            maximum=MAX_COLUMNS,
        )


class _JointReader:
    """Reads all the columns of a region at once, and caches them for the thread's next reads."""

    def __init__(self, source: LazyArray, axis: int) -> None:
        self._source = source
        self._axis = axis
        self._cache = threading.local()

    def __reduce__(self) -> tuple[object, ...]:
        return _JointReader, (self._source, self._axis)

    def read(self, key: _ColumnKey, region: Region) -> NDArray[Any]:
        cache, axis = self._cache, self._axis
        if getattr(cache, "region", None) != region or key[axis] == 0:
            all_columns = slice(0, self._source.shape[axis])
            cache.values = self._source[(*region[:axis], all_columns, *region[axis:])]
            cache.region = region
        return cache.values[key]
