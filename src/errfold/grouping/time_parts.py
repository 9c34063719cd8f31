"""Calendar fields of times and durations, under the names that xarray gives them."""

import datetime
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.index import AnyLabels, KeyedLabels, LabelIndex
from errfold.grouping.key_table import Codes
from errfold.grouping.times import DAY, Times, convert_to_times
from errfold.grouping.values import Labels, get_zone, to_object_array

type _Days = NDArray[np.datetime64]
type _Integers = NDArray[np.int64]

_SECOND = 1e6  # in ticks
_SEASONS = to_object_array(["DJF", "MAM", "JJA", "SON"])


def _count_days_since(days: _Days, unit: str) -> _Integers:
    """Return the number of days since the start of the month ("M") or the year ("Y")."""
    return (days - days.astype(f"M8[{unit}]")).astype(np.int64)


def _count_days_in(days: _Days, unit: str) -> _Integers:
    starts = days.astype(f"M8[{unit}]")
    ends = starts + np.ones((), f"m8[{unit}]")
    return (ends.astype("M8[D]") - starts).astype(np.int64)


def _get_month_indices(days: _Days) -> _Integers:
    return days.astype("M8[M]").astype(np.int64) % 12


def _get_weekdays(days: _Days) -> _Integers:
    return (days.astype(np.int64) + 3) % 7  # 1970-01-01 was a Thursday, and Monday is 0


def _get_iso_weeks(days: _Days) -> _Integers:
    thursdays = days + (3 - _get_weekdays(days)).astype("m8[D]")
    return _count_days_since(thursdays, "Y") // 7 + 1


def _mark_starts(days: _Days, month_count: int) -> NDArray[np.bool_]:
    """Mark the first days of the periods of `month_count` months."""
    is_start: NDArray[np.bool_] = _count_days_since(days, "M") == 0
    return is_start & (_get_month_indices(days) % month_count == 0)


def _mark_ends(days: _Days, month_count: int) -> NDArray[np.bool_]:
    return _mark_starts(days + np.timedelta64(1, "D"), month_count)


_DATE_PARTS: dict[str, Callable[[_Days], NDArray[Any]]] = {
    "year": lambda days: days.astype("M8[Y]").astype(np.int64) + 1970,
    "season": lambda days: _SEASONS[(_get_month_indices(days) + 1) % 12 // 3],
    "quarter": lambda days: _get_month_indices(days) // 3 + 1,
    "month": lambda days: _get_month_indices(days) + 1,
    "week": _get_iso_weeks,
    "weekofyear": _get_iso_weeks,
    "date": lambda days: days,
    "day": lambda days: _count_days_since(days, "M") + 1,
    "dayofweek": _get_weekdays,
    "day_of_week": _get_weekdays,
    "weekday": _get_weekdays,
    "dayofyear": lambda days: _count_days_since(days, "Y") + 1,
    "day_of_year": lambda days: _count_days_since(days, "Y") + 1,
    "days_in_month": lambda days: _count_days_in(days, "M"),
    "daysinmonth": lambda days: _count_days_in(days, "M"),
    "days_in_year": lambda days: _count_days_in(days, "Y"),
    "is_leap_year": lambda days: _count_days_in(days, "Y") == 366,
    "is_month_start": lambda days: _mark_starts(days, 1),
    "is_quarter_start": lambda days: _mark_starts(days, 3),
    "is_year_start": lambda days: _mark_starts(days, 12),
    "is_month_end": lambda days: _mark_ends(days, 1),
    "is_quarter_end": lambda days: _mark_ends(days, 3),
    "is_year_end": lambda days: _mark_ends(days, 12),
}
# Each of these counts a unit, given in ticks, modulo a number of units.
_CLOCK_PARTS = {
    "hour": (3600 * _SECOND, 24),
    "minute": (60 * _SECOND, 60),
    "second": (_SECOND, 60),
    "microsecond": (1.0, 10**6),
    "time": (1.0, int(DAY)),
}
_DURATION_PARTS = {"days": (DAY, None), "seconds": (_SECOND, 86_400), "microseconds": (1.0, 10**6)}

TIME_PARTS = (*_DATE_PARTS, *_CLOCK_PARTS, *_DURATION_PARTS)


def extract_time_part(name: str, labels: AnyLabels, part: str) -> AnyLabels:
    """Return one of `TIME_PARTS` for each of `labels`, in local time. Errors call them `name`."""
    times = _convert_to_local_times(name, labels)
    if times.kind is None:
        return Labels(np.full(times.ticks.size, np.nan))
    if not times.is_calendar or times.are_durations != (part in _DURATION_PARTS):
        raise InputError(
            "{name:argument} holds {kind}, which have no {part!r}: dates have parts such as year, "
            "month, week and hour, and durations have days",
            name=name,
            kind=times.kind,
            part=part,
        )
    unit, modulus = (_CLOCK_PARTS | _DURATION_PARTS).get(part, (DAY, None))
    is_null = np.isnan(times.ticks)
    nulls = is_null if is_null.any() else None
    if nulls is not None:
        times.ticks[nulls] = 0
    keys = np.floor(times.ticks / unit).astype(np.int64)
    if modulus is not None:
        keys %= modulus

    def take_labels(rows: Codes) -> Labels:
        if part in _DATE_PARTS:
            return Labels(_DATE_PARTS[part](keys[rows].view("M8[D]")))
        if part == "time":
            return Labels(
                to_object_array([key.time() for key in keys[rows].view("M8[us]").tolist()])
            )
        return Labels(keys[rows])

    return KeyedLabels(keys[:, None], part, take_labels, nulls)


def _convert_to_local_times(name: str, labels: AnyLabels) -> Times:
    """Return newly allocated ticks. A period is represented by its start."""
    if isinstance(labels, Labels) and labels.values.dtype.kind in "Mm":
        times = convert_to_times(name, labels)
        if labels.zone:
            _add_utc_offsets(times.ticks, labels.zone)
        return times
    index = LabelIndex()
    codes = index.factorize(labels)
    distinct = index.get_labels()
    if hasattr(distinct.example, "start_time"):
        starts = [period.start_time.asm8 for period in distinct.values[1:]]
        distinct = Labels(np.array([starts[0], *starts]), distinct.nulls)
    if distinct.values.dtype.kind in "Mm":
        times = _convert_to_local_times(name, distinct)
    else:
        times = convert_to_times(name, distinct, local=True)
    return Times(times.ticks.take(codes), times.kind)


def _add_utc_offsets(ticks: NDArray[np.float64], zone_name: str) -> None:
    """Convert UTC `ticks` to local time. Single times are looked up only on days of a change."""
    zone = get_zone(zone_name)
    if zone is datetime.UTC and zone_name != "UTC" and zone_name[0] not in "+-":
        raise InputError(
            "the time zone {zone!r} is unknown, so its local times are too: install tzdata",
            zone=zone_name,
        )

    def get_offsets(utc_ticks: NDArray[np.float64]) -> NDArray[np.float64]:
        epoch = datetime.datetime.fromtimestamp(0, datetime.UTC)
        offsets = np.zeros(utc_ticks.size)
        for index in np.flatnonzero(~np.isnan(utc_ticks)):
            time = epoch + datetime.timedelta(microseconds=utc_ticks[index])
            offset = time.astimezone(zone).utcoffset() or datetime.timedelta()
            offsets[index] = offset.total_seconds() * _SECOND
        return offsets

    index = LabelIndex()
    codes = index.factorize(Labels(np.floor(ticks / DAY)))
    day_starts = index.get_labels().to_array() * DAY
    day_offsets = get_offsets(day_starts)
    offsets = day_offsets.take(codes)
    has_change = day_offsets != get_offsets(day_starts + DAY)
    if has_change.any():
        rows = np.flatnonzero(has_change.take(codes))
        seconds, inverse = np.unique(np.floor(ticks[rows] / _SECOND), return_inverse=True)
        offsets[rows] = get_offsets(seconds * _SECOND)[inverse]
    ticks += offsets
