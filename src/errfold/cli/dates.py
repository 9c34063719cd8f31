"""`--time-is` and `--any-date`, which edit the coordinates that a Python caller would edit."""

import dataclasses
from collections.abc import Hashable, Mapping

from errfold.errors import InputError
from errfold.sources.named_arrays import get_coordinates, has_dimension_names, to_named_array
from errfold.sources.time_coordinates import VALID_TIME, Coords, add_lead, find_dates, find_leads


def assign_valid_times(predictions: Mapping[str, object], time_is: str) -> dict[str, object]:
    """Give a valid time to each prediction that has dates. `time_is` is "init" or "valid"."""
    assigned = dict(predictions)
    for role, array in predictions.items():
        coords = _get_coords(array)
        if VALID_TIME in coords or not (dates := find_dates(coords)):
            continue
        keys = [key for key in dates if dates[key].dims == (key,)] or [*dates]
        leads = [*find_leads(coords)]
        if len(keys) > 1 or (time_is == "init" and len(leads) != 1):
            raise InputError(
                "--time-is {time_is} needs one coordinate of dates, and for init one of leads with "
                "units such as 'hours', but {role:argument} has the dates {keys} and the leads "
                "{leads}",
                time_is=time_is,
                role=role,
                keys=keys,
                leads=leads,
            )
        valid_time = add_lead(role, coords, *keys, *leads) if time_is == "init" else dates[keys[0]]
        named = to_named_array(role, array)
        origin = named.origin.assign_coords({VALID_TIME: valid_time.to_base_variable()})
        assigned[role] = dataclasses.replace(named, origin=origin)
    return assigned


def drop_scalar_dates(
    truth: object, predictions: Mapping[str, object]
) -> tuple[object, dict[str, object]]:
    """Drop the truth's date if it has only one, and otherwise each single date of a prediction."""
    if not any(find_dates(_get_coords(array)) for array in predictions.values()):
        return truth, dict(predictions)
    if keys := _find_single_date(truth):
        return _drop_coords("y_true", truth, keys), dict(predictions)
    dropped = {}
    for role, array in predictions.items():
        dropped[role] = _drop_coords(role, array, _find_single_date(array))
    return truth, dropped


def _get_coords(array: object) -> Coords:
    return get_coordinates(array) if has_dimension_names(array) else {}


def _find_single_date(array: object) -> list[Hashable]:
    """Return the names of an array's dates, if they describe one time step."""
    coords = _get_coords(array)
    dates = find_dates(coords)
    if any(variable.dims for variable in (*dates.values(), *find_leads(coords).values())):
        return []
    return [*dates]


def _drop_coords(role: str, array: object, keys: list[Hashable]) -> object:
    if not keys:
        return array
    named = to_named_array(role, array)
    return dataclasses.replace(named, origin=named.origin.drop_vars(keys))
