"""Labels converted to numeric times, which can be compared and subtracted."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from errfold.errors import InputError
from errfold.grouping.index import AnyLabels, LabelIndex
from errfold.grouping.matching import parse_number, parse_time
from errfold.grouping.time_kernels import scale_times
from errfold.grouping.values import Labels, get_label_kind

DAY = 86_400e6  # in ticks

# The values of `Times.kind`, apart from those of periods.
_NAIVE_TIMES = "dates or times"
_AWARE_TIMES = "times with a zone"
_DURATIONS = "durations"
_NUMBERS = "numbers"


class Times(NamedTuple):
    """Ticks are microseconds, a period's ordinal, or the label's numeric value. Null is NaN."""

    ticks: NDArray[np.float64]
    kind: str | None  # None if all are null

    @property
    def has_zone(self) -> bool:
        return self.kind == _AWARE_TIMES

    @property
    def are_durations(self) -> bool:
        return self.kind == _DURATIONS

    @property
    def is_calendar(self) -> bool:
        return self.kind in (_NAIVE_TIMES, _AWARE_TIMES, _DURATIONS)


def get_common_kind(first: str | None, second: str | None, context: str = "") -> str | None:
    """Return the kind that is not None, or raise if two differ. `context` names their sources."""
    if first and second and first != second:
        raise InputError(
            "{first} cannot be compared with {second}{context}: convert all times to one type",
            first=first,
            second=second,
            context=f" ({context})" if context else "",
        )
    return first or second


def convert_to_times(name: str, labels: AnyLabels, local: bool = False) -> Times:
    """Convert `labels` to ticks. Zone-aware times are in UTC, or in local time if `local`."""
    if isinstance(labels, Labels) and labels.values.dtype.kind in "iufMm" and not local:
        return _convert_array(labels)
    index = LabelIndex()
    codes = index.factorize(labels)
    distinct = index.get_labels().unpack_strings()
    if distinct.values.dtype.kind in "iufMm":
        ticks, kind = _convert_array(distinct)
        if local and distinct.zone:
            aware_times = distinct.to_array()[1:]
            ticks[1:] += [time.utcoffset().total_seconds() * 1e6 for time in aware_times]
    else:
        ticks = np.full(len(index), np.nan)
        kind = None
        for code, item in enumerate(distinct.values[1:].tolist(), 1):
            ticks[code], item_kind = _convert_object(name, item, local)
            kind = get_common_kind(kind, item_kind)
    return Times(ticks.take(codes), kind)


def is_number_text(text: str) -> bool:
    """Return whether `text` is a number, which may have a plus sign or leading zeros."""
    return parse_number(re.sub(r"^\+?(0+(?=\d))?", "", text)) is not None


def _convert_array(labels: Labels) -> Times:
    values = labels.values
    if values.dtype.kind == "M":
        ticks = _convert_to_microseconds(values)
        kind = _AWARE_TIMES if labels.zone else _NAIVE_TIMES
    elif values.dtype.kind == "m":
        ticks = _convert_to_microseconds(values)
        kind = _DURATIONS
    else:
        ticks = values.astype(np.float64)
        kind = _NUMBERS
    if labels.nulls is not None:
        ticks[labels.nulls] = np.nan
    is_all_null = not ticks.size or (np.isnan(ticks[0]) and np.isnan(ticks).all())
    return Times(ticks, None if is_all_null else kind)


def _convert_to_microseconds(values: NDArray[Any]) -> NDArray[np.float64]:
    unit, step = np.datetime_data(values.dtype)
    if unit not in ("D", "h", "m", "s", "ms", "us") or not values.dtype.isnative:
        values = values.astype(f"{values.dtype.kind}8[us]")
        unit, step = np.datetime_data(values.dtype)
    factor = np.timedelta64(step, unit) / np.timedelta64(1, "us")  # type: ignore[call-overload]
    ticks = np.empty(values.size)
    scale_times(np.require(values.view(np.int64), requirements=["C", "A"]), float(factor), ticks)
    return ticks


def _convert_object(name: str, item: Any, local: bool) -> tuple[float, str]:
    """Return the ticks and the kind of one label."""
    if hasattr(item, "ordinal"):
        return item.ordinal, f"periods of {item.freqstr}"
    if get_label_kind(item) == "number" and not isinstance(item, bool):
        return float(item), _NUMBERS
    if isinstance(item, str) and (parsed := parse_time(item)):
        local_time, offset = parsed
        time = local_time if offset is None or local else local_time - offset
        kind = _NAIVE_TIMES if offset is None else _AWARE_TIMES
        return time.astype("M8[us]").astype(np.int64), kind
    if isinstance(item, str) and is_number_text(item):
        return float(item), _NUMBERS
    raise InputError(
        "cannot parse {item!r:.60} in {name:argument} as a time: use numbers or dates in one "
        "format for the whole column, or pass its format, as in {time_format='%d/%m/%Y'}",
        item=item,
        name=name,
    )
