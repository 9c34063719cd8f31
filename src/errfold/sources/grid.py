"""Pairing the xarray objects of one call by the names of their dimensions."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from errfold.errors import InputError, create_unknown_name_error
from errfold.grouping.data_units import are_same_units, have_same_units, validate_coordinate_units
from errfold.grouping.index import decode_labels
from errfold.grouping.rounding import are_equal_as_float32
from errfold.grouping.values import Labels, to_object_array
from errfold.messages import Hint
from errfold.output.coordinates import Coordinate, Coordinates
from errfold.runtime.libraries import get_library_name
from errfold.runtime.regions import Shape
from errfold.sources.alignment import validate_same_labels
from errfold.sources.bins import shorten_key_names
from errfold.sources.climatology import CLIMATOLOGY, pair_by_calendar
from errfold.sources.distributions import AXIS_ADVICE, MEMBER_NAMES, split_columns
from errfold.sources.label_columns import open_label_column, read_labels
from errfold.sources.named_arrays import (
    NamedArray,
    find_most_dimensions,
    get_coordinates,
    has_dimension_names,
    to_named_array,
)
from errfold.sources.time_coordinates import are_dates, find_leads, is_named_as_lead
from errfold.sources.valid_time import TimePairing, pair_by_valid_time

if TYPE_CHECKING:
    from xarray import DataArray, Variable


class _Coordinate(NamedTuple):
    argument: str  # the first that has it
    variable: Variable


class Grid:
    """The dimensions of the argument that has them all, with the coordinates of all arguments.

    `order` is the dimension order of earlier chunks, which the grid's dimensions follow.
    """

    def __init__(
        self, data: dict[str, NamedArray], pairing: TimePairing | None, order: Sequence[Any] = ()
    ) -> None:
        self._data = data
        self.pairing = pairing
        self.name = max(data, key=lambda name: len(data[name].dims))
        reference = data[self.name]
        self._sizes = dict(zip(reference.dims, reference.data.shape, strict=True))
        ordered_dims = iter([dim for dim in order if dim in reference.dims])
        self.dims = tuple(next(ordered_dims) if dim in order else dim for dim in reference.dims)
        self.shape: Shape = tuple(self._sizes[dim] for dim in self.dims)
        self.weight_dims: tuple[Hashable, ...] = ()  # the first of `dims`, which the data lacks
        self._coords: dict[Any, _Coordinate] = {}
        self._conflicting_scalars: set[Hashable] = set()  # coordinates that differ among arguments
        self._named_labels: dict[str, DataArray] = {}  # of the arguments that name a coordinate
        self._label_units: dict[str, str] = {}  # of the arguments that are arrays of labels
        # The members of an ensemble share their coordinates, so only the first is validated.
        self._distinct = {
            (id(array.origin), array.dims): name for name, array in reversed(data.items())
        }
        for name in reversed(self._distinct.values()):
            self._add_data(name, data[name])
            if "y_true" in data:
                _validate_selected_labels("y_true", data["y_true"], name, data[name])
                _validate_selected_labels(name, data[name], "y_true", data["y_true"])
        self._unit = self._get_shared_unit({})

    def add_weight_dimensions(self, weights: object) -> None:
        """Prepend the dimensions that only the weights have, such as overlapping regions."""
        if not has_dimension_names(weights) or {*getattr(weights, "dims", ())} <= {*self.dims}:
            return
        named = _drop_single_date("sample_weight", to_named_array("sample_weight", weights))
        if self.pairing:
            named = self.pairing.pair_argument("sample_weight", named)
        # Weights along the members, or along a dimension of which the data is one selection,
        # are left to raise. So are those that would be constant within each score.
        used = {*self._coords}.union(*(array.origin.dims for array in self._data.values()))
        if {*named.dims}.isdisjoint(self.dims):
            return
        self.weight_dims = tuple(dim for dim in named.dims if dim not in used)
        for dim in self.weight_dims:
            self._sizes[dim] = named.data.shape[named.dims.index(dim)]
        self.dims = (*self.weight_dims, *self.dims)
        self.shape = tuple(self._sizes[dim] for dim in self.dims)

    def add_weight_keys(self, by: object) -> dict[Hashable, object]:
        """Return `by` as a mapping, followed by the `weight_dims` that it does not name."""
        if isinstance(by, str):
            by = {by.rpartition(".")[2]: by}
        if not isinstance(by, Mapping):
            by = {} if by is None else {"group": by}
        names = [value for value in by.values() if isinstance(value, str)]
        return dict(by) | {dim: dim for dim in self.weight_dims if dim not in [*names, *by]}

    def align_argument(self, name: str, value: object, is_label: bool = False) -> Any:
        """Return an argument's values along the grid, or None if it is paired by position."""
        if name in self._data:
            return self._data[name].broadcast_to_dims(self.dims)
        if isinstance(value, str) and not value.lower().endswith(".npy"):
            value = self._named_labels[name] = self._get_coordinate(name, value)
        if not has_dimension_names(value):
            return None
        named = _open_labels(name, value) if is_label else to_named_array(name, value)
        if name not in self._named_labels:
            named = _drop_single_date(name, named)
        if name == CLIMATOLOGY:
            named = self._pair_climatology(named)
        elif self.pairing:
            named = self.pairing.pair_argument(name, named, is_label)
        if is_label and isinstance(units := named.origin.attrs.get("units"), str):
            self._label_units[name] = units
        if extra_dims := [dim for dim in named.dims if dim not in self.dims]:
            raise InputError(
                "{name:argument} has the dimension {dim!r}, which the data lacks",
                name=name,
                dim=extra_dims[0],
            )
        if name not in self._named_labels:
            self._add_argument(name, named, allows_broadcast=True)
        return named.broadcast_to_dims(self.dims)

    def validate_positional_argument(self, name: str) -> None:
        """Raise for an array without dimension names if the data has several dimension orders."""
        for other_name, array in self._data.items():
            if len(array.dims) == len(self.dims) and array.dims != self.dims:
                raise InputError(
                    "{name:argument} has no names for its dimensions, so they could be {dims} or, "
                    "as in {other:argument}, {other_dims}: {advice}",
                    name=name,
                    dims=self.dims,
                    other=other_name,
                    other_dims=array.dims,
                    advice=Hint(
                        python="make it a DataArray", command="store it in NetCDF or Zarr too"
                    ),
                )

    def resolve_axes(self, axis: tuple[Any, ...]) -> tuple[int, ...]:
        """Return the indices of the dimensions that `axis` names."""
        if axis and not isinstance(axis[0], str):
            for name, array in self._data.items():
                if array.dims and array.dims != self.dims:
                    raise InputError(
                        "{first:argument} has the dimensions {dims} but {name:argument} has "
                        "{other_dims}, so a number in {axis} could mean either: name the "
                        "dimensions",
                        first=self.name,
                        dims=self.dims,
                        name=name,
                        other_dims=array.dims,
                    )
            return axis
        for dim in axis:
            # A chunk of one time step has that time as a scalar, and nothing to pool along it.
            if dim not in self.dims and (
                dim not in self._coords or self._coords[dim].variable.dims
            ):
                raise create_unknown_name_error("dimension", dim, self.dims)
        return tuple(self.dims.index(dim) for dim in axis if dim in self.dims)

    def find_time_axis(self) -> int:
        """Return the index of the only dimension of dates, or else of the data's first."""
        date_axes = [
            axis
            for axis, dim in enumerate(self.dims)
            if dim in self._coords and are_dates(self._coords[dim].variable)
        ]
        return date_axes[0] if len(date_axes) == 1 else len(self.weight_dims)

    def name_label_list(self, argument: str, labels: object) -> object:
        """Convert a list of coordinate names and arrays to a mapping. Return others unchanged."""
        if not isinstance(labels, list | tuple) or not labels:
            return labels
        if not all(
            isinstance(item, str) or (has_dimension_names(item) and item.dims) for item in labels
        ):
            return labels
        has_arrays = not all(isinstance(item, str) for item in labels)
        if not has_arrays and self.shape == (len(labels),):
            return labels
        names = [item if isinstance(item, str) else getattr(item, "name", None) for item in labels]
        if has_arrays and (None in names or len({*names}) < len(names)):
            raise InputError(
                "each array in {argument:argument} needs a name of its own, but the names are "
                "{names}: use .rename('region'), or pass a mapping from name to labels",
                argument=argument,
                names=names,
            )
        return dict(zip(shorten_key_names(names), labels, strict=True))

    def get_result_coordinates(self, kept: Shape, keys: Mapping[str, Any]) -> Coordinates:
        """Return the coordinates of a result. `keys` has the key of each argument in `by`."""
        sizes = {self.dims[axis]: self.shape[axis] for axis in kept}
        variables = {}
        levels = {}
        attrs: dict[Any, dict[str, str]] = {}
        group = None
        for name, (_, variable) in self._coords.items():
            if name in self._conflicting_scalars or not {*variable.dims} <= sizes.keys():
                continue
            if variable.dims == (name,) and (names := variable.to_index_variable().level_names):
                levels[name] = cast("list[str]", [*names])
                continue
            dims = tuple(dim for dim in sizes if dim in variable.dims)
            variable = variable if dims == variable.dims else variable.transpose(*dims)
            variables[name] = Coordinate(dims, _flatten_labels(name, variable))
            attrs[name] = _get_text_attributes(variable)
        for argument, key in keys.items():
            if (array := self._named_labels.get(argument)) is not None:
                group = cast("str", array.name) if key is None else None
                attrs[group or key] = _get_text_attributes(array)
            elif argument in self._label_units:
                attrs[key or "group"] = {"units": self._label_units[argument]}
        return Coordinates(sizes, variables, levels, attrs, self._unit, group)

    def _pair_climatology(self, climatology: NamedArray) -> NamedArray:
        """Pair and validate it as the truth is, after a lookup of its calendar dimensions."""
        forecast = self._data[self.name]
        self._get_shared_unit({CLIMATOLOGY: climatology})
        _validate_selected_labels(CLIMATOLOGY, climatology, self.name, forecast)
        if self.pairing:
            climatology = self.pairing.pair_argument(CLIMATOLOGY, climatology, is_like_truth=True)
        coords = {key: coordinate.variable for key, coordinate in self._coords.items()}
        return pair_by_calendar(climatology, forecast, coords)

    def _get_shared_unit(self, others: dict[str, NamedArray]) -> str | None:
        """Return the `units` attribute of the first argument that has one. Raise if any differs."""
        first = ""
        expected = None
        arrays = {name: self._data[name] for name in reversed(self._distinct.values())} | others
        for name, array in arrays.items():
            units = array.origin.attrs.get("units")
            if not isinstance(units, str) or not units.strip():
                continue
            if expected is None:
                first = name
                expected = units
            elif not are_same_units(expected, units):
                raise InputError(
                    "{first:argument} has the units {expected!r} but {name:argument} has "
                    "{units!r}: convert one, or if the values already agree, correct its "
                    "attribute{method}",
                    first=first,
                    expected=expected,
                    name=name,
                    units=units,
                    method=Hint(python=f" with assign_attrs(units={expected!r})"),
                )
        return expected

    def _add_data(self, name: str, named: NamedArray) -> None:
        for dim in named.origin.dims:
            is_member_axis = dim not in named.dims and dim not in named.replaced_dims
            if is_member_axis and any(dim in array.dims for array in self._data.values()):
                raise InputError(
                    "{name:argument} was taken along {dim!r}, which another argument has "
                    "too{advice}",
                    name=name,
                    dim=dim,
                    advice=AXIS_ADVICE,
                )
        if not {*named.dims} <= {*self.dims}:
            # Broadcasting would pair every "lat" with every "latitude".
            raise InputError(
                "{first:argument} has the dimensions {dims} but {name:argument} has {other_dims}, "
                "and neither has all of the other's: rename one{alternative}",
                first=self.name,
                dims=self.dims,
                name=name,
                other_dims=named.dims,
                alternative=Hint(python=", or if every combination is meant, use broadcast_like"),
            )
        self._add_argument(name, named)

    def _add_argument(self, name: str, named: NamedArray, allows_broadcast: bool = False) -> None:
        """Validate an argument's coordinates and lengths against those of earlier arguments."""
        coords = get_coordinates(named)
        for key, variable in sorted(coords.items(), key=lambda item: item[0] not in named.dims):
            # A scalar coordinate of the weights does not describe the scores.
            if variable.dims or not allows_broadcast:
                self._add_coordinate(name, key, variable)
        for dim, length in zip(named.dims, named.data.shape, strict=True):
            is_broadcast = allows_broadcast and length == 1 and dim not in coords
            if length != self._sizes[dim] and not is_broadcast:
                raise InputError(
                    "{first:argument} has {expected:,} values along {dim!r}, but {name:argument} "
                    "has {length:,}",
                    first=self.name,
                    expected=self._sizes[dim],
                    dim=dim,
                    name=name,
                    length=length,
                )

    def _add_coordinate(self, name: str, key: str, actual: Variable) -> None:
        coordinate = _Coordinate(name, actual)
        first, expected = self._coords.setdefault(key, coordinate)
        if actual is expected:
            return
        if not actual.dims:
            if not expected.dims and not (
                actual.equals(expected) and have_same_units(actual.attrs, expected.attrs)
            ):
                self._conflicting_scalars.add(key)
            return
        if not expected.dims:
            self._coords[key] = coordinate
            self._conflicting_scalars.discard(key)
            return
        validate_coordinate_units(key, first, expected.attrs, name, actual.attrs)
        adds_units = "units" in actual.attrs and "units" not in expected.attrs
        if adds_units and actual.dims == expected.dims:
            self._coords[key] = coordinate  # later arguments and chunks must match its units
        if actual.dims == expected.dims == (key,):
            validate_same_labels(first, expected.to_index(), name, actual.to_index(), str(key))
        elif not expected.broadcast_equals(actual) and not _differ_by_rounding(expected, actual):
            advice = f", or if it does not matter, drop one with drop_vars({key!r})"
            raise InputError(
                "{first:argument} and {name:argument} have different values of the coordinate "
                "{key!r}: align them{alternative}",
                first=first,
                name=name,
                key=key,
                alternative=Hint(python=advice),
            )

    def _get_coordinate(self, argument: str, name: str) -> DataArray:
        """Return a coordinate, the indices along a dimension, or a component such as time.month."""
        import xarray

        if name in self._coords:
            key, component = name, ""
        else:
            key, _, component = name.partition(".")
        if key in self._conflicting_scalars:
            raise InputError(
                "{argument:argument} names {key!r}, of which the arguments have two values",
                argument=argument,
                key=key,
            )
        if key in self._coords:
            array = xarray.DataArray(self._coords[key].variable, name=key)
        elif key in self.dims:
            array = xarray.DataArray(np.arange(self._sizes[key]), dims=[key], name=key)
        elif self.pairing and (along_time := self.pairing.get_truth_coordinate(key)) is not None:
            array = along_time
        else:
            error = create_unknown_name_error("coordinate", key, [*self._coords, *self.dims])
            raise InputError("{argument:argument} names an {error}", argument=argument, error=error)
        if not component:
            return array
        field = getattr(getattr(array, "dt", None), component, None)
        if not isinstance(field, xarray.DataArray):
            raise InputError(
                "{argument:argument} names {name!r}, but {key!r} has no {component!r}: times have "
                "components such as year, season, month, dayofyear and hour, and durations have "
                "days",
                argument=argument,
                name=name,
                key=key,
                component=component,
            )
        return field.drop_attrs()


def build_grid(data: dict[str, Any], order: Sequence[Any] = ()) -> Grid | None:
    """Return the grid of the truth and the predictions, if any is an xarray object."""
    named = {
        name: to_named_array(name, value)
        for name, value in data.items()
        if has_dimension_names(value)
    }
    for name, array in named.items():
        if len({*array.dims}) < len(array.dims):
            raise InputError(
                "{name:argument} repeats a name among its dimensions {dims}: rename one",
                name=name,
                dims=array.dims,
            )
    named, pairing = pair_by_valid_time(named)
    return Grid(named, pairing, order) if find_most_dimensions(data) else None


def _validate_selected_labels(
    selection_name: str, selection: NamedArray, name: str, array: NamedArray
) -> None:
    """Raise if broadcasting would pair values at one label, such as 500 hPa, with other labels."""
    coords = get_coordinates(array)
    for key, scalar in get_coordinates(selection).items():
        if scalar.dims or scalar.dtype.kind not in "iuf" or key not in array.dims:
            continue
        # An analysis is the truth for every member and lead, although GRIB labels it with 0.
        is_lead = is_named_as_lead(key, scalar) or find_leads({key: scalar})
        if is_lead or MEMBER_NAMES.fullmatch(str(key)):
            continue
        labels = coords.get(key)
        if labels is None or labels.dtype.kind not in "iuf":
            continue
        if not np.allclose(labels.values, scalar.values, rtol=np.finfo(np.float32).eps, atol=0):
            raise InputError(
                "{selection:argument} is at {key}={value}, but {name:argument} has other labels "
                "along {key!r}: select the same one of both, or to pair it with all of them, "
                "remove the scalar coordinate with drop_vars({key!r})",
                selection=selection_name,
                key=key,
                value=scalar.values,
                name=name,
            )


def _drop_single_date(name: str, field: NamedArray) -> NamedArray:
    """Weights or labels of one date, as a reanalysis stores its land mask, hold for all dates."""
    coords = get_coordinates(field)
    for axis, dim in enumerate(field.dims):
        if (
            len(field.dims) > 1
            and dim in coords
            and coords[dim].size == 1
            and are_dates(coords[dim])
        ):
            squeezed: NamedArray = split_columns(name, field, axis)[0]
            return squeezed
    return field


def _differ_by_rounding(first: Variable, second: Variable) -> bool:
    return {*first.dims} == {*second.dims} and are_equal_as_float32(
        first.values, second.transpose(*first.dims).values
    )


def _open_labels(name: str, array: Any) -> NamedArray:
    # Categories, intervals and times with a zone have a dtype of pandas.
    if get_library_name(getattr(array, "dtype", None)) == "pandas":
        return NamedArray(open_label_column(name, array.to_index().array), array.dims, array)
    return to_named_array(name, array)


def _flatten_labels(name: str, variable: Variable) -> Labels:
    is_pandas = get_library_name(variable.dtype) == "pandas" and variable.ndim == 1
    values = variable.to_index().array if is_pandas else np.array(variable.values).ravel()
    if not is_pandas and values.dtype.kind in "biufMm":
        return Labels(values)
    try:
        return decode_labels(read_labels(name, values)).unpack_strings()
    except ValueError:  # any object may be a coordinate, but few can be labels
        return Labels(to_object_array([*map(str, values)]))


def _get_text_attributes(variable: Variable | DataArray) -> dict[str, str]:
    return {key: value for key, value in variable.attrs.items() if isinstance(value, str)}
