"""Comparing values of the `units` attribute for equivalence. No data is converted."""

import collections
import re
import unicodedata
from collections.abc import Mapping

from errfold.errors import InputError
from errfold.messages import Hint

_ALIASES = {
    "K": "k kelvin degk degreek",
    "degC": "c celsius degc degcelsius degreec degreecelsius",
    "degF": "f fahrenheit degf degreef degreefahrenheit",
    "deg": "deg degree",
    "m": "meter metre",
    "mm": "millimeter millimetre",
    "s": "sec second",
    "ms": "millisecond",
    "min": "min minute",
    "h": "hr hrs hour",
    "d": "day",
    "week": "week",
    "month": "month",
    "year": "yr year",
    "km": "kilometer kilometre",
    "Pa": "pa pascal",
    "hPa": "hpa mb mbar millibar",
    "%": "percent",
    "": "dimensionless fraction unitless",
}
_SYMBOLS = {alias: symbol for symbol, aliases in _ALIASES.items() for alias in aliases.split()}
_DEGREES = re.compile(r"(?i)(?:°|deg(?:ree)?s?)[ _]*(?=[ckf])")
_COMPASS_DEGREES = re.compile(r"(?i)(?:°|deg(?:ree)?s?)[ _]*(?:north|east|n|e)?\b|°$")
_FACTOR = re.compile(r"(/?)\s*(?:([^\W\d]+|%)([-+]?\d+)?|(\d[\d.e+-]*)|(\())|(\))")

SECONDS_PER_UNIT = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86400, "week": 7 * 86400}


def get_time_unit(units: object) -> str | None:
    """Return the symbol of a unit of time, such as "h" for "hours", or None for any other."""
    powers = _parse_powers(units) if isinstance(units, str) else {}
    for symbol in (*SECONDS_PER_UNIT, "month", "year"):
        if powers == {symbol: 1}:
            return symbol
    return None


def have_same_units(first: Mapping[str, object], second: Mapping[str, object]) -> bool:
    """Compare the `units` of two sets of attributes. Absent or blank units match any."""
    units = first.get("units"), second.get("units")
    declared = [text for text in units if isinstance(text, str) and text.strip()]
    return len(declared) < 2 or are_same_units(*declared)


def validate_coordinate_units(
    key: object,
    first_name: str | Hint,
    first_attrs: Mapping[str, object],
    second_name: str | Hint,
    second_attrs: Mapping[str, object],
) -> None:
    """Raise if the coordinate `key` has different units in two inputs."""
    if not have_same_units(first_attrs, second_attrs):
        raise InputError(
            "the coordinate {key!r} has the units {first_units!r} in {first:argument} but "
            "{second_units!r} in {second:argument}: convert one, or correct its attribute",
            key=key,
            first=first_name,
            first_units=first_attrs["units"],
            second=second_name,
            second_units=second_attrs["units"],
        )


def are_same_units(first: str, second: str) -> bool:
    return first == second or _parse_powers(first) == _parse_powers(second)


def _parse_powers(unit: str) -> dict[str, int]:
    """Return the power of each symbol, as {"m": 1, "s": -1} for m/s, m s-1 and m s**-1."""
    unit = unicodedata.normalize("NFKC", unit).replace("\N{MINUS SIGN}", "-")
    unit = _DEGREES.sub("deg", re.sub(r"\*\*|\^|[{}]", "", unit).replace(" per ", "/"))
    unit = _COMPASS_DEGREES.sub("deg", unit)
    powers: collections.Counter[str] = collections.Counter()
    signs = [1]  # a stack, with an item for each open parenthesis
    for slash, word, power, number, opening, closing in _FACTOR.findall(unit):
        sign = -signs[-1] if slash else signs[-1]
        if opening:
            signs.append(sign)
        elif closing:
            signs = signs[:-1] or [1]
        else:
            alias = word.lower()
            singular = alias.removesuffix("s") if len(word) > 3 else alias
            symbol = _SYMBOLS.get(alias, _SYMBOLS.get(singular, word or number))
            powers[symbol] += sign * int(power or 1)
    return {symbol: power for symbol, power in powers.items() if power and symbol not in ("", "1")}
