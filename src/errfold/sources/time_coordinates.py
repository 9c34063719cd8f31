"""Reading from an xarray object's coordinates the time that its values are for."""

from __future__ import annotations

import datetime
import re
from collections.abc import Collection, Hashable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from errfold.errors import InputError
from errfold.grouping.data_units import SECONDS_PER_UNIT, get_time_unit
from errfold.messages import Hint, Message
from errfold.runtime.libraries import get_library_name

if TYPE_CHECKING:
    from xarray import Variable

type Coords = Mapping[Hashable, Variable]

VALID_TIME = "valid_time"
_START_NAMES = ("init_time", "forecast_reference_time")
# Nothing else distinguishes leads without units from, say, members. A match only causes an error.
_LEAD_NAMES = re.compile(
    r"lead.*|steps?|horizon|prediction_timedelta|forecast_?(period|time|hour|day|month)", re.I
)


class AmbiguousTimeError(InputError):
    """A forecast's dates may be start times or valid times."""


class DifferentDatesError(InputError):
    """The truth and a prediction differ in a scalar date."""


def are_dates(variable: Variable) -> bool:
    if variable.dtype.kind == "O" and variable.size:
        first = variable.values.flat[0]
        return isinstance(first, datetime.datetime) or get_library_name(first) == "cftime"
    return bool(variable.dtype.kind == "M")


def is_start_time(name: Hashable, variable: Variable) -> bool:
    return name in _START_NAMES or variable.attrs.get("standard_name") in _START_NAMES


def is_named_as_lead(name: Hashable, variable: Variable | None) -> bool:
    attributes = {} if variable is None else variable.attrs
    return any(_LEAD_NAMES.fullmatch(str(text)) for text in (name, attributes.get("standard_name")))


def are_equal(first: Variable, second: Variable) -> bool:
    """Compare two variables whose dimensions may be in different orders."""
    return {*first.dims} == {*second.dims} and bool(first.equals(second.transpose(*first.dims)))


def find_dates(coords: Coords) -> dict[Hashable, Variable]:
    return {name: variable for name, variable in coords.items() if are_dates(variable)}


def find_leads(coords: Coords) -> dict[Hashable, Variable]:
    """Return the dimensions of durations, or else the durations that selection made scalars."""
    dimensions, scalars = {}, {}
    for name, variable in coords.items():
        has_time_unit = variable.dtype.kind in "iuf" and get_time_unit(variable.attrs.get("units"))
        if variable.dtype.kind != "m" and not has_time_unit:
            continue
        if variable.dims == (name,):
            dimensions[name] = variable
        elif not variable.dims or variable.attrs.get("standard_name") == "forecast_period":
            scalars[name] = variable
    return dimensions or scalars


def find_valid_time(
    name: str, coords: Coords, truth_names: Collection[Hashable]
) -> Variable | None:
    """Return a prediction's valid time, or None if its dates can be paired as they are.

    `truth_names` are the truth's dimensions, and the scalar coordinates that it shares.
    """
    if VALID_TIME in coords:
        return coords[VALID_TIME]
    dates, leads = find_dates(coords), find_leads(coords)
    if not dates or not leads:
        return None
    date_dims = [key for key, variable in dates.items() if variable.dims == (key,)]
    starts = [key for key, variable in dates.items() if is_start_time(key, variable)]
    if len(starts) == len(leads) == 1:
        ((key, lead),) = leads.items()
        if key in truth_names and not _has_fixed_length(lead):
            return None  # the truth has the same leads, so they pair by name
        valid_time = add_lead(name, coords, starts[0], *leads)
        if {*date_dims} <= {*valid_time.dims}:
            return valid_time
    date_keys = date_dims or [key for key, variable in dates.items() if not variable.dims]
    for key, lead in leads.items():
        if date_keys and key not in truth_names and (lead.dims or lead.values.any()):
            raise build_ambiguous_time_error(name, coords, date_keys[0], key)
    return None


def _has_fixed_length(lead: Variable) -> bool:
    return lead.dtype.kind == "m" or get_time_unit(lead.attrs.get("units")) in SECONDS_PER_UNIT


def build_ambiguous_time_error(
    name: str, coords: Coords, date_key: Hashable, lead_key: Hashable
) -> AmbiguousTimeError:
    problem = Message(
        "{name:argument} has the dates {dates!r} and the leads {leads!r} but no 'valid_time', so "
        "the dates may be its start times or its valid times",
        name=name,
        dates=date_key,
        leads=lead_key,
    )
    dates = f"p[{date_key!r}]"
    lead = f"p[{lead_key!r}]"
    if lead_key not in coords or not _has_fixed_length(coords[lead_key]):
        advice = f"assign the date of each start and lead as the coordinate {VALID_TIME!r}"
    else:
        if coords[lead_key].dtype.kind != "m":
            unit = get_time_unit(coords[lead_key].attrs.get("units"))
            lead += f" * np.timedelta64(1, {_NUMPY_UNITS.get(unit, unit)!r})"
        advice = f"pass p.assign_coords(valid_time={dates} + {lead})"
    hint = Hint(
        python=f"for start times, {advice}, and for valid times, pass "
        f"p.assign_coords(valid_time={dates})",
        command="pass --time-is init or --time-is valid",
    )
    return AmbiguousTimeError("{problem}: {hint}", problem=problem, hint=hint)


_NUMPY_UNITS: dict[str | None, str] = {"min": "m", "d": "D", "week": "W"}


def add_lead(name: str, coords: Coords, start_key: Hashable, lead_key: Hashable) -> Variable:
    """Return the sum of a coordinate of dates and one of durations."""
    start = coords[start_key].to_base_variable()
    lead = coords[lead_key].to_base_variable()
    durations = lead.values
    if durations.dtype.kind != "m":
        seconds = SECONDS_PER_UNIT.get(get_time_unit(lead.attrs["units"]) or "")
        if seconds is None:
            raise InputError(
                "the leads {leads!r} of {name:argument} have the units {units!r}, whose length "
                "varies: give it a 'valid_time' coordinate",
                leads=lead_key,
                name=name,
                units=lead.attrs["units"],
            )
        # In float32, an hour as a fraction of a day is some milliseconds off.
        resolution, per_second = ("s", 1) if seconds > 1 else ("us", 10**6)
        ticks = np.round(durations.astype(np.float64) * seconds * per_second)
        durations = np.asarray(ticks).astype(f"m8[{resolution}]")
    start_values = _to_array(start)
    if start_values.dtype.kind == "O":  # cftime's dates, or zoned ones, add Python's timedeltas
        durations = durations.astype("m8[us]").astype(object)
    sizes = {**start.sizes, **lead.sizes}
    offsets = _broadcast(durations, lead.dims, sizes)
    return type(start)(tuple(sizes), _broadcast(start_values, start.dims, sizes) + offsets)


def _to_array(dates: Variable) -> np.ndarray:
    """Return dates with a time zone as objects, since NumPy's dtypes have none."""
    if getattr(dates.dtype, "tz", None):
        return np.asarray(dates.data, object)
    return np.asarray(dates.values)


def _broadcast(
    values: np.ndarray, dims: tuple[Hashable, ...], sizes: Mapping[Hashable, int]
) -> np.ndarray:
    order = [dims.index(dim) for dim in sizes if dim in dims]
    shape = [size if dim in dims else 1 for dim, size in sizes.items()]
    return values.transpose(order).reshape(shape)


def find_time_key(coords: Coords) -> Hashable | None:
    """Return the name of the coordinate that dates a truth, weights or labels."""
    if VALID_TIME in coords:
        return VALID_TIME
    ranks = {}
    for name, variable in find_dates(coords).items():
        is_time = name == "time" or variable.attrs.get("standard_name") == "time"
        if is_time or variable.dims in ((), (name,)):  # not, say, the date that a station opened
            ranks[name] = (not variable.dims, is_start_time(name, variable), not is_time)
    return min(ranks, key=ranks.__getitem__, default=None)


def validate_scalar_dates(truth: Coords, name: str, prediction: Coords) -> None:
    """Raise if a date differs that is a scalar on either side. Start times may differ."""
    truth_dates = _find_comparable_dates(truth)
    predicted_dates = _find_comparable_dates(prediction)
    for key, expected in truth_dates.items():
        actual = predicted_dates.get(key)
        if actual is None or (expected.dims and actual.dims) or expected.equals(actual):
            continue
        first, second = _format_dates(expected), _format_dates(actual)
        if first != second:
            problem = Message(
                "{y_true} and {name:argument} differ in the coordinate {key!r} ({first} against "
                "{second})",
                name=name,
                key=key,
                first=first,
                second=second,
            )
            raise DifferentDatesError(
                "{problem}: {advice}, or if that is meant, as for a persistence forecast, "
                "{alternative}",
                problem=problem,
                advice=Hint(python="select the same date", command="give files of one date"),
                alternative=Hint(
                    python="remove the scalar coordinate with drop_vars", command="pass --any-date"
                ),
            )


def _find_comparable_dates(coords: Coords) -> dict[Hashable, Variable]:
    dates = {}
    for name, variable in find_dates(coords).items():
        if variable.size and not is_start_time(name, variable):
            dates[name] = variable
    if VALID_TIME in dates:  # as from GRIB, whose time is the start time
        dates["time"] = dates.pop(VALID_TIME)
    return dates


def _format_dates(variable: Variable) -> str:
    """Return the range of dates as text, in which calendars and resolutions compare equal."""
    first, last = (format_date(date) for date in np.sort(_to_array(variable), axis=None)[[0, -1]])
    return first if first == last else f"{first} to {last}"


def format_date(date: object) -> str:
    import pandas

    return str(pandas.Timestamp(date) if isinstance(date, np.datetime64) else date)
