"""The unit of each metric's values."""

from errfold.metrics.registry import get_metadata


def get_unit(column: str, data_unit: str | None) -> str | None:
    """Return the unit of a metric or of a bound of its interval, or None if none is known."""
    metadata = get_metadata(column.removesuffix("_low").removesuffix("_high"))
    unit = metadata.unit if metadata else ""
    if unit == "data^2" and data_unit:
        return f"{data_unit}^2" if data_unit.isalpha() else f"({data_unit})^2"
    return {"%": "%", "data": data_unit}.get(unit)
