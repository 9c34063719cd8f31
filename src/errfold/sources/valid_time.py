"""Pairing a forecast with the truth, the weights and the labels at its valid time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from errfold.errors import BadValueError, InputError
from errfold.grouping.data_units import are_same_units
from errfold.messages import Message
from errfold.runtime.libraries import get_library_name
from errfold.runtime.regions import Shape
from errfold.sources.arrays import is_on_device
from errfold.sources.distributions import AXIS_ADVICE
from errfold.sources.gather import Array, Indices, gather
from errfold.sources.missing_values import fill_with_nan
from errfold.sources.named_arrays import (
    NamedArray,
    get_coordinates,
    has_dimension_names,
    to_named_array,
)
from errfold.sources.time_coordinates import (
    VALID_TIME,
    Coords,
    are_dates,
    are_equal,
    build_ambiguous_time_error,
    find_dates,
    find_time_key,
    find_valid_time,
    format_date,
    is_named_as_lead,
    is_start_time,
    validate_scalar_dates,
)

if TYPE_CHECKING:
    from pandas import Index
    from xarray import DataArray, Variable


def pair_by_valid_time(
    data: Mapping[str, NamedArray],
) -> tuple[dict[str, NamedArray], TimePairing | None]:
    """Return y_true and the predictions along the forecast's dimensions, and what paired them."""
    paired = dict(data)
    if (truth := data.get("y_true")) is None:
        return paired, None
    truth_coords = get_coordinates(truth)
    valid_times: dict[tuple[int, tuple[Hashable, ...]], Variable | None] = {}
    forecasts = {}
    for name, named in data.items():
        if name == "y_true":
            continue
        key = id(named.origin), named.dims  # the members of an ensemble share their coordinates
        if key not in valid_times:
            valid_times[key] = _resolve_valid_time(name, named, truth, truth_coords)
        if (valid_time := valid_times[key]) is not None:
            coords = get_coordinates(named) | {VALID_TIME: valid_time}
            paired[name] = forecasts[name] = dataclasses.replace(named, coords=coords)
    if not forecasts:
        return paired, None
    forecast_name = max(forecasts, key=lambda name: len(forecasts[name].dims))
    pairing = TimePairing(forecast_name, forecasts[forecast_name], truth)
    for name, named in data.items():
        if name == "y_true":
            paired[name] = pairing.pair_truth()
        elif name in forecasts:
            pairing.validate_same_valid_time(name, forecasts[name])
        else:
            paired[name] = pairing.pair_argument(name, named)
    return paired, pairing


def is_truth_lookup(data: Mapping[str, object]) -> bool:
    """Return whether y_true is looked up at the valid times of the predictions in `data`."""
    named = {
        name: to_named_array(name, value)
        for name, value in data.items()
        if has_dimension_names(value)
    }
    pairing = pair_by_valid_time(named)[1]
    return pairing is not None and pairing.is_lookup


def _resolve_valid_time(
    name: str, prediction: NamedArray, truth: NamedArray, truth_coords: Coords
) -> Variable | None:
    """Return a prediction's valid time, and raise if its dates cannot be paired with the truth."""
    coords = get_coordinates(prediction.origin)  # with those along the members
    time_key = find_time_key(truth_coords)
    if time_key is None and VALID_TIME not in coords and not {*truth.dims} & {*find_dates(coords)}:
        return None  # the truth does not depend on time
    shared = {*truth.dims}
    for key, variable in truth_coords.items():
        if not variable.dims and key in coords and variable.equals(coords[key]):
            shared.add(key)
    valid_time = find_valid_time(name, coords, shared)
    if valid_time is None:
        validate_scalar_dates(truth_coords, name, coords)
        _validate_leads_without_units(name, prediction, truth)
        return None
    for dim in {*valid_time.dims} - {*prediction.dims}:
        first = valid_time.isel({dim: 0})
        if not valid_time.broadcast_equals(first):
            raise InputError(
                "the valid time of {name:argument} varies along {dim!r}{advice}",
                name=name,
                dim=dim,
                advice=AXIS_ADVICE,
            )
        valid_time = first
    if not valid_time.dims and time_key is not None and not truth_coords[time_key].dims:
        validate_scalar_dates({VALID_TIME: truth_coords[time_key]}, name, {VALID_TIME: valid_time})
    dims = [dim for dim in prediction.dims if dim in valid_time.dims]
    return valid_time if valid_time.dims == tuple(dims) else valid_time.transpose(*dims)


def _validate_leads_without_units(name: str, prediction: NamedArray, truth: NamedArray) -> None:
    """Raise if start times could be paired as valid times, because the leads have no units."""
    coords, truth_coords = get_coordinates(prediction), get_coordinates(truth)
    extra_dims = [dim for dim in prediction.dims if dim not in truth.dims]
    leads = [dim for dim in extra_dims if is_named_as_lead(dim, coords.get(dim))]
    for key, variable in coords.items():
        is_scalar_number = not variable.dims and variable.dtype.kind in "iuf"
        is_lead = is_scalar_number and key not in truth_coords and is_named_as_lead(key, variable)
        if is_lead and variable.values:
            leads.append(key)
    dates = find_dates(coords)
    for key in [key for key in dates if key in prediction.dims] or [*dates]:
        variable = dates[key]
        if variable.dims not in ((), (key,)):
            continue
        if not is_start_time(key, variable):
            if leads:
                raise build_ambiguous_time_error(name, coords, key, leads[0])
            continue
        meets_valid_times = key in truth.dims and key in truth_coords
        meets_valid_times = meets_valid_times and not is_start_time(key, truth_coords[key])
        if leads or (extra_dims and meets_valid_times):
            raise InputError(
                "{name:argument} has the start times {key!r}, but no 'valid_time' and no durations "
                "in {dims}: give it that coordinate, or give its leads units such as 'hours'",
                name=name,
                key=key,
                dims=leads or extra_dims,
            )


class TimePairing:
    """Looks arrays up at the valid times of one forecast."""

    def __init__(self, forecast_name: str, forecast: NamedArray, truth: NamedArray) -> None:
        self._forecast_name = forecast_name
        self._forecast = forecast
        self._truth = truth
        self._forecast_coords = get_coordinates(forecast)
        self._truth_coords = get_coordinates(truth)
        self._valid_time: Variable = self._forecast_coords[VALID_TIME]
        self._time_key = self._find_time_key(self._truth_coords)
        self._truth_times: Variable | None = self._truth_coords.get(self._time_key)
        self._truth_indices: Indices | None = None
        # The truth has a time axis of its own, so it may serve other forecasts too.
        self.is_lookup = self._truth_times is not None and self._has_time_axis(
            truth, self._truth_times
        )
        self.is_gathered = False  # the truth's times differ from the valid times, so it is indexed

    def pair_truth(self) -> NamedArray:
        truth = self._truth
        times = self._truth_times
        valid_dims = {*self._valid_time.dims}
        if times is None:
            if {*truth.dims} & valid_dims and not valid_dims <= {*truth.dims}:
                raise InputError(
                    "{name:argument} has valid times along {dims}, but {y_true} has no coordinate "
                    "of dates to look them up in",
                    name=self._forecast_name,
                    dims=self._valid_time.dims,
                )
            return truth
        if are_equal(times, self._valid_time):
            return self._drop_shared_dates(truth)
        if not self.is_lookup:  # it is paired by name, and the grid compares its valid times
            if times.dims and not (times.dims == (self._time_key,) and valid_dims <= {*truth.dims}):
                return self._with_valid_time(truth, times)
            return truth
        self._truth_indices = self._find_indices("y_true", times)
        self.is_gathered = True
        return self._gather("y_true", truth, times, self._truth_indices)

    def pair_argument(
        self, name: str, named: NamedArray, is_label: bool = False, is_like_truth: bool = False
    ) -> NamedArray:
        """Look up weights, labels or a model without leads, if they run along the truth's time.

        With `is_like_truth`, any times are valid times, unless they are marked as start times.
        """
        coords = get_coordinates(named)
        truth_times = self._truth_times
        key = self._find_time_key(coords)
        times = coords.get(key)
        if times is None and truth_times is not None and truth_times.ndim == 1:
            sizes = dict(zip(named.dims, named.data.shape, strict=True))
            (dim,) = truth_times.dims
            if dim not in coords and sizes.get(dim) == truth_times.size > 1:
                times = truth_times
        if times is None or not times.dims:
            return named
        if are_equal(times, self._valid_time):
            return self._drop_shared_dates(named)
        if not self._has_time_axis(named, times):
            return named
        is_truth_time = truth_times is not None and are_equal(times, truth_times)
        may_be_starts = not is_like_truth or is_start_time(key, times)
        if (
            may_be_starts
            and times.dims[0] in self._forecast.dims
            and not (is_truth_time and self._means_valid_time(name, coords, key, times))
        ):
            return named
        indices = self._truth_indices if is_truth_time else None
        if indices is None:
            indices = self._find_indices(name, times)
        return self._gather(name, named, times, indices, is_label)

    def get_truth_coordinate(self, key: str) -> DataArray | None:
        """Return a coordinate along the truth's time axis, in a form for `pair_argument`."""
        import xarray

        times, variable = self._truth_times, self._truth_coords.get(key)
        if not self.is_gathered or times is None or variable is None:
            return None
        if are_equal(variable, times):
            return xarray.DataArray(self._valid_time, name=key)
        return xarray.DataArray(variable, {VALID_TIME: times}, name=key)

    def validate_same_valid_time(self, name: str, forecast: NamedArray) -> None:
        """All the models of a call are scored against the same values of the truth."""
        actual, expected = get_coordinates(forecast)[VALID_TIME], self._valid_time
        is_same_size = all(
            expected.sizes.get(dim, size) == size for dim, size in actual.sizes.items()
        )
        if actual is not expected and not (is_same_size and actual.broadcast_equals(expected)):
            raise InputError(
                "{first:argument} and {name:argument} differ in 'valid_time': select the same "
                "start times and leads of both, or score each separately",
                first=self._forecast_name,
                name=name,
            )

    def validate_truth_coverage(self, dims: tuple[Hashable, ...], shape: Shape) -> None:
        """Raise for a valid time that the truth lacks, before any values are read."""
        if self._truth_indices is None or self._truth_indices.min(initial=0) >= 0:
            return
        is_missing = self._truth_indices < 0
        valid_time = self._valid_time
        index = np.unravel_index(is_missing.argmax(), is_missing.shape)
        by_dim = dict(zip(valid_time.dims, index, strict=True))
        message = Message(
            "{y_true} is missing at {count:,} of the {total:,} valid times of {name:argument}, "
            "first at {date}: pass {nan_policy='omit_true'} to drop such pairs",
            count=is_missing.sum(),
            total=is_missing.size,
            name=self._forecast_name,
            date=format_date(valid_time.values[index]),
        )
        raise BadValueError(
            message,
            int(np.ravel_multi_index([by_dim.get(dim, 0) for dim in dims], shape)) if dims else 0,
        )

    def _find_time_key(self, coords: Coords) -> Hashable | None:
        key = find_time_key(coords)
        if key is None and "time" in coords and not are_dates(self._valid_time):
            return "time"  # both hold numbers, as with decode_times=False
        return key

    def _has_time_axis(self, named: NamedArray, times: Variable) -> bool:
        """Return whether `named` has at most one time axis, and no other of the valid time's."""
        if times.ndim > 1 or ({*named.dims} - {*times.dims}) & {*self._valid_time.dims}:
            return False
        if not times.dims or times.dims[0] not in self._forecast.dims:
            return True
        # A shared dimension of stations or samples pairs by name, whatever their times are.
        index = get_coordinates(named).get(times.dims[0], self._truth_coords.get(times.dims[0]))
        return index is not None and (are_dates(index) or are_equal(index, times))

    def _means_valid_time(
        self, name: str, coords: Coords, key: Hashable | None, times: Variable
    ) -> bool:
        """Decide for an array along the truth's time, whose name the forecast's starts have too."""
        (dim,) = times.dims
        starts = self._forecast_coords.get(dim)
        if key == VALID_TIME or starts is None or starts.size != times.size:
            return True
        if dim in coords and not are_equal(coords[dim], starts):
            return True
        if is_start_time(key, times) and key is not None:
            return False
        if starts.broadcast_equals(self._valid_time):
            return True
        raise InputError(
            "{name:argument} runs along {dim!r}, which holds both the times of {y_true} and the "
            "start times of {forecast:argument}: for the former, rename that dimension to "
            "'valid_time', and for the latter, set its standard_name to 'forecast_reference_time'",
            name=name,
            dim=dim,
            forecast=self._forecast_name,
        )

    def _with_valid_time(self, named: NamedArray, times: Variable) -> NamedArray:
        return dataclasses.replace(named, coords=get_coordinates(named) | {VALID_TIME: times})

    def _drop_shared_dates(self, named: NamedArray) -> NamedArray:
        """After `.sel(time=forecast.valid_time)`, `time` is not the forecast's `time`."""
        coords = get_coordinates(named)
        for key in find_dates(coords).keys() & self._forecast_coords.keys():
            del coords[key]
        return dataclasses.replace(named, coords=coords)

    def _find_indices(self, name: str, times: Variable) -> Indices:
        """Return the index among `times` of each valid time, or -1."""
        available, needed = _to_index(times), _to_index(self._valid_time)
        kinds = _describe_times(available, times), _describe_times(needed, self._valid_time)
        if available.size and needed.size and not are_same_units(*kinds):
            raise InputError(
                "the times of {name:argument} are {kind}, but the valid times of "
                "{forecast:argument} are {forecast_kind}: convert one to the other",
                name=name,
                kind=kinds[0],
                forecast=self._forecast_name,
                forecast_kind=kinds[1],
            )
        if not available.size:
            raise InputError("the input is empty: {name:argument} has no times", name=name)
        dated = np.flatnonzero(~available.isna())  # a file that is being written may end in NaT
        available = available[dated]
        if not available.is_unique:
            repeated = format_date(available[available.duplicated()][0])
            raise InputError(
                "{name:argument} has the time {time} more than once: keep one of each",
                name=name,
                time=repeated,
            )
        indices = np.where(needed.isna(), -1, np.append(dated, -1)[available.get_indexer(needed)])
        return indices.reshape(self._valid_time.shape)

    def _gather(
        self,
        name: str,
        named: NamedArray,
        times: Variable,
        indices: Indices,
        is_label: bool = False,
    ) -> NamedArray:
        source = named.data
        forecast = self._forecast
        valid_dims = self._valid_time.dims
        if is_on_device(source):
            raise InputError(
                "{name:argument} is on a GPU: select its valid times with .sel first", name=name
            )
        if is_label and get_library_name(named.origin.dtype) == "pandas":
            source = np.asarray(named.origin.to_index(), object)
        if not times.dims:  # one time step
            named = NamedArray(source, named.dims, named.origin, named.coords)
            dims = (None, *named.dims)
            source = named.broadcast_to_dims(dims)
            axis = 0
        else:
            dims = named.dims
            axis = named.dims.index(times.dims[0])
        index_chunks = None
        if get_library_name(forecast.data) == "dask":
            index_chunks = [forecast.data.chunks[forecast.dims.index(dim)] for dim in valid_dims]
        fill_missing = _mask_values if is_label else functools.partial(_fill_numbers, name)
        values = gather(source, axis, indices, fill_missing, index_chunks)
        dims = (*dims[:axis], *valid_dims, *dims[axis + 1 :])
        coords = {}
        for key, variable in get_coordinates(named).items():
            is_along_time = variable is times or bool({*variable.dims} & {*times.dims})
            # A scalar start or lead of the truth must not compete with the forecast's.
            is_scalar_time = not variable.dims and variable.dtype.kind in "Mm"
            if not is_along_time and not (is_scalar_time and key in self._forecast_coords):
                coords[key] = variable
        if {*dims} <= {*forecast.dims}:
            ordered = tuple(dim for dim in forecast.dims if dim in dims)
            values = NamedArray(values, dims, named.origin).broadcast_to_dims(ordered)
            dims = ordered
        return NamedArray(values, dims, named.origin, coords, replaced_dims=times.dims)


def _to_index(variable: Variable) -> Index:
    import pandas

    return variable.to_index() if variable.ndim == 1 else pandas.Index(variable.values.ravel())


def _describe_times(index: Index, variable: Variable) -> str:
    """Return a description that is equal for two sets of times if they can be compared."""
    if index.dtype.kind == "M":
        return "dates with a time zone" if getattr(index, "tz", None) else "dates without a zone"
    if index.size and get_library_name(index[0]) == "cftime":
        return f"cftime dates of the calendar {index[0].calendar}"
    return f"numbers of the units {variable.attrs.get('units')}"


def _fill_numbers(name: str, values: Array, is_missing: NDArray[np.bool_]) -> Array:
    filled = fill_with_nan(name, np.asarray(values), is_missing)
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.MaskedArray(filled, np.ma.getmaskarray(values) & ~is_missing)
    return filled


def _mask_values(values: Array, is_missing: NDArray[np.bool_]) -> Array:
    return np.ma.MaskedArray(values, np.ma.getmaskarray(values) | is_missing)
