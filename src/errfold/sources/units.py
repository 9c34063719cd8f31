"""Checking that arrays, files or checkpoints agree in the attribute `units`."""

from collections.abc import Mapping

from errfold.errors import InputError
from errfold.grouping.data_units import are_same_units


def get_shared_units(units: Mapping[str, object]) -> str | None:
    """Return the units of the files or arrays that state any. Raise if two differ."""
    first_source = ""
    expected = None
    for source, value in units.items():
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        if not isinstance(text, str) or not text.strip():
            continue
        if expected is None:
            first_source = source
            expected = str(text)
        elif not are_same_units(expected, str(text)):
            raise InputError(
                "{first} has the units {expected!r} but {source} has {actual!r}: convert the data "
                "of one, or if the values already agree, correct its attribute",
                first=first_source,
                expected=expected,
                source=source,
                actual=str(text),
            )
    return expected
